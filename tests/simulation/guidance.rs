//! What `explore` finds by learning from its runs, and the options that steer it.

use std::fs;

use serde_json::{Value, json};

use super::{Place, Reported, text};
use crate::harness::guest;

impl Place {
    fn with_bugs() -> Self {
        let place = Self::new();
        fs::copy(guest("simulation/hidden.c").path(), place.path().join("hidden")).unwrap();
        place
    }

    #[track_caller]
    fn search(&self, line: &str) -> Reported {
        self.explore(&Vec::from_iter(line.split(' ')))
    }

    #[track_caller]
    fn run_journal(&self, options: &str) -> Reported {
        let words = options.split(' ').chain(["--node=a=./hidden journal", "sleep", "20"]);
        self.run(&Vec::from_iter(words))
    }
}

fn times(run: &Reported) -> Vec<f64> {
    run.report["faults"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["seconds"].as_f64().unwrap())
        .collect()
}

#[test]
fn a_conflict_far_from_any_system_call_is_aimed_at_whatever_the_jobs() {
    let place = Place::with_bugs();
    let [alone, together] =
        [1, 3].map(|jobs| place.search(&format!("-j{jobs} --runs=200 ./hidden late")));
    assert_eq!(alone.report["failures"][0]["kind"], "exit", "{}", *alone);
    let facts =
        |found: &Reported| ["runs", "seed", "preemptions"].map(|it| found.report[it].clone());
    assert_eq!(facts(&alone), facts(&together));
    assert!(alone.report["preemptions"][0].as_str().unwrap().starts_with("at:"), "{}", *alone);
    place.check_reproduced(&alone);
    place.search("--runs=40 ./hidden late mended").expect_code(0);
}

#[test]
fn an_instruction_that_updates_memory_can_be_split_unless_it_is_locked() {
    let place = Place::with_bugs();
    place.check_reproduced(&place.search("--runs=200 ./hidden instruction"));
    for right in ["instruction mended", "pinned", "stopped"] {
        place.search(&format!("--runs=40 ./hidden {right}")).expect_code(0);
    }
}

#[test]
fn the_page_of_a_search_does_not_change_the_run_that_it_names() {
    let place = Place::new();
    place.check_reproduced(&place.explore(&["--html=page.html", "sh", "-c", "echo *; false"]));
}

#[test]
fn choices_follow_what_they_are_compared_with() {
    let place = Place::with_bugs();
    place.check_reproduced(&place.search("./hidden combination"));
}

#[test]
fn an_input_is_varied_shrunk_and_kept_and_the_hosts_stays() {
    let (place, before) = (Place::with_bugs(), b"abcdefghijklmnopqrstuv\n");
    fs::write(place.path().join("header"), before).unwrap();
    let found = place.search("--vary-input=header ./hidden header");
    found.expect_code(1);
    let input = fs::read(found.report["input"].as_str().unwrap()).unwrap();
    assert_eq!(input, [&0x1bad_b002_cafe_d00d_u64.to_le_bytes()[..], b"override"].concat());
    assert_eq!(fs::read(place.path().join("header")).unwrap(), before);
    place.check_reproduced(&found);
    place.search("--vary-input=missing ./hidden header").expect_code(2);
}

#[test]
fn a_run_that_is_not_the_expected_one_names_the_file_that_has_changed() {
    let place = Place::new();
    fs::write(place.path().join("list"), "a\n").unwrap();
    let found = place.search("grep b list");
    fs::write(place.path().join("list"), "c\n").unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", found.report["reproduce"].as_str().unwrap()]).current_dir(place.path());
    let outcome =
        crate::harness::run(shell.env("XDG_DATA_HOME", text(crate::harness::scratch().path())));
    assert!(outcome.expect_code(125).stderr.contains("list has changed"), "{outcome}");
}

#[test]
fn faults_come_at_any_time_and_keep_to_their_limits() {
    let place = Place::with_bugs();
    let runs = Vec::from_iter(
        (1..=12).map(|seed| place.run_journal(&format!("--seed={seed} --faults=pause,corrupt"))),
    );
    assert!(runs.iter().any(|it| (1..4).contains(&times(it).len())));
    assert!(runs.iter().any(|it| times(it).len() > 8));
    assert!(runs.iter().any(|it| times(it).first() > Some(&2.0)));
    assert!(
        ["paused", "corrupt"].iter().all(|word| runs.iter().any(|it| it.stdout.contains(word)))
    );

    let limits = "--faults=kill --faults-from=5 --faults-until=10 --max-faults=2";
    let all = Vec::from_iter(
        (1..=4).map(|seed| times(&place.run_journal(&format!("--seed={seed} {limits}")))),
    );
    assert!(
        all.iter().all(|it| it.len() <= 2 && it.iter().all(|it| (5.0..10.0).contains(it))),
        "{all:?}"
    );
    assert!(all.iter().any(|it| it.len() == 2), "{all:?}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn an_allowed_signal_restarts_a_node_and_still_fails_the_checker() {
    let place = Place::with_bugs();
    let explore = |options: &[&str], checker| {
        let common = ["--runs=10", "--faults=eio", "--node=a=./hidden journal"];
        place.explore(&[&common, options, &["sh", "-c", checker]].concat())
    };
    assert_eq!(explore(&[], "sleep 3").report["failures"][0]["signal"], 6);
    explore(&["--allow-signal=ABRT"], "sleep 3").expect_code(0);
    explore(&["--allow-signal=ABRT"], "sh -c 'kill -ABRT $$'; true").expect_code(1);
    let run = place.run_journal("--faults=eio --allow-signal=abrt --only=eio:1:1,eio:1:5");
    assert_eq!(times(&run).len(), 2, "{}", *run);
}

#[test]
fn an_sdks_assertions_are_read_and_faults_wait_for_its_setup() {
    let place = Place::with_bugs();
    let passed = place.search("--runs=2 ./hidden sdk");
    assert!(passed.expect_code(0).stderr.contains("never held: rare"), "{}", *passed);
    place.explore(&["sh", "-c", "echo '{' > $ANTITHESIS_OUTPUT_DIR/sdk.jsonl"]).expect_code(2);
    let found = place.search("--faults=eio ./hidden sdk");
    let failure =
        ["kind", "file", "line", "expression"].map(|it| found.report["failures"][0][it].clone());
    assert_eq!(json!(failure), json!(["false", "a.go", 7, "written"]), "{}", *found);
    place.check_reproduced(&found);
}

#[test]
fn a_search_can_go_on_to_other_failures_and_those_of_a_detector() {
    let place = Place::with_bugs();
    let found = place.search("--keep-going --runs=16 --detect=heap ./hidden several");
    let failures = found.report["failures"].as_array().unwrap();
    let mut ways = Vec::from_iter(failures.iter().map(|it| json!([it["kind"], it["exit_status"]])));
    ways.sort_by_key(Value::to_string);
    assert_eq!(
        json!(ways),
        json!([["exit", 1], ["exit", 2], ["heap-overflow", null]]),
        "{}",
        *found
    );
    assert!(failures.iter().all(|it| fs::exists(it["recording"].as_str().unwrap()).unwrap()));
}

#[test]
fn a_time_limit_ends_a_search_and_is_no_pass_without_a_run() {
    let place = Place::new();
    assert!(place.search("--time-limit=1ns true").expect_code(2).stderr.contains("before any run"));
}
