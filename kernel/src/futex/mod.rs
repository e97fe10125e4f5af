//! The queues of threads that wait on futex words. Waiters are woken in the order in which they came.

mod lock;
mod robust;
mod wait;

use std::collections::{BTreeMap, VecDeque};

use hindsight_vmm::{ObjectId, Pid, SpaceId, UserAddr};

pub use self::robust::abandoned;
use crate::scheduler::{Scheduler, Wake};
use crate::user::UserPtr;

/// The bitset that matches every waiter.
pub const ANY_BITS: u32 = u32::MAX;

/// The parts of a word that holds a robust or priority-inheriting lock.
const WAITERS: u32 = 1 << 31;
const OWNER_DIED: u32 = 1 << 30;
const OWNER: u32 = OWNER_DIED - 1;

/// A futex word, whatever address it is seen at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Private(SpaceId, UserAddr),
    Shared(ObjectId, u64),
}

struct Waiter {
    tid: Pid,
    bits: u32,
    /// Where it sees the word, if it waits to be handed a priority-inheriting lock.
    lock: Option<UserPtr<u32>>,
    /// The priority-inheriting lock that it waits to be requeued to, if it does.
    next_lock: Option<(Key, UserPtr<u32>)>,
    /// Its place among several words that the thread waits on at once.
    index: Option<u64>,
}

impl Waiter {
    fn new(tid: Pid) -> Self {
        Self { tid, bits: ANY_BITS, lock: None, next_lock: None, index: None }
    }

    fn is_plain(&self) -> bool {
        self.lock.is_none() && self.next_lock.is_none()
    }
}

#[derive(Default)]
pub struct Futexes {
    /// No queue is empty.
    queues: BTreeMap<Key, VecDeque<Waiter>>,
    /// The queue that each waiter is in, by its thread and its index.
    keys: BTreeMap<(Pid, Option<u64>), Key>,
    /// The index of the word that has woken each thread which waited on several.
    woken: BTreeMap<Pid, u64>,
}

impl Futexes {
    fn push(&mut self, key: Key, waiter: Waiter) {
        self.keys.insert((waiter.tid, waiter.index), key);
        self.queues.entry(key).or_default().push_back(waiter);
    }

    /// Removes the first waiter that is `wanted`.
    fn pop(&mut self, key: Key, wanted: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let queue = self.queues.get_mut(&key)?;
        let waiter = queue.remove(queue.iter().position(wanted)?)?;
        if queue.is_empty() {
            self.queues.remove(&key);
        }
        self.keys.remove(&(waiter.tid, waiter.index));
        Some(waiter)
    }

    /// Stops the thread waiting. False if it was not, or has been woken.
    pub fn cancel(&mut self, tid: Pid) -> bool {
        let mut was_waiting = false;
        while let Some((_, &key)) = self.keys.range((tid, None)..).next().filter(|it| it.0.0 == tid)
            && self.pop(key, |waiter| waiter.tid == tid).is_some()
        {
            was_waiting = true;
        }
        self.woken.remove(&tid);
        was_waiting
    }

    /// Moves up to `limit` waiters to another word, and counts them.
    pub fn requeue(&mut self, from: Key, to: Key, limit: usize) -> u64 {
        let moved: Vec<_> =
            std::iter::from_fn(|| self.pop(from, Waiter::is_plain)).take(limit).collect();
        let count = moved.len() as u64;
        moved.into_iter().for_each(|waiter| self.push(to, waiter));
        count
    }

    /// Wakes up to `limit` waiters that share one of `bits`, and counts them.
    pub fn wake(&mut self, scheduler: &mut Scheduler, key: Key, limit: usize, bits: u32) -> u64 {
        let mut count = 0;
        while count < limit
            && let Some(waiter) = self.pop(key, |it| it.is_plain() && it.bits & bits != 0)
        {
            if let Some(index) = waiter.index {
                self.cancel(waiter.tid);
                self.woken.insert(waiter.tid, index);
            }
            match key {
                Key::Private(..) => scheduler.wake_for_lock(waiter.tid),
                Key::Shared(..) => scheduler.wake(waiter.tid, Wake::Ready),
            }
            count += 1;
        }
        count as u64
    }

    /// The space's private words that have waiters. Each comes with their number, if any wake would wake them.
    pub fn private_words(&self, space: SpaceId) -> impl Iterator<Item = (UserAddr, Option<usize>)> {
        /// So that this costs no more as more threads wait.
        const MOST_COUNTED: usize = 64;
        let words = Key::Private(space, UserAddr(0))..=Key::Private(space, UserAddr(u64::MAX));
        self.queues.range(words).filter_map(|(key, queue)| {
            let Key::Private(_, address) = *key else { return None };
            let is_plain = queue.len() <= MOST_COUNTED && queue.iter().all(Waiter::is_plain);
            Some((address, is_plain.then_some(queue.len())))
        })
    }

    /// Has all that wait on words in shared memory look at them again.
    pub fn wake_shared(&mut self, scheduler: &mut Scheduler) {
        for key in
            Vec::from_iter(self.queues.keys().copied().filter(|key| matches!(key, Key::Shared(..))))
        {
            self.wake(scheduler, key, usize::MAX, ANY_BITS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_are_woken_in_order_and_by_their_bits() {
        let (mut futexes, mut scheduler) = (Futexes::default(), Scheduler::new(0));
        let key = Key::Shared(ObjectId(0), 0);
        for (tid, bits) in [(1, 0b01), (2, 0b10), (3, 0b10)] {
            futexes.push(key, Waiter { bits, ..Waiter::new(Pid(tid)) });
        }
        assert_eq!(futexes.wake(&mut scheduler, key, 1, 0b10), 1);
        assert_eq!([1, 2, 3].map(|tid| futexes.cancel(Pid(tid))), [true, false, true]);
    }
}
