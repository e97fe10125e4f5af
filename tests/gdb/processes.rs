//! One gdb for a tree of processes.

use super::*;

#[test]
fn gdb_moves_through_the_process_tree_with_its_breakpoints() {
    let family = build("family.c", &[]);
    let shell = Program::new("sh").args(["-c", "\"$0\"; true"]).arg(family.path());
    let recording = shell.record(platform());
    let listed = run(recording.command("ps").arg("--json")).json();
    let [shell, parent, first, second] =
        [0, 1, 2, 3].map(|index| format!("process {}", listed[index]["pid"]));
    let forked = |child: &str| format!("(forked {child})");
    let script: Script = &[
        ("break report", &["family.c"]),
        ("catch fork", &[]),
        ("continue", &[&forked(&first)]),
        ("checkpoint", &[]),
        ("goto 99999999", &["has no moment"]),
        ("when", &[&parent]),
        ("continue", &[&forked(&second)]),
        ("continue", &["Breakpoint 1, report (generation=0)"]),
        // It has ended. The catchpoint does not keep gdb from getting there.
        (&first, &["_exit"]),
        ("info inferiors", &["* ", &first, "/family \n"]),
        ("delete 2", &[]),
        ("reverse-continue", &["Breakpoint 1, report (generation=1)"]),
        ("reverse-continue", &[&format!("{first} starts here")]),
        // It is yet to begin.
        (&second, &["_start"]),
        ("reverse-stepi", &["is executing new program", "execve"]),
        ("stepi", &["is executing new program", "Breakpoint 1, report (generation=2)"]),
        ("catch exec", &[]),
        ("reverse-continue", &["Catchpoint 3 (exec'd", "execve"]),
        ("backtrace", &["main (argc=1"]),
        (&shell, &[]),
        ("info inferiors", &["* ", &shell]),
        ("delete 3", &[]),
        ("goto failure", &["assertion failed", &second, "report (generation=2)"]),
        ("process 1", &["this recording has no process 1"]),
        ("process me", &["process needs a pid"]),
        ("process", &[&second]),
        ("restart", &[&parent]),
        ("set detach-on-fork off", &["detach-on-fork stays on"]),
        ("goto start", &[&parent]),
        // The shell has no such function, so gdb has disabled the breakpoint.
        ("info breakpoints", &["keep n"]),
        ("tcatch exec", &[]),
        ("continue", &["is executing new program"]),
        ("set follow-fork-mode child", &[]),
        ("continue", &["Attaching after", "report (generation=1)"]),
        ("info inferiors", &["* ", &first]),
        ("continue", &[&format!("the recording of {first} ends here")]),
        (&parent, &[]),
        ("set follow-fork-mode parent", &[]),
        ("catch fork", &[]),
        // gdb quits with the fork not yet followed.
        ("continue", &[&forked(&second)]),
    ];
    let outcome = converse(&recording, &["--pid", &listed[1]["pid"].to_string()], script);
    lacks(&outcome, "warning");
}
