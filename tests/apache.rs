//! The Apache example: its detector natively, and the distribution's server recorded and replayed.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{HINDSIGHT, Outcome, TempDir, checkout, hindsight, platforms, run, scratch};
use serde_json::Value;

const REQUESTS: u64 = 40;
const MPMS: [&str; 2] = ["event", "prefork"];
const SOUND_URL: &str = "/greeting";
const OVERFLOWING_URL: &str = "/greeting/loudly";
const OVERFLOW: &str = "overflow of the 12-byte block";

/// The example, built in a directory of its own.
struct Example(TempDir);

impl Example {
    fn build() -> Self {
        let example = Self(scratch());
        example.make("all").expect_code(0);
        example
    }

    fn make(&self, target: &str) -> Outcome {
        let mut make = Command::new("make");
        make.arg("-C").arg(checkout("examples/apache-apr")).env_remove("MAKEFLAGS");
        run(make.arg(format!("BUILD={}", self.0.path().display())).arg(target))
    }

    fn serve(&self, mpm: &str, detector: &str, url: &str) -> Command {
        let mut command = Command::new(checkout("examples/apache-apr/serve.sh"));
        command.arg("-b").arg(self.0.path());
        command.args(["-m", mpm, "-n", &REQUESTS.to_string(), "-u", url, detector]);
        command
    }

    fn record(&self, mpm: &str, url: &str, platform: &str) -> PathBuf {
        self.record_with("vassert", mpm, url, platform)
    }

    fn record_with(&self, detector: &str, mpm: &str, url: &str, platform: &str) -> PathBuf {
        let recording = self.0.path().join(format!("{mpm}-{platform}"));
        let mut command = self.serve(mpm, detector, url);
        command.args([HINDSIGHT, "record", "--platform", platform, "-o"]).arg(&recording).arg("--");
        run(&mut command).expect_code(0);
        recording
    }
}

#[track_caller]
fn replay(recording: &Path, options: &[&str], status: i32) -> Value {
    let directory = scratch();
    let report = directory.path().join("report.json");
    let mut command = hindsight();
    command.arg("replay").arg(recording).arg("--report").arg(&report).args(options);
    run(&mut command).expect_code(status);
    serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap()
}

#[test]
fn the_detector_raises_no_false_alarm_and_loses_no_guard() {
    Example(scratch()).make("check").expect_code(0);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn natively_only_the_inline_build_sees_the_overflow() {
    let example = Example::build();
    run(&mut example.serve("event", "guards", OVERFLOWING_URL)).expect_code(0);
    run(&mut example.serve("event", "vassert", OVERFLOWING_URL)).expect_code(0);
    for mpm in MPMS {
        run(&mut example.serve(mpm, "inline", SOUND_URL)).expect_code(0);
        let aborted = run(&mut example.serve(mpm, "inline", OVERFLOWING_URL));
        assert!(aborted.expect_code(1).stderr.contains(OVERFLOW), "{aborted}");
    }
}

/// Each MPM, with the platforms taken in turn from the `first` on.
fn setups(first: usize) -> impl Iterator<Item = (&'static str, &'static str)> {
    MPMS.into_iter().zip(platforms().into_iter().cycle().skip(first))
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_run_without_the_bad_url_replays_clean() {
    let example = Example::build();
    for (mpm, recorded_on) in setups(0) {
        let recording = example.record(mpm, SOUND_URL, recorded_on);
        let info = run(hindsight().args(["info", "--json"]).arg(&recording)).json();
        assert!(info["processes"].as_u64().unwrap() > 3, "{info}");
        for platform in platforms() {
            let report = replay(&recording, &["--platform", platform], 0);
            assert_eq!(report["complete"], true);
            assert_eq!(report["digest"], info["digest"]);
            assert_eq!(report["assertions"]["skipped"], 0);
            let evaluated = report["assertions"]["evaluated"].as_u64().unwrap();
            assert!(evaluated > 50 * REQUESTS, "every request allocates often: {report}");
        }
    }
}

#[test]
fn replay_stops_in_the_module_that_overflowed() {
    let example = Example::build();
    for (mpm, platform) in setups(1) {
        let recording = example.record(mpm, OVERFLOWING_URL, platform);
        let failure = &replay(&recording, &["--platform", platform], 1)["failures"][0];
        assert_eq!(failure["kind"], "false");
        assert_eq!(failure["expression"], "check_all_pools()");
        assert!(failure["message"].as_str().unwrap().contains(OVERFLOW), "{failure}");
        let writer = &failure["blame"][0]["backtrace"][0];
        let source = std::fs::read_to_string(writer["file"].as_str().unwrap()).unwrap();
        let line = (1..).zip(source.lines()).find(|(number, _)| writer["line"] == *number);
        assert!(line.unwrap().1.contains("loud[length] ="), "{failure}");
        let processes = run(hindsight().args(["ps", "--json"]).arg(&recording)).json();
        assert_ne!(failure["pid"], processes[0]["pid"], "a child serves the request");
        // With threads, another one may be the first to check.
        if mpm == "prefork" {
            let frames = failure["backtrace"].as_array().unwrap();
            for function in ["greet", "ap_run_handler"] {
                assert!(frames.iter().any(|frame| frame["function"] == function), "{failure}");
            }
        }
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_guards_only_build_gives_up_its_overflow_to_a_later_check() {
    let (example, platform) = (Example::build(), platforms().pop().unwrap());
    let recording = example.record_with("guards", "event", OVERFLOWING_URL, platform);
    assert_eq!(replay(&recording, &[], 0)["assertions"]["evaluated"], 0);
    let library = example.0.path().join("late_check.so");
    let options =
        ["--check-lib", library.to_str().unwrap(), "--check-at", "guards_find=pools_are_sound"];
    let writer = &replay(&recording, &options, 1)["failures"][0]["blame"][0]["backtrace"];
    let is_module =
        |frame: &Value| frame["file"].as_str().is_some_and(|file| file.ends_with("mod_greeting.c"));
    assert!(writer.as_array().unwrap().iter().take(2).any(is_module), "{writer}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_heap_detector_finds_the_overflow_in_apache_as_it_comes() {
    let example = Example::build();
    let recording = example.record_with("none", "event", OVERFLOWING_URL, "process");
    let pools = ["apr_palloc(pool,size)", "apr_pool_clear(pool)", "apr_pool_destroy(pool)"];
    let mut options = pools.map(|function| ["--allocator", function]).concat();
    options.extend(["--detect", "heap", "--keep-going"]);
    let report = replay(&recording, &options, 1);
    let messages =
        report["failures"].as_array().unwrap().iter().map(|it| it["message"].as_str().unwrap());
    let is_at_the_block = messages.map(|it| it.ends_with("after a block of 12 bytes"));
    assert_eq!(
        is_at_the_block.collect::<Vec<_>>(),
        [true, true],
        "the store, and the load that prints it: {report:#}"
    );
    assert!(report["failures"][0]["file"].as_str().unwrap().ends_with("mod_greeting.c"));
}
