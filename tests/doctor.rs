//! `doctor` on machines that cannot record or debug: it says so, with the cause and the cure.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::{HINDSIGHT, Outcome, guest, hindsight, platforms, run, scratch};

/// The text of the row with this name.
#[track_caller]
fn row<'a>(outcome: &'a Outcome, name: &str) -> &'a str {
    let found = outcome.stdout.lines().find_map(|line| line.strip_prefix(&format!("{name}  ")));
    found.unwrap_or_else(|| panic!("{name} is missing in {outcome}")).trim()
}

#[track_caller]
fn expect_obstacle(outcome: &Outcome, words: &str) {
    outcome.expect_code(2);
    assert!(!outcome.stdout.contains("works"), "{outcome}");
    assert!(row(outcome, "obstacle").contains(words), "{outcome}");
}

#[test]
fn a_sound_machine_works_and_nothing_is_left_on_it() {
    let home = scratch();
    let mut doctor = hindsight();
    for variable in ["TMPDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"] {
        doctor.env(variable, home.path());
    }
    let outcome = run(doctor.arg("doctor"));
    for name in platforms().into_iter().chain(["gdb"]) {
        assert!(row(outcome.expect_code(0), name).starts_with("works"), "{outcome}");
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

#[test]
fn a_machine_that_hides_a_childs_memory_does_not_work() {
    let refusing = guest("doctor/no_remote_memory.c");
    let outcome = run(Command::new(refusing.path()).args([HINDSIGHT, "doctor"]));
    expect_obstacle(&outcome, "process_vm_readv");
    assert!(row(&outcome, "process").contains("`replay` fails"), "{outcome}");
}

#[test]
fn a_machine_that_executes_no_memfd_works_only_with_a_directory_that_can_hold_programs() {
    // The setting and the mount belong to the new namespaces.
    let home = scratch();
    let with_mount = |options: &str, words: &[&str]| {
        let script = format!(
            r#"echo 2 >/proc/sys/vm/memfd_noexec && mount -t tmpfs -o {options} none "$TMPDIR" && exec "$@""#
        );
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", "sh", "-c", &script, "sh"]).args(words);
        run(command.envs(["TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"].map(|it| (it, home.path()))))
    };
    if !with_mount("exec", &["true"]).status.success() {
        return eprintln!("skipped: vm.memfd_noexec needs root and Linux 6.3");
    }
    let outcome = with_mount("exec", &[HINDSIGHT, "doctor"]);
    assert!(row(outcome.expect_code(0), "process").contains("works"), "{outcome}");
    expect_obstacle(&with_mount("noexec", &[HINDSIGHT, "doctor"]), "sysctl vm.memfd_noexec=1");
}

/// Puts a gdb first on the PATH that runs `script`, with the real one next in line.
fn with_gdb(script: &str, command: &mut Command) -> Outcome {
    let directory = scratch();
    let path = directory.path().join("gdb");
    fs::write(&path, format!("#!/bin/sh\nPATH=${{PATH#*:}}\n{script}\n")).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    let search = std::env::var("PATH").unwrap();
    run(command.env("PATH", format!("{}:{search}", directory.path().display())))
}

#[test]
fn a_gdb_without_xml_is_unusable() {
    let script = r#"gdb "$@" | sed s/--with-expat/--without-expat/"#;
    let outcome = with_gdb(script, hindsight().arg("doctor"));
    let said = row(outcome.expect_code(0), "gdb");
    assert!(said.starts_with("unusable") && said.contains("built without XML"), "{outcome}");

    let recording = crate::harness::Program::new("true").record("process");
    let outcome = with_gdb(script, recording.command("debug").args(["--", "-batch"]));
    assert!(outcome.expect_code(2).stderr.contains("built without XML"), "{outcome}");
}

#[test]
fn a_gdb_that_cannot_follow_a_replay_is_unusable() {
    let script = r#"exec gdb -iex 'set remote target-features-packet off' "$@""#;
    let outcome = with_gdb(script, hindsight().arg("doctor"));
    assert!(row(outcome.expect_code(0), "gdb").starts_with("unusable"), "{outcome}");
}

#[test]
fn a_directory_that_cannot_be_written_is_named() {
    let outcome = run(hindsight().arg("doctor").env("XDG_DATA_HOME", "/dev/null"));
    let said = row(outcome.expect_code(0), "recordings");
    assert!(said.contains("cannot be written") && said.contains("XDG_DATA_HOME"), "{outcome}");
}
