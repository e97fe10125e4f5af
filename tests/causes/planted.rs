//! The first blame, or the origin, names the guilty line of each planted bug.

use super::*;

/// The cases in which it does not.
fn missed(name: &str, level: &str, platform: &str) -> (Vec<String>, Outcome) {
    let (text, (_directory, program)) = (source(name), build(name, level));
    let cases: Vec<_> =
        text.lines().filter_map(|line| Some(line.split_once("// GUILTY ")?.1)).collect();
    let recording = record_cases(&program, &cases);
    let Replayed { outcome, report } =
        recording.replay(platform, &["--keep-going", "--no-progress"]);
    let processes = run(recording.command("ps").arg("--json")).json();
    let is_named = |case: &str| {
        let pid = &list(&processes).iter().find(|it| it["command"][1] == case).unwrap()["pid"];
        let of = |field: &str| list(&report[field]).iter().find(|it| it["pid"] == *pid);
        let scenes = match (of("failures"), of("crashes")) {
            (Some(failure), None) => list(&failure["blame"]).iter().take(1).collect(),
            (None, Some(crash)) => Vec::from_iter(list(&crash["origin"])),
            _ => panic!("{case} should either fail or crash in {outcome}"),
        };
        scenes.iter().any(|it| line_in(it, name) == Some(line_of(name, &format!("GUILTY {case}"))))
    };
    (
        cases
            .iter()
            .filter(|case| !is_named(case))
            .map(|case| format!("{case} -O{level}"))
            .collect(),
        outcome,
    )
}

#[track_caller]
fn check(name: &str) {
    for (level, platform) in
        crate::harness::sample(["0", "2"].into_iter().zip(platforms().into_iter().cycle()))
    {
        let (missed, outcome) = missed(name, level, platform);
        assert!(missed.is_empty(), "{missed:?} in {outcome}");
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn in_c() {
    check("planted.c");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn in_cpp() {
    check("planted.cpp");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn in_rust() {
    check("planted.rs");
}

#[test]
fn blame_says_whether_the_assertion_holds_with_the_write_undone() {
    let recording = record_cases(&build("planted.c", "0").1, &["changed_key", "twice_wrong"]);
    let Replayed { outcome, report } = recording.replay(platform(), &["--keep-going"]);
    let confirmed = |failure: &Value| {
        Vec::from_iter(list(&failure["blame"]).iter().map(|it| it["confirmed"] == true))
    };
    assert!(confirmed(&report["failures"][0]).starts_with(&[true, false]), "{outcome}");
    assert!(!confirmed(&report["failures"][1]).contains(&true), "{outcome}");
    has(&outcome.stderr, &["confirmed: the assertion holds", "a guess: the assertion still fails"]);
}

#[test]
fn gdb_follows_any_value_to_its_origin() {
    let recording = record_cases(&build("planted.c", "2").1, &["zero_divisor"]);
    let guilty = format!("planted.c:{}", line_of("planted.c", "GUILTY zero_divisor"));
    has(
        &gdb(&recording, "crash", &["origin header->count", "bt"]),
        &["that value came this way", &guilty, "in mean ("],
    );
    let said =
        gdb(&recording, "crash", &["origin 1 + 2", "origin nothing", "up", "origin $rax", "frame"]);
    has(&said, &["is computed", "No symbol \"nothing\"", "the value 0xa was made here", "#1  "]);
}
