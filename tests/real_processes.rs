//! A recorded process is a process of the host's: what outsiders see of it, share with it and can
//! do to it. Each guest passes natively first, unless its test says otherwise.

use std::process::Command;

use crate::harness::{Child, Program, Recording, TempDir, Variant, guest, scratch, variants};

/// Declares tests that each round-trip one case of a guest that uses `real/outsider.h`.
macro_rules! round_trips_beside_outsider {
    ($source:literal: $($test:ident => $case:literal,)*) => {$(
        #[test]
        fn $test() {
            $crate::real_processes::beside_outsider($source, $case, |recording| drop(recording.check_replays()));
        }
    )*};
}

mod descriptors;
mod endings;
mod locks;
mod memory;
mod pids;
mod rights;
mod sharing;
mod waits;

/// Checks that a case and its outsider pass, natively and in each variant, and lets `check` look
/// at each recording.
#[track_caller]
fn beside_outsider(source: &str, case: &str, check: impl Fn(Recording)) {
    let (program, directory) = (guest(source), scratch());
    let native = program.clone().arg(case).current_dir(directory.path());
    native.native_while(|first| run_outsider(&program, case, &directory, first)).expect_code(0);
    for variant in variants() {
        check(record_beside_outsider(&program, case, variant));
    }
}

/// Checks that the case and its outsider pass.
#[track_caller]
fn record_beside_outsider(program: &Program, case: &str, variant: Variant) -> Recording {
    let directory = scratch();
    let inside = program.clone().arg(case).current_dir(directory.path());
    let recording =
        inside.record_as_while(variant, |first| run_outsider(program, case, &directory, first));
    recording.outcome.expect_code(0);
    recording
}

/// Runs the outsider of a case to its end, or until `first`, the recorder or the native run, fails.
#[track_caller]
fn run_outsider(program: &Program, case: &str, directory: &TempDir, first: &mut Child) {
    let mut command = Command::new(program.path());
    command.arg(format!("{case}_outside")).env("FIRST_PID", first.id().to_string());
    let mut outsider = Child::start(command.current_dir(directory), b"");
    // A failed check leaves the other guests waiting, and so need not end the recording.
    let has_failed = |first: &mut Child| {
        first.stderr().contains("tests/guests/") || first.status().is_some_and(|it| !it.success())
    };
    outsider.wait_for(|outsider| outsider.status().is_some() || has_failed(first));
    let has_passed = outsider.status().is_some_and(|it| it.success()) && !has_failed(first);
    assert!(
        has_passed,
        "--- the guests\n{}\n--- the outsider\n{}",
        first.stderr(),
        outsider.stderr()
    );
}
