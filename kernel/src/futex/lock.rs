//! Priority-inheriting futexes: locks that the kernel hands from owner to waiter.
//!
//! Priorities decide nothing here, so there is nothing to inherit.

use std::time::Duration;

use hindsight_vmm::Pid;

use super::{Key, OWNER, OWNER_DIED, WAITERS, Waiter};
use crate::errno::Errno;
use crate::error::{RunError, SysResult, tolerate};
use crate::scheduler::Wake;
use crate::task::Task;
use crate::user::UserPtr;

fn owner(value: u32) -> Pid {
    Pid((value & OWNER).cast_signed())
}

impl Task<'_> {
    /// Takes the lock if it is free. Otherwise marks it as contended, and gives false.
    pub fn try_lock(&mut self, word: UserPtr<u32>) -> SysResult<bool> {
        let value = self.read(word)?;
        match self.global(owner(value)) {
            Pid(0) => {
                self.write(word, &(value & OWNER_DIED | self.local(self.tid).0.cast_unsigned()))?;
                Ok(true)
            }
            owner if owner == self.tid => Err(Errno::EDEADLK.into()),
            owner if !self.kernel.processes.has_thread(owner) => Err(Errno::ESRCH.into()),
            _ => self.write(word, &(value | WAITERS)).map(|()| false),
        }
    }

    pub fn lock(&mut self, word: UserPtr<u32>, key: Key, deadline: Option<Duration>) -> SysResult {
        if self.try_lock(word)? {
            return Ok(0);
        }
        let waiter = Waiter { lock: Some(word), ..Waiter::new(self.tid) };
        self.queue_up(key, waiter, deadline, Errno::ERESTARTNOINTR)
    }

    /// Waits on `key` until [`Self::requeue_to_lock`] and then the lock's owner have done their part.
    pub fn wait_for_requeue(
        &mut self,
        key: Key,
        lock: (Key, UserPtr<u32>),
        deadline: Option<Duration>,
    ) -> SysResult {
        let waiter = Waiter { next_lock: Some(lock), ..Waiter::new(self.tid) };
        self.queue_up(key, waiter, deadline, Errno::EAGAIN)
    }

    /// Has up to `limit` waiters take the lock or wait for it, and counts them.
    pub fn requeue_to_lock(&mut self, from: Key, to: Key, limit: u64) -> SysResult {
        let mut count = 0;
        while count < limit
            && let Some(first) = self.kernel.futexes.queues.get(&from).and_then(|it| it.front())
        {
            let tid = first.tid;
            let (_, word) = first.next_lock.filter(|&(key, _)| key == to).ok_or(Errno::EINVAL)?;
            let has_lock = self.kernel.task(tid).ok_or(Errno::ESRCH)?.try_lock(word)?;
            self.kernel.futexes.cancel(tid);
            if has_lock {
                self.kernel.scheduler.wake(tid, Wake::Ready);
            } else {
                self.kernel.futexes.push(to, Waiter { lock: Some(word), ..Waiter::new(tid) });
            }
            count += 1;
        }
        Ok(count)
    }

    pub fn unlock(&mut self, word: UserPtr<u32>, key: Key) -> SysResult {
        if owner(self.read(word)?) != self.local(self.tid) {
            return Err(Errno::EPERM.into());
        }
        self.hand_over(word, key, 0).map(|()| 0)
    }

    /// Passes the lock to its first waiter, or frees it, and sets `flags` in its word.
    pub(super) fn hand_over(&mut self, word: UserPtr<u32>, key: Key, flags: u32) -> SysResult<()> {
        let Some(heir) = self.kernel.futexes.pop(key, |waiter| waiter.lock.is_some()) else {
            return self.write(word, &flags);
        };
        self.kernel.scheduler.wake(heir.tid, Wake::Ready);
        self.write(word, &(self.local(heir.tid).0.cast_unsigned() | WAITERS | flags))
    }

    /// Passes on the contended locks of a thread that is ending.
    pub fn release_owned_locks(&mut self) -> Result<(), RunError> {
        let contended: Vec<_> = (self.kernel.futexes.queues.iter())
            .filter_map(|(&key, queue)| Some((key, queue.front()?.tid, queue.front()?.lock?)))
            .collect();
        let dying = self.local(self.tid);
        for (key, heir, word) in contended {
            if let Some(mut heir) = self.kernel.task(heir)
                && tolerate(heir.read(word))?.map(owner) == Some(dying)
            {
                tolerate(heir.hand_over(word, key, OWNER_DIED))?;
            }
        }
        Ok(())
    }
}
