//! The Rust example.

use std::process::Command;

use serde_json::json;

use super::*;
use crate::harness::{Program, run, scratch};

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_cache_example_blames_the_line_that_forgets() {
    let target = scratch();
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--locked", "--offline", "--target-dir"]).arg(target.path());
    run(cargo.current_dir(checkout("examples/rust-cache"))).expect_code(0);
    let program = Program::new(target.path().join("release/cache")).arg("500");

    let Replayed { outcome, report } = replay(&program.record(platform()), "--strict --jobs 2");
    outcome.expect_code(0);
    assert_eq!(report["assertions"]["skipped"], 0);
    assert_eq!(report["sometimes"].as_array().unwrap().len(), 2);

    let recording = program.arg("--bug").record(platform());
    recording.outcome.expect_code(0);
    let Replayed { outcome, report } = replay(&recording, "--jobs 2");
    let failure = &report["failures"][0];
    assert_eq!(
        json!([failure["expression"], failure["kind"]]),
        json!(["self.weighs_right()", "false"])
    );
    says(outcome.expect_code(1), &["blame", "self.weight += value.len();", "Shard::insert"]);
}
