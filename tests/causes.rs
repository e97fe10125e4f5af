//! From a symptom to its cause: blame, crashes and their origins, printed lines, and the page.

mod crashes;
mod page;
mod planted;
mod printed;

use std::process::Command;

use crate::harness::{
    Build, Outcome, Program, Recording, Replayed, checkout, platform, platforms, run, scratch,
};
use serde_json::Value;
use tempfile::TempDir;

fn source(name: &str) -> String {
    std::fs::read_to_string(checkout("tests/guests/causes").join(name)).unwrap()
}

/// The program lasts as long as the directory.
fn build(name: &str, level: &str) -> (TempDir, Program) {
    let directory = scratch();
    let Some(stem) = name.strip_suffix(".rs") else {
        let standard = if name.ends_with(".c") { "-std=gnu17" } else { "-std=c++17" };
        let program = Build::new(format!("causes/{name}"))
            .flags([standard, "-w", &format!("-O{level}")])
            .finish();
        return (directory, program);
    };
    let rustc = |source: &str, options: &[&str]| {
        let mut command = Command::new("rustc");
        command.args(["--edition=2024", "-g", &format!("-Copt-level={level}")]).args(options);
        command.arg("-L").arg(directory.path()).arg("--out-dir").arg(directory.path());
        run(command.arg(checkout(source))).expect_code(0);
    };
    rustc("vassert-guest/src/lib.rs", &["--crate-type=rlib", "--crate-name=vassert_guest"]);
    rustc(&format!("tests/guests/causes/{name}"), &["--extern=vassert_guest"]);
    let program = Program::new(directory.path().join(stem));
    (directory, program)
}

/// A shell runs the program once for each case.
fn record_cases(program: &Program, cases: &[&str]) -> Recording {
    let shell = Program::new("sh").args(["-c", r#"for it; do "$0" "$it"; done; true"#]);
    shell.arg(program.path()).args(cases).env("RUST_BACKTRACE", "0").record("process")
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn line_of(name: &str, marker: &str) -> u64 {
    (1..).zip(source(name).lines()).find(|it| it.1.ends_with(marker)).unwrap().0
}

/// The line of the scene's innermost frame in that file.
fn line_in(scene: &Value, name: &str) -> Option<u64> {
    let is_own = |frame: &&Value| frame["file"].as_str().is_some_and(|file| file.ends_with(name));
    scene["backtrace"].as_array()?.iter().find(is_own)?["line"].as_u64()
}

/// All that `debug` and gdb say.
#[track_caller]
fn gdb(recording: &Recording, at: &str, commands: &[&str]) -> String {
    let mut command = recording.command("debug");
    command
        .args(["--platform", platform(), "--at", at, "--", "-nx", "-batch"])
        .env_remove("DEBUGINFOD_URLS");
    let outcome = run(command.args(commands.iter().flat_map(|it| ["-ex", it])));
    outcome.expect_code(0).stdout.clone() + &outcome.stderr
}

#[track_caller]
fn has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in {text}");
    }
}
