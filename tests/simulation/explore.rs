//! `explore`, and the gallery of bugs. `make gallery` gives each mended twin a thousand runs.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::{Place, Reported, reported, text};
use crate::harness::{Child, HINDSIGHT, Recording, checkout, guest, platforms};

impl Place {
    fn build_bug(&self, name: &str) -> PathBuf {
        let (mut make, program) = (Command::new("make"), self.path().join(name));
        make.arg("-C").arg(checkout("examples/bugs")).env_remove("MAKEFLAGS");
        crate::harness::run(make.arg(format!("BUILD={}", text(self.path()))).arg(&program))
            .expect_code(0);
        program
    }

    fn explore_bug(&self, name: &str, options: &[&str]) -> Reported {
        let mut command = Command::new(checkout("examples/bugs/explore.sh"));
        command.arg(self.build_bug(name)).current_dir(self.path()).env("HINDSIGHT", HINDSIGHT);
        reported(
            command,
            &[&["--platform", platforms()[platforms().len() - 1]], options].concat(),
            b"",
        )
    }

    /// Checks that the reported command makes the very run that was kept, and fails.
    #[track_caller]
    pub fn check_reproduced(&self, found: &Reported) {
        let home = crate::harness::scratch();
        let mut shell = Command::new("sh");
        shell.args(["-c", found.report["reproduce"].as_str().unwrap()]).current_dir(self.path());
        let outcome = crate::harness::run(shell.env("XDG_DATA_HOME", home.path()));
        assert!(
            !outcome.status.success() && !outcome.stderr.contains("not the expected"),
            "{outcome}"
        );
        let info = crate::harness::run(
            crate::harness::hindsight().args(["info", "--json"]).env("XDG_DATA_HOME", home.path()),
        );
        assert_eq!(info.json()["digest"], found.recording.info()["digest"], "{outcome}");
    }
}

/// The bug is found and shrunk to at most this many decisions, and its twin survives.
#[track_caller]
fn check_bug(name: &str, kind: &str, most_decisions: usize) {
    let place = Place::new();
    let found = place.explore_bug(name, &[]);
    found.expect_code(1);
    assert_eq!(found.report["failures"][0]["kind"], kind, "{}", *found);
    let count = |field: &str| found.report[field].as_array().unwrap().len();
    assert!(count("faults") + count("preemptions") <= most_decisions, "{}", *found);
    place.check_reproduced(&found);

    let runs = std::env::var("HINDSIGHT_TEST_RUNS").unwrap_or("20".into());
    let twin = place.explore_bug(&format!("{name}-fixed"), &["--runs", &runs]);
    twin.expect_code(0);
    assert_eq!(twin.report["runs"].to_string(), runs);
    assert!(!twin.recording.path().exists());
}

#[test]
fn gallery_lost_update() {
    check_bug("lost-update", "false", 2);
}

#[test]
fn gallery_early_flag() {
    check_bug("early-flag", "exit", 2);
}

#[test]
fn gallery_lock_order() {
    check_bug("lock-order", "deadlock", 2);
}

#[test]
fn gallery_lost_wakeup() {
    check_bug("lost-wakeup", "deadlock", 2);
}

#[test]
fn gallery_unchecked_allocation() {
    check_bug("unchecked-allocation", "signal", 1);
}

#[test]
fn gallery_short_write() {
    check_bug("short-write", "exit", 1);
}

#[test]
fn gallery_wall_clock() {
    check_bug("wall-clock", "exit", 1);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn gallery_rename_without_fsync() {
    check_bug("rename-without-fsync", "exit", 2);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn gallery_lost_acknowledgement() {
    check_bug("lost-acknowledgement", "exit", 3);
}

#[test]
fn the_first_failing_seed_is_found_however_the_work_is_shared() {
    let (place, program) = (Place::new(), guest("simulation/choices.c"));
    let explore = |option| place.explore(&[option, "--unguided", text(program.path())]);
    let alone = explore("--jobs=1");
    assert_eq!(alone.expect_code(1).stdout, "231\n");
    assert_eq!(alone.report["runs"], alone.report["seed"]);
    assert_eq!(explore("--jobs=3").report["seed"], alone.report["seed"]);
    let shard = format!("--shard={}/7", (alone.report["seed"].as_u64().unwrap() - 1) % 7 + 1);
    assert_eq!(explore(&shard).report["seed"], alone.report["seed"]);
}

#[test]
fn an_exhaustive_search_makes_every_choice_once_and_says_whether_it_finished() {
    let (place, program) = (Place::new(), guest("simulation/choices.c"));
    let all = place.explore(&["--exhaustive=0", text(program.path()), "pass"]);
    assert_eq!(
        (&all.report["runs"], &all.report["finished"]),
        (&64.into(), &true.into()),
        "{}",
        *all
    );
    let some = place.explore(&["--exhaustive=0", "--runs=9", text(program.path()), "pass"]);
    assert_eq!((&some.report["runs"], &some.report["finished"]), (&9.into(), &false.into()));
    assert!(some.expect_code(0).stderr.contains("did not finish"), "{}", *some);
}

#[test]
fn an_exhaustive_search_finds_a_deadlock_with_one_preemption_and_not_with_none() {
    let place = Place::new();
    assert_eq!(place.explore_bug("lock-order", &["--exhaustive=0"]).report["finished"], true);
    let found = place.explore_bug("lock-order", &["--exhaustive=1"]);
    assert_eq!(found.report["failures"][0]["kind"], "deadlock", "{}", *found);
    place.check_reproduced(&found);
}

#[test]
fn a_hang_is_judged_alike_in_every_run() {
    let place = Place::new();
    for script in ["while :; do :; done", "while :; do sleep 1; done"] {
        let hang = place.explore(&["--timeout=50ms", "--runs=1", "sh", "-c", script]);
        assert_eq!(hang.report["failures"][0]["kind"], "hang", "{}", *hang);
        place.check_reproduced(&hang);
    }
}

#[test]
fn neither_real_time_nor_a_long_sleep_makes_a_hang() {
    let place = Place::new();
    let search = "explore --timeout=200ms --runs=1 sh -c 'read -r line; sleep 365d'";
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("(sleep 2; echo) | \"$0\" {search}"), HINDSIGHT]);
    crate::harness::run(shell.current_dir(place.path()).env("XDG_DATA_HOME", place.path()))
        .expect_code(0);
}

