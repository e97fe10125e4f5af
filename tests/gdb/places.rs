//! WHERE, blame, and the commands that Hindsight adds to gdb.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use super::*;

fn culprits(how: &str) -> Program {
    build("culprits.c", &["-O2"]).arg(how)
}

/// The first failure in the report.
fn failure(recording: &Recording, platform: &str) -> (Value, Outcome) {
    let replayed = recording.replay(platform, &[]);
    replayed.outcome.expect_code(1);
    (replayed.report["failures"][0].clone(), replayed.outcome)
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn blame_names_the_instruction_or_the_system_call() {
    let [store, read] = ["one too many", "the long read"].map(|marker| line("culprits.c", marker));
    for how in ["instruction", "thread", "process", "syscall"] {
        let culprit = if how == "syscall" { &read } else { &store };
        for (platform, recording) in record(culprits(how)) {
            let (failure, outcome) = failure(&recording, platform);
            let blame = &failure["blame"][0];
            let frames = blame["backtrace"].as_array().unwrap_or_else(|| panic!("{outcome}"));
            let own =
                frames.iter().find(|it| it["file"].to_string().contains("culprits.c")).unwrap();
            assert_eq!(&format!("culprits.c:{}", own["line"]), culprit, "{outcome}");
            assert_eq!(blame["syscall"].as_str(), (how == "syscall").then_some("read"));
            assert_eq!(blame["tid"] == failure["tid"], ["instruction", "syscall"].contains(&how));
            assert_eq!(blame["pid"] == failure["pid"], how != "process");
            assert!(
                outcome.stderr.split_once("  blame ").unwrap().1.contains(culprit),
                "{outcome}"
            );

            let (moment, guard) =
                (blame["moment"].as_str().unwrap(), blame["address"].as_str().unwrap());
            let guard = format!("print/x *(char *){guard}");
            let script: Script = &[
                ("when", &[]),
                ("backtrace", &[&format!("hindsight: at moment {moment}"), culprit]),
                (&guard, &["$1 = 0x5a"]),
                ("stepi", &[]),
                (&guard, &[if how == "syscall" { "$2 = 0x38" } else { "$2 = 0x78" }]),
            ];
            converse(&recording, &["--platform", platform, "--at", "blame"], script);
        }
    }
}

#[test]
fn the_added_commands_move_through_the_recording() {
    let [store, check, last] =
        ["one too many", "VASSERT(all", "VASSERT(argc"].map(|marker| line("culprits.c", marker));
    let script: Script = &[
        ("break main", &[]),
        ("continue", &["Breakpoint 1"]),
        ("checkpoint", &["checkpoint 1 is at moment"]),
        ("failures", &["1 ", &check, "2 ", &last, "3 ", &check, "main ("]),
        ("blame", &["assertion failed", "blame ", "in thread", &store, "one too many"]),
        ("print $_thread", &["$1 = 2"]),
        ("watch -location records[20].uses", &[]),
        ("goto failure:3", &["assertion failed", "main ("]),
        ("print $_thread", &["$2 = 1"]),
        ("reverse-continue", &["Old value = 499950000", "New value = 499850030"]),
        ("delete 2", &[]),
        ("goto failure:4", &["there is no failure 4: the last is 3"]),
        ("goto 1:2:0x3", &["this recording has no moment 1:2:0x3"]),
        ("goto nowhere", &["a place is start, end"]),
        ("restart 2", &["there is no such checkpoint"]),
        ("print records[20].uses", &["$3 = 499850030"]),
        ("restart", &["main ("]),
        ("print records", &["$4 = (struct record *) 0x0"]),
        ("goto end", &["exit"]),
        ("continue", &[END]),
        ("goto start", &["at moment 0:0:0x"]),
        ("continue", &["Breakpoint 1"]),
    ];
    debug(culprits("thread"), "start", script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn goto_crosses_an_exec_and_blame_changes_the_process() {
    let ledger = build("ledger.c", &[]);
    let script: Script = &[
        ("break main", &[]),
        ("reverse-continue", &["Breakpoint 1, main ()"]),
        ("goto start", &["is executing new program"]),
        ("continue", &["Breakpoint 1, main (argc=2"]),
        ("goto failure", &["is executing new program", "withdraw ("]),
        ("print amount", &["$1 = 70"]),
    ];
    debug(build("exec.c", &[]).arg(ledger.path()), "failure", script);

    let recording = culprits("process").record(platform());
    let store = line("culprits.c", "one too many");
    let script: Script = &[("blame", &[&store]), ("frame", &["#0", &store, "one too many"])];
    converse(&recording, &["--at", "failure"], script);
}

#[test]
fn a_failed_check_is_named_in_gdb() {
    let recording = build("calls.c", &[]).record(platform());
    let script: Script = &[
        ("continue", &["assertion failed at", "is_square", "consider (number="]),
        ("failures", &["1 ", "local == 0", "2 ", "is_square"]),
    ];
    converse(&recording, &["--at", "failure", "--check-at", "consider=is_square"], script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_moment_or_a_time_can_be_named() {
    let recording = build("ledger.c", &[]).record(platform());
    let (failure, _) = failure(&recording, platform());
    let (moment, time) = (failure["moment"].as_str().unwrap(), failure["time"].as_str().unwrap());
    let opens = |at: &str, script: Script| converse(&recording, &["--at", at], script);
    opens(moment, &[("print amount", &["$1 = 70"])]);
    opens("failure:2", &[("print amount", &["$1 = 100"])]);
    opens("blame:2", &[("frame", &[]), ("print amount", &["after the fee", "$1 = 100"])]);
    for at in [time, &time["YYYY-MM-DDT".len()..]] {
        opens(&format!("time:{at}"), &[("when", &[time]), ("continue", &["70 and 7"])]);
    }
    refuses(&recording, &["--at", "time:2001-01-01T00:00:00Z"], "is not in this recording");
    refuses(&recording, &["--at", "99999999:0:0x1"], "has no moment");
    refuses(&recording, &["--at", "failure:3"], "the last is 2");
    refuses(&recording, &["--at", "blame", "--no-asserts"], "cannot go with");
    refuses(&recording, &["--at", "later"], "a place is");
}

#[test]
fn the_end_is_that_of_the_process_that_crashed() {
    let crashing = build("signals.c", &[]);
    let shell = Program::new("sh").args(["-c", "\"$0\"; true"]).arg(crashing.path());
    let script: Script = &[("frame", &["is killed here by SIGSEGV", "the crash"])];
    converse(&shell.record(platform()), &["--at", "end"], script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn an_end_that_was_slow_to_reach_opens_from_disk_and_blame_shows_progress() {
    let programs = [build("distant.c", &["-O1"]), build("signals.c", &[])];
    let shell = Program::new("sh").args(["-c", r#""$0"; "$1"; true"#]);
    let recording = shell.args(programs.iter().map(Program::path)).record(platform());
    let open = || {
        let mut command = debug_command(&recording, platform(), "end", &["when", "frame"]);
        let outcome = run(command.env("HINDSIGHT_LOG", "hindsight_timeline::disk=debug"));
        shows(outcome.expect_code(0), &["is killed here by SIGSEGV", "#0", "the crash"]);
        let when = outcome.stdout.lines().find(|line| line.contains("at moment")).unwrap();
        (when.to_owned(), outcome.stdout.contains("loaded=Ok"))
    };
    let (when, is_from_disk) = open();
    assert!(!is_from_disk);
    assert_eq!(open(), (when, true));

    let recording = build("ledger.c", &[]).record(platform());
    let path = recording.path().display();
    let debug = format!("'{}' debug '{path}' --at blame -- -nx -batch", crate::harness::HINDSIGHT);
    let mut terminal = Command::new("script");
    terminal.args(["--quiet", "--return", "--command", &debug, "/dev/null"]).env("TERM", "dumb");
    let outcome = run(terminal.env_remove("DEBUGINFOD_URLS"));
    shows(
        outcome.expect_code(0),
        &["searching for blame: ", "% of the way back", "\r\x1b[K", "assertion failed"],
    );
    lacks(&converse(&recording, &["--at", "blame"], &[]), "searching for blame");
}

#[test]
fn a_debugger_that_comes_early_is_kept_waiting() {
    let recording = build("slow.c", &[]).record(platform());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    // It takes hours to find that no assertion fails.
    let mut command = recording.command("debug");
    let mut server =
        Child::start(command.args(["--at", "failure", "--listen", &address.to_string()]), b"");
    let mut stream = None;
    server.wait_until(|_| {
        stream = TcpStream::connect(address).ok();
        stream.is_some()
    });
    let (mut stream, mut heard) = (stream.unwrap(), [0; 3]);
    stream.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
    stream.write_all(b"+").and_then(|()| stream.read_exact(&mut heard)).unwrap();
    assert_eq!(&heard, b"   ");
}
