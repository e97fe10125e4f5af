//! How the debugger wants the program to move, and what it is told when the program has stopped.

use std::ops::Range;

use gdbstub::common::Signal;
use hindsight_timeline::WatchKind;
use hindsight_vmm::{Pid, UserAddr};

use crate::signals;
use crate::traps::BreakpointKind;

#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    /// A thread to step, again and again for as long as it stays in the range.
    pub step: Option<(Pid, Range<u64>)>,
    /// The threads that gdb named.
    pub named: Vec<Pid>,
    /// gdb believes that no other thread runs.
    pub locked: bool,
    pub backward: bool,
}

impl Request {
    /// The thread that is to step alone, as it does to get past a breakpoint.
    pub fn lone_step(&self) -> Option<Pid> {
        self.step.as_ref().filter(|_| self.locked).map(|&(tid, _)| tid)
    }

    pub fn steps(&self, tid: Pid) -> bool {
        self.step.as_ref().is_some_and(|step| step.0 == tid)
    }

    /// Whether gdb can bear to hear of the thread.
    pub fn allows(&self, tid: Pid) -> bool {
        !self.locked || self.named.contains(&tid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Stepped,
    Breakpoint(BreakpointKind),
    Watch(WatchKind, UserAddr),
    SyscallEntry(u64),
    SyscallReturn(u64),
    /// A Linux signal.
    Signal(u8),
    Interrupted,
    /// A message says why.
    Announced,
    Exec,
    /// The thread has made this process.
    Fork(Pid),
    /// gdb reads the list of libraries again, and resumes.
    Libraries,
    /// The replay can go no further this way, and the program can still be looked at.
    EndOfHistory {
        backward: bool,
    },
    /// No thread is left.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stop {
    pub tid: Pid,
    pub reason: Reason,
}

impl Reason {
    pub fn signal(self) -> Signal {
        match self {
            Self::Signal(signal) => signals::from_linux(signal),
            Self::Interrupted => Signal::SIGINT,
            // gdb would take SIGTRAP for the end of one step of many, and carry on.
            Self::Announced => Signal::SIGZERO,
            _ => Signal::SIGTRAP,
        }
    }

    /// Its field in a stop reply, unless that is an exec's or a fork's.
    pub fn field(self) -> String {
        match self {
            Self::Breakpoint(BreakpointKind::Software) => "swbreak:;".to_owned(),
            Self::Breakpoint(BreakpointKind::Hardware) => "hwbreak:;".to_owned(),
            Self::Watch(WatchKind::Write, addr) => format!("watch:{:x};", addr.0),
            Self::Watch(WatchKind::Read, addr) => format!("rwatch:{:x};", addr.0),
            Self::Watch(WatchKind::Access, addr) => format!("awatch:{:x};", addr.0),
            Self::SyscallEntry(number) => format!("syscall_entry:{number:x};"),
            Self::SyscallReturn(number) => format!("syscall_return:{number:x};"),
            Self::Libraries => "library:;".to_owned(),
            Self::EndOfHistory { backward: true } => "replaylog:begin;".to_owned(),
            Self::EndOfHistory { backward: false } => "replaylog:end;".to_owned(),
            _ => String::new(),
        }
    }
}
