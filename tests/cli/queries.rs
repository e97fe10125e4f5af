//! `info`, `dump`, `doctor` and `cflags`.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::{expect_refusal, expect_words, platform};
use crate::harness::{Program, checkout, guest, hindsight, platforms, run, scratch};

#[test]
fn info_sums_up_a_recording() {
    let program = guest("cli/calls.c");
    // The exec adds neither a process nor a thread.
    let recording = Program::new("env").arg(program.path()).arg("a \x1b").record(platform());
    let info = recording.info();
    let size = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().metadata().unwrap().len();
    let expected = json!({
        "format": 2, "command": ["env", program.path(), "a \x1b"], "platform": platform(),
        "complete": true, "exit_status": 3, "signal": null, "processes": 1, "threads": 2,
        "log_bytes": recording.path().join("log").metadata().unwrap().len(),
        "file_bytes": fs::read_dir(recording.path().join("files")).unwrap().map(size).sum::<u64>(),
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(info.get(key), Some(value), "{key}");
    }
    assert!(info["ticks"].as_u64() > Some(1000), "{info}");
    let dump = run(&mut recording.command("dump")).stdout;
    // A moment has the number of the event before, counted from 0.
    let last_event = dump.lines().last().and_then(|line| line.split(':').next()?.parse().ok());
    assert_eq!(info["events"].as_u64(), last_event.map(|number: u64| number + 2));

    let text = run(&mut recording.command("info"));
    let words = [r"$'a \x1b'", "exited with status 3", info["digest"].as_str().unwrap()];
    expect_words(&text.expect_code(0).stdout, &words);
}

#[test]
fn dump_reads_like_strace_and_needs_only_the_log() {
    let recording = guest("cli/calls.c").record(platform());
    fs::remove_dir_all(recording.path().join("files")).unwrap();
    let dump = run(&mut recording.command("dump"));
    let mut lines = dump.expect_code(0).stdout.lines();
    for (middle, end) in [
        ("+++ started ", "calls +++"),
        ("--- cpuid", " ---"),
        (r#" openat(-100, "/missing\n\"\x1b", "#, ") = -1 ENOENT"),
        (" read(0, 0x", ", 1) = 0"),
        (" write(1, 0x", ", 1) = 1"),
        (" pause(", " <unfinished ...>"),
        (" <... pause resumed>", ") = -1 EINTR"),
        (" --- SIGALRM", " ---"),
        (" exit_group(3", ") = ?"),
        (" +++ exited with 3", " +++"),
    ] {
        let found = lines.any(|line| line.contains(middle) && line.ends_with(end));
        assert!(found, "no {middle}…{end} in its place in {dump}");
    }
}

#[test]
fn dump_shows_effects_when_asked_and_cuts_long_ones_off() {
    let recording = guest("cli/calls.c").record(platform());
    let plain = run(&mut recording.command("dump"));
    let full = run(recording.command("dump").arg("--effects"));
    let (effects, events): (Vec<_>, Vec<_>) =
        full.expect_code(0).stdout.lines().partition(|line| line.starts_with(' '));
    assert_eq!(events, Vec::from_iter(plain.stdout.lines()));
    let has = |start, end| effects.iter().any(|it| it.starts_with(start) && it.ends_with(end));
    assert!(has("    EndProcess {", "status: Exited(3) }"), "{full}");
    assert!(has("    Write {", "..."), "{full}");
}

#[test]
fn doctor_tries_each_platform() {
    let outcome = run(hindsight().arg("doctor"));
    outcome.expect_code(0);
    for platform in platforms() {
        let line = outcome.stdout.lines().find(|line| line.starts_with(platform));
        assert!(line.is_some_and(|line| line.contains("works")), "{outcome}");
    }
    expect_words(&outcome.stdout, &["GNU gdb", "sse2"]);
    let without_gdb = run(hindsight().arg("doctor").env("PATH", "/nonexistent"));
    expect_words(&without_gdb.expect_code(0).stdout, &["`hindsight debug` needs it"]);
}

#[test]
fn cflags_installs_the_header_and_keeps_it_current() {
    let data = scratch();
    let cflags = || run(hindsight().arg("cflags").env("XDG_DATA_HOME", data.path()));
    let include = data.path().join("hindsight/include");
    let flag = cflags().expect_code(0).stdout.trim_end().to_owned();
    assert_eq!(flag, format!("-I{}", include.display()));
    let source = checkout("tests/guests/cli/asserting.c");
    let mut gcc = Command::new("gcc");
    gcc.args([&flag, "-fsyntax-only", "-I"]).arg(checkout("tests/guests")).arg(source);
    run(&mut gcc).expect_code(0);

    let header = include.join("vassert.h");
    let modified = || header.metadata().unwrap().modified().unwrap();
    let before = modified();
    cflags();
    assert_eq!(modified(), before);
    fs::write(&header, "from another release").unwrap();
    cflags();
    assert!(
        fs::read(&header).unwrap()
            == fs::read(checkout("vassert-guest/include/vassert.h")).unwrap()
    );

    let outcome = run(hindsight().arg("cflags").env("XDG_DATA_HOME", &header));
    expect_refusal(&outcome, 2, &["cannot create", "vassert.h/hindsight"]);
}
