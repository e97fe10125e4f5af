//! `run` and `explore`: the model world, its faults, and the search for failures.

mod determinism;
mod explore;
mod faults;
mod guidance;
mod kernel;
mod model;
mod start_up;
mod story;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Child, Outcome, Recording, TempDir, checkout, hindsight, platforms, scratch};
use serde_json::Value;

/// A verb's run, with its report and the recording that it may have made.
struct Reported {
    recording: Recording,
    report: Value,
}

impl std::ops::Deref for Reported {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.recording.outcome
    }
}

/// Runs `command` with `-o` and `--report`, and then `words`.
#[track_caller]
fn reported(mut command: Command, words: &[impl AsRef<OsStr>], input: &[u8]) -> Reported {
    let home = scratch();
    let [recording, report] = ["recording", "report.json"].map(|name| home.path().join(name));
    command.arg("-o").arg(&recording).arg("--report").arg(&report).args(words);
    let outcome = Child::start(&mut command, input).wait();
    let report = std::fs::read(report).ok().and_then(|text| serde_json::from_slice(&text).ok());
    Reported {
        recording: Recording::new(home, recording, outcome),
        report: report.unwrap_or_default(),
    }
}

/// A working directory for runs, which they should leave as it is.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(scratch())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// The last platform is the quickest.
    fn command(&self, verb: &str) -> Command {
        let mut command = hindsight();
        command.arg(verb).current_dir(self.path()).env("XDG_DATA_HOME", self.path().join("data"));
        command.env("HINDSIGHT_PLATFORM", platforms().last().expect("there is a platform"));
        command
    }

    #[track_caller]
    fn run(&self, words: &[&str]) -> Reported {
        reported(self.command("run"), words, b"")
    }

    #[track_caller]
    fn shell(&self, script: &str) -> Reported {
        self.run(&["--seed", "1", "--", "sh", "-c", script])
    }

    #[track_caller]
    fn explore(&self, words: &[&str]) -> Reported {
        reported(self.command("explore"), words, b"")
    }
}

fn text(path: &Path) -> &str {
    path.to_str().expect("the tests' paths are text")
}

fn script(name: &str) -> PathBuf {
    checkout("tests/guests/simulation").join(name)
}