#[test]
fn a_node_that_ends_badly_or_never_starts_is_a_failure() {
    let place = Place::new();
    for (node, checker, ending) in [
        ("sleep 1; exit 2", "sleep 5", json!([2, null])),
        ("./missing", "true", json!([127, null])),
        ("kill -PIPE $$", "sleep 1; false", json!([null, 13])),
    ] {
        let found = place.explore(&["--runs=1", &format!("--node=db={node}"), "sh", "-c", checker]);
        found.expect_code(1);
        let failure = &found.report["failures"][0];
        assert_eq!(json!([failure["kind"], failure["node"]]), json!(["node-exit", "db"]));
        assert_eq!(json!([failure["exit_status"], failure["signal"]]), ending);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_node_that_ends_well_or_is_ended_by_others_is_no_failure() {
    let place = Place::new();
    let stop = "sleep 1; kill $(cat pid); sleep 1";
    for (node, checker, option) in [
        ("true", "sleep 1", "--seed=1"),
        ("echo $$ >pid; exec sleep 9", stop, "--seed=1"),
        ("sleep 9 & echo $! >pid; wait $!", stop, "--seed=1"),
        ("while :; do echo >>log; sleep 0.1; done", "sleep 2", "--faults=kill"),
    ] {
        let node = format!("--node=db={node}");
        place.explore(&["--runs=3", option, &node, "sh", "-c", checker]).expect_code(0);
    }
}

#[test]
fn a_search_that_is_ended_as_it_finds_a_failure_keeps_it() {
    let (place, home) = (Place::new(), crate::harness::scratch());
    let [recording, report] = ["recording", "report"].map(|name| home.path().join(name));
    let script = "i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; echo data >file";
    let mut command = place.command("explore");
    command.args(["-j1", "--faults=enospc", "--seed=18446744073709551000", "-o"]).arg(&recording);
    let mut search =
        Child::start(command.arg("--report").arg(&report).args(["sh", "-c", script]), b"");
    search.wait_until(|it| it.stderr().contains("found a failure"));
    search.signal(rustix::process::Signal::TERM);
    let outcome = search.wait();
    let report: Value = serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    assert_eq!(report["failures"][0]["kind"], "exit");
    let seed = report["seed"].as_str().expect("a seed that a double would round");
    assert!(outcome.stderr.contains(&format!("seed {seed} fails")), "{outcome}");
    let found = Reported { recording: Recording::new(home, recording, outcome), report };
    found.recording.replay(crate::harness::platform(), &[]).outcome.expect_code(0);
    place.check_reproduced(&found);
}

#[test]
fn a_childs_crash_is_a_failure() {
    let place = Place::new();
    let crash = place.explore(&["sh", "-c", "sh -c 'kill -SEGV $$'; true"]);
    assert_eq!(crash.report["failures"][0]["signal"], 11, "{}", *crash);
    crash.expect_code(1);
}

#[test]
fn a_search_that_passes_says_what_never_happened() {
    let (place, program) = (Place::new(), guest("simulation/choices.c"));
    let all = place.explore(&["--exhaustive=0", text(program.path()), "pass"]);
    let expected =
        serde_json::json!([{"name": "a four", "held": 0}, {"name": "all zeros", "held": 1}]);
    assert_eq!(all.report["sometimes"], expected, "{}", *all);
    assert!(all.stderr.contains("never held: a four"), "{}", *all);
}

#[test]
fn every_run_gets_the_same_input() {
    let words = ["--runs=4", "sh", "-c", "read -r line; [ \"$line\" = hello ]"];
    let place = Place::new();
    reported(place.command("explore"), &words, b"hello\n").expect_code(0);
}

#[test]
fn a_search_that_cannot_start_says_why() {
    let place = Place::new();
    for (words, cause) in [
        (&["no-such-program"][..], "not found"),
        (&["--runs=0", "true"], "--runs"),
        (&["--shard=3/2", "true"], "I/N"),
        (&["-o", ".", "true"], "exists"),
    ] {
        let outcome = crate::harness::run(place.command("explore").args(words));
        assert!(outcome.expect_code(2).stderr.contains(cause), "{outcome}");
    }
}
