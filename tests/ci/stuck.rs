//! `--timeout` and `SIGTERM` end a recorder that is stuck in one step.

use std::fs;
use std::io::{PipeReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::survival::{await_end, descendants};
use super::{Home, expect_words};
use crate::harness::Child;

/// Starts a script that says "ready", and waits for that.
fn start(mut command: Command, options: &str, script: &str) -> Child {
    command.args(options.split(' ')).args(["-o", "r", "sh", "-c", script]);
    let mut recorder = Child::start(&mut command, b"");
    recorder.wait_until(|it| it.stdout().contains("ready"));
    recorder
}

fn signal_helpers(recorder: &Child, signal: Signal) {
    for pid in descendants(recorder.id()) {
        let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal);
    }
}

fn await_logged_write(home: &Home, recorder: &mut Child) {
    recorder.wait_until(|_| home.sh("hindsight dump r | grep -qF 'write(1'").status.success());
}

#[track_caller]
fn terminate(home: &Home, recorder: Child) {
    recorder.signal(Signal::TERM);
    let outcome = await_end(recorder);
    assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
    expect_words(&outcome.stderr, &["got SIGTERM", "kept"]);
    assert_eq!(home.sh("hindsight replay r").expect_code(5).stdout, "ready\n");
}

const BUSY: &str = "echo ready; while :; do true </dev/null; done";

#[test]
fn sigterm_ends_a_recorder_whose_helper_never_answers() {
    let home = Home::new();
    let mut recorder = start(home.command("hindsight"), "run", BUSY);
    await_logged_write(&home, &mut recorder);
    signal_helpers(&recorder, Signal::STOP);
    terminate(&home, recorder);
}

#[test]
fn a_program_that_handles_sigterm_gets_it_after_a_short_delay() {
    let home = Home::new();
    let script = format!("trap 'exit 7' TERM; {BUSY}");
    let recorder = start(home.command("hindsight"), "record", &script);
    signal_helpers(&recorder, Signal::STOP);
    recorder.signal(Signal::TERM);
    // Longer than a fatal signal may wait.
    std::thread::sleep(std::time::Duration::from_secs(4));
    signal_helpers(&recorder, Signal::CONT);
    await_end(recorder).expect_code(7);
    home.ok("hindsight replay r");
}

/// Waits until a guest sleeps where no handler can run.
fn await_blocked(recorder: &mut Child) {
    recorder.wait_until(|it| {
        // Any signal turns the wait into one that only a fatal signal ends.
        signal_helpers(it, Signal::WINCH);
        let stat = |pid| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        descendants(it.id()).into_iter().any(|pid| stat(pid).contains(") D "))
    });
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_host_call_that_never_returns_is_given_up() {
    let Some(home) = Home::with_fuse() else { return };
    let script = "test -e nfs/hang-up; echo ready; test -e nfs/file";
    let mut command = home.command("unshare");
    command.args(["--map-root-user", "--mount", "./quota_fs", "nfs", "hindsight"]);
    let mut recorder = start(command, "record", script);
    await_logged_write(&home, &mut recorder);
    await_blocked(&mut recorder);
    terminate(&home, recorder);

    let line = format!("exec hindsight record -o timed --timeout 2 sh -c '{script}'");
    expect_words(&home.over_quota(&line).expect_code(124).stderr, &["timed out", "kept"]);
}

#[test]
fn a_timeout_ends_the_storing_of_a_huge_file() {
    let home = Home::new();
    home.ok("cp /bin/true huge && truncate -s 60G huge");
    let outcome =
        home.sh("hindsight record -o r --timeout 1 sh -c 'echo ready; ./huge; sleep 1000'");
    expect_words(&outcome.expect_code(124).stderr, &["timed out"]);
    assert!(!home.path("r/files/incoming").exists());
    home.ok("hindsight verify r");
}

/// Starts it with standard output and error in a pipe that is full, and stays so while the reader lives.
fn start_unread(command: &mut Command) -> (Child, PipeReader) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&vec![0; rustix::pipe::fcntl_getpipe_size(&writer).unwrap()]).unwrap();
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    (Child::start_uncaptured(command), reader)
}

#[test]
fn output_that_nobody_reads_costs_neither_the_timeout_nor_the_recording() {
    let home = Home::new();
    for verb in ["record", "run"] {
        let words = [verb, "-o", verb, "--timeout", "0.5", "yes"];
        let (recorder, _reader) = start_unread(home.command("hindsight").args(words));
        await_end(recorder).expect_code(124);
        home.ok(&format!("hindsight replay {verb} >/dev/null"));
    }
}
