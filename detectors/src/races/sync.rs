//! The order that the C library's locks, semaphores, barriers and joins give.
//!
//! It is that which POSIX promises, and not that which the library's own instructions happen to give. So two readers of
//! one lock stay unordered, and a condition variable orders only by its mutex.

use std::cell::RefCell;
use std::rc::Rc;

use hindsight_abi::call::int;

use super::clock::{Clock, Slot};
use super::shadow::{Location, locate};
use super::{Accessing, Races};
use crate::hooks::Sync;

#[derive(Default)]
pub struct SyncObject {
    clock: Clock,
    /// What the readers of a reader-writer lock have released.
    readers: Clock,
    /// Who holds such a lock for writing.
    owner: Option<Slot>,
    /// How many are known to hold it for reading.
    read_locks: u64,
    /// Who has called `pthread_once`, until one such call is done.
    callers: Option<Vec<Slot>>,
    is_done: bool,
    /// What the threads that have come to a barrier's present round have released.
    round: Rc<RefCell<Clock>>,
}

/// What a thread that is in a call will be ordered after. By its return, the object may serve others.
pub enum Waiting {
    Round(Rc<RefCell<Clock>>),
    Thread(Slot),
}

fn location(by: &Accessing<'_>, sync: Sync, operands: &[u64; 6]) -> Option<Location> {
    locate(by.replay, by.space, operands[usize::from(sync == Sync::Wait)])
}

impl Races {
    pub fn enter_sync(&mut self, by: &Accessing<'_>, sync: Sync, operands: &[u64; 6], record: u64) {
        let (threads, slot) = (&mut self.threads, by.slot);
        if sync == Sync::Join {
            let joined =
                threads.all.iter().position(|thread| thread.handle == (by.space, operands[0]));
            threads.all[slot].waiting = joined.map(Waiting::Thread);
        }
        if matches!(
            sync,
            Sync::Join | Sync::Lock | Sync::LockStream | Sync::ReadLock | Sync::WriteLock
        ) {
            return;
        }
        let Some(location) = location(by, sync, operands) else { return };
        if sync == Sync::Init {
            return drop(self.objects.remove(&location));
        }
        let object = self.objects.entry(location).or_default();
        match sync {
            Sync::UnlockEither
                if object.owner.take_if(|owner| *owner == slot).is_none()
                    && object.read_locks != 0 =>
            {
                object.read_locks -= 1;
                threads.release(slot, record, &mut object.readers);
            }
            Sync::Barrier => {
                threads.release(slot, record, &mut object.round.borrow_mut());
                threads.all[slot].waiting = Some(Waiting::Round(object.round.clone()));
            }
            Sync::Once if object.is_done => {}
            Sync::Once => {
                object.callers.get_or_insert_default().push(slot);
                threads.acquire(slot, &object.clock);
            }
            _ => threads.release(slot, record, &mut object.clock),
        }
    }

    /// A call that is left by cancellation has no result.
    pub fn leave_sync(
        &mut self,
        by: &Accessing<'_>,
        sync: Sync,
        operands: &[u64; 6],
        result: Option<u64>,
        record: u64,
    ) {
        let (threads, slot) = (&mut self.threads, by.slot);
        let has_succeeded =
            result.is_some_and(|result| [0, libc::EOWNERDEAD].contains(&int(result)));
        match (sync, &threads.all[slot].waiting) {
            (Sync::Join, &Some(Waiting::Thread(joined))) if has_succeeded => {
                return threads.acquire_from(slot, joined, threads.all[joined].latest);
            }
            (Sync::Lock | Sync::ReadLock | Sync::WriteLock, _) if !has_succeeded => return,
            (Sync::Init | Sync::Unlock | Sync::UnlockEither | Sync::Join, _) => return,
            _ => {}
        }
        // The owner of a robust mutex has died, and never unlocked it.
        if result.is_some_and(|result| int(result) == libc::EOWNERDEAD) && sync != Sync::LockStream
        {
            threads.acquire_all(slot, |thread| thread.has_ended);
        }
        let Some(location) = location(by, sync, operands) else { return };
        let object = self.objects.entry(location).or_default();
        match sync {
            Sync::ReadLock => object.read_locks += 1,
            Sync::WriteLock => {
                object.owner = Some(slot);
                threads.acquire(slot, &object.readers);
            }
            Sync::Barrier if let Some(Waiting::Round(round)) = threads.all[slot].waiting.take() => {
                threads.acquire(slot, &round.borrow());
                if Rc::ptr_eq(&round, &object.round) {
                    object.round = Rc::default();
                }
            }
            // One of the callers has run the routine, and may not have returned yet.
            Sync::Once if let Some(callers) = object.callers.take_if(|_| result.is_some()) => {
                callers
                    .into_iter()
                    .for_each(|caller| threads.release(caller, record, &mut object.clock));
                object.is_done = true;
            }
            // The routine has thrown, and the next caller runs it again.
            Sync::Once if result.is_none() => threads.release(slot, record, &mut object.clock),
            _ => {}
        }
        threads.acquire(slot, &object.clock);
    }
}
