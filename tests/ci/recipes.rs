//! The recipes of `docs/ci.md`, on the projects in `examples/ci`. In each, one test fails.
//!
//! Those that need tools of their own run under `make recipes`.

use serde_json::json;

use super::{Home, expect_words};
use crate::harness::{HINDSIGHT, checkout, run};

fn project(name: &str) -> Home {
    let home = Home::new();
    let source = checkout("examples/ci").join(name).join(".");
    run(home.command("cp").args(["-r", "--no-preserve=mode"]).arg(source).arg(".")).expect_code(0);
    home
}

const CARGO: &str =
    "unset CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG; export CARGO_BUILD_TARGET_DIR=target; cargo";

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn cargo_test_keeps_the_binary_that_failed() {
    let home = project("cargo");
    home.ok(&format!("{CARGO} test --lib deposit"));
    assert_eq!(home.listed("recordings", "label"), json!([]));
    home.sh(&format!("{CARGO} test")).expect_code(101);
    assert_eq!(home.listed("recordings", "label"), json!(["account::account"]));

    home.ok("hindsight pack recordings/* -o p --sources && rm -r src target recordings");
    expect_words(&home.ok("hindsight replay p").stdout, &["1 passed; 1 failed"]);
    let gdb = home.ok("hindsight debug p -- -batch -ex 'break account::withdraw' -ex continue");
    expect_words(&gdb.stdout, &["balance.wrapping_sub(amount)"]);
}

#[test]
#[ignore = "needs cargo-nextest: make recipes"]
fn nextest_keeps_the_test_that_failed() {
    let home = project("cargo");
    home.sh(&format!("{CARGO} nextest run --no-fail-fast")).expect_code(100);
    assert_eq!(home.listed("recordings", "label"), json!(["account tests::overdraft_is_refused"]));
    expect_words(&home.ok("hindsight replay recordings/*").stdout, &["0 passed; 1 failed"]);
}

#[test]
#[ignore = "needs cmake: make recipes"]
fn ctest_keeps_the_test_that_failed() {
    let home = project("cmake");
    let recorder = "hindsight;record;--output-dir;$PWD/recordings;--keep;failed;--timeout;5m;--";
    home.ok(&format!("cmake -B build -DCMAKE_CROSSCOMPILING_EMULATOR=\"{recorder}\""));
    home.ok("cmake --build build");
    home.sh("ctest --test-dir build -j 2").expect_code(8);
    assert_eq!(home.listed("recordings", "label"), json!(["overdraft"]));
    assert_eq!(home.ok("hindsight replay recordings/overdraft-1").stdout, "balance -5\n");
}

#[test]
#[ignore = "needs pytest: make recipes"]
fn pytest_packs_the_programs_of_the_test_that_failed() {
    let home = project("pytest");
    home.sh("pytest").expect_code(1);
    assert_eq!(home.listed("recordings", "label"), json!(["test_expr.py::test_division"]));
    assert_eq!(home.ok("hindsight replay recordings/*").stdout, "3\n");
}

#[test]
#[ignore = "needs pytest: make recipes"]
fn pytest_itself_is_recorded_test_by_test() {
    let home = Home::new();
    home.ok("printf 'def test_good(): pass\\ndef test_bad(): assert 1 == 2\\n' > test_it.py");
    let record = "hindsight record --output-dir recordings --keep failed --label {} -- pytest {}";
    home.sh(&format!("pytest --collect-only -q | grep :: | xargs -d '\\n' -P 2 -I {{}} {record}"))
        .expect_code(123);
    assert_eq!(home.listed("recordings", "label"), json!(["test_it.py::test_bad"]));
    expect_words(&home.ok("hindsight replay recordings/*").stdout, &["assert 1 == 2"]);
}

#[test]
fn the_vendored_crate_builds_in_a_project() {
    let home = project("cargo");
    home.ok("printf '[dependencies]\\n%s\\n' \"$(hindsight vendor)\" >> Cargo.toml");
    home.ok("echo 'fn main() { vassert_guest::vassert!(std::env::args().count() == 7); }' > src/main.rs");
    home.ok(&format!("{CARGO} build --offline && hindsight record -o r target/debug/account"));
    expect_words(&home.sh("hindsight replay r").expect_code(1).stderr, &["count() == 7"]);
    home.sh("hindsight vendor").expect_code(2);
}

#[test]
#[ignore = "needs actionlint: make recipes"]
fn the_workflow_is_valid_and_packs_for_its_keys() {
    let home = project("github");
    home.ok("actionlint recorded-tests.yml");
    home.ok("ssh-keygen -q -t ed25519 -N '' -f a && ssh-keygen -q -t ed25519 -N '' -f b");
    home.ok("hindsight record --output-dir recordings echo failed");
    home.ok("sed -n '/^ *for each/,/^ *done/p' recorded-tests.yml > step");
    home.ok("RUNNER_TEMP=. KEYS=$(cat a.pub b.pub) bash -e step");
    home.sh("hindsight replay recordings/echo-1.pack").expect_code(2);
    assert_eq!(home.ok("hindsight replay recordings/echo-1.pack --identity b").stdout, "failed\n");
}

#[test]
#[ignore = "needs systemd-analyze: make recipes"]
fn the_systemd_unit_is_valid_and_its_commands_work() {
    let home = Home::new();
    let unit =
        std::fs::read_to_string(checkout("examples/systemd/recorded-redis.service")).unwrap();
    std::fs::write(home.path("a.service"), unit.replace("hindsight r", &format!("{HINDSIGHT} r")))
        .unwrap();
    assert_eq!(home.ok("systemd-analyze verify ./a.service").stderr, "");
    let unit = unit.replace("\\\n", "").replace("%S/%N", ".").replace("redis-server", "false");
    let command = |key| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    home.sh(command("ExecStart=")).expect_code(1);
    home.ok(command("ExecStartPre=-"));
    assert_eq!(home.listed(".", "name"), json!(["false-1"]));
}
