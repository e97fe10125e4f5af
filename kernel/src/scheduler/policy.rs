//! The choices of scheduling, apart from the bookkeeping of waits.

use std::time::Duration;

use hindsight_vmm::{Pid, Ticks};

/// The most ticks in a turn, which take a few milliseconds.
pub const LONGEST_TURN: u64 = 1 << 20;
/// A turn ends up to this many instructions after a tick, so that it can split `counter++`.
const MOST_EXTRA_INSTRUCTIONS: u32 = 64;

/// Why a thread wants a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnqueueReason {
    /// It is the only thread, whatever else is true of it.
    Alone,
    /// It has never had one.
    Started,
    /// Its wait may be over, or it has a signal to take.
    Woken,
    /// It used up its last turn.
    Spent,
    /// It used up its last turn in a loop that seems to wait for another thread.
    Spinning,
    /// It gave up the rest of its last turn, or the policy took that away.
    Yielded,
}

/// A place where a turn can end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreemptionPoint {
    /// The thread has made a system call.
    Syscall,
    /// The thread has started another.
    NewThread,
}

/// Decides who runs next, and for how long. Each thread that it is given must get a turn in the end.
/// Times are on the monotonic clock.
pub trait Policy {
    /// Takes a thread that it does not hold already.
    fn add(&mut self, tid: Pid, why: EnqueueReason, now: Duration);
    /// Forgets a thread that has ended.
    fn remove(&mut self, tid: Pid);
    /// Gives up the thread that runs next, of those that `may_run`, with the ticks that its turn lasts.
    fn next(&mut self, now: Duration, may_run: &dyn Fn(Pid) -> bool) -> Option<(Pid, Ticks)>;
    /// Whether it would change nothing to end a turn that keeps only its rivals from running.
    fn is_uncontested(&self, _is_rival: &dyn Fn(Pid) -> bool) -> bool {
        false
    }
    /// Whether a turn should end early for a thread that is starving, and once its own only spins.
    fn is_fair(&self) -> bool {
        false
    }
    /// When [`Self::next`] will have a thread, if it is holding some back.
    fn holds_until(&self) -> Option<Duration> {
        None
    }
    /// Whether a turn may end at a [`PreemptionPoint::Syscall`].
    fn heeds_syscalls(&self) -> bool {
        false
    }

    /// Whether the thread's turn ends here.
    fn switches_at(&mut self, tid: Pid, point: PreemptionPoint) -> bool;
    /// How far past its last tick a slice goes, when something else may come next.
    fn extra_instructions(&mut self) -> u32;
}

/// Draws how far past its last tick a slice goes. Most draws are small, as extra instructions are slow
/// and most loops are short.
pub fn random_extra_instructions(random: &mut fastrand::Rng) -> u32 {
    let most = MOST_EXTRA_INSTRUCTIONS / if random.u8(..8) == 0 { 1 } else { 8 };
    random.u32(..most)
}
