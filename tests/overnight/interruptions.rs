//! Signals, `--resume` and the progress bar.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::Signal;

use super::*;
use crate::harness::{Child, HINDSIGHT, Program, run, scratch};

/// Fails, prints more than a pipe holds, and fails again. Until its output is read, its replay cannot end.
fn talkative() -> Recording {
    let shop = guest(SHOP);
    let script = r#""$0" 30 1 break; seq 100000; "$0" 60 1 break"#;
    Program::new("sh").args(["-c", script]).arg(shop.path()).record(platform())
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn an_interrupted_replay_resumes_to_the_same_report() {
    let (recording, home) = (talkative(), scratch());
    let (whole, report) = (replay(&recording, "--keep-going"), home.path().join("report.json"));
    for (signal, jobs) in [(Signal::INT, "1"), (Signal::TERM, "2"), (Signal::KILL, "1")] {
        let command = || {
            let mut command = recording.command("replay");
            command.args(["--platform", platform(), "--keep-going", "--resume", "--jobs", jobs]);
            command.arg("--report").arg(&report);
            command
        };
        let (mut reader, writer) = std::io::pipe().unwrap();
        let errors = tempfile::tempfile().unwrap();
        let mut child = Child::start_uncaptured(command().stdout(writer).stderr(errors));
        child.wait_until(|_| read_json(&report)["unfinished"].is_object());
        child.signal(signal);
        let mut printed = String::new();
        reader.read_to_string(&mut printed).unwrap();
        assert_eq!(child.wait().status.signal(), Some(signal.as_raw()));
        let so_far = read_json(&report);
        assert!(so_far["unfinished"].is_object(), "{so_far}");

        let refused = run(command().arg("--assert-limit=99999"));
        says(refused.expect_code(2), &["cannot resume", "--assert-limit"]);
        let resumed = run(&mut command());
        says(resumed.expect_code(1), &["resuming at"]);
        assert_eq!(read_json(&report), whole.report);
        assert!(signal == Signal::KILL || printed + &resumed.stdout == whole.outcome.stdout);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_terminal_gets_a_bar_and_a_replay_with_no_report_resumes_too() {
    let (recording, cache) = (shop("3000 1000000"), scratch());
    let replay =
        format!("echo $$; exec '{HINDSIGHT}' replay '{}' --resume", recording.path().display());
    for words in ["nothing to resume", "resuming at"] {
        let mut command = Command::new("script");
        command.args(["--quiet", "--command", &replay, "/dev/null"]).env("TERM", "xterm");
        command.env("XDG_CACHE_HOME", cache.path()).env("HINDSIGHT_PLATFORM", platform());
        let mut child = Child::start(&mut command, b"");
        child.wait_until(|child| child.stdout().contains(" left; "));
        let pid = child.stdout().lines().next().unwrap().trim().parse().unwrap();
        let pid = rustix::process::Pid::from_raw(pid).unwrap();
        rustix::process::kill_process(pid, Signal::TERM).unwrap();
        let outcome = child.wait();
        let (before, _) = outcome.stdout.split_once("hindsight: replay interrupted at").unwrap();
        let (_, after_bar) = before.rsplit_once(" left; ").unwrap();
        assert!(before.contains(words) && before.contains("\r["), "{outcome}");
        assert!(after_bar.contains("\r\x1b[K"), "the bar is cleared: {outcome}");
    }
}

#[test]
fn no_old_pass_survives_and_no_evidence_is_overwritten() {
    let (recording, home) = (shop("30 1"), scratch());
    let file = |name: &str| home.path().join(name);
    let shard = |recording: &Path| {
        let mut command = crate::harness::hindsight();
        command.arg("replay").arg(recording).args(["--shard", "1/1", "--resume", "--report"]);
        run(command.arg(file("shard.json")))
    };
    shard(recording.path()).expect_code(0);
    let merged = run(crate::harness::hindsight()
        .args(["merge", "--junit"])
        .args([file("shard.json"), file("other.json")]));
    says(merged.expect_code(2), &["would overwrite"]);
    assert_eq!(read_json(&file("shard.json"))["result"], "passed");
    shard(&file("absent")).expect_code(2);
    assert!(!file("shard.json").exists());

    run(recording.command("pack").arg("-o").arg(file("pack"))).expect_code(0);
    says(
        run(recording.command("replay").arg("--junit").arg(file("pack"))).expect_code(2),
        &["holds a recording"],
    );
    run(crate::harness::hindsight().arg("verify").arg(file("pack"))).expect_code(0);

    let script = r#"echo earlier >log; "$0" replay "$1" --report /dev/stdout >>log; cat log"#;
    let logged = run(Command::new("sh")
        .args(["-c", script, HINDSIGHT])
        .arg(recording.path())
        .current_dir(home.path()));
    assert!(logged.stdout.starts_with("earlier\n") && logged.stdout.ends_with("}\n"), "{logged}");
}
