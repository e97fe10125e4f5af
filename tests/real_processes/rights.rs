//! Real processes need neither root, nor a right that containers withhold.

use std::ffi::OsStr;
use std::io::Write;
use std::process::Command;

use super::endings::kill_recorder;
use super::record_beside_outsider;
use crate::harness::{fast_path_on_and_off, guest, run};

/// Records the cases that most depend on the recorder's rights over its guests.
#[track_caller]
fn record_behind(launcher: &[&OsStr]) {
    let cases = [("pids", "credentials"), ("locks", "held_by_child"), ("killed", "storing")];
    for (family, case) in cases {
        // The cache is another user's.
        let program = guest(&format!("real/{family}.c")).env("XDG_CACHE_HOME", "/dev/null");
        for variant in fast_path_on_and_off() {
            record_beside_outsider(&program.clone().launched_by(launcher), case, variant)
                .check_replays();
        }
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_containers_rights_are_enough() {
    let container = guest("real/container.c");
    record_behind(&[container.path().as_os_str()]);
    let [dropping, endless] = ["files/dropped_root.c", "real/endless.c"]
        .map(|source| guest(source).launched_by([container.path()]));
    for variant in fast_path_on_and_off() {
        let recording = dropping.record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
        if variant.has_fast_path {
            kill_recorder(&endless, variant);
        }
    }
}

#[test]
fn a_user_who_is_not_root_has_rights_enough() {
    // The capability is for the build directory and the test's own, which may be closed to others.
    let mut launcher = vec!["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    launcher.extend(["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]);
    if !run(Command::new(launcher[0]).args(&launcher[1..]).arg("true")).status.success() {
        // Not `eprintln!`, which the test runner hides when tests pass.
        let _ = writeln!(std::io::stderr(), "skipping a change of user: it needs root");
        return;
    }
    record_behind(&Vec::from_iter(launcher.into_iter().map(OsStr::new)));
}
