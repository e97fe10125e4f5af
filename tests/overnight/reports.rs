//! What one job reports.

use std::process::Command;

use serde_json::json;

use super::*;
use crate::harness::{Build, run, scratch};

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn failures_are_grouped_by_their_place_in_the_source() {
    let recording = shop("120 10 break");
    let Replayed { outcome, report } = replay(&recording, "--keep-going");
    assert_eq!(outcome.expect_code(1).stdout, recording.outcome.stdout);
    assert_eq!(report["digest"], recording.info()["digest"]);
    assert_eq!(
        report["assertions"],
        json!({ "evaluated": 7 * 120 + 7, "failed": 17, "skipped": 0 })
    );
    let failures = report["failures"].as_array().unwrap().iter();
    let failures =
        failures.map(|it| json!([it["line"], it["count"], it["blame"][0]["backtrace"][0]["line"]]));
    let expected = json!([
        [line("site: stock"), 16, line("writes: stock")],
        [line("site: till"), 1, line("writes: till")],
    ]);
    assert_eq!(failures.collect::<Value>(), expected);
    let source = format!("{} |     VASSERT_MSG(stock", line("site: stock"));
    says(&outcome, &[&source, "^^ stock is -50", "/* writes: till */", "failed 16 times"]);

    // A debugger counts the copies of an inlined assertion as one too, with or without notes.
    let command = outcome.stderr.lines().last().unwrap();
    assert!(command.ends_with("--at failure:2"), "{outcome}");
    for _ in 0..2 {
        let gdb = run(Command::new("bash").args(["-c", &format!("{command} -- -nx -batch")]));
        says(gdb.expect_code(0), &[report["failures"][1]["moment"].as_str().unwrap()]);
        std::fs::remove_dir_all(recording.path().join("checkpoints")).unwrap();
    }
}

#[test]
fn every_site_is_listed_with_its_count_and_cost() {
    let Replayed { outcome, report } = replay(&shop("40 1000"), "");
    let sites = report["sites"].as_array().unwrap();
    let site = |comment| sites.iter().find(|site| site["line"] == line(comment)).unwrap();
    let counts = ["site: stock", "site: audit", "site: unreached"].map(|it| &site(it)["evaluated"]);
    assert_eq!(json!([sites.len(), counts]), json!([8, [80, 40, 0]]));
    assert!(site("site: audit")["ticks"].as_u64().unwrap() >= 40 * 1000);
    let held = [("a quarter", 10), ("round 200", 0), ("the last round", 1)];
    let held = held.map(|(name, held)| json!({ "name": name, "held": held }));
    assert_eq!(report["sometimes"], json!(held));
    says(outcome.expect_code(0), &["never reached\n", "!\"reached\"", "never held\n    round 200"]);
}

#[test]
fn the_sites_of_a_library_that_is_never_called_are_listed() {
    let library = Build::new(SHOP).flags(["-shared", "-fPIC"]).finish();
    let recording = crate::harness::Program::new("env");
    let preload = format!("LD_PRELOAD={}", library.path().display());
    let recording = recording.args([&preload, "true"]).record(platform());
    let Replayed { outcome, report } = replay(&recording, "--strict");
    assert_eq!(report["sites"].as_array().unwrap().len(), 8);
    says(outcome.expect_code(1), &["no assertion ran", "\"a quarter\" never held"]);
}

#[test]
fn strict_wants_every_sometimes_and_a_whole_recording() {
    let Replayed { outcome, report } = replay(&shop("20 1"), "--strict");
    outcome.expect_code(1);
    assert_eq!(report["result"], "failed");
    assert_eq!(report["strict"], json!(["VASSERT_SOMETIMES \"round 200\" never held"]));
    replay(&shop("200 1"), "--strict").outcome.expect_code(0);

    let endless = guest(SHOP).args(["1000000000", "1"]).record_while(platform(), |child| {
        child.wait_until(|child| child.stdout().contains(" 200\n"));
        child.signal(rustix::process::Signal::KILL);
    });
    replay(&endless, "").outcome.expect_code(5);
    says(replay(&endless, "--strict").outcome.expect_code(1), &["--strict: the recording is inc"]);
}

#[test]
fn junit_has_a_case_for_each_site_and_keeps_text_as_text() {
    let (recording, home) = (shop("60 1 break"), scratch());
    let path = home.path().join("junit.xml");
    replay(&recording, &format!("--keep-going --junit {}", path.display())).outcome.expect_code(1);
    let xml = std::fs::read_to_string(path).unwrap();
    let counts = ["<testcase ", "<failure ", "<skipped ", "\x1b"].map(|it| xml.matches(it).count());
    assert_eq!(counts, [9, 2, 2, 0], "{xml}");
    assert!(xml.contains(r"stock is -30 &lt;&amp;&gt; \x1b"), "{xml}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn spans_that_meet_add_up_to_the_whole() {
    let recording = shop("120 1 break");
    let span = |options: &str| replay(&recording, &format!("--keep-going --timestamps {options}"));
    let whole = span("");
    let failure = |field: &str| whole.report["failures"][1][field].as_str().unwrap();
    for middle in [failure("moment").to_owned(), format!("time:{}", failure("time"))] {
        let parts = [span(&format!("--to {middle}")), span(&format!("--from {middle}"))];
        let counts =
            parts.each_ref().map(|it| it.report["assertions"]["evaluated"].as_u64().unwrap());
        assert!(!counts.contains(&0));
        assert_eq!(counts[0] + counts[1], whole.report["assertions"]["evaluated"]);
        assert_eq!(parts[1].report["digest"], whole.report["digest"]);
    }
    assert_eq!(span("--from failure:2 --to failure:2").report["assertions"]["evaluated"], 1);
    for (options, cause) in [
        ("--from=99999999", "no moment"),
        ("--from=end", "before --to"),
        ("--to=failure:99", "no failure 99"),
    ] {
        says(run(recording.command("replay").arg(options)).expect_code(2), &[cause]);
    }
}

#[test]
fn each_line_bears_its_recorded_time_and_from_starts_with_it() {
    let script = "printf a; sleep 0.01; echo b; sleep 0.01; echo c";
    let recording = crate::harness::Program::new("sh").args(["-c", script]).record(platform());
    let stdout = replay(&recording, "--timestamps").outcome.stdout;
    let lines: Vec<_> = stdout.lines().map(|line| line[1..].split_once("] ").unwrap()).collect();
    let [(first, "ab"), (second, "c")] = lines[..] else { panic!("{stdout}") };
    assert!(recording.info()["started"].as_str().unwrap() <= first && first < second, "{stdout}");
    assert_eq!(replay(&recording, &format!("--from time:{second}")).outcome.stdout, "c\n");
}

#[test]
fn sites_with_one_name_are_one_sometimes_with_every_compiler() {
    for (compiler, language) in [("gcc", "-std=c99"), ("g++", "-std=c++11"), ("clang", "-std=c11")]
    {
        let flags = [language, "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror"];
        let build = || Build::new("overnight/macros.c").compiler(compiler).flags(flags);
        build().flags(["-DVASSERT_ALWAYS_EXECUTE"]).finish().native().expect_code(0);
        let Replayed { outcome, report } = replay(&build().finish().record(platform()), "--strict");
        outcome.expect_code(0);
        assert_eq!(report["sometimes"], json!([{ "name": "100% {odd}", "held": 3 }]));
    }
}
