//! `hindsight replay` and `hindsight debug`.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use super::{
    asserting, exiting_with, expect_refusal, expect_words, platform, run_into_closed_pipe,
    run_into_full_device,
};
use crate::harness::{Child, HINDSIGHT, Replayed, checkout, hindsight, run, scratch};

fn line_of_the_false_assertion() -> usize {
    let source = fs::read_to_string(checkout("tests/guests/cli/asserting.c")).unwrap();
    source.lines().position(|line| line.contains("the false one")).unwrap() + 1
}

#[test]
fn a_pass_is_reported_in_full() {
    let recording = asserting("none");
    let Replayed { outcome, mut report } = recording.replay(platform(), &[]);
    assert_eq!(outcome.expect_code(0).stdout, "before\nafter\n");
    assert!(report.as_object_mut().unwrap().remove("sites").unwrap().is_array());
    let expected = json!({
        "result": "passed",
        "platform": platform(),
        "digest": recording.info()["digest"],
        "complete": true,
        "exit_status": 0,
        "signal": null,
        "assertions": { "evaluated": 3, "failed": 0, "skipped": 0 },
        "sometimes": [],
        "failures": [],
        "crashes": [],
    });
    assert_eq!(report, expected);
}

#[test]
fn it_stops_at_the_first_failure_and_reports_it() {
    let recording = asserting("false");
    let Replayed { outcome, report } = recording.replay(platform(), &[]);
    assert_eq!(outcome.expect_code(1).stdout, "before\n");
    assert_eq!(json!([report["result"], report["complete"]]), json!(["failed", true]));
    assert_eq!(report["assertions"], json!({ "evaluated": 4, "failed": 1, "skipped": 0 }));

    let [failure] = report["failures"].as_array().unwrap().as_slice() else { panic!("{report}") };
    let (file, line) = (checkout("tests/guests/cli/asserting.c"), line_of_the_false_assertion());
    let expected = json!({
        "kind": "false", "count": 1, "file": file, "line": line, "expression": "balance < 0",
        "message": "balance is 5 \x1b[2J\"", "tid": failure["pid"].as_u64().unwrap(), "blame": [],
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&failure[key], value, "{key}");
    }
    let frames = &failure["backtrace"];
    let found = json!([frames[0]["function"], frames[0]["line"], frames[1]["function"]]);
    assert_eq!(found, json!(["audit", line, "main"]));
    assert!(failure["time"].as_str() >= recording.info()["started"].as_str());

    let place = format!("asserting.c:{line}");
    let moment = failure["moment"].as_str().unwrap();
    let thread = failure["tid"].to_string();
    let message = r"balance is 5 \x1b[2J";
    let words = ["assertion failed: balance < 0", message, &place, moment, &thread, "main at"];
    expect_words(&outcome.stderr, &words);
    assert!(!outcome.stderr.contains('\x1b'), "{outcome}");
}

#[test]
fn the_last_line_of_a_failure_opens_gdb_there() {
    let (recording, home) = (asserting("endless"), scratch());
    fs::rename(recording.path(), home.path().join("it's here")).unwrap();
    let outcome =
        run(hindsight().args(["replay", "it's here", "--assert-limit=9999"]).current_dir(&home));
    let command = outcome.expect_code(1).stderr.lines().last().unwrap();
    expect_words(command, &["--assert-limit 9999"]);
    let script = format!("{command} -- -nx -batch -ex backtrace");
    let gdb = run(Command::new("bash").args(["-c", &script]).current_dir(&home));
    expect_words(&gdb.expect_code(0).stdout, &["audit (", "main ("]);
}

#[test]
fn each_kind_of_failure_has_its_name() {
    for (mode, kind, words) in [
        ("crash", "assertion-crashed", "assertion crashed"),
        ("endless", "assertion-timeout", "assertion timed out"),
    ] {
        let replayed = asserting(mode).replay(platform(), &["--assert-limit", "10000"]);
        expect_words(&replayed.outcome.expect_code(1).stderr, &[words]);
        assert_eq!(replayed.report["failures"][0]["kind"], kind);
    }
}

#[test]
fn no_asserts_evaluates_nothing() {
    let Replayed { outcome, report } = asserting("false").replay(platform(), &["--no-asserts"]);
    assert_eq!(outcome.expect_code(0).stdout, "before\nafter\n");
    assert_eq!(report["assertions"]["evaluated"], 0);
}

