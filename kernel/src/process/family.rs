//! A process's place among parents and children, and the changes that a parent can wait for.

use hindsight_vmm::{ExitStatus, Pid};

use super::usage::Usage;
use crate::signal::Signal;
use crate::trace::Tracer;

/// A process's place in the tree, beyond its parent's pid.
#[derive(Default)]
pub struct Family {
    /// The thread of the parent that made it, or that took it over.
    pub parent_thread: Pid,
    /// Living and zombie, oldest first.
    pub children: Vec<Pid>,
    /// What its end sends the parent.
    pub exit_signal: Option<Signal>,
    pub has_execed: bool,
    /// That of its leader, once that has ended.
    pub tracer: Option<Tracer>,
    /// The latest change that the parent has not waited for.
    pub unreported: Option<Change>,
    /// What the children that it has waited for have used, with theirs.
    pub reaped_usage: Usage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Ended(ExitStatus),
    Stopped(Signal),
    Continued,
    /// A stop for a tracer, with its signal and event.
    Trapped(i32),
}

impl Change {
    /// As `wait` gives it.
    pub fn wait_status(self) -> i32 {
        match self {
            Self::Ended(ExitStatus::Exited(code)) => i32::from(code) << 8,
            Self::Ended(ExitStatus::Killed(signal)) => signal.into(),
            Self::Stopped(signal) => i32::from(signal.number()) << 8 | 0x7f,
            Self::Continued => 0xffff,
            Self::Trapped(code) => code << 8 | 0x7f,
        }
    }

    /// `si_code` and `si_status`.
    pub fn code_and_status(self) -> (i32, i32) {
        match self {
            Self::Ended(ExitStatus::Exited(code)) => (libc::CLD_EXITED, code.into()),
            Self::Ended(ExitStatus::Killed(signal)) => (libc::CLD_KILLED, signal.into()),
            Self::Stopped(signal) => (libc::CLD_STOPPED, signal.number().into()),
            Self::Continued => (libc::CLD_CONTINUED, libc::SIGCONT),
            Self::Trapped(code) => (libc::CLD_TRAPPED, code),
        }
    }
}
