//! Running backward, and what stops the program in either direction.

use super::*;

const START: &str = "hindsight: the recording starts here";
/// Going back, gdb 13 stops once for each column of a line.
const WHOLE_LINES: &str = "-gno-column-info";

#[test]
fn every_reverse_command_follows_the_source() {
    // From the middle of a line, gdb 13 goes back to its start and gdb 16 to the line before.
    let line_start = format!("tbreak {}", line("ledger.c", "VASSERT_MSG"));
    let script: Script = &[
        (&line_start, &[]),
        ("reverse-continue", &["VASSERT_MSG"]),
        ("reverse-next", &["after the fee"]),
        ("print account->balance", &["$1 = 56"]),
        ("reverse-step", &["fee (amount=70)"]),
        ("reverse-finish", &["withdraw (", "before the fee"]),
        ("set $after = $pc", &[]),
        ("reverse-stepi", &[]),
        ("print $pc < $after", &["$2 = 1"]),
        ("stepi", &[]),
        ("print $pc == $after", &["$3 = 1"]),
        ("reverse-finish", &["main ()", "in main"]),
        ("break fee", &[]),
        ("reverse-continue", &["Breakpoint 2, fee (amount=40)"]),
        ("reverse-continue", &[START]),
        ("reverse-continue", &[START]),
        ("reverse-stepi", &[START]),
        ("break *$pc", &[]),
        ("reverse-continue", &[START]),
        ("continue", &["Breakpoint 2, fee (amount=40)"]),
        ("continue", &["ada has 56", "Breakpoint 2, fee (amount=70)"]),
        ("continue", &["assertion failed"]),
    ];
    debug(build("ledger.c", &[WHOLE_LINES]), "failure", script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn reverse_next_passes_over_library_calls_and_failures() {
    let after = format!("tbreak {}", line("ledger.c", "return 0"));
    let script: Script = &[
        (&after, &[]),
        ("reverse-continue", &["return 0"]),
        ("reverse-next", &["for (int amount"]),
        ("reverse-next", &["in main"]),
        ("print account.balance", &["$1 = -21"]),
        ("reverse-next 4", &["in main"]),
        ("print account.balance", &["$2 = 100"]),
        ("reverse-next 3", &["\"ada\", 100"]),
    ];
    debug(build("ledger.c", &[WHOLE_LINES, "-Wl,-z,lazy"]), "end", script);
}

#[test]
fn going_back_meets_every_hit_in_every_thread() {
    let script: Script = &[
        ("dprintf *blocking_read, \"reading\\n\"", &[]),
        ("dprintf *thread_exit, \"leaving\\n\"", &[]),
        ("break tally", &[]),
        ("ignore 3 1000", &[]),
        ("reverse-continue", &[START]),
        ("info breakpoints", &["hit 1 time", "hit 2 times", "hit 40 times"]),
    ];
    debug(build("threads.c", &[]), "end", script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_step_back_belongs_to_the_selected_thread() {
    let script: Script = &[
        ("info threads", &[]),
        ("thread 2", &["work"]),
        ("info threads", &[]),
        ("reverse-stepi", &[]),
        ("thread", &["Current thread is 2"]),
        ("x/i $pc", &["syscall"]),
        ("thread 1", &[]),
        ("thread apply 2 -q info registers rip", &[]),
        ("reverse-stepi", &[]),
        ("thread", &["Current thread is 1"]),
        ("goto failure", &["audit ("]),
        ("reverse-stepi 500", &["starts here"]),
        ("backtrace", &["#0", "clone"]),
        ("continue", &["assertion failed", "audit ("]),
    ];
    debug(build("threads.c", &[]), "failure", script);
}

#[test]
fn a_crash_opens_where_it_happened_and_signals_are_crossed_backward() {
    let script: Script = &[
        ("backtrace", &["is killed here by SIGSEGV", "#0", &line("signals.c", "the crash")]),
        ("print $_siginfo._sifields._sigfault.si_addr", &["$1 = (void *) 0x40"]),
        ("break handler", &[]),
        ("reverse-continue", &["Breakpoint 1, handler (signal=14)"]),
        ("reverse-continue", &["Breakpoint 1, handler (signal=10)"]),
        ("reverse-continue", &["received signal SIGUSR1"]),
        ("print $_siginfo.si_signo", &["$2 = 10"]),
        ("stepi", &["handler ("]),
        ("reverse-stepi", &[]),
        ("backtrace", &["raise", "in main ()"]),
        ("delete", &[]),
        ("continue", &["received signal SIGUSR1"]),
        ("continue", &["received signal SIGSEGV"]),
    ];
    debug(build("signals.c", &[]), "end", script);
}

#[test]
fn watchpoints_of_any_number_and_size_stop_both_ways() {
    let start = format!("tbreak {}", line("watched.c", "all set"));
    let watches = Vec::from_iter((0..8).map(|index| format!("watch counters[{index}]")));
    let mut script = vec![(start.as_str(), &[][..]), ("continue", &["all set"])];
    script.extend(watches.iter().map(|watch| (watch.as_str(), &["Hardware watchpoint"][..])));
    let rest: Script = &[
        ("watch table", &["Hardware watchpoint 10"]),
        ("continue", &["New value = '\\000' <repeats 54321 times>"]),
        ("reverse-continue", &["Old value = '\\000' <repeats 54321 times>", "the table"]),
        ("delete 10", &[]),
        ("continue", &["New value = 10"]),
        ("delete 3-8", &[]),
        ("continue", &["New value = 17"]),
        ("rwatch setting", &[]),
        ("continue", &["Value = 7", "the copy"]),
        ("reverse-continue", &["Value = 7", "the copy"]),
        ("reverse-continue", &["Old value = 17", "New value = 0"]),
        ("delete", &[]),
        ("awatch copy", &[]),
        ("continue", &["New value = 7"]),
        ("continue", &["Thread 2", "New value = 99", "work ("]),
        ("continue", &[END]),
        ("reverse-continue", &["New value = 7", "in the thread"]),
    ];
    script.extend(rest);
    debug(build("watched.c", &[]), "start", &script);
}

#[test]
fn watchpoints_see_system_calls_and_other_processes() {
    let read = line("watched.c", "the read");
    let script: Script = &[
        ("watch buffer", &[]),
        ("watch -location *shared", &[]),
        ("watch setting", &[]),
        ("reverse-continue", &["hindsight: process", "touches", "Old value = 5", "New value = 0"]),
        ("reverse-continue", &["Old value = \"abc\""]),
        ("x/i $pc", &["syscall"]),
        ("backtrace", &["read", &read]),
        ("continue", &["New value = \"abc\""]),
        ("continue", &["hindsight: process", "Old value = 0", "New value = 5"]),
        ("continue", &[END]),
    ];
    for outcome in debug(build("watched.c", &[]), "end", script) {
        lacks(&outcome, "value = 8");
    }
}

#[test]
fn system_calls_are_caught_both_ways() {
    let script: Script = &[
        ("catch syscall write pipe2", &[]),
        ("continue", &["call to syscall pipe2"]),
        ("continue", &["returned from syscall pipe2"]),
        ("continue", &["call to syscall write"]),
        ("print (char *) $rsi", &["\"abc\""]),
        ("continue", &["returned from syscall write"]),
        ("print {$rax, $orig_rax}", &["= {3, 1}"]),
        ("continue", &[END]),
        ("reverse-continue", &["returned from syscall write"]),
        ("reverse-continue", &["call to syscall write"]),
        ("delete", &[]),
        ("catch syscall", &[]),
        ("continue", &["returned from syscall write"]),
        ("continue", &["call to syscall read"]),
    ];
    debug(build("watched.c", &[]), "start", script);
}

#[test]
fn a_library_that_was_unloaded_comes_back() {
    let plugin = build("plugin.c", &["-shared", "-fPIC"]);
    let script: Script = &[
        ("set breakpoint pending on", &[]),
        ("break scale", &["pending"]),
        ("reverse-continue", &["Breakpoint 1, scale (value=2)"]),
        ("reverse-continue", &["Breakpoint 1, scale (value=1)"]),
        ("goto end", &[]),
        ("goto failure", &["scale (value=2)"]),
        ("print factor", &["$1 = 21"]),
    ];
    debug(build("host.c", &[]).arg(plugin.path()), "end", script);
}

#[test]
fn ctrl_c_stops_the_way_back() {
    let commands = [
        "break visit if round < 0",
        "set debug remote on",
        "reverse-continue",
        "set debug remote off",
        "delete",
        "reverse-stepi",
        "backtrace",
    ];
    let recording = build("distant.c", &["-O1"]).record(platform());
    let mut command = debug_command(&recording, platform(), "failure", &commands);
    shows(&interrupt(&mut command, "$bc#"), &["received signal SIGINT", "main ()"]);
}
