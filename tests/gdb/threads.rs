//! Threads and processes.

use super::*;

#[test]
fn all_threads_have_names_and_stacks() {
    let listed = ["\"threads\"", "\"worker-0\"", "\"<&\"#$}*>\"", "* 4", "\"auditor\"", "audit ("];
    let script: Script = &[
        ("info threads", &listed),
        ("print workers", &["$1 = 2"]),
        (
            "thread apply 1 2 3 backtrace",
            &["in main ()", "work (argument=0x0)", "work (argument=0x1)"],
        ),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

#[test]
fn every_thread_meets_a_breakpoint_once_for_each_call() {
    // Getting past the first two takes a thread through a call that blocks, and through its end.
    let script: Script = &[
        ("dprintf *blocking_read, \"reading\\n\"", &[]),
        ("dprintf *thread_exit, \"leaving\\n\"", &[]),
        ("break tally", &[]),
        ("ignore 3 1000", &[]),
        ("continue", &[END]),
        ("info breakpoints", &["hit 1 time", "hit 2 times", "hit 40 times"]),
        ("print total", &["$1 = 40"]),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

#[test]
fn a_step_waits_while_other_threads_run() {
    let script: Script = &[
        ("tbreak *blocking_read", &[]),
        ("continue", &["Thread 1 \"threads\" hit Temporary breakpoint 1"]),
        ("next", &["first join"]),
        ("print reply", &["'!'"]),
        ("next", &["second join"]),
        ("next", &["joined"]),
        ("print total", &["$2 = 40"]),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

#[test]
fn a_locked_scheduler_hides_the_other_threads() {
    let joined = format!("break {}", line("threads.c", "joined"));
    let script: Script = &[
        ("thread 1", &[]),
        ("set scheduler-locking on", &[]),
        ("break tally", &[]),
        (&joined, &[]),
        ("continue", &["hit Breakpoint 2, main"]),
        ("print total", &["$1 = 40"]),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

/// A recording on each platform, with the ids of its processes.
fn record_family() -> Vec<(&'static str, Recording, Vec<String>)> {
    let with_pids = |(platform, recording): (_, Recording)| {
        let listed = run(recording.command("ps").arg("--json")).json();
        let pids = listed.as_array().unwrap().iter().map(|each| each["pid"].to_string()).collect();
        (platform, recording, pids)
    };
    record(build("family.c", &[])).into_iter().map(with_pids).collect()
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn any_process_can_be_debugged() {
    for (platform, recording, pids) in record_family() {
        let session = |pid: &str, at, script: Script| {
            converse(&recording, &["--platform", platform, "--pid", pid, "--at", at], script)
        };
        let first: Script = &[
            ("backtrace", &["fork", "in main ("]),
            ("info inferiors", &["process ", &pids[1]]),
            ("break report", &[]),
            ("continue", &["Breakpoint 1, report (generation=1)"]),
            ("continue", &["ends here"]),
            ("print $rdi", &["$1 = 11"]),
        ];
        lacks(&session(&pids[1], "start", first), "assertion failed");
        let second: Script = &[
            ("break report", &[]),
            ("continue", &["Breakpoint 1, report (generation=2)"]),
            ("continue", &["assertion failed"]),
        ];
        lacks(&session(&pids[2], "start", second), "is executing new program");
        session(&pids[2], "failure", &[("print generation", &["$1 = 2"])]);
        let parent: Script = &[
            ("break report", &[]),
            ("continue", &["Breakpoint 1, report (generation=0)"]),
            ("continue", &[END]),
        ];
        lacks(&session(&pids[0], "start", parent), "assertion failed");
    }
}

#[test]
fn a_failure_opens_in_the_process_that_failed() {
    for (platform, recording, pids) in record_family() {
        let script: Script = &[("info inferiors", &[&pids[2]]), ("print generation", &["= 2"])];
        converse(&recording, &["--platform", platform, "--at", "failure"], script);
        refuses(
            &recording,
            &["--pid", &pids[1], "--at", "failure"],
            "no assertion fails in process",
        );
        refuses(&recording, &["--pid", "1"], "has no process 1");
    }
}
