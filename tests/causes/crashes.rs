//! Each crash is reported once, at its original fault.

use super::*;

fn summary(report: &Value, name: &str) -> Vec<(String, Option<u64>, Option<u64>)> {
    let of = |it: &Value| {
        (it["kind"].as_str().unwrap().to_owned(), it["signal"].as_u64(), line_in(it, name))
    };
    list(&report["crashes"]).iter().map(of).collect()
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn signals_and_exceptions_in_children_are_reported_and_nothing_else_is() {
    let name = "endings.cpp";
    let cases = [
        "plain",
        "recover",
        "exit-in-handler",
        "terminated",
        "abort-in-handler",
        "quote",
        "assert",
        "throw",
    ];
    let (recording, directory) = (record_cases(&build(name, "0").1, &cases), scratch());
    let junit = directory.path().join("junit.xml");
    let Replayed { outcome, report } =
        recording.replay(platform(), &["--junit", junit.to_str().unwrap()]);
    let crash =
        |kind: &str, signal, marker| (kind.to_owned(), Some(signal), Some(line_of(name, marker)));
    let fault = crash("signal", 11, "the fault");
    let expected = [
        fault.clone(),
        fault.clone(),
        fault,
        crash("signal", 6, "the assert"),
        crash("exception", 6, "the throw"),
    ];
    assert_eq!(summary(&report, name), expected, "{outcome}");
    has(
        &outcome.expect_code(0).stderr,
        &[
            "SIGSEGV at the address 0x0",
            "Assertion `how != \"assert\"'",
            "<b>thrown</b>",
            "5 crashes",
        ],
    );
    let junit = std::fs::read_to_string(junit).unwrap();
    assert_eq!(junit.matches("<error ").count(), 5, "{junit}");
    has(&junit, &["&lt;b&gt;thrown"]);

    let moment = report["crashes"][2]["moment"].as_str().unwrap();
    has(&outcome.stderr, &[&format!("--at {moment}")]);
    for place in [moment, "crash:3"] {
        has(
            &gdb(&recording, place, &["bt 1", "when"]),
            &["#0  ", "fault () at", &format!("in process {}", report["crashes"][2]["pid"])],
        );
    }
    has(
        &run(recording.command("debug").args(["--at", "crash:6"])).expect_code(2).stderr,
        &["the last is 5"],
    );

    let shards = ["1/2", "2/2"].map(|shard| {
        let path = directory.path().join(&shard[..1]);
        run(recording.command("replay").args(["--shard", shard, "--report"]).arg(&path))
            .expect_code(0);
        path
    });
    assert_eq!(
        run(crate::harness::hindsight().arg("merge").args(shards)).json()["crashes"],
        report["crashes"]
    );
}

#[test]
fn each_panic_is_reported() {
    let (_directory, program) = build("panics.rs", "0");
    let Replayed { outcome, report } = record_cases(&program, &[""]).replay(platform(), &["-j2"]);
    let panic = |marker| ("panic".to_owned(), None, Some(line_of("panics.rs", marker)));
    assert_eq!(
        summary(&report, "panics.rs"),
        [panic("in a thread"), panic("in main")],
        "{outcome}"
    );
    has(
        &outcome.expect_code(0).stderr,
        &["= no value", "= the worker is gone", "frames of the runtime"],
    );
}

#[test]
fn a_python_exception_is_a_crash_only_if_it_is_uncaught() {
    let shown = "import traceback\ntry: 1/0\nexcept Exception: traceback.print_exc()";
    let script = r#"/usr/bin/python3 -Sc "$0"; /usr/bin/python3 -Sc '{}["absent"]'"#;
    let report = Program::new("sh")
        .args(["-c", script, shown])
        .record("process")
        .replay(platform(), &[])
        .report;
    let [crash] = list(&report["crashes"]) else { panic!("{report}") };
    has(crash["message"].as_str().unwrap(), &["KeyError: 'absent'"]);
}

#[test]
fn a_sanitizers_report_is_a_crash_at_the_access() {
    let program = Build::new("causes/planted.c")
        .flags(["-std=gnu17", "-w", "-O0", "-fsanitize=address"])
        .finish();
    let Replayed { outcome, report } =
        program.arg("freed_link").record("process").replay(platform(), &[]);
    let access = line_of("planted.c", "count += node->value;");
    assert_eq!(
        summary(&report, "planted.c"),
        [("sanitizer".to_owned(), None, Some(access))],
        "{outcome}"
    );
}
