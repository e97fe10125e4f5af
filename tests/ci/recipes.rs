//! The recipes of `docs/ci.md`, on the projects in `examples/ci`. In each, one test fails.
//!
//! Those that need tools of their own run under `make recipes`.

use serde_json::json;

use crate::harness::{checkout, run};
use crate::{Home, expect_words};

fn project(name: &str) -> Home {
    let home = Home::new();
    let source = checkout("examples/ci").join(name).join(".");
    run(home.command("cp").args(["-r", "--no-preserve=mode"]).arg(source).arg(".")).expect_code(0);
    home
}

const CARGO: &str =
    "unset CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG; export CARGO_BUILD_TARGET_DIR=target; cargo";

#[test]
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
