//! Findings are failures like any other.

use std::process::Command;

use rustix::process::Signal;

use super::*;
use crate::harness::{Child, Program, hindsight, run, scratch};

fn mixed() -> Program {
    Build::new("detect/mixed.c").flags(["-O0", "-w"]).finish()
}

fn read_json(path: &std::path::Path) -> Value {
    std::fs::read(path).ok().and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
}

/// The innermost line of the example in a scene's backtrace.
fn line(scene: &Value) -> &Value {
    let is_own = |frame: &&Value| frame["file"].as_str().is_some_and(|it| it.ends_with("tags.c"));
    &scene["backtrace"].as_array().unwrap().iter().find(is_own).unwrap()["line"]
}

#[test]
fn each_finding_has_its_places_in_json_and_junit() {
    let (recording, directory) = (tags(), scratch());
    let plain = replay(&recording, "");
    says(plain.outcome.expect_code(0), &["no assertion ran", "--detect all"]);

    let junit = directory.path().join("junit.xml");
    let all = replay(&recording, &format!("--detect all --keep-going --junit {}", junit.display()));
    says(
        all.outcome.expect_code(1),
        &["by strcpy, which ends 1 byte after a block of 6 bytes", "4 findings"],
    );
    assert_eq!(all.outcome.stdout, recording.outcome.stdout);
    assert_eq!(kinds(&all.report), ["heap-overflow", "data-race", "use-after-free", "leak"]);
    let places = |failure: &Value| {
        let related = failure["related"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!(" {} {}", it["role"], line(it)));
        format!("{}{}", failure["line"], related.collect::<String>())
    };
    let expected = [
        r#"16 "allocated" 15"#,
        r#"21 "other-access" 21"#,
        r#"32 "freed" 31 "allocated" 14"#,
        "15",
    ];
    assert_eq!(failures(&all.report).iter().map(places).collect::<Vec<_>>(), expected);
    let race = &all.report["failures"][1];
    assert_ne!(race["tid"], race["related"][0]["tid"]);
    assert_eq!(std::fs::read_to_string(junit).unwrap().matches("<failure ").count(), 4);

    let first = replay(&recording, "--detect all");
    says(first.outcome.expect_code(1), &["--keep-going would look for more"]);
    assert_eq!(failures(&first.report), &failures(&all.report)[..1]);
    assert_eq!(
        kinds(&replay(&recording, "--detect leaks,races --keep-going").report),
        ["data-race", "leak"]
    );
    let later = format!("--detect heap --from {}", race["moment"].as_str().unwrap());
    assert_eq!(kinds(&replay(&recording, &later).report), ["use-after-free"]);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn gdb_opens_at_the_failure_that_the_report_numbers() {
    let recording = mixed().arg("overflow").record(platform());
    let report = replay(&recording, "--detect all --keep-going").report;
    assert_eq!(kinds(&report), ["heap-overflow", "false", "use-after-free", "leak"]);
    let debug = |place: &str| {
        let mut command = recording.command("debug");
        run(command.args([
            "--detect", "all", "--at", place, "--", "-nx", "-batch", "-ex", "when", "-ex", "bt",
        ]))
    };
    for (number, failure) in (1..).zip(failures(&report)) {
        let outcome = debug(&format!("failure:{number}"));
        let shown = format!("{}{}", outcome.expect_code(0).stdout, outcome.stderr);
        assert!(outcome.stdout.contains(&format!("mixed.c:{}", failure["line"])), "{outcome}");
        assert!(
            shown
                .contains(&format!("hindsight: at moment {}", failure["moment"].as_str().unwrap())),
            "{outcome}"
        );
    }
    says(debug("blame").expect_code(2), &["only a false assertion has blame"]);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn jobs_and_shards_give_the_report_of_one_job() {
    let directory = scratch();
    let (early, late) = (mixed().arg("overflow").record(platform()), mixed().record(platform()));
    let cases: [(_, _, &[&str]); 3] = [
        (&early, "--keep-going", &["heap-overflow", "false", "use-after-free", "leak"]),
        (&early, "", &["heap-overflow", "false"]),
        (&late, "", &["false"]),
    ];
    for (recording, option, expected) in cases {
        let options = format!("--detect all {option}");
        let whole = replay(recording, &options).report;
        assert_eq!(kinds(&whole), expected);
        assert_eq!(replay(recording, &format!("{options} --jobs 2")).report, whole);
        let mut merge = hindsight();
        merge.arg("merge");
        for index in 1..=3 {
            let (shard, path) = (
                replay(recording, &format!("{options} --shard {index}/3")),
                directory.path().join(index.to_string()),
            );
            std::fs::write(&path, shard.report.to_string()).unwrap();
            merge.arg(path);
        }
        assert_eq!(run(&mut merge).expect_code(1).json(), whole);
    }
}

#[test]
fn detectors_change_nothing_else_in_a_replay_whatever_comes_late() {
    let program = Build::new("detect/late.c").flags(["-O0", "-w"]).finish();
    for (ending, expected) in
        [("nothing", &[][..]), ("assertion", &["false"]), ("overflow", &["heap-overflow"])]
    {
        let recording = program.clone().arg(ending).record(platform());
        let [detected, plain] =
            ["--detect heap", ""].map(|it| replay(&recording, &format!("--timestamps {it}")));
        assert_eq!(kinds(&detected.report), expected);
        assert_eq!(detected.outcome.stdout, plain.outcome.stdout);
        for field in ["digest", "exit_status", "assertions", "sites"] {
            assert_eq!(detected.report[field], plain.report[field], "{field} of {ending}");
        }
    }
}

#[test]
fn a_replay_that_is_interrupted_among_the_detectors_resumes_to_the_same_report() {
    let program = Build::new("detect/corners.c").flags(["-w"]).finish();
    let (recording, directory) = (program.args(["all", "bug"]).record(platform()), scratch());
    let path = directory.path().join("report.json");
    let command = |detectors: &str| -> Command {
        let mut command = recording.command("replay");
        command
            .args([
                "--platform",
                platform(),
                "--keep-going",
                "--resume",
                "--detect",
                detectors,
                "--report",
            ])
            .arg(&path);
        command
    };
    let mut child = Child::start(&mut command("all"), b"");
    // The report is saved once the assertions are done.
    child.wait_until(|_| read_json(&path)["exit_status"] == 0);
    child.signal(Signal::KILL);
    child.wait();
    if read_json(&path)["unfinished"].is_object() {
        says(run(&mut command("heap")).expect_code(2), &["cannot resume", "--detect"]);
    }
    run(&mut command("all")).expect_code(1);
    assert_eq!(read_json(&path), replay(&recording, "--detect all --keep-going").report);
}
