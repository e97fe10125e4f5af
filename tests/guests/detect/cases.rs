//! What the Rust programs with planted bugs share. `cases.h` describes the command line.

use std::hint::black_box;
use std::process::exit;

extern "C" {
    fn fork() -> i32;
    fn waitpid(pid: i32, status: *mut i32, options: i32) -> i32;
}

/// Runs those of the named functions that the command line asks for.
macro_rules! run_cases {
    ($($case:ident),* $(,)?) => {
        cases::run(&[$((stringify!($case), $case)),*])
    };
}

/// Wipes the frames of calls that have returned, where stale pointers would hide a leak.
#[inline(never)]
fn wipe_stack() {
    black_box(&mut [0u8; 8192]);
}

#[inline(never)]
fn run_case(case: fn(bool), bug: bool) {
    black_box(case)(black_box(bug));
    wipe_stack();
    black_box(());
}

pub fn run(cases: &[(&str, fn(bool))]) {
    let arguments: Vec<String> = std::env::args().collect();
    let (wanted, bug) = match &arguments[..] {
        [_, wanted, mode] if mode == "bug" || mode == "mended" => (wanted, mode == "bug"),
        _ => {
            eprintln!("usage: {} CASE|all bug|mended", arguments[0]);
            exit(2);
        }
    };
    let all = wanted == "all";
    if !all && !cases.iter().any(|(name, _)| name == wanted) {
        eprintln!("no case is named {wanted}");
        exit(2);
    }
    for &(name, case) in cases {
        if !all && name != wanted {
            continue;
        }
        if all && bug {
            let child = unsafe { fork() };
            assert!(child >= 0);
            if child == 0 {
                run_case(case, true);
                // `exit` runs no destructors, and the arguments must not look leaked.
                drop(arguments);
                exit(0);
            }
            assert_eq!(unsafe { waitpid(child, std::ptr::null_mut(), 0) }, child);
        } else {
            run_case(case, bug);
        }
    }
}
