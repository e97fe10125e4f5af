//! Real gdb, driven through `hindsight debug` and `hindsight replay --on-failure gdb`.

mod anchors;
mod calls;
mod forward;
mod front_ends;
mod guide;
mod interface;
mod own_setup;
mod places;
mod processes;
mod reverse;
mod sessions;
mod state;
mod symbols;
mod threads;
mod vdso;

use std::fs;
use std::process::Command;

use crate::harness::{
    Build, Child, Outcome, Program, Recording, checkout, platform, platforms, run, scratch,
};
use rustix::process::{Pid, Signal, kill_process_group};

const END: &str = "hindsight: the recording ends here";

/// gdb's commands, each with the texts that it must show, in order.
type Script<'a> = &'a [(&'a str, &'a [&'a str])];

fn build(source: &str, flags: &[&str]) -> Program {
    Build::new(format!("gdb/{source}")).flags(["-O0"]).flags(flags).finish()
}

/// `FILE:LINE` of the first line of a guest that holds `marker`.
fn line(source: &str, marker: &str) -> String {
    let text = fs::read_to_string(checkout("tests/guests/gdb").join(source)).unwrap();
    format!("{source}:{}", text.lines().position(|line| line.contains(marker)).unwrap() + 1)
}

/// A recording on each platform of the sample. The program is deleted, unless it has a clone.
fn record(program: Program) -> Vec<(&'static str, Recording)> {
    crate::harness::sample(platforms())
        .into_iter()
        .map(|platform| (platform, program.record(platform)))
        .collect()
}

/// Runs `command` in batch mode with these gdb commands, and with stderr joined to stdout.
fn batch(command: &Command, commands: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$@" 2>&1"#, "sh"]).arg(command.get_program());
    shell.args(command.get_args()).args(["-nx", "-batch"]).env_remove("DEBUGINFOD_URLS");
    shell.current_dir(command.get_current_dir().unwrap_or(&std::env::temp_dir()));
    shell.args(commands.iter().flat_map(|command| ["-ex", command]));
    shell
}

fn debug_command(recording: &Recording, platform: &str, at: &str, commands: &[&str]) -> Command {
    batch(recording.command("debug").args(["--platform", platform, "--at", at, "--"]), commands)
}

/// Runs a script in `hindsight debug` with these options.
#[track_caller]
fn converse(recording: &Recording, options: &[&str], script: Script) -> Outcome {
    let commands: Vec<&str> = script.iter().map(|step| step.0).collect();
    let expected: Vec<&str> = script.iter().flat_map(|step| step.1).copied().collect();
    let outcome = run(&mut batch(recording.command("debug").args(options).arg("--"), &commands));
    shows(outcome.expect_code(0), &expected);
    outcome
}

/// Records the program, deletes it, and runs the script.
#[track_caller]
fn debug(program: Program, at: &str, script: Script) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    for (platform, recording) in record(program) {
        outcomes.push(converse(&recording, &["--platform", platform, "--at", at], script));
    }
    outcomes
}

/// Presses Ctrl-C once the session has shown `cue`.
#[track_caller]
fn interrupt(command: &mut Command, cue: &str) -> Outcome {
    let mut child = Child::start(command, b"");
    child.wait_until(|child| child.stdout().contains(cue));
    // As a terminal does, signal the whole group.
    let group = Pid::from_raw(child.id().try_into().unwrap()).unwrap();
    kill_process_group(group, Signal::INT).unwrap();
    child.wait().expect_code(0).clone()
}

/// Checks that `hindsight debug` does not start with these options, and says why.
#[track_caller]
fn refuses(recording: &Recording, options: &[&str], reason: &str) {
    let outcome = run(&mut batch(recording.command("debug").args(options).arg("--"), &[]));
    shows(outcome.expect_code(2), &[reason]);
}

/// Starts `hindsight debug --listen`, and gives its address once it has said how to connect.
#[track_caller]
fn listen(recording: &Recording, options: &[&str]) -> (Child, String) {
    let mut command = recording.command("debug");
    command.args(["--listen", "127.0.0.1:0"]).args(options).env_remove("DEBUGINFOD_URLS");
    let mut server = Child::start(&mut command, b"");
    let address = |server: &Child| {
        Some(server.stderr().split_once("'gdb-remote ")?.1.split_once('\'')?.0.to_owned())
    };
    server.wait_until(|server| address(server).is_some());
    let address = address(&server).unwrap();
    (server, address)
}

#[track_caller]
fn shows(outcome: &Outcome, expected: &[&str]) {
    let mut rest = outcome.stdout.as_str();
    for text in expected {
        let Some((_, after)) = rest.split_once(text) else {
            panic!("{text:?} is missing or out of order in {outcome}");
        };
        rest = after;
    }
    lacks(outcome, "internal-error");
}

#[track_caller]
fn lacks(outcome: &Outcome, text: &str) {
    assert!(!outcome.stdout.contains(text), "{text:?} is in {outcome}");
}
