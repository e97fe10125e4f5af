//! `hindsight ps`: the tree of processes, from the log alone.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use hindsight_kernel::signal_name;
use hindsight_replay_log::{Effect, Event, ExitStatus, Pid, ThreadId};
use serde_json::{Value, json};

use crate::arguments::InfoArguments;
use crate::status::Status;
use crate::terminal;
use crate::text::{self, shell_word};

/// Deeper processes are indented no further, so that a long chain of forks stays readable.
const DEEPEST_INDENT: usize = 32;

pub fn run(arguments: &InfoArguments) -> Result<Status> {
    let mut tree = Tree::default();
    let mut events = arguments.recording.open()?.events()?;
    for (number, event) in (0..).zip(&mut events) {
        tree.add(number, &event?);
    }
    terminal::answer(if arguments.json { crate::json::text(tree.json()) } else { tree.text() })?;
    if events.trailer().is_none() {
        terminal::warn_incomplete();
    }
    Ok(Status::Passed)
}

struct Process {
    pid: Pid,
    /// The one that made it, which may have ended before it did.
    parent: Pid,
    /// Positions in [`Tree::processes`].
    children: Vec<usize>,
    /// The program that it ran last, as a position in [`Tree::programs`].
    program: Option<usize>,
    has_execed: bool,
    threads: u64,
    first_event: u64,
    started: Option<u64>,
    end: Option<End>,
}

#[derive(Clone, Copy)]
struct End {
    status: ExitStatus,
    event: u64,
    time: Option<u64>,
}

#[derive(Default)]
struct Tree {
    /// In the order in which they started.
    processes: Vec<Process>,
    roots: Vec<usize>,
    /// The path and the arguments of each exec.
    programs: Vec<(Vec<u8>, Vec<u8>)>,
    living: BTreeMap<Pid, usize>,
    /// The process of each thread that is alive.
    owners: BTreeMap<ThreadId, Pid>,
    clock: Option<u64>,
}

impl Tree {
    fn add(&mut self, number: u64, event: &Event) {
        for effect in &event.effects {
            match *effect {
                Effect::Clock { unix_nanos } => self.clock = Some(unix_nanos),
                Effect::StartProcess { pid, parent } => self.start(number, event, pid, parent),
                Effect::Exec { pid, ref path, ref arguments } => {
                    let program = self.programs.len();
                    self.programs.push((path.to_vec(), arguments.to_vec()));
                    if let Some(process) = self.living(pid) {
                        (process.program, process.has_execed) = (Some(program), true);
                    }
                }
                Effect::CreateThread { thread, pid, parent, .. } => {
                    self.owners.insert(thread, pid);
                    // Exec replaces the machine's thread, but the guest's goes on.
                    if let Some(process) = self.living(pid) {
                        process.threads += u64::from(parent.is_some() || process.threads == 0);
                    }
                }
                Effect::EndThread { thread } => drop(self.owners.remove(&thread)),
                Effect::EndProcess { pid, status } => {
                    if let Some(index) = self.living.remove(&pid) {
                        self.processes[index].end =
                            Some(End { status, event: number, time: self.clock });
                    }
                }
                _ => {}
            }
        }
    }

    fn living(&mut self, pid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(*self.living.get(&pid)?)
    }

    fn start(&mut self, number: u64, event: &Event, pid: Pid, parent: Pid) {
        let index = self.processes.len();
        // With `CLONE_PARENT` the process that is copied is not the parent.
        let maker = self.owners.get(&event.thread).copied();
        let program = maker.and_then(|maker| self.living(maker)?.program);
        match self.living(parent) {
            Some(parent) => parent.children.push(index),
            None => self.roots.push(index),
        }
        self.living.insert(pid, index);
        self.processes.push(Process {
            pid,
            parent,
            children: Vec::new(),
            program,
            has_execed: false,
            threads: 0,
            first_event: number,
            started: self.clock,
            end: None,
        });
    }

    fn command(&self, process: &Process) -> impl Iterator<Item = &[u8]> {
        text::words(process.program.map_or(&[], |index| &self.programs[index].1))
    }

    /// The names are a public contract: add, but do not rename.
    fn json(&self) -> Value {
        let describe = |process: &Process| {
            let (exit_status, signal) = text::code_and_signal(process.end.map(|end| end.status));
            let path =
                process.program.map(|index| String::from_utf8_lossy(&self.programs[index].0));
            json!({
                "pid": process.pid,
                "parent": process.parent,
                "command": self.command(process).map(String::from_utf8_lossy).collect::<Value>(),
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
        let mut stack: Vec<_> = self.roots.iter().rev().map(|&index| (index, 0)).collect();
        while let Some((index, depth)) = stack.pop() {
            let process = &self.processes[index];
            let ending = match process.end.map(|end| end.status) {
                Some(ExitStatus::Exited(code)) => format!("exit {code}"),
                Some(ExitStatus::Killed(signal)) => signal_name(signal),
                None => "unknown".to_owned(),
            };
            let words: Vec<_> = self.command(process).map(shell_word).collect();
            let mark = if process.has_execed { "" } else { "(fork) " };
            let command = format!("{}{mark}{}", "  ".repeat(depth), words.join(" "));
            let (pid, parent) = (process.pid.to_string(), process.parent.to_string());
            row([&pid, &parent, &process.threads.to_string(), &ending, &command]);
            let depth = DEEPEST_INDENT.min(depth + 1);
            stack.extend(process.children.iter().rev().map(|&child| (child, depth)));
        }
        table
    }
}
