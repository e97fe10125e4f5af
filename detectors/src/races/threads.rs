//! Each thread's clock, from its creation until its slot is used again.

use hindsight_abi::trace::Atomicity;
use hindsight_vmm::{Pid, SpaceId};

use super::Races;
use super::cell::{Cell, MOST_SLOTS};
use super::clock::{Clock, Slot};
use super::sync::Waiting;
use crate::ToolError;

pub struct Thread {
    pub clock: Clock,
    /// Its last record, as of the end of a batch.
    pub latest: u64,
    /// The last of its records that another thread may be ordered after.
    pub released: u64,
    /// Its last store that may have been a release, for all that the debug information says.
    pub unsure_store: u64,
    /// The record of a load that may be half of a lost update, and the other thread's update that it read.
    pub overwritten: Option<(u64, Cell)>,
    pub waiting: Option<Waiting>,
    pub pid: Pid,
    /// Its `pthread_t`.
    pub handle: (SpaceId, u64),
    pub has_ended: bool,
}

impl Thread {
    /// Its accesses after this record are as one. Plain code is held to more, as only it gets reports of all races.
    #[inline]
    pub fn last_release(&self, atomicity: Atomicity) -> u64 {
        let Self { released, unsure_store, .. } = *self;
        if atomicity == Atomicity::Plain { released.max(unsure_store) } else { released }
    }
}

#[derive(Default)]
pub struct Threads {
    pub all: Vec<Thread>,
    /// What came before any handler for `exit` was registered.
    registered: Clock,
    /// Some thread has made a plain access to watched memory.
    pub has_plain: bool,
}

impl Threads {
    pub fn release(&mut self, slot: Slot, record: u64, into: &mut Clock) {
        self.all[slot].released = record;
        into.join(&self.all[slot].clock);
        into.raise(slot, record);
    }

    pub fn acquire(&mut self, slot: Slot, from: &Clock) {
        self.all[slot].clock.join(from);
    }

    /// Orders a thread after what another did up to this record. The other's clock of that time is gone, and its present
    /// one can only order more.
    pub fn acquire_from(&mut self, slot: Slot, other: Slot, record: u64) {
        if let Ok([own, others]) = self.all.get_disjoint_mut([slot, other]) {
            own.clock.join_until(&others.clock, record);
            own.clock.raise(other, record);
            others.released = others.released.max(record);
        }
    }

    /// Orders a thread after all that the chosen ones have done.
    pub fn acquire_all(&mut self, slot: Slot, is_chosen: impl Fn(&Thread) -> bool) {
        for other in 0..self.all.len() {
            if is_chosen(&self.all[other]) {
                self.acquire_from(slot, other, self.all[other].latest);
            }
        }
    }
}

impl Races {
    /// Gives the slot of a thread that `creator` has made. That of one which the creator has waited for serves as well as
    /// a new one.
    pub fn start_thread(
        &mut self,
        creator: Option<Slot>,
        pid: Pid,
        handle: (SpaceId, u64),
    ) -> Result<Slot, ToolError> {
        let (threads, mut clock) = (&mut self.threads, Clock::default());
        creator
            .into_iter()
            .for_each(|creator| threads.release(creator, threads.all[creator].latest, &mut clock));
        let ended = || threads.all.iter().enumerate().filter(|(_, thread)| thread.has_ended);
        let awaited = ended().find(|(slot, thread)| thread.latest <= clock.get(*slot));
        let oldest = ended()
            .min_by_key(|(_, thread)| thread.latest)
            .filter(|_| threads.all.len() == MOST_SLOTS);
        let reused = awaited.or(oldest).map(|(slot, old)| {
            clock.join(&old.clock);
            (slot, old.latest)
        });
        // It must not take the cells of the slot's last thread for recent ones of its own.
        let latest = reused.map_or(0, |it| it.1);
        let thread = Thread {
            clock,
            latest,
            released: latest,
            unsure_store: 0,
            overwritten: None,
            waiting: None,
            pid,
            handle,
            has_ended: false,
        };
        threads.all.iter_mut().filter(|old| old.handle == handle).for_each(|old| old.handle.1 = 0);
        match reused {
            Some((slot, _)) => threads.all[slot] = thread,
            None if threads.all.len() == MOST_SLOTS => {
                return Err(ToolError::TooManyThreads(MOST_SLOTS));
            }
            None => threads.all.push(thread),
        }
        Ok(reused.map_or(threads.all.len() - 1, |it| it.0))
    }

    /// Orders a thread after all that the others have done, and them after what it has up to this record.
    pub fn meet_all(&mut self, slot: Slot, record: u64) {
        (0..self.threads.all.len())
            .for_each(|other| self.threads.acquire_from(other, slot, record));
        self.threads.acquire_all(slot, |_| true);
    }

    /// This is the last of the thread's records so far.
    pub fn note_progress(&mut self, slot: Slot, record: u64) {
        self.threads.all[slot].latest = record;
    }

    /// The first thread of a program has none until the C library has set it up.
    pub fn name_thread(&mut self, slot: Slot, handle: u64) {
        self.threads.all[slot].handle.1 = handle;
    }

    pub fn register_exit(&mut self, slot: Slot, record: u64) {
        let mut registered = std::mem::take(&mut self.threads.registered);
        self.threads.release(slot, record, &mut registered);
        self.threads.registered = registered;
    }

    /// The thread has called `exit`. `is_last` says that all the others of its process are done.
    pub fn exit(&mut self, slot: Slot, is_last: bool) {
        let Threads { all, registered, .. } = &mut self.threads;
        all[slot].clock.join(registered);
        let pid = all[slot].pid;
        self.threads.acquire_all(slot, |other| is_last && other.pid == pid);
    }

    pub fn end_thread(&mut self, slot: Slot) {
        self.threads.all[slot].has_ended = true;
    }
}
