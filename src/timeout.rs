//! Every thread's stack, for a run that timed out or deadlocked.

use std::time::Duration;

use hindsight_analysis::{backtrace, file_mappings};
use hindsight_kernel::{LiveThread, describe_syscall};
use hindsight_symbols::{Search, Symbols};
use hindsight_vmm::{Recorder, VmmError};

use crate::report::diagnostic::frame_line;
use crate::text::{self, printable};
use crate::{terminal, watchdog};

pub fn report(limit: Duration, machine: &mut Recorder, threads: &[LiveThread]) {
    terminal::say(format_args!("timed out after {}", humantime::format_duration(limit)));
    terminal::say_lines(stacks(machine, threads));
}

pub fn stacks(machine: &mut Recorder, threads: &[LiveThread]) -> Vec<String> {
    let mut symbols = Symbols::new(Search::default());
    let stack = |thread: &LiveThread| {
        let lines = watchdog::reading_symbols(|| describe(machine, &mut symbols, thread));
        lines.unwrap_or_else(|it| vec![format!("  thread {}: {it}", thread.tid)])
    };
    threads.iter().flat_map(stack).collect()
}

fn describe(
    machine: &mut Recorder,
    symbols: &mut Symbols,
    thread: &LiveThread,
) -> Result<Vec<String>, VmmError> {
    let &LiveThread { space, pid, tid, .. } = thread;
    let registers = machine.registers(thread.id)?;
    let state = match describe_syscall(registers.rax) {
        _ if thread.is_stopped => "stopped".to_owned(),
        Some(call) if thread.is_blocked => format!("blocked in {}", call.name),
        _ => "running".to_owned(),
    };
    let mappings = file_mappings(machine.regions(space)?, |it| machine.object(it).ok());
    let frames = backtrace(symbols, &mappings, &registers, |at, buf| machine.read(space, at, buf));
    let frames = frames.iter().enumerate().map(|(depth, it)| printable(frame_line(it, depth)));
    let heading =
        format!("  thread {tid} {} of process {pid}, {state}", text::quoted(&thread.name));
    Ok([heading].into_iter().chain(frames).collect())
}
