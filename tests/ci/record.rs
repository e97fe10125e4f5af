//! The options of `record` for unattended runs.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Home, expect_words};
use crate::harness::{Child, platforms};

#[test]
fn only_failures_are_kept_and_a_pass_is_silent() {
    let home = Home::new();
    let record = "exec hindsight record --output-dir a/b --keep failed -- sh -c";
    let passed = home.ok(&format!("{record} 'cd /; echo fine'"));
    assert_eq!((&*passed.stdout, &*passed.stderr), ("fine\n", ""));
    assert_eq!(home.listed("a/b", "name"), json!([]));

    expect_words(&home.sh(&format!("{record} 'exit 3'")).expect_code(3).stderr, &["a/b/sh-1"]);
    assert_eq!(home.sh(&format!("{record} 'kill -ABRT $$'")).status.code(), None);
    assert_eq!(home.listed("a/b", "exit_status"), json!([3, null]));
    assert_eq!(home.listed("a/b", "signal"), json!([null, 6]));
    home.ok("hindsight replay a/b/sh-2");

    home.ok("hindsight record -o one --keep failed true && ! test -e one");
    home.sh("hindsight record -o one --output-dir a true").expect_code(125);
}

#[test]
fn a_crash_that_the_program_hides_keeps_the_recording() {
    let home = Home::new();
    let record = |options: &str, signal: &str| {
        let script = format!("sh -c 'kill -{signal} \\$\\$'; true");
        home.ok(&format!(
            "hindsight record --output-dir d --keep failed {options} sh -c \"{script}\""
        ))
    };
    record("", "TERM");
    assert_eq!(home.listed("d", "name"), json!([]));
    expect_words(&record("", "SEGV").stderr, &["SIGSEGV; kept", "d/sh-1"]);
    expect_words(&record("--max-size 1", "ABRT").stderr, &["SIGABRT; kept", "d/sh-2"]);
    assert_eq!(home.listed("d", "name").as_array().unwrap().len(), 2);
}

#[test]
fn recorders_that_share_a_directory_and_a_label_do_not_collide() {
    let home = Home::new();
    let start = |code: u8| {
        let line =
            format!("hindsight record --output-dir d --keep failed --label t sh -c 'exit {code}'");
        (code, Child::start(home.command("sh").args(["-c", &line]), b""))
    };
    for (code, child) in [0, 1, 0, 2, 3, 0, 4, 5, 0, 6].map(start) {
        child.wait().expect_code(code.into());
    }
    let kept = home.listed("d", "exit_status");
    let kept: BTreeSet<_> =
        kept.as_array().unwrap().iter().map(|it| it.as_u64().unwrap()).collect();
    assert_eq!(kept, (1..=6).collect());
    home.ok("for each in d/*; do hindsight verify $each || exit; done");
}

#[test]
fn any_label_gives_a_plain_name_inside_the_directory() {
    let home = Home::new();
    let long = "x".repeat(500);
    for label in ["../../up \x1b[2J\n", "a::b[1]", "..", &long] {
        home.ok(&format!("hindsight record --output-dir d --label '{label}' true"));
    }
    home.ok("PYTEST_CURRENT_TEST='t.py::it (call)' hindsight record --output-dir d true");
    let names = ["_.._up_2J-1", "a_b_1-1", "true-1", &format!("{}-1", &long[..120]), "t.py_it-1"];
    assert_eq!(home.listed("d", "name"), json!(names));
    assert!(!home.ok("hindsight ls d").stdout.contains('\x1b'));
}

#[test]
fn a_label_is_kept_in_the_recording_and_its_pack() {
    let home = Home::new();
    home.ok("HINDSIGHT_LABEL=other hindsight record -o a --label 'é \"x\"' true");
    home.ok("HINDSIGHT_LABEL=other hindsight record -o b --label '' true");
    home.ok("hindsight pack a -o a.pack && hindsight replay a");
    assert_eq!(home.listed(".", "label"), json!(["é \"x\"", "é \"x\"", null]));
    assert_eq!(home.ok("hindsight info --json a.pack").json()["label"], "é \"x\"");
}

#[test]
fn unset_variables_reach_neither_the_program_nor_the_recording() {
    let home = Home::new();
    let variables = "A_TOKEN=hidden-1 KEY2=hidden-2 A_TOKENS=shown";
    let options = "--unset-env '*_TOKEN' --unset-env 'KEY[0-9]' --unset-env PATH";
    let printed = home.ok(&format!("{variables} hindsight record -o r {options} env")).stdout;
    assert!(printed.contains("A_TOKENS=shown") && !printed.contains("hidden-"), "{printed}");

    let recording = hindsight_replay_log::Recording::open(&home.path("r")).unwrap();
    let effects = recording.events().unwrap().flat_map(|event| event.unwrap().effects);
    let written: String = effects
        .filter_map(|effect| match effect {
            hindsight_replay_log::Effect::Write { bytes, .. } => Some(bytes),
            _ => None,
        })
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .collect();
    assert!(written.contains("A_TOKENS=shown") && !written.contains("hidden-"));
    home.sh("hindsight record --unset-env '[' true").expect_code(125);
}

/// Records with ever longer limits, until the program has got as far as `words` show.
#[track_caller]
fn time_out(home: &Home, options: &str, words: &[&str]) {
    for seconds in [0.5, 2.0, 8.0, 32.0] {
        let line =
            format!("rm -rf r; hindsight record -o r --keep failed --timeout {seconds} {options}");
        let outcome = home.sh(&line);
        expect_words(&outcome.expect_code(124).stderr, &["timed out", "kept"]);
        assert_eq!(home.ok("hindsight info --json r").json()["complete"], true);
        home.ok("hindsight replay r");
        if words.iter().all(|word| outcome.stderr.contains(word)) {
            return;
        }
        assert!(seconds < 32.0, "not all of {words:?} in {outcome}");
    }
}

#[test]
fn a_timeout_shows_every_thread_and_ends_every_process() {
    let home = Home::new();
    home.build("ci/stuck.c");
    let stacks = ["spin_for_ever at", "lock_twice at", "sleep_for_ever at", "stuck.c:"];
    let states = [", running", "blocked in futex", "blocked in pause"];
    for platform in platforms() {
        time_out(
            &home,
            &format!("--platform {platform} ./stuck"),
            &[&stacks[..], &states].concat(),
        );
    }
}

#[test]
fn a_timeout_ends_a_stopped_program_and_one_that_left_a_daemon() {
    let home = Home::new();
    time_out(&home, "sh -c 'kill -STOP $$'", &[", stopped"]);
    time_out(&home, "sh -c 'sleep 1000 &'", &["\"sleep\""]);
}

#[test]
fn a_timeout_that_is_not_reached_changes_nothing() {
    let home = Home::new();
    home.sh("hindsight record --timeout 1000years sh -c 'exit 3'").expect_code(3);
    for bad in ["0", "-1", "soon"] {
        home.sh(&format!("hindsight record --timeout={bad} true")).expect_code(125);
    }
}
