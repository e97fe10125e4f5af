//! Function calls and assignments, none of which lasts.

use super::*;

#[test]
fn a_call_runs_in_the_sandbox_and_is_undone() {
    let script: Script = &[
        ("print bump(&local) + bump(&local)", &["$1 = 83"]),
        ("print {local, calls}", &["$2 = {40, 0}"]),
        ("print mean(1, 2)", &["$3 = 1.5"]),
        ("call shout(\"hello\")", &["called with hello", "\"hello!\""]),
        ("print crash()", &["while in a function called from GDB", "restored the context"]),
        ("print calls", &["$5 = 0"]),
        ("print leave()", &["hindsight: the call cannot go on", "exit"]),
        ("backtrace", &["#0", "main ()"]),
        ("break consider if is_square(number)", &[]),
        ("continue", &["number 8 after 0 calls", "Breakpoint 1, consider (number=9)"]),
        ("continue", &["number 11 after 0 calls", END]),
        ("print mean(3, 4)", &["= 3.5"]),
        ("continue", &[END]),
    ];
    debug(build("calls.c", &[]), "failure", script);
}

#[test]
fn a_call_can_be_stepped_through() {
    let script: Script = &[
        ("break bump", &[]),
        ("print bump(&local)", &["Breakpoint 1, bump"]),
        ("next", &["in bump"]),
        ("print calls", &["$1 = 1"]),
        ("backtrace", &["bump", "<function called from gdb>", "main ()"]),
        ("finish", &["= 41"]),
        ("print {local, calls}", &["= {40, 0}"]),
        ("continue", &["number 11 after 0 calls", END]),
    ];
    debug(build("calls.c", &[]), "failure", script);
}

#[test]
fn a_waiting_thread_can_call_while_another_is_at_a_breakpoint() {
    let script: Script = &[
        ("break tally", &[]),
        ("continue", &["Breakpoint 1"]),
        ("thread 1", &[]),
        ("print (int) getpid() > 0", &["$1 = 1"]),
        ("ignore 1 1000", &[]),
        ("continue", &[END]),
        ("info breakpoints", &["hit 40 times"]),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

#[test]
fn an_assignment_lasts_until_the_replay_moves() {
    let script: Script = &[
        ("set var account->balance = 5", &[]),
        ("set var $rbx = 12345", &[]),
        ("print {account->balance, (int) $rbx}", &["$1 = {5, 12345}"]),
        ("print *(int *)0 = 1", &["Cannot access memory at address 0x0"]),
        ("print *(int *)-4", &["Cannot access memory"]),
        ("signal SIGKILL", &["ada has -21", "your changes to the program are undone"]),
        ("continue", &["ada has -131", END]),
    ];
    debug(build("ledger.c", &[]), "failure", script);
}

#[test]
fn ctrl_c_stops_a_call_that_never_returns() {
    let recording = build("calls.c", &[]).record(platform());
    let commands = ["print spin()", "print calls", "continue"];
    let outcome =
        interrupt(&mut debug_command(&recording, platform(), "failure", &commands), "spinning");
    shows(&outcome, &["SIGINT", "$1 = 0", "number 11 after 0 calls"]);
}
