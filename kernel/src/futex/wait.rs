//! Blocking on a futex word.

use std::time::Duration;

use hindsight_vmm::{Backing, UserAddr};

use super::{Key, Waiter};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::scheduler::Wake;
use crate::task::Task;
use crate::user::UserPtr;
use crate::wait;

impl Task<'_> {
    pub fn futex_key(&self, word: UserPtr<u32>, private: bool) -> SysResult<Key> {
        let addr = word.addr();
        if !addr.0.is_multiple_of(4) {
            return Err(Errno::EINVAL.into());
        }
        if !private {
            let region = self.regions()?.find(addr).ok_or(Errno::EFAULT)?;
            if let Backing::Shared { object, offset } = region.backing {
                return Ok(Key::Shared(object, offset + (addr.0 - region.range.start.0)));
            }
        }
        Ok(Key::Private(self.space, addr))
    }

    /// Whether the word lies where outsiders can map it, so that its waiters are the host's.
    pub fn is_hosts_futex(&self, addr: UserAddr) -> bool {
        let region =
            self.regions().ok().and_then(|regions| regions.find(addr)).filter(|_| self.is_real());
        matches!(region.map(|it| it.backing), Some(Backing::Shared { object, .. }) if self.kernel.objects.is_hosts(object))
    }

    /// Where the host finds such a word.
    pub fn hosts_futex(&mut self, address: u64) -> SysResult {
        Ok(self.kernel.machine.real_address(self.space, UserAddr(address), 1)?.unwrap_or(address))
    }

    /// Wakes up to `limit` waiters that share one of `bits`, and counts them.
    pub fn wake_futex(
        &mut self,
        word: UserPtr<u32>,
        key: Key,
        limit: usize,
        bits: u32,
    ) -> SysResult {
        let woken = self.kernel.futexes.wake(&mut self.kernel.scheduler, key, limit, bits);
        let left = (limit as u64 - woken).min(i32::MAX as u64);
        if left == 0 || matches!(key, Key::Private(..)) || !self.is_hosts_futex(word.addr()) {
            return Ok(woken);
        }
        let arguments = [
            self.hosts_futex(word.addr().0)?,
            libc::FUTEX_WAKE_BITSET as u64,
            left,
            0,
            0,
            bits.into(),
        ];
        Ok(woken + self.host()?.syscall(libc::SYS_futex, &arguments)??)
    }

    pub fn wait_on_futex(&mut self, key: Key, bits: u32, deadline: Option<Duration>) -> SysResult {
        let interrupted = if deadline.is_some() { Errno::EINTR } else { Errno::ERESTARTSYS };
        self.queue_up(key, Waiter { bits, ..Waiter::new(self.tid) }, deadline, interrupted)
    }

    /// Gives the index of the word that wakes it.
    pub fn wait_on_futexes(&mut self, keys: Vec<Key>, deadline: Option<Duration>) -> SysResult {
        for (index, key) in (0..).zip(keys) {
            self.kernel.futexes.push(key, Waiter { index: Some(index), ..Waiter::new(self.tid) });
        }
        wait::block(Vec::new(), deadline, |task, wake| {
            let woken = task.kernel.futexes.woken.remove(&task.tid);
            task.kernel.futexes.cancel(task.tid);
            Ok(woken.ok_or(if wake == Wake::TimedOut {
                Errno::ETIMEDOUT
            } else {
                Errno::ERESTARTSYS
            })?)
        })
    }

    pub(super) fn queue_up(
        &mut self,
        key: Key,
        waiter: Waiter,
        deadline: Option<Duration>,
        interrupted: Errno,
    ) -> SysResult {
        self.kernel.futexes.push(key, waiter);
        wait::block(Vec::new(), deadline, move |task, wake| match wake {
            // A waker has counted this thread, so the wake wins over a timeout or a signal.
            _ if !task.kernel.futexes.cancel(task.tid) => Ok(0),
            Wake::TimedOut => Err(Errno::ETIMEDOUT.into()),
            Wake::Ready | Wake::Interrupted => Err(interrupted.into()),
        })
    }
}
