//! Putting the calls and events of groups that run at the same time into one order.
//!
//! Replay needs only that of each group, which the recorder's own sequence numbers give. Those of
//! [the calls](hindsight_abi::board::Bell::sequence) also put a write before the read that gets its bytes. So what comes
//! after a write waits here until that has returned, as does what comes after a [digest](super::last_digest) or a
//! [stored file](super::storing) that is not ready.

use std::collections::VecDeque;

use hindsight_replay_log::{Effect, Event, SpaceId, ThreadId};

use super::Recorder;
use super::ring::{CLOCK_NANOS, Rank, Records, Tally};
use crate::error::VmmError;

/// Once so many events and runs wait, or so many bytes of calls, a write that has not returned holds up nothing, and
/// the recorder waits for digests.
const MOST_ITEMS: usize = 1 << 10;
const MOST_WAITING: usize = 32 << 20;
const MOST_SPARE: usize = 4;
const LONGEST_PUT_OFF: usize = 8 << 10;
/// The clock of an event may lag behind those of the calls before it, but not by this much.
const CLOCK_SET_BACK: u64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Order {
    /// The last sequence number that the recorder has taken.
    last: u64,
    /// Each with its sequence number, by which they are sorted, and its clock.
    events: VecDeque<(u64, u64, Event)>,
    calls: Vec<Records>,
    spare: Vec<Vec<u8>>,
    pub open: Place,
    /// A thread is about to run, and what is due can be logged while it does.
    pub is_put_off: bool,
}

/// Where the open event belongs.
#[derive(Clone, Copy, Default)]
pub(super) enum Place {
    /// After all that happens until it is closed.
    #[default]
    Last,
    /// It has this number, unless it comes to depend on later ones.
    Opened(u64),
    /// The same for a call that the fast path has begun, before events that have been closed since.
    Begun(u64),
}

impl Order {
    /// The open event gets this effect.
    pub fn see(&mut self, effect: &Effect) {
        match (self.open, effect) {
            (_, Effect::Registers { .. } | Effect::Text { .. }) => {}
            (Place::Begun(_), _) | (_, Effect::Write { .. }) => self.open = Place::Last,
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.calls.is_empty()
    }

    pub fn events_mut(&mut self) -> impl Iterator<Item = &mut Event> {
        self.events.iter_mut().map(|(_, _, event)| event)
    }

    pub fn is_congested(&self) -> bool {
        self.events.len() + self.calls.len() > MOST_ITEMS
            || self.calls.iter().map(|it| it.waiting().len()).sum::<usize>() > MOST_WAITING
    }

    fn open_calls(&self, thread: ThreadId) -> Option<usize> {
        self.calls.iter().position(|it| it.thread == thread && it.end.is_none())
    }

    /// Drops the runs whose calls have all been logged.
    fn sweep(&mut self) {
        for mut done in self.calls.extract_if(.., |it| it.end.is_some() && it.waiting().is_empty())
        {
            done.bytes.clear();
            self.spare.extend((self.spare.len() < MOST_SPARE).then_some(done.bytes));
        }
    }
}

impl Recorder {
    pub(super) fn next_in_sequence(&mut self) -> u64 {
        let last = self.order.last;
        self.order.last = self.board().map_or(last + 2, |board| board.next_in_sequence(last));
        self.order.last
    }

    /// The thread is about to run for at most `budget`, after `unlogged` ticks that no event has counted.
    pub(super) fn expect_calls(
        &mut self,
        (thread, space): (ThreadId, SpaceId),
        unlogged: u64,
        budget: u64,
    ) {
        let sequence = self.next_in_sequence();
        let logged = Tally { unlogged, ticks_left: budget, sequence, ..Tally::default() };
        let bytes = self.order.spare.pop().unwrap_or_default();
        self.order.calls.push(Records { thread, space, bytes, logged_len: 0, logged, end: None });
    }

    /// Empties the ring of a thread that runs.
    pub(super) fn fetch_calls(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        let helper = self.machine.helper(thread)?;
        self.order.open_calls(thread).map_or(Ok(()), |index| self.order.calls[index].fetch(helper))
    }

