//! The processes of a log: who made each, what it ran, and how it ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Effect, Event, ExitStatus, Pid, ThreadId};

/// Other signals are how programs stop their children.
const CRASH_SIGNALS: [i32; 7] = {
    use libc::*;
    [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS]
};

pub struct Process {
    pub pid: Pid,
    /// The parent that it started with, which may have ended before it did.
    pub parent: Pid,
    /// Where [`crate::Index::processes`] has that parent, if it is a guest.
    pub parent_position: Option<usize>,
    /// The program that it ran last, which a fork inherits. See [`crate::Indexer::with_commands`].
    pub exec: Option<Arc<Exec>>,
    pub has_execed: bool,
    /// How many it has had in all.
    pub threads: u64,
    pub first_event: u64,
    /// In nanoseconds since 1970.
    pub started: Option<u64>,
    pub end: Option<ProcessEnd>,
}

pub struct Exec {
    pub path: Vec<u8>,
    /// Each ends with a NUL.
    pub arguments: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct ProcessEnd {
    pub status: ExitStatus,
    pub event: u64,
    /// In nanoseconds since 1970.
    pub time: Option<u64>,
}

/// The process of a thread, and the event that made the thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskStart {
    pub pid: Pid,
    pub event: u64,
}

/// The death of a process by a signal that it brought on itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crash {
    pub pid: Pid,
    pub signal: u8,
}

impl Crash {
    /// `None` if that ending is no crash.
    pub fn new(pid: Pid, status: ExitStatus) -> Option<Self> {
        let ExitStatus::Killed(signal) = status else { return None };
        Self::is_signal(signal).then_some(Self { pid, signal })
    }

    pub fn is_signal(signal: u8) -> bool {
        CRASH_SIGNALS.contains(&signal.into())
    }

    /// The first crash among the event's effects.
    pub fn in_event(event: &Event) -> Option<Self> {
        event.effects.iter().find_map(|effect| match *effect {
            Effect::EndProcess { pid, status } => Self::new(pid, status),
            _ => None,
        })
    }
}

#[derive(Default)]
pub(super) struct ProcessTable {
    processes: Vec<Process>,
    /// Positions in `processes`.
    living: BTreeMap<Pid, usize>,
    /// The process of each thread that is alive.
    owners: BTreeMap<ThreadId, Pid>,
    first_tasks: BTreeMap<Pid, TaskStart>,
    keeps_commands: bool,
}

impl ProcessTable {
    pub fn with_commands() -> Self {
        Self { keeps_commands: true, ..Self::default() }
    }

    pub fn all(&self) -> &[Process] {
        &self.processes
    }

    pub fn first_task(&self, id: Pid) -> Option<TaskStart> {
        self.first_tasks.get(&id).copied()
    }

    /// `effect` is of event number `event`, at which `caller` stopped and the clock showed `time`.
    pub fn add(&mut self, effect: &Effect, caller: ThreadId, event: u64, time: Option<u64>) {
        match *effect {
            Effect::StartProcess { pid, parent } => {
                // With `CLONE_PARENT` the process that is copied is not the parent.
                // In a snapshot no thread makes it.
                let maker = self.owners.get(&caller).copied().unwrap_or(parent);
                let process = Process {
                    pid,
                    parent,
                    parent_position: self.living.get(&parent).copied(),
                    exec: self.living(maker).and_then(|maker| maker.exec.clone()),
                    has_execed: false,
                    threads: 0,
                    first_event: event,
                    started: time,
                    end: None,
                };
                self.living.insert(pid, self.processes.len());
                self.processes.push(process);
            }
            Effect::Exec { pid, ref path, ref arguments } if self.keeps_commands => {
                if let Some(process) = self.living(pid) {
                    let exec = Exec { path: path.to_vec(), arguments: arguments.to_vec() };
                    (process.exec, process.has_execed) = (Some(exec.into()), true);
                }
            }
            Effect::CreateThread { thread, pid, tid, parent, .. } => {
                self.owners.insert(thread, pid);
                for id in [pid, tid] {
                    self.first_tasks.entry(id).or_insert(TaskStart { pid, event });
                }
                // Exec replaces the machine's thread, but the guest's goes on.
                if let Some(process) = self.living(pid) {
                    process.threads +=
                        u64::from(parent.is_some() || process.threads == 0 || event == 0);
                }
            }
            Effect::EndThread { thread } => drop(self.owners.remove(&thread)),
            Effect::EndProcess { pid, status } => {
                if let Some(position) = self.living.remove(&pid) {
                    self.processes[position].end = Some(ProcessEnd { status, event, time });
                }
            }
            _ => {}
        }
    }

    fn living(&mut self, pid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(*self.living.get(&pid)?)
    }
}
