//! The `hindsight` command: statuses, messages and JSON.

mod integrity;
mod logging;
mod queries;
mod record;
mod replay;
mod translations;

use std::fs::File;
use std::process::{Command, Stdio};

use crate::harness::{Child, Outcome, Program, Recording, platform};

fn exiting_with(code: &str) -> Program {
    crate::harness::guest("cli/ending.c").args(["exit", code])
}

fn asserting(mode: &str) -> Recording {
    let recording = crate::harness::guest("cli/asserting.c").arg(mode).record(platform());
    recording.outcome.expect_code(0);
    recording
}

/// Checks the status, and that the only output is one line of Hindsight's that has these words.
#[track_caller]
fn expect_refusal(outcome: &Outcome, code: i32, words: &[&str]) {
    let Outcome { stdout, stderr, .. } = outcome.expect_code(code);
    assert!(stdout.is_empty() && stderr.lines().count() == 1, "{outcome}");
    assert!(stderr.starts_with("hindsight: "), "{outcome}");
    expect_words(stderr, words);
}

#[track_caller]
fn expect_words(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}

/// Runs a command whose standard output and error nobody reads.
fn run_into_closed_pipe(command: &mut Command) -> Outcome {
    let (_, writer) = std::io::pipe().unwrap();
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    Child::start_uncaptured(command).wait()
}

fn run_into_full_device(command: &mut Command) -> Outcome {
    let full = File::options().write(true).open("/dev/full").unwrap();
    Child::start_uncaptured(command.stdin(Stdio::null()).stdout(full).stderr(Stdio::null())).wait()
}