    /// The thread's run has ended, and its ring is empty. Says what its calls have done, and where a call belongs
    /// that it has begun with the number `sending`. If it `goes_on_soon`, a few calls are left to be logged then.
    pub(super) fn end_calls(
        &mut self,
        thread: ThreadId,
        sending: Option<u64>,
        goes_on_soon: bool,
    ) -> Result<(Tally, Option<u64>), VmmError> {
        let end = self.next_in_sequence();
        let index = self.order.open_calls(thread).expect("they were expected");
        self.order.calls[index].end = Some(end);
        // With nothing to wait for, they are read only once.
        let can_wait = goes_on_soon && self.order.calls[index].waiting().len() <= LONGEST_PUT_OFF;
        if !can_wait && self.runs.is_empty() && self.open.is_none() && sending.is_none() {
            self.write_up_to(end, self.order.is_congested())?;
        }
        let total = self.order.calls[index].total()?;
        self.order.sweep();
        Ok((total, sending.map(|number| number.min(end).max(total.sequence))))
    }

    pub(super) fn log_in_order(&mut self, event: Event) -> Result<(), VmmError> {
        let is_whole = self.hashers.is_idle() && self.storing.is_idle();
        let is_due = self.runs.is_empty() && !self.order.is_put_off;
        let number = match std::mem::take(&mut self.order.open) {
            _ if self.order.is_empty() && is_due && is_whole => {
                return self.write_event(event, self.clock);
            }
            Place::Opened(number) | Place::Begun(number) => number,
            Place::Last => self.next_in_sequence(),
        };
        let index = self.order.events.partition_point(|other| other.0 <= number);
        self.order.events.insert(index, (number, self.clock, event));
        if is_due { self.write_what_is_due() } else { Ok(()) }
    }

    fn write_event(&mut self, mut event: Event, clock: u64) -> Result<(), VmmError> {
        let set_back = if self.board().is_some() { CLOCK_SET_BACK } else { CLOCK_NANOS };
        let least_change = if clock < self.logged_clock { set_back } else { CLOCK_NANOS };
        if clock.abs_diff(self.logged_clock) >= least_change {
            self.logged_clock = clock;
            event.effects.insert(0, Effect::Clock { unix_nanos: clock });
        }
        for effect in &event.effects {
            if let Effect::Digest { digest, .. } | Effect::EndSpace { digest, .. } = *effect {
                self.digests.add(digest);
            }
        }
        tracing::trace!(thread = %event.thread, ticks = ?event.ticks.exact(), cause = ?event.cause, "logging");
        self.event_count += 1;
        Ok(self.log.append(&event)?)
    }

    /// Empties every ring, and logs all that nothing can come before any more. No event may be open.
    pub(super) fn write_what_is_due(&mut self) -> Result<(), VmmError> {
        if self.order.is_empty() {
            return Ok(());
        }
        // A call that sends shows before it takes its number, and until it is in its ring.
        let now = self.next_in_sequence();
        let first_sending = self.first_sending();
        for calls in self.order.calls.iter_mut().filter(|it| it.end.is_none()) {
            calls.fetch(self.machine.memory(calls.space)?.helper())?;
        }
        let is_congested = self.order.is_congested();
        let last = first_sending.filter(|_| !is_congested).map_or(now, |it| it.min(now));
        self.write_up_to(last, is_congested).map(|()| self.order.sweep())
    }

    /// Nothing runs any more.
    pub(super) fn write_all(&mut self) -> Result<(), VmmError> {
        self.write_up_to(u64::MAX, true).map(|()| self.order.sweep())
    }

    /// It stops at an event that lacks a file, and unless it `may_wait`, at one that lacks a digest.
    fn write_up_to(&mut self, number: u64, may_wait: bool) -> Result<(), VmmError> {
        let (calendar, limit) = (std::cell::OnceCell::new(), (number, u64::MAX));
        loop {
            // An event comes after the calls that have its number.
            let event =
                self.order.events.front().map(|it| (it.0, u64::MAX)).filter(|&it| it <= limit);
            let (mut first, mut bound): (Option<(Rank, usize)>, _) = (None, event.unwrap_or(limit));
            for (index, calls) in self.order.calls.iter().enumerate() {
                let Some(rank) = calls.rank().filter(|&it| it <= bound) else { continue };
                match first {
                    Some((least, _)) if least <= rank => bound = rank,
                    _ => bound = first.replace((rank, index)).map_or(bound, |(least, _)| least),
                }
            }
            if let Some((_, index)) = first {
                let calendar = calendar.get_or_init(|| self.counter.calendar());
                self.order.calls[index].write(
                    &mut self.log,
                    bound,
                    calendar,
                    &mut self.logged_clock,
                )?;
            } else if let Some((_, clock, event)) = self.order.events.pop_front_if(|next| {
                event.is_some()
                    && !self.storing.holds_up(&next.2)
                    && self.hashers.complete(&mut next.2, may_wait)
            }) {
                self.write_event(event, clock)?;
            } else {
                break;
            }
        }
        Ok(())
    }
}
