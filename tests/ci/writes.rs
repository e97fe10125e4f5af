//! What the program writes arrives whole, or the error does; and so it is with Hindsight's own files.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Home, expect_words};
use crate::harness::{Child, Variant, fast_path_on_and_off};

#[test]
fn close_reports_what_linux_reports() {
    let Some(home) = Home::with_fuse() else { return };
    home.build("ci/closing.c");
    home.over_quota("./closing nfs >nfs/out").expect_code(0);
    for variant in fast_path_on_and_off() {
        let record = variant.shell_words("hindsight");
        home.over_quota(&format!("{record} -o r ./closing nfs >nfs/out")).expect_code(0);
        assert_eq!(home.ok("hindsight replay r && rm -r r").stdout, "x");
    }

    let moved = home.over_quota("echo precious >a; hindsight record -o mv mv a nfs/a");
    expect_words(&moved.expect_code(1).stderr, &["quota"]);
    assert_eq!(fs::read_to_string(home.path("a")).unwrap(), "precious\n");
}

#[test]
fn flushing_for_a_child_keeps_an_inherited_lock() {
    let home = Home::new();
    home.build("ci/inherited_lock.c");
    let recorders = fast_path_on_and_off().map(|variant| variant.shell_words("hindsight"));
    for wrapper in [String::new()].into_iter().chain(recorders) {
        home.ok(&format!("./inherited_lock hold {wrapper} ./inherited_lock check"));
    }
}

#[test]
fn a_file_of_our_own_that_fails_at_close_is_an_error() {
    let Some(home) = Home::with_fuse() else { return };
    home.ok("hindsight record -o r echo text && hindsight pack r -o p");
    for (line, code) in [
        ("record -o nfs/r true", 125),
        ("pack r -o nfs/p", 2),
        ("unpack p -o nfs/r", 2),
        ("replay r --report nfs/report", 2),
        ("replay r --junit nfs/junit", 2),
        ("replay r >nfs/output", 2),
        ("info r --json >nfs/info", 2),
        ("run --report nfs/report true", 125),
        ("explore --runs 1 --report nfs/report true", 2),
    ] {
        let outcome = home.over_quota(&format!("hindsight {line}"));
        expect_words(&outcome.expect_code(code).stderr, &["quota exceeded"]);
    }
}

#[test]
fn no_other_writer_gets_into_the_middle_of_a_long_write() {
    fast_path_on_and_off().for_each(append_beside_another_writer);
}

fn append_beside_another_writer(variant: Variant) {
    const RECORD: usize = 3_000_000;
    let (home, is_over) = (Home::new(), AtomicBool::new(false));
    home.build("ci/long_writes.c");
    let log = File::options().create(true).append(true).open(home.path("log")).unwrap();
    let mut command = home.command("hindsight");
    variant.switch_fast_path(&mut command).args(["record", "-o", "r", "./long_writes", "log"]);
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap());
    let recorder = Child::start_uncaptured(&mut command);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) && (&log).write_all(b"b").is_ok() {
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        });
        let outcome = std::panic::catch_unwind(|| recorder.wait());
        is_over.store(true, Relaxed);
        outcome.unwrap()
    });
    outcome.expect_code(0);
    let written = fs::read_to_string(home.path("log")).unwrap();
    let runs: Vec<_> = written.split('b').map(str::len).filter(|&len| len != 0).collect();
    assert!(runs.iter().all(|len| len % RECORD == 0), "{runs:?}");
    assert_eq!(runs.iter().sum::<usize>(), 15 * RECORD);
    assert_eq!(home.ok("hindsight replay r | wc -c").stdout.trim(), (15 * RECORD).to_string());
}

#[test]
fn a_long_datagram_is_received_whole() {
    crate::harness::guest("ci/long_writes.c").round_trip();
}
