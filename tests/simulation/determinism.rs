//! One seed gives one run. `make determinism` does the same with a hundred runs of each.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Place, Reported, reported, script, text};
use crate::harness::{Build, HINDSIGHT, platforms};

/// Runs `work` while every processor is kept busy.
fn under_load<T>(work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        work()
    })
}

/// The order in which the threads had their events.
fn schedule(run: &Reported) -> Vec<String> {
    let dump = crate::harness::run(&mut run.recording.command("dump"));
    let tids = dump.expect_code(0).stdout.lines().filter_map(|line| line.split_whitespace().nth(1));
    let mut tids: Vec<_> = tids.map(str::to_owned).collect();
    tids.dedup();
    tids
}

/// Gives the program's output.
#[track_caller]
fn check(command: &[&str]) -> String {
    let (place, platforms) = (Place::new(), platforms());
    let run = |seed, platform| {
        place.run(&[&["--seed", seed, "--platform", platform, "--"], command].concat())
    };
    let first = run("1", platforms[platforms.len() - 1]);
    first.expect_code(0);
    let replayed = first.recording.replay(platforms[platforms.len() - 1], &[]);
    assert_eq!(replayed.report["digest"], first.report["digest"], "{}", replayed.outcome);

    let runs = std::env::var("HINDSIGHT_TEST_RUNS").ok().map(|runs| runs.parse::<usize>().unwrap());
    for (number, platform) in platforms.iter().cycle().take(runs.unwrap_or(1)).enumerate() {
        let again =
            if number % 4 < 2 { run("1", platform) } else { under_load(|| run("1", platform)) };
        assert_eq!(again.report["digest"], first.report["digest"], "{}\n{}", *first, *again);
        assert!(again.stdout_bytes == first.stdout_bytes, "{}\n{}", *first, *again);
    }
    let other = run("2", platforms[platforms.len() - 1]);
    other.expect_code(0);
    assert!(schedule(&other) != schedule(&first));
    assert_eq!(place.path().read_dir().unwrap().count(), 0);
    first.stdout.clone()
}

#[test]
fn threaded_python() {
    let output = check(&["python3", "-S", text(&script("threads.py"))]);
    assert_eq!(output.lines().next().unwrap().len(), 90, "{output}");
}

#[test]
fn a_pipeline_and_the_usual_tools() {
    let output = check(&[text(&script("pipeline.sh"))]);
    assert!(output.contains("150c150\n< 150\n---\n> changed\n"), "{output}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn make_with_gcc() {
    let output = check(&[text(&script("build.sh"))]);
    let compiled = |source| output.lines().filter(|line| line.ends_with(source)).count();
    assert_eq!((compiled("main.c"), compiled("answer.c")), (1, 2), "{output}");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn apache_with_ab() {
    let ask = |name| {
        crate::harness::run(Command::new("apxs").args(["-q", name]))
            .expect_code(0)
            .stdout
            .trim()
            .to_owned()
    };
    let apache = format!("{}/{}", ask("SBINDIR"), ask("TARGET"));
    let output = check(&[text(&script("apache.sh")), &ask("LIBEXECDIR"), &apache]);
    assert!(output.contains("Complete requests:      40\nFailed requests:        0\n"), "{output}");
    assert!(!output.contains("Non-2xx") && output.contains("caught SIGTERM"), "{output}");
}

#[test]
fn neither_the_load_nor_the_environment_nor_the_kind_of_output_changes_a_run() {
    let (place, program) =
        (Place::new(), Build::new("simulation/machine.c").flags(["-mrdrnd"]).finish());
    let first = place.run(&["--seed", "5", text(program.path())]);
    first.expect_code(0);
    assert_ne!(place.run(&["--seed", "6", text(program.path())]).stdout, first.stdout);
    let run = r#""$HINDSIGHT" simulate --seed 5 --report "$REPORT" "$PROGRAM""#;
    for surroundings in [
        format!("{run} | cat"),
        format!("{run} >&- 2>/dev/null"),
        format!("script -qec '{run}' /dev/null"),
    ] {
        let home = crate::harness::scratch();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("umask 77; ulimit -n 500; {surroundings}")])
            .current_dir(place.path());
        shell
            .env("HINDSIGHT", HINDSIGHT)
            .env("PROGRAM", program.path())
            .env("XDG_DATA_HOME", home.path());
        let outcome =
            under_load(|| crate::harness::run(shell.env("REPORT", home.path().join("report"))));
        let report = std::fs::read_to_string(home.path().join("report")).unwrap();
        assert!(report.contains(first.report["digest"].as_str().unwrap()), "{outcome}");
    }
}

#[test]
fn input_is_the_same_however_it_arrives() {
    let (place, input) = (Place::new(), "a line\n".repeat(20_000));
    let whole = reported(place.command("run"), &["wc"], input.as_bytes());
    assert_eq!(whole.stdout.split_whitespace().collect::<Vec<_>>(), ["20000", "40000", "140000"]);
    let mut shell = Command::new("sh");
    let trickle =
        r#"for part in 1 2; do yes 'a line' | head -n 10000; sleep 0.1; done | "$0" run "$@""#;
    shell.args(["-c", trickle, HINDSIGHT]).current_dir(place.path());
    assert_eq!(reported(shell, &["wc"], b"").report["digest"], whole.report["digest"]);
}
