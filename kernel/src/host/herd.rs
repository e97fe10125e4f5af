//! Finding the threads of one group that all poll for the same thing, such as the listeners of a server.
//!
//! Natively the first to wake takes it, and the others find nothing and sleep on. But a thread that waits for its turn is
//! slow to take it, so each detached poll returns, and each loser needs a turn to learn that it has lost. A thread that
//! has lost like that joins a **herd**. The kernel waits for its descriptors in its place, and looks at them again when
//! the thread has the turn.

use std::time::Duration;

use hindsight_vmm::{Pid, ThreadId};

use crate::kernel::Kernel;
use crate::task::Task;

/// With more pollers than this, the kernel takes on no other. Each needs descriptors of the recorder's.
const MOST_POLLERS: usize = 128;
/// A member leaves after so many polls, as the others may have gone. If they have not, it soon loses again.
const MOST_POLLS: u32 = 1024;
/// For so long after it began to wait, a member counts as waiting for the turn.
const EAGER: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Herds {
    /// The last thread whose poll is known to have found something, and when.
    last_woken: Option<(ThreadId, Duration)>,
    /// A guest has used `EPOLLEXCLUSIVE`, with which Linux wakes one waiter, but only of those in `epoll_wait` itself.
    pub has_exclusive: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Membership {
    #[default]
    None,
    /// Its poll has returned after another's, which may have been for the same thing.
    Suspected,
    Member {
        polls_left: u32,
    },
}

impl Membership {
    fn is_member(self) -> bool {
        matches!(self, Self::Member { .. })
    }
}

impl Kernel {
    /// The members of herds that are waiting, and when each began to.
    fn waiting_members(&self) -> impl Iterator<Item = (Pid, Duration)> {
        let is_member = |tid| self.processes.thread(tid).is_some_and(|it| it.herd.is_member());
        self.scheduler.pollers().filter(move |&(tid, _)| is_member(tid))
    }

    pub(super) fn has_waiting_herd(&self) -> bool {
        self.waiting_members().next().is_some()
    }

    /// Whether a member that `is_rival` is likely to want the turn soon. Whoever has that must then not keep it while
    /// it waits in a call, as nobody would look at the member's descriptors meanwhile.
    pub(super) fn is_herd_eager(&self, is_rival: &dyn Fn(Pid) -> bool) -> bool {
        let now = self.scheduler.now();
        self.waiting_members().any(|(tid, since)| now < since + EAGER && is_rival(tid))
    }

    /// Whether some member waits that is not sure to be looked at soon, as it is when a contested slice of its group ends.
    pub(super) fn needs_watch_for_herd(&self) -> bool {
        let is_covered = |tid| {
            let Some(member) = self.processes.thread(tid) else { return true };
            self.contested_slices().any(|id| self.machine.are_in_one_group(member.id, id))
        };
        !self.waiting_members().all(|(tid, _)| is_covered(tid))
    }
}

impl Task<'_> {
    /// Whether the kernel waits in the thread's place when that polls.
    pub fn is_in_herd(&self) -> bool {
        matches!(self.thread().herd, Membership::Member { polls_left: 1.. })
            && !self.kernel.host.herds.has_exclusive
            && self.kernel.scheduler.pollers().len() < MOST_POLLERS
    }

    /// The kernel is about to poll for it, so it has dealt with whatever its last poll found.
    pub fn note_members_poll(&mut self) {
        self.kernel.host.herds.last_woken = Some((self.id, self.kernel.now()));
        if let Membership::Member { polls_left } = &mut self.thread_mut().herd {
            *polls_left = polls_left.saturating_sub(1);
        }
    }

    pub fn leave_herd(&mut self) {
        self.thread_mut().herd = Membership::None;
    }

    /// A poll that it began at `started`, and that was detached, has found something.
    pub fn note_poll_woken(&mut self, started: Duration) {
        let now = self.kernel.now();
        let last = self.kernel.host.herds.last_woken.replace((self.id, now));
        let is_second = last.is_some_and(|(other, time)| {
            time > started && self.kernel.machine.are_in_one_group(self.id, other)
        });
        // It may have begun this poll in the slice in which it lost.
        if !self.is_in_herd() {
            self.thread_mut().herd =
                if is_second { Membership::Suspected } else { Membership::None };
        }
    }

    /// It has tried to read or accept something. If it has `found_nothing`, that was with `EAGAIN`.
    pub fn note_input(&mut self, found_nothing: bool) {
        if self.thread().herd == Membership::Suspected {
            self.thread_mut().herd = if found_nothing {
                Membership::Member { polls_left: MOST_POLLS }
            } else {
                Membership::None
            };
        }
    }
}
