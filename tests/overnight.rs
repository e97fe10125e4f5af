//! Unattended replay: the summary, spans, jobs, shards and interruptions.

mod examples;
mod interruptions;
mod parallel;
mod reports;

use std::path::Path;

use crate::harness::{Outcome, Recording, Replayed, checkout, guest, platform, platforms};
use serde_json::Value;

const SHOP: &str = "overnight/shop.c";

fn shop(arguments: &str) -> Recording {
    let recording = guest(SHOP).args(arguments.split(' ')).record(platform());
    recording.outcome.expect_code(0);
    recording
}

/// A line about progress would depend on the machine's load.
#[track_caller]
fn replay_on(platform: &str, recording: &Recording, options: &str) -> Replayed {
    let options: Vec<_> = options.split_whitespace().chain(["--no-progress"]).collect();
    recording.replay(platform, &options)
}

#[track_caller]
fn replay(recording: &Recording, options: &str) -> Replayed {
    replay_on(platform(), recording, options)
}

/// The number of the line of the shop that has this comment.
fn line(comment: &str) -> usize {
    let source = std::fs::read_to_string(checkout("tests/guests").join(SHOP)).unwrap();
    source.lines().position(|line| line.contains(&format!("/* {comment} */"))).unwrap() + 1
}

fn read_json(path: &Path) -> Value {
    std::fs::read(path).ok().and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
}

#[track_caller]
fn says(outcome: &Outcome, words: &[&str]) {
    for word in words {
        assert!(outcome.stderr.contains(word), "no {word:?} in {outcome}");
    }
}
