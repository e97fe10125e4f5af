//! Every thread's stack, for a run that timed out or deadlocked.

use std::time::Duration;

use hindsight_kernel::{LiveThread, describe_syscall};
use hindsight_symbols::{Search, Symbols};
use hindsight_vmm::{Recorder, UserAddr, VmmError};

use crate::report::Frame;
use crate::text::{self, printable};
use crate::{mappings, terminal, watchdog};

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
    let mappings = mappings::of_files(machine.regions(space)?, |it| machine.object(it).ok());
    let [general @ .., next_instruction, _, _, _] = registers.to_array();
    let mut read = |address, buffer: &mut [u8]| {
        machine.read(space, UserAddr(address), buffer).is_ok_and(|len| len == buffer.len())
    };
    let frames = symbols.backtrace(&mappings, general, next_instruction, &mut read);
    let frames = frames
        .into_iter()
        .enumerate()
        .map(|(depth, it)| printable(Frame::from(it).at_depth(depth)));
    let heading =
        format!("  thread {tid} {} of process {pid}, {state}", text::quoted(&thread.name));
    Ok([heading].into_iter().chain(frames).collect())
}
