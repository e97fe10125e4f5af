//! Checks that are written after the recording: `--check-at` and `--check-lib`.

use crate::harness::{Build, Program, Recording, Replayed, checkout, platforms, run, scratch};

fn library() -> Program {
    Build::new("checks/audit.c").flags(["-O2", "-shared", "-fPIC"]).finish()
}

fn record(flags: &[&str], arguments: &[&str]) -> Recording {
    let program = Build::new("checks/bank.c").flags(["-O2"]).flags(flags).finish();
    program.args(arguments).record(platforms().pop().unwrap())
}

fn replay(
    recording: &Recording,
    platform: &str,
    library: &Program,
    checks: &[&str],
    more: &[&str],
) -> Replayed {
    let mut options = vec!["--check-lib", library.path().to_str().unwrap()];
    options.extend(checks.iter().flat_map(|check| ["--check-at", check]));
    recording.replay(platform, &[&options, more].concat())
}

#[test]
fn checks_get_their_arguments_keep_their_model_and_leave_no_trace() {
    let library = library();
    for (flags, platform) in
        [&["-no-pie"], &["-pie"]].into_iter().zip(platforms().into_iter().cycle())
    {
        let recording = record(flags, &[]);
        let checks = [
            "transfer=follows_the_model",
            "transfer=is_small",
            "transfer=needs_libm",
            "nothing=count",
            "many=has_its_arguments",
            "exit=reports",
        ];
        let Replayed { outcome, report } = replay(&recording, platform, &library, &checks, &[]);
        assert_eq!(outcome.expect_code(0).stdout, recording.outcome.stdout);
        assert!(outcome.stderr.contains("1000 calls, status 0\n"), "{outcome}");
        assert_eq!(report["assertions"]["evaluated"], 3 * 1001 + 1000 + 2);
        assert_eq!(report["digest"], recording.info()["digest"]);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_failed_check_gets_blame_and_gdb() {
    let (library, recording, platform) =
        (library(), record(&[], &["skim"]), platforms().pop().unwrap());
    let source = std::fs::read_to_string(checkout("tests/guests/checks/bank.c")).unwrap();
    let line = source.lines().position(|line| line.contains("the culprit")).unwrap() + 1;
    for check in ["transfer=is_conserved", "transfer=follows_the_model"] {
        let Replayed { outcome, report } = replay(&recording, platform, &library, &[check], &[]);
        let failure = &report["failures"][0];
        assert_eq!(report["assertions"]["evaluated"], 601, "{}", outcome.expect_code(1));
        assert_eq!(failure["backtrace"][0]["function"], "transfer");
        assert!(failure["expression"].as_str().unwrap().contains(&check[9..]), "{failure}");
        let lines =
            failure["blame"].as_array().unwrap().iter().map(|it| &it["backtrace"][0]["line"]);
        assert!(lines.take(3).any(|it| it == line), "{failure}");
        assert!(outcome.stderr.contains(&format!("--check-at={check}")), "{outcome}");

        let mut debug = recording.command("debug");
        debug.args(["--at", "failure", "--check-at", check, "--check-lib"]).arg(library.path());
        let debugged = run(debug.args(["--", "-batch", "-ex", "print amount"]));
        assert!(debugged.stdout.contains(&format!("$1 = {}", 600 % 7)), "{debugged}");
    }
}

#[test]
fn a_check_in_the_program_needs_no_library_and_may_return_bool() {
    let Replayed { outcome, report } =
        record(&[], &[]).replay(platforms().pop().unwrap(), &["--check-at", "transfer=is_odd"]);
    assert_eq!(report["assertions"]["evaluated"], 1, "{}", outcome.expect_code(1));
}

#[test]
fn what_cannot_be_found_is_named() {
    let (library, recording, directory) = (library(), record(&[], &[]), scratch());
    let build = |name: &str, text: &str| {
        std::fs::write(directory.path().join(name), text).unwrap();
        Build::new(directory.path().join(name)).flags(["-shared", "-fPIC"]).finish()
    };
    let needy = build("needy.c", "int absent(void); int count(void) { return absent(); }");
    let threaded = build("threaded.c", "__thread int n; int count(void) { return ++n; }");
    for (library, check, cause) in [
        (library.path(), "nowhere=count", "\"nowhere\""),
        (library.path(), "transfer=nobody", "\"nobody\""),
        (library.path(), "transfer", "FUNCTION=CHECK"),
        (needy.path(), "transfer=count", "\"absent\""),
        (threaded.path(), "transfer=count", "thread-local"),
        (&directory.path().join("needy.c"), "transfer=count", "not a 64-bit ELF"),
        (&directory.path().join("gone.so"), "transfer=count", "gone.so"),
    ] {
        let outcome = run(recording
            .command("replay")
            .args(["--check-at", check, "--check-lib"])
            .arg(library));
        assert!(
            outcome.expect_code(2).stderr.contains(cause) && outcome.stdout.is_empty(),
            "{outcome}"
        );
    }
    let Replayed { report, .. } = replay(
        &recording,
        platforms().pop().unwrap(),
        &library,
        &["transfer=needs_libm_too_early"],
        &[],
    );
    assert_eq!(report["failures"][0]["kind"], "assertion-crashed");
    assert!(report["failures"][0]["message"].as_str().unwrap().contains("needs cos"), "{report}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn two_checks_that_fail_at_one_entry_are_two_failures() {
    let (library, recording) = (library(), record(&[], &["skim"]));
    let checks = ["transfer=is_conserved", "transfer=follows_the_model"];
    let reports = ["1", "2"].map(|jobs| {
        replay(
            &recording,
            platforms().pop().unwrap(),
            &library,
            &checks,
            &["--keep-going", "--jobs", jobs],
        )
        .report
    });
    let failures = &reports[0]["failures"];
    assert_eq!(
        (&failures[0]["count"], &failures[1]["count"]),
        (&401.into(), &1.into()),
        "{failures}"
    );
    assert_eq!(reports[0], reports[1]);
    let mut debug = recording.command("debug");
    debug.args([
        "--at",
        "failure:2",
        "--check-at",
        checks[0],
        "--check-at",
        checks[1],
        "--check-lib",
    ]);
    let debugged = run(debug.arg(library.path()).args(["--", "-batch"]));
    assert!(debugged.expect_code(0).stderr.contains("follows_the_model at transfer"), "{debugged}");
}