#[test]
fn a_log_is_escaped_and_labelled_line_by_line() {
    let outcome = asserting("log").replay(platform(), &[]).outcome;
    let lines: Vec<_> = outcome.stderr.lines().filter_map(|line| line.split_once("] ")).collect();
    assert!(matches!(lines[..], [(a, r"first \x1b[2J"), (b, "second")] if a == b), "{outcome}");
}

#[test]
fn the_status_is_1_after_gdb_ends_or_is_missing() {
    let recording = asserting("false");
    let mut command = recording.command("replay");
    let outcome = Child::start(command.arg("--on-failure=gdb"), b"print 6*7\n").wait();
    expect_words(&outcome.expect_code(1).stdout, &["= 42"]);
    let outcome = run(command.env("PATH", "/nonexistent"));
    expect_words(outcome.expect_code(1).stderr.lines().last().unwrap(), &["hindsight: ", "gdb"]);
}

#[test]
fn gdb_is_the_default_on_a_terminal() {
    let recording = asserting("false");
    let replay = format!("'{HINDSIGHT}' replay '{}'", recording.path().display());
    let mut command = Command::new("script");
    command.args(["--quiet", "--return", "--command", &replay, "/dev/null"]).env("TERM", "dumb");
    let outcome = Child::start(&mut command, b"print 6*7\nkill\ny\nquit\n").wait();
    expect_words(&outcome.expect_code(1).stdout, &["assertion failed", "= 42"]);
}

#[test]
fn a_debugger_can_be_awaited_on_loopback() {
    let recording = asserting("false");
    for (verb, options, code) in
        [("replay", &["--on-failure=wait"][..], 1), ("debug", &["--at=failure", "--listen=0"], 0)]
    {
        let mut child = Child::start(recording.command(verb).args(options), b"");
        child.wait_until(|child| child.stderr().contains("waiting for a debugger on 127.0.0.1:"));
        let stderr = child.stderr();
        let connect = stderr.lines().find(|line| line.contains("target remote")).unwrap();
        let script = format!("{connect} -batch -ex backtrace");
        let gdb = run(Command::new("bash").args(["-c", &script]));
        expect_words(&gdb.expect_code(0).stdout, &["audit (", "main ("]);
        child.wait().expect_code(code);
    }
}

#[test]
fn debug_says_why_it_cannot_start() {
    let recording = asserting("none");
    let outcome = run(recording.command("debug").arg("--at=failure"));
    expect_words(&outcome.expect_code(2).stderr, &["no assertion fails"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    expect_refusal(&run(recording.command("debug").args(["--listen", &address])), 2, &[&address]);
}

#[test]
fn a_report_that_cannot_be_written_is_found_before_the_replay() {
    let recording = exiting_with("0").record(platform());
    for report in ["missing/report.json", "recording/log"] {
        expect_refusal(&run(recording.command("replay").args(["--report", report])), 2, &[report]);
    }
    run(recording.command("replay").args(["--report", "/dev/full"])).expect_code(2);
    recording.check_replays();
}

#[test]
fn what_is_no_recording_is_2_and_leaves_no_old_report() {
    let home = scratch();
    fs::write(home.path().join("file"), "text").unwrap();
    for path in ["missing", "file", "."] {
        for verb in ["replay", "debug", "info", "dump"] {
            expect_refusal(&run(hindsight().args([verb, path]).current_dir(&home)), 2, &[path]);
        }
        let report = home.path().join("report.json");
        fs::write(&report, "old").unwrap();
        run(hindsight().args(["replay", path, "--report"]).arg(&report).current_dir(&home));
        assert!(!report.exists());
    }
}

#[test]
fn a_closed_output_keeps_the_verdict_and_a_full_one_is_an_error() {
    let (passing, failing) = (asserting("none"), asserting("false"));
    run_into_closed_pipe(&mut failing.command("replay")).expect_code(1);
    run_into_full_device(&mut failing.command("replay")).expect_code(1);
    for verb in ["replay", "info", "dump"] {
        run_into_closed_pipe(&mut passing.command(verb)).expect_code(0);
        run_into_full_device(&mut passing.command(verb)).expect_code(2);
    }
    run_into_closed_pipe(hindsight().arg("doctor")).expect_code(0);
    run_into_closed_pipe(hindsight().arg("--help")).expect_code(0);
}

#[test]
fn a_recording_replays_after_its_program_is_deleted() {
    for platform in crate::harness::platforms() {
        let program = exiting_with("0");
        let recording = program.record(platform);
        fs::remove_file(program.path()).unwrap();
        assert_eq!(recording.check_replays()[0].outcome.stdout, "out\n");
    }
}
