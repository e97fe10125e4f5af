//! Runs that pass system calls, which the runtime replays from the helper's ring.
//!
//! The runtime answers a call only if it is as recorded, and then lets the thread run on. So it is given
//! only calls after which the thread stops by itself at the next event, short of the run's limit. Any
//! other call leaves the cache, and is checked and applied like every other event.

use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;

use hindsight_abi::fast_path::Calls;
use hindsight_abi::layout::{CONTROL_PAGE, RING};
use hindsight_abi::ring::SYSCALL_LEN;

use super::batch::Batch;
use super::limit::{Goal, RunLimit};
use super::{Replay, Turn};
use crate::assertion::{CheckProgress, Progress};
use crate::error::VmmError;
use crate::event::WORK_PER_EVENT;
use crate::helper::Shared;
use crate::index;

/// The system calls that a run has passed. They are applied, as by [`Replay::apply_next`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PassedCalls {
    pub count: u64,
    /// The number of the last, if the thread has executed nothing since.
    pub returning: Option<u64>,
}

/// The batch that was last put into a ring, and the memory that has this ring.
#[derive(Default)]
pub struct RingContent(Weak<Batch>, Weak<Shared>);

/// The calls that one run may pass.
pub struct CallSpan {
    batch: Rc<Batch>,
    /// The position of the first in the batch.
    first: usize,
    count: usize,
    /// Where the run starts.
    start: Progress,
    /// The most ticks that it may take.
    pub budget: u64,
}

impl CallSpan {
    /// Where the run is once it has passed `calls` and retired `ticks`. Both come from memory that the
    /// guest can write.
    pub fn progress(&self, calls: &Calls, ticks: u64) -> Result<Progress, VmmError> {
        let (wild, passed) = (|| VmmError::WildStore(CONTROL_PAGE), calls.count.get());
        let count = Some(index(passed)).filter(|&count| count <= self.count).ok_or_else(wild)?;
        let ticks = self.start.ticks.saturating_add(ticks).checked_sub(self.ticks_passed(calls));
        let is_plausible =
            !self.is_counted(count) || self.ticks_passed(calls) == self.ticks_of(count);
        Ok(Progress {
            event: self.start.event + passed,
            ticks: ticks.filter(|_| is_plausible).ok_or_else(wild)?,
            clock: self.batch.clock_before(self.first + count).unwrap_or(self.start.clock),
        })
    }

    /// Those of the events of the calls that the runtime has answered.
    fn ticks_passed(&self, calls: &Calls) -> u64 {
        self.budget.wrapping_add(self.start.ticks).wrapping_sub(calls.ticks_left.get())
    }

    /// Those that the log has for its first `count` calls.
    fn ticks_of(&self, count: usize) -> u64 {
        let offsets = self.batch.offsets();
        offsets[self.first + count].ticks - offsets[self.first].ticks
    }

    /// Whether those are exact.
    fn is_counted(&self, count: usize) -> bool {
        let offsets = self.batch.offsets();
        offsets[self.first + count].uncounted == offsets[self.first].uncounted
    }

    /// Where the call that follows its first `count` lies in the ring.
    fn ring_position(&self, count: usize) -> u64 {
        self.batch.offsets()[self.first + count].bytes as u64
    }
}

impl Replay {
    /// The calls that a free run of the turn's thread may pass, if there are any.
    pub(super) fn call_span(&self, turn: &Turn, limit: &RunLimit) -> Option<CallSpan> {
        let ((batch, first), position) = (self.cursor.batch()?, &self.position);
        if !batch.suits(turn.space) || position.checks != CheckProgress::default() {
            return None;
        }
        let beyond = self.cursor.beyond_batch().map(|event| Goal::of(event));
        let beyond = beyond.filter(|goal| goal.thread == batch.thread && goal.is_synchronous());
        let before_until = limit.until.event.saturating_sub(position.event).saturating_sub(1);
        let most = (batch.len() - first - usize::from(beyond.is_none())).min(index(before_until));
        let mut span =
            CallSpan { batch: batch.clone(), first, count: 0, start: self.progress(), budget: 0 };

        // Work is reckoned from the last event here.
        let work_left = limit.work.saturating_sub(position.work()).saturating_add(position.ticks);
        let work_of_events = |count: usize| count as u64 * WORK_PER_EVENT;
        let is_in_reach = |&count: &usize| {
            span.ticks_of(count).max(position.ticks) + work_of_events(count) < work_left
        };
        span.count = (1..=most).rev().find(is_in_reach)?;
        let (calls, more) = match beyond.filter(|_| first + span.count == batch.len()) {
            Some(goal) => (span.count, goal.ticks.most().0),
            None => (span.count + 1, 0),
        };
        let to_goal = if span.is_counted(calls) {
            span.ticks_of(calls).saturating_add(more)
        } else {
            u64::MAX
        };
        // A branch is charged before it runs, so one that faults needs a tick to spare.
        let ticks = to_goal.saturating_add(1).min(work_left - work_of_events(span.count));
        span.budget = ticks.checked_sub(position.ticks)?.min(self.stride.ticks());
        Some(span)
    }

    /// Gives the span's calls to the runtime of the turn's thread, for its next run.
    pub(super) fn offer_calls(&mut self, turn: &Turn, span: &CallSpan) -> Result<(), VmmError> {
        let helper = self.machine.memory(turn.space)?.helper();
        helper.map_ring()?;
        let shared = helper.shared();
        let wanted = RingContent(Rc::downgrade(&span.batch), Rc::downgrade(shared));
        if !(self.ring.0.ptr_eq(&wanted.0) && self.ring.1.ptr_eq(&wanted.1)) {
            shared.write(RING.start, span.batch.bytes());
            self.ring = wanted;
        }
        shared.settings().calls.ring_end.set(span.ring_position(span.count));
        let calls = &shared.control().calls;
        calls.head.store(span.ring_position(0), Relaxed);
        calls.ticks_left.set(span.budget.wrapping_add(span.start.ticks));
        Ok(())
    }

    /// Moves past the calls that the runtime has answered in a run of `ticks`, and to the run's end.
    pub(super) fn pass_calls(
        &mut self,
        turn: &Turn,
        span: CallSpan,
        ticks: u64,
    ) -> Result<PassedCalls, VmmError> {
        let calls = &self.machine.memory(turn.space)?.shared().control().calls;
        let (count, passed) = (calls.count.get(), span.ticks_passed(calls));
        let end = span.progress(calls, ticks)?;
        if calls.head.load(Relaxed) != span.ring_position(index(count)) {
            return Err(VmmError::WildStore(CONTROL_PAGE));
        }
        let last = index(count).checked_sub(1).map(|last| span.batch.expected(span.first + last).0);
        if last.is_some() {
            tracing::trace!(count, last = end.event, thread = %turn.thread, "passed calls");
            self.position.ticks = passed;
            self.position.pass(count);
            self.set_clock(end.clock);
            // The cursor uses the batch's buffers again if nothing else holds it.
            drop(span);
            self.cursor.pass(index(count));
        }
        self.position.ticks = end.ticks;
        let here = (end.ticks, self.moment().rip.0);
        let last = last.filter(|call| here == (0, call.rip.wrapping_add(SYSCALL_LEN)));
        Ok(PassedCalls { count, returning: last.map(|call| call.number) })
    }
}
