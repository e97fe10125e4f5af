//! Running forward, and where it stops.

use super::*;

#[test]
fn a_failure_shows_its_line_backtrace_and_locals() {
    let (site, call) = (line("ledger.c", "VASSERT_MSG"), line("ledger.c", "in main"));
    let builds: [&[&str]; 5] =
        [&[], &["-O2"], &["-O2", "-no-pie"], &["-static"], &["-O2", "-static-pie"]];
    for flags in builds {
        let script: Script = &[
            ("frame", &["#0", "withdraw (", "VASSERT_MSG(account->balance >= 0"]),
            ("backtrace", &["#0", "=70) at", &site, "#1", "in main ()", &call]),
            ("info locals", &["charge = 7"]),
            ("print *account", &["\"ada\", balance = -21}"]),
        ];
        for outcome in debug(build("ledger.c", flags), "failure", script) {
            lacks(&outcome, "warning");
        }
    }
}

#[test]
fn stepping_follows_the_source_and_stops_at_a_failure() {
    let script: Script = &[
        ("stepi", &["ld-linux-x86-64.so.2"]),
        ("break withdraw", &[]),
        ("continue", &["Breakpoint 1, withdraw", "amount=40", "before the fee"]),
        ("step", &["fee (amount=40)", "in fee"]),
        ("finish", &["Value returned is $1 = 4"]),
        ("next", &["after the fee"]),
        ("next", &["VASSERT_MSG"]),
        ("next", &["after the assertion"]),
        ("next", &["ada has 56"]),
        ("continue", &["Breakpoint 1, withdraw", "amount=70"]),
        ("next 10", &["assertion failed at", "70 and 7 are too much", "VASSERT_MSG"]),
        ("next", &["after the assertion"]),
        ("delete", &[]),
        ("hbreak fee if amount == 100", &["Hardware assisted breakpoint 2"]),
        ("continue", &["ada has -21", "Breakpoint 2, fee (amount=100)"]),
    ];
    debug(build("ledger.c", &[]), "start", script);
}

#[test]
fn later_failures_stop_and_the_end_can_be_inspected() {
    let site = format!("{}: account->balance >= 0", line("ledger.c", "VASSERT_MSG"));
    let script: Script = &[
        ("continue", &["hindsight: assertion failed at", &site, "100 and 10 are too much"]),
        ("print account->balance", &["$1 = -131"]),
        ("continue", &["ada has -131", END]),
        ("backtrace", &["exit"]),
        ("continue", &[END]),
        ("stepi", &[END]),
        ("break *$pc", &[]),
        ("continue", &[END]),
        ("continue", &[END]),
        ("print $rax", &["$2 = 231"]),
    ];
    for outcome in debug(build("ledger.c", &["-O2"]), "failure", script) {
        lacks(&outcome, "\x1b");
    }
}

#[test]
fn signals_are_reported_and_handlers_can_be_entered() {
    let quiet = format!("tbreak {}", line("signals.c", "the quiet signal"));
    let script: Script = &[
        ("continue", &["received signal SIGUSR1"]),
        ("stepi", &["handler ("]),
        ("print $pc == handler", &["$1 = 1"]),
        ("backtrace", &["#1  <signal handler called>", "in main ()"]),
        (&quiet, &[]),
        ("continue", &["the quiet signal"]),
        ("next", &["the crash"]),
        ("print handled", &["$2 = 24"]),
        ("next", &["received signal SIGSEGV", "the crash"]),
        ("continue", &[END]),
        ("backtrace", &["#0", &line("signals.c", "the crash")]),
    ];
    debug(build("signals.c", &[]), "start", script);
}

#[test]
fn an_exec_is_followed() {
    let ledger = build("ledger.c", &[]);
    let script: Script = &[
        ("break main", &[]),
        ("continue", &["Breakpoint 1, main (argc=2", "exec.c"]),
        ("continue", &["is executing new program", "Breakpoint 1, main ()", "ledger.c"]),
        ("break printf", &[]),
        ("continue", &["Breakpoint 2", "printf"]),
        ("delete", &[]),
        ("continue", &["assertion failed"]),
        ("print amount", &["$1 = 70"]),
    ];
    debug(build("exec.c", &[]).arg(ledger.path()), "start", script);
}

#[test]
fn ctrl_c_stops_the_program_and_nothing_else() {
    for (platform, recording) in record(build("slow.c", &[])) {
        let commands = ["continue", "backtrace", "break main", "stepi", "print round >= 0"];
        let mut command = debug_command(&recording, platform, "start", &commands);
        shows(
            &interrupt(&mut command, "under way"),
            &["received signal SIGINT", "main ()", "$1 = 1"],
        );
    }
}
