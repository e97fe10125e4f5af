//! The vDSO, which debuggers read from the program's memory.

use super::front_ends::lldb;
use super::*;

const BACKTRACE: &[&str] = &["#0", "clock_gettime ()", "#1", "clock_gettime", "failing_call"];

fn program() -> Program {
    Build::new("process/vdso.c").flags(["-O0"]).finish()
}

#[test]
fn gdb_names_its_functions_and_unwinds_through_them() {
    let script: Script = &[
        ("break __vdso_clock_gettime", &["Breakpoint 1 at"]),
        ("continue", &["Breakpoint 1, "]),
        ("stepi 5", &[]),
        ("info symbol $pc", &["clock_gettime + 30 in section .text of"]),
        ("backtrace", BACKTRACE),
        ("info proc mappings", &["[vdso]"]),
    ];
    for outcome in debug(program().arg("failing_call"), "start", script) {
        lacks(&outcome, "warning");
    }
}

#[test]
fn gdb_knows_it_after_an_exec() {
    let program = program();
    let script: Script = &[
        ("catch exec", &[]),
        ("continue", &["Catchpoint 1"]),
        ("break __vdso_clock_gettime", &["Breakpoint 2 at"]),
        ("continue", &["Breakpoint 2, "]),
        ("backtrace", BACKTRACE),
    ];
    let first = build("exec.c", &[]).arg(program.path()).arg("failing_call");
    for outcome in debug(first, "start", script) {
        lacks(&outcome, "warning");
    }
}

#[test]
fn lldb_names_its_functions_and_unwinds_through_them() {
    let recording = program().arg("failing_call").record(platform());
    let script: Script = &[
        ("breakpoint set --name __vdso_clock_gettime", &[]),
        ("continue", &["stop reason = breakpoint 1."]),
        ("bt", &["frame #0", "[vdso]`", "clock_gettime", "libc.so.6", "failing_call"]),
    ];
    lacks(&lldb(&recording, &[], script), "warning");
}
