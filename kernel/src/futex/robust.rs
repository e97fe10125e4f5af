//! Robust futexes: the list of locks that a thread holds, walked when it ends.

use hindsight_vmm::UserAddr;

use super::{ANY_BITS, OWNER, OWNER_DIED, WAITERS};
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

/// Linux's bound on the walk, which a circular list would otherwise never finish.
const ROBUST_LIST_LIMIT: usize = 2048;
/// Marks a link to a priority-inheriting lock.
const INHERITING: u64 = 1;

impl Task<'_> {
    pub fn release_robust_futexes(&mut self) -> SysResult<()> {
        let head = self.thread().robust_list;
        if head.0 == 0 {
            return Ok(());
        }
        let [mut link, offset, pending]: [u64; 3] = self.read(UserPtr::new(head))?;
        for _ in 0..ROBUST_LIST_LIMIT {
            let entry = UserAddr(link & !INHERITING);
            if entry == head {
                break;
            }
            let next = self.read(UserPtr::new(entry))?;
            if entry.0 != pending & !INHERITING {
                self.abandon(link, offset, false)?;
            }
            link = next;
        }
        if pending == 0 { Ok(()) } else { self.abandon(pending, offset, true) }
    }

    /// `pending` means that the thread was in the middle of taking or releasing the lock.
    fn abandon(&mut self, link: u64, offset: u64, pending: bool) -> SysResult<()> {
        let word = UserPtr::<u32>::new(UserAddr((link & !INHERITING).wrapping_add(offset)));
        let key = self.futex_key(word, false)?;
        let value = self.read(word)?;
        let owned = value & OWNER == self.tid.0.cast_unsigned();
        if link & INHERITING != 0 {
            return if owned { self.hand_over(word, key, OWNER_DIED) } else { Ok(()) };
        }
        if owned {
            self.write(word, &(value & WAITERS | OWNER_DIED))?;
        }
        if owned && value & WAITERS != 0 || pending && value & OWNER == 0 {
            self.kernel.futexes.wake(&mut self.kernel.scheduler, key, 1, ANY_BITS);
        }
        Ok(())
    }
}
