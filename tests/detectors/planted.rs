//! Each planted bug is found at its line, nothing else is, and nothing is in its mended twin.

use std::collections::BTreeMap;
use std::process::Command;

use super::*;
use crate::harness::{Program, platforms, run, scratch};

/// The lines of each case, by its name, and the kind of its finding.
fn cases(name: &str) -> BTreeMap<String, (String, Vec<u64>)> {
    let mut cases = BTreeMap::<_, (_, Vec<_>)>::new();
    for (number, line) in (1..).zip(source(name).lines()) {
        if let Some((kind, case)) = line.split_once("// FINDS ").and_then(|it| it.1.split_once(' '))
        {
            cases.entry(case.to_owned()).or_insert((kind.to_owned(), Vec::new())).1.push(number);
        }
    }
    assert!(!cases.is_empty());
    cases
}

#[track_caller]
fn check(name: &str, program: &Program, platform: &str, options: &[&str]) {
    let options = [&["--detect", "all", "--keep-going", "--no-progress"], options].concat();
    let replay =
        |mode| program.clone().args(["all", mode]).record("process").replay(platform, &options);
    replay("mended").outcome.expect_code(0);

    let (Replayed { outcome, report }, cases) = (replay("bug"), cases(name));
    let is_at = |scene: &Value, lines: &[u64]| {
        scene["backtrace"].as_array().unwrap().iter().any(|frame| {
            frame["file"].as_str().is_some_and(|file| file.ends_with(name))
                && lines.contains(&frame["line"].as_u64().unwrap_or(0))
        })
    };
    let is_of = |failure: &Value, (kind, lines): &(String, Vec<u64>)| {
        failure["kind"] == **kind
            && is_at(failure, lines)
            && (kind != "data-race" || is_at(&failure["related"][0], lines))
    };
    for (name, case) in &cases {
        assert!(
            failures(&report).iter().any(|it| is_of(it, case)),
            "{name} is missed by {outcome}"
        );
    }
    for failure in failures(&report) {
        assert!(cases.values().any(|case| is_of(failure, case)), "{failure} is no planted bug");
    }
    outcome.expect_code(1);
}

fn build(name: &str, flags: &[&str]) -> Program {
    let standard = if name.ends_with(".c") { "-std=gnu17" } else { "-std=c++20" };
    Build::new(format!("detect/{name}")).flags([standard, "-w"]).flags(flags).finish()
}

/// Each level is replayed on another platform.
fn levels() -> impl Iterator<Item = (&'static str, &'static str)> {
    ["0", "2"].into_iter().zip(platforms().into_iter().cycle())
}

fn at_both_levels(name: &str) {
    for (level, platform) in crate::harness::sample(levels()) {
        if !name.ends_with(".rs") {
            check(name, &build(name, &[&format!("-O{level}")]), platform, &[]);
            continue;
        }
        let directory = scratch();
        let (mut rustc, path) = (Command::new("rustc"), directory.path().join("program"));
        rustc.args(["--edition=2021", "-g", &format!("-Copt-level={level}"), "-o"]).arg(&path);
        run(rustc.arg(checkout("tests/guests/detect").join(name))).expect_code(0);
        check(name, &Program::new(path), platform, &[]);
    }
}

macro_rules! planted {
    ($($test:ident => $name:literal,)*) => {$(
        #[test]
        fn $test() {
            at_both_levels($name);
        }
    )*};
}

planted! {
    heap_errors_in_c => "heap.c",
    heap_errors_in_cpp => "heap.cpp",
    heap_errors_in_rust => "heap.rs",
    leaks_in_c => "leaks.c",
    leaks_in_cpp => "leaks.cpp",
    leaks_in_rust => "leaks.rs",
    races_in_c => "races.c",
    races_in_cpp => "races.cpp",
    races_in_rust => "races.rs",
    heap_errors_behind_unusual_instructions_and_signals => "corners.c",
    bugs_in_the_lives_of_threads => "threads.c",
}

const IN_C: [&str; 3] = ["heap.c", "leaks.c", "races.c"];

#[test]
fn with_musl() {
    for name in IN_C {
        let program =
            Build::new(format!("detect/{name}")).compiler("musl-gcc").flags(["-w"]).finish();
        check(name, &program, platform(), &[]);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn with_jemalloc() {
    for name in IN_C {
        check(name, &build(name, &["-Wl,--no-as-needed", "-ljemalloc"]), platform(), &[]);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_static_program_that_is_stripped_needs_its_debug_file() {
    for name in IN_C {
        let (program, directory) = (build(name, &["-static", "-Wl,--build-id"]), scratch());
        std::fs::copy(program.path(), directory.path().join(program.path().file_name().unwrap()))
            .unwrap();
        run(Command::new("strip").arg(program.path())).expect_code(0);
        check(name, &program, platform(), &["--debug-dir", directory.path().to_str().unwrap()]);

        let recording = program.args(["all", "mended"]).record(platform());
        let refused = run(recording.command("replay").args(["--detect", "heap"]));
        says(refused.expect_code(2), &["no heap to check", "--debug-dir"]);
    }
}

#[test]
fn with_allocators_that_the_user_names() {
    let functions =
        ["arena_get(pool, size)", "arena_reset(pool)", "cell_get(size)", "cell_put(block)"];
    let (program, options) =
        (build("arena.c", &[]), functions.map(|it| ["--allocator", it]).concat());
    check("arena.c", &program, platform(), &options);

    let recording = program.args(["all", "mended"]).record(platform());
    let refused =
        |text| run(recording.command("replay").args(["--detect", "heap", "--allocator", text]));
    says(refused("arena_gte(_, size)").expect_code(2), &["has a function arena_gte"]);
    says(refused("arena_get(length)").expect_code(2), &["size, count, block"]);
}

#[test]
fn with_no_debug_information_a_lost_update_is_found_and_no_atomic_is_blamed() {
    let program = build("races.c", &["-g0", "-O2"]);
    let mended =
        replay(&program.clone().args(["all", "mended"]).record(platform()), "--detect races");
    says(mended.outcome.expect_code(0), &["no debug information", "build it with -g"]);
    let racy =
        replay(&program.args(["global_counter", "bug"]).record(platform()), "--detect races");
    assert_eq!(kinds(&racy.report), ["data-race"]);
}

#[test]
fn a_tail_call_hides_no_race_and_a_static_heaps_top_no_leak() {
    let recording = build("last_call.c", &["-O2", "-static"]).record(platform());
    assert_eq!(
        kinds(&replay(&recording, "--detect all --keep-going").report),
        ["data-race", "leak"]
    );
}

#[test]
fn what_a_thread_writes_after_an_unseen_release_is_not_taken_for_the_rest_of_its_word() {
    let recording = build("published.c", &["-O2"]).record(platform());
    replay(&recording, "--detect races").outcome.expect_code(0);
}
