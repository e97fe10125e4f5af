//! Blocking on a futex word.

use std::time::Duration;

use hindsight_vmm::Backing;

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

    pub fn wait_on_futex(&mut self, key: Key, bits: u32, deadline: Option<Duration>) -> SysResult {
        let interrupted = if deadline.is_some() { Errno::EINTR } else { Errno::ERESTARTSYS };
        self.queue_up(key, Waiter { bits, ..Waiter::new(self.tid) }, deadline, interrupted)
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
