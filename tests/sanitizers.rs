//! Programs built with the sanitizers find their mistakes under `record`, and replay.

use crate::harness::{Build, platforms, variants};

/// Checks a clean run, and that each case gets its report.
fn check(sanitizer: &str, cases: &[(&str, &str)]) {
    let flags = [&format!("-fsanitize={sanitizer}"), "-fno-sanitize-recover"];
    // Symbolising a report takes longer than all the rest.
    let program = ["ASAN_OPTIONS", "TSAN_OPTIONS"]
        .into_iter()
        .fold(Build::new("runtimes/mistakes.c").flags(flags).finish(), |program, options| {
            program.env(options, "symbolize=0")
        });
    for variant in variants() {
        let recording = program.clone().arg("none").record_as(variant);
        assert_eq!(recording.outcome.expect_code(0).stderr, "");
        recording.check_replays();
    }
    for (case, report) in cases {
        let recording = program.clone().arg(case).record(platforms().last().unwrap());
        let recorded = &recording.outcome;
        assert!(!recorded.status.success() && recorded.stderr.contains(report), "{recorded}");
        for replayed in recording.check_replays() {
            assert!(replayed.outcome.stderr.contains(&recorded.stderr), "{}", replayed.outcome);
        }
    }
}

#[test]
fn address_sanitizer_finds_bad_accesses_and_leaks() {
    check(
        "address",
        &[("use_after_free", "heap-use-after-free"), ("leak", "detected memory leaks")],
    );
}

#[test]
fn undefined_behaviour_sanitizer_finds_an_overflow() {
    check("undefined", &[("overflow", "signed integer overflow")]);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn thread_sanitizer_finds_a_race() {
    check("thread", &[("race", "data race")]);
}
