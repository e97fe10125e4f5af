//! How a session is resumed, and why it stops.

use hindsight_replay_log::{Moment, Pid, ThreadId};
use hindsight_vmm::Failure;

use super::Hit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Continue,
    /// Until this thread has executed one instruction. Others run as recorded.
    Step(ThreadId),
    /// Until a thread of this process is about to run, which stops as a step does.
    UntilProcess(Pid),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// Before the instruction. Resuming executes it, whether or not the breakpoint is still set.
    Breakpoint,
    Stepped,
    /// Rewound, with `rip` at the site. Resuming goes on after the site.
    Failure(Failure),
    /// The current thread is about to take this Linux signal.
    Signal(u8),
    /// After the access when going forward, and before it when going back.
    Watch(Hit),
    /// The current thread is at the `syscall` instruction.
    SyscallEntry(u64),
    /// It is past it, with the result.
    SyscallReturn(u64),
    /// At the moment that was asked for.
    Arrived,
    /// Going back has reached the start of the program that is followed.
    FirstMoment,
    /// The current thread is at the first instruction of a new program. Breakpoints are gone.
    Exec,
    /// The followed process has just made this one, which has not run. Only going forward stops for it.
    Fork(Pid),
    /// The last event is next: this is the last moment at which the program can be looked at.
    LastMoment,
    Interrupted,
    /// Nothing is left, and the digest has been checked. Resuming gives `End` again.
    End,
}

impl StopReason {
    /// Whether an [`crate::Observer`] may pass it over.
    pub(crate) fn is_optional(&self) -> bool {
        use StopReason::{Breakpoint, Signal, SyscallEntry, SyscallReturn, Watch};
        matches!(self, Breakpoint | Watch(_) | Signal(_) | SyscallEntry(_) | SyscallReturn(_))
    }
}

/// What one stretch of replay is to do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunPlan {
    pub how: Resume,
    /// It stops at the first moment that is not before this one.
    pub until: Moment,
    /// It is interrupted once the work has reached this.
    pub work: u64,
    /// It is also interrupted after this time, but only where that wastes nothing.
    pub pause: Option<std::time::Instant>,
    /// Whether breakpoints, watches and system calls stop it.
    pub observes: bool,
    pub evaluates: bool,
    pub prints: bool,
    /// The thread whose last instructions are left in the trail.
    pub trails: Option<ThreadId>,
    /// Groups may be replayed at the same time, with no stop for their signals and new programs. It must not observe.
    pub overlaps: bool,
}

impl RunPlan {
    /// With no breakpoint, assertion or output on the way.
    pub fn quietly_to(until: Moment) -> Self {
        let (observes, evaluates, prints, trails, overlaps) = Default::default();
        Self {
            how: Resume::Continue,
            until,
            work: u64::MAX,
            pause: None,
            observes,
            evaluates,
            prints,
            trails,
            overlaps,
        }
    }

    /// The same, for a caller that heeds no stop on the way.
    pub fn straight_to(until: Moment) -> Self {
        Self { overlaps: true, ..Self::quietly_to(until) }
    }

    pub fn forward(how: Resume, until: Moment) -> Self {
        Self { how, observes: true, evaluates: true, prints: true, ..Self::quietly_to(until) }
    }
}
