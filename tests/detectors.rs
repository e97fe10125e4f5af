//! `--detect`, `--suppress`, `--allocator` and `--coverage`.

mod coverage;
mod planted;
mod reports;
mod suppressions;

use crate::harness::{Build, Outcome, Recording, Replayed, checkout, platform};
use serde_json::Value;

fn source(name: &str) -> String {
    std::fs::read_to_string(checkout("tests/guests/detect").join(name)).unwrap()
}

/// The example with an overflow, a race, a use after free and a leak.
fn tags() -> Recording {
    let build = Build::new(checkout("examples/silent-bugs/tags.c")).flags(["-O0", "-w"]);
    build.finish().record(platform())
}

#[track_caller]
fn replay(recording: &Recording, options: &str) -> Replayed {
    let options: Vec<_> = options.split_whitespace().chain(["--no-progress"]).collect();
    recording.replay(platform(), &options)
}

fn failures(report: &Value) -> &[Value] {
    report["failures"].as_array().unwrap()
}

fn kinds(report: &Value) -> Vec<&str> {
    failures(report).iter().map(|failure| failure["kind"].as_str().unwrap()).collect()
}

#[track_caller]
fn says(outcome: &Outcome, words: &[&str]) {
    for word in words {
        assert!(outcome.stderr.contains(word), "no {word:?} in {outcome}");
    }
}
