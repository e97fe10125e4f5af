//! `--kernel`: programs inside Debian's User-Mode Linux.

use std::fs;

use serde_json::json;

use super::{Place, text};
use crate::harness::{Program, checkout, guest, platform, run};

const KERNEL: &str = "--kernel=linux.uml";

#[test]
fn what_is_no_kernel_is_not_run() {
    let place = Place::new();
    fs::write(place.path().join("precious"), "").unwrap();
    for (kernel, cause) in [("rm", "not User-Mode Linux"), ("./missing", "No such file")] {
        let program = Program::new("true").current_dir(place.path());
        let program = program.record_option(format!("--kernel={kernel}"));
        let recording = program.record_option("--kernel-arg=precious").record(platform());
        assert!(recording.outcome.expect_code(125).stderr.contains(cause), "{}", recording.outcome);
    }
    assert!(place.path().join("precious").exists());
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_program_inside_has_its_streams_and_status_and_cannot_change_the_host() {
    let place = Place::new();
    fs::write(place.path().join("precious"), "host\n").unwrap();
    let script = r#"id -u; echo inside > precious; cat precious; wc -c; seq 100000 | tail -n +2 >&2
        mkdir /again && mount -t hostfs none /again && cd "/again$PWD" && cat precious
        { echo lost > precious; chmod 0 precious; rm -f precious; mkdir new; } 2>/dev/null; exit 3"#;
    let program = Program::new("sh").args(["-c", script]).current_dir(place.path());
    let recording = program.stdin(vec![3; 100_000]).record_option(KERNEL).record(platform());
    let outcome = recording.outcome.expect_code(3);
    assert_eq!(outcome.stdout, "0\ninside\n100000\nhost\n");
    assert!(outcome.stderr.lines().map(str::to_owned).eq((2..=100_000).map(|it| it.to_string())));
    assert_eq!(fs::read(place.path().join("precious")).unwrap(), b"host\n");
    assert_eq!(fs::read_dir(place.path()).unwrap().count(), 1);
    assert!(recording.check_replays().iter().all(|it| !it.outcome.stderr.contains("--detect")));
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_panic_is_a_failure_and_shows_the_last_messages() {
    let ran = Place::new().run(&[KERNEL, "sh", "-c", "echo c > /proc/sysrq-trigger"]);
    assert!(ran.expect_code(125).stderr.contains("the kernel has stopped"), "{}", *ran);
    assert!(ran.stderr.contains("sysrq"), "{}", *ran);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn one_seed_gives_one_digest_with_two_containers_on_a_bridge() {
    let (place, script) = (Place::new(), checkout("examples/containers/bridge.sh"));
    let [first, second] = [(); 2].map(|()| place.run(&[KERNEL, text(&script), "mended"]));
    first.expect_code(0);
    assert_eq!(first.report["digest"], second.report["digest"]);
    first.recording.check_replays();
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_seed_decides_the_random_numbers_inside() {
    let place = Place::new();
    let [first, again, other] = ["--seed=1", "--seed=1", "--seed=2"].map(|seed| {
        place.run(&[KERNEL, seed, "od", "-N16", "/dev/urandom"]).expect_code(0).stdout.clone()
    });
    assert!(first == again && first != other, "{first} {again} {other}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_search_finds_an_assertion_in_a_program_that_is_made_inside() {
    let program = guest("simulation/inside.c");
    // No file of the host's shows that it has one.
    let script = "gzip -dc packed >/tmp/it && chmod +x /tmp/it && /tmp/it";
    let place = Place::new();
    let packed = std::process::Command::new("gzip").arg("-c").arg(program.path()).output().unwrap();
    fs::write(place.path().join("packed"), packed.stdout).unwrap();
    let found = place.explore(&[KERNEL, "--runs=1", "sh", "-c", script]);
    assert!(found.expect_code(1).stderr.contains("assertion"), "{}", *found);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn an_assertion_inside_is_reported_with_its_line() {
    let program = guest("simulation/inside.c");
    let ran = Place::new().run(&[KERNEL, text(program.path())]);
    let report = ran.recording.replay(platform(), &["--keep-going"]).report;
    assert_eq!(report["assertions"], json!({ "evaluated": 3, "failed": 1, "skipped": 1 }));
    let failure = ["line", "expression"].map(|it| report["failures"][0][it].clone());
    assert_eq!(json!(failure), json!([16, "total == 3"]));
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn gdb_stops_in_the_kernels_functions_and_goes_backward() {
    let ran = Place::new().run(&[KERNEL, "uname"]);
    run(ran.recording.command("replay").args(["--to", "output:Run /init"])).expect_code(0);
    let mut gdb = ran.recording.command("debug");
    gdb.args(["--pid", "1001", "--", "-nx", "-batch"]);
    for command in
        ["break sys_newuname", "continue", "backtrace 3", "break start_kernel", "reverse-continue"]
    {
        gdb.args(["-ex", command]);
    }
    let shown = run(&mut gdb);
    assert!(
        ["in handle_syscall", "in start_kernel"].iter().all(|it| shown.stdout.contains(it)),
        "{shown}"
    );
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn what_is_left_running_inside_is_no_failure_of_a_search() {
    let script = "sleep 100 & sleep 100 & sleep 0.5";
    Place::new().explore(&["--runs=2", KERNEL, "sh", "-c", script]).expect_code(0);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_search_hears_of_a_crash_that_the_program_survives() {
    let script = "perl -e 'kill SEGV => $$'; true";
    let found = Place::new().explore(&["--runs=1", KERNEL, "sh", "-c", script]);
    found.expect_code(1);
    assert_eq!(found.report["failures"][0]["signal"], libc::SIGSEGV);
    Place::new()
        .explore(&["--runs=1", "--allow-signal=SEGV", KERNEL, "sh", "-c", script])
        .expect_code(0);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_search_hears_an_sdks_line_that_another_process_overwrites() {
    let line = |condition| {
        let fields = json!({ "id": "m", "message": "m", "assert_type": "always", "hit": true, "condition": condition });
        format!(
            "(echo '{}' >$ANTITHESIS_SDK_LOCAL_OUTPUT); ",
            json!({ "antithesis_assert": fields })
        )
    };
    for (first, status) in [(false, 1), (true, 0)] {
        let script = line(first) + &line(true);
        Place::new().explore(&["--runs=1", KERNEL, "sh", "-c", &script]).expect_code(status);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_detectors_refuse_what_they_cannot_see() {
    let ran = Place::new().explore(&["--runs=1", "--detect=heap", KERNEL, "true"]);
    assert!(ran.expect_code(2).stderr.contains("inside a guest kernel"), "{}", *ran);
}
