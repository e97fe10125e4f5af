//! `hindsight ps`: the tree of processes, from the log alone.

use std::fmt::Write;

use anyhow::Result;
use hindsight_kernel::signal_name;
use hindsight_replay_log::{ExitStatus, Process};
use serde_json::{Value, json};

use crate::arguments::InfoArguments;
use crate::status::Status;
use crate::terminal;
use crate::text::{self, shell_word};

/// Deeper processes are indented no further, so that a long chain of forks stays readable.
const DEEPEST_INDENT: usize = 32;

pub fn run(arguments: &InfoArguments) -> Result<Status> {
    let index = arguments.recording.open()?.indexer()?.with_commands().read_all()?;
    let tree = Tree { processes: index.processes() };
    terminal::answer(if arguments.json {
        hindsight_analysis::json::text(tree.json())
    } else {
        tree.text()
    })?;
    if index.trailer().is_none() {
        terminal::warn_incomplete();
    }
    Ok(Status::Passed)
}

fn command(process: &Process) -> impl Iterator<Item = &[u8]> {
    text::words(process.exec.as_ref().map_or(&[], |exec| &exec.arguments))
}

struct Tree<'a> {
    processes: &'a [Process],
}

impl Tree<'_> {
    /// The names are a public contract: add, but do not rename.
    fn json(&self) -> Value {
        let describe = |process: &Process| {
            let (exit_status, signal) = text::code_and_signal(process.end.map(|end| end.status));
            let path = process.exec.as_ref().map(|exec| String::from_utf8_lossy(&exec.path));
            json!({
                "pid": process.pid,
                "parent": process.parent,
                "command": command(process).map(String::from_utf8_lossy).collect::<Value>(),
                "path": path,
                "execed": process.has_execed,
                "threads": process.threads,
                "exit_status": exit_status,
                "signal": signal,
                "first_event": process.first_event,
                "last_event": process.end.map(|end| end.event),
                "started": process.started.map(text::time),
                "ended": process.end.and_then(|end| end.time).map(text::time),
            })
        };
        self.processes.iter().map(describe).collect()
    }

    fn text(&self) -> String {
        let mut table = String::new();
        let mut row = |[pid, parent, threads, ending, command]: [&str; 5]| {
            let _ = writeln!(table, "{pid:>9} {parent:>9} {threads:>7}  {ending:<10} {command}");
        };
        row(["PID", "PARENT", "THREADS", "ENDED", "COMMAND"]);
        let (mut roots, mut children) = (Vec::new(), vec![Vec::new(); self.processes.len()]);
        for (index, process) in self.processes.iter().enumerate() {
            process.parent_position.map_or(&mut roots, |parent| &mut children[parent]).push(index);
        }
        let mut stack: Vec<_> = roots.iter().rev().map(|&index| (index, 0)).collect();
        while let Some((index, depth)) = stack.pop() {
            let process = &self.processes[index];
            let ending = match process.end.map(|end| end.status) {
                Some(ExitStatus::Exited(code)) => format!("exit {code}"),
                Some(ExitStatus::Killed(signal)) => signal_name(signal),
                None => "unknown".to_owned(),
            };
            let words: Vec<_> = command(process).map(shell_word).collect();
            let mark = if process.has_execed { "" } else { "(fork) " };
            let command = format!("{}{mark}{}", "  ".repeat(depth), words.join(" "));
            let (pid, parent) = (process.pid.to_string(), process.parent.to_string());
            row([&pid, &parent, &process.threads.to_string(), &ending, &command]);
            let depth = DEEPEST_INDENT.min(depth + 1);
            stack.extend(children[index].iter().rev().map(|&child| (child, depth)));
        }
        table
    }
}
