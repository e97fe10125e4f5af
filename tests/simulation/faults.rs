//! Faults and nodes.

use super::{Place, Reported, script, text};
use crate::harness::guest;

/// Checks that the run lists a fault of this kind, at the moment of a system call.
#[track_caller]
fn check_listed(run: &Reported, kind: &str) {
    let fault = &run.report["faults"][0];
    assert_eq!(fault["kind"], kind, "{}", **run);
    let moment = fault["moment"].as_str().unwrap();
    assert!(run.stderr.contains(&format!(" at {moment} ")), "{}", **run);
    let dump = crate::harness::run(&mut run.recording.command("dump")).stdout;
    let line = dump.lines().find(|line| line.starts_with(&format!("{moment} "))).unwrap();
    assert!(line.contains(&format!(" {} ", fault["tid"])) && line.contains('('), "{line}");
    assert_eq!(run.recording.replay("process", &[]).report["digest"], run.report["digest"]);
}

#[test]
fn each_fault_of_a_lone_program_looks_as_it_would_on_linux() {
    let (place, program) = (Place::new(), guest("simulation/faults.c"));
    for kind in ["alloc", "eio", "enospc", "short-io", "delay", "reset", "clock"] {
        let case = kind.replace('-', "_").replace("clock", "clock_jumps");
        let run = place.run(&["--seed", "4", "--faults", kind, text(program.path()), &case]);
        run.expect_code(0);
        check_listed(&run, kind);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_partition_parts_nodes_for_a_while_and_spares_the_checker() {
    let program = guest("simulation/faults.c");
    let node = |name| format!("--node={name}={} {name}", text(program.path()));
    let words =
        ["--faults=partition", &node("echo"), &node("ping"), text(program.path()), "await_healing"];
    let run = Place::new().run(&words);
    run.expect_code(0);
    check_listed(&run, "partition");
}

#[test]
fn nodes_have_their_own_names_and_share_the_files() {
    let node =
        |name| format!("--node={name}=echo $HINDSIGHT_NODE $(hostname) $(hostname -I) >{name}");
    let run = Place::new().run(&[&node("a"), &node("b"), "sh", "-c", "sleep 9; cat a b"]);
    assert_eq!(run.expect_code(0).stdout, "a a 10.0.0.2\nb b 10.0.0.3\n");
}

#[test]
fn a_node_starts_again_and_loses_writes_only_with_the_power() {
    // It notes each start on the disk, and then in memory. What is noted twice should be in both.
    let node = "--node=a=echo >>starts; echo >>/dev/shm/starts; while :; do echo; done >/dev/null";
    let checker = "count() { cat $1 2>/dev/null | wc -l; }\n\
                   until [ $(count /dev/shm/starts) -gt 7 ]; do sleep 0.1; done\n\
                   [ $(count /dev/shm/starts) -le $(count starts) ]";
    for (kind, status) in [("kill", 0), ("power-loss", 1)] {
        let run = Place::new().run(&["--seed=3", "--faults", kind, node, "sh", "-c", checker]);
        run.expect_code(status);
        check_listed(&run, kind);
    }
}

#[test]
fn decisions_can_be_left_out_one_by_one() {
    let place = Place::new();
    let run = |only: &[&str]| {
        let script = "for n in $(seq 400); do echo $n >>file || echo $n; done 2>/dev/null";
        place.run(&[&["--seed=2", "--faults=enospc"], only, &["sh", "-c", script]].concat())
    };
    let all = run(&[]);
    let faults = all.report["faults"].as_array().unwrap();
    let (lines, decisions): (Vec<_>, Vec<_>) = (
        all.stdout.lines().collect(),
        faults.iter().map(|it| it["decision"].as_str().unwrap()).collect(),
    );
    assert!(lines.len() >= 3 && lines.len() == decisions.len(), "{}", *all);
    let fewer = run(&["--only", &decisions[1..].join(",")]);
    assert_eq!(fewer.stdout.lines().collect::<Vec<_>>(), lines[1..]);
    assert_eq!(run(&["--only", "none"]).stdout, "");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn sqlite_survives_a_loss_of_power_only_if_it_syncs() {
    let (place, ledger) = (Place::new(), script("ledger.sh"));
    let explore = |mode, runs| {
        let node = format!("--node=db='{}' write {mode}", text(&ledger));
        place.explore(&["--runs", runs, "--faults=power-loss", &node, text(&ledger), "check"])
    };
    // Each run starts sqlite3 a dozen times.
    let runs = std::env::var("HINDSIGHT_TEST_RUNS").map_or(8, |it| it.parse::<u32>().unwrap() / 10);
    let runs = runs.max(8).to_string();
    explore("FULL", &runs).expect_code(0);
    let careless = explore("OFF", "100");
    assert!(careless.expect_code(1).stdout.contains("rows were committed, but"), "{}", *careless);
    assert_eq!(careless.report["faults"][0]["kind"], "power-loss");
}
