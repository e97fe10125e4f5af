//! Robust futexes: the list of locks that a thread holds, walked when it ends.

use hindsight_vmm::{Pid, UserAddr};

use super::{ANY_BITS, OWNER, OWNER_DIED, WAITERS};
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

/// Linux's bound on the walk, which a circular list would otherwise never finish.
const ROBUST_LIST_LIMIT: usize = 2048;
/// Marks a link to a priority-inheriting lock.
const INHERITING: u64 = 1;

fn word_of(link: u64, offset: u64) -> UserPtr<u32> {
    UserPtr::new(UserAddr((link & !INHERITING).wrapping_add(offset)))
}

/// What a lock's word becomes when the thread ends.
pub fn abandoned(value: u32, tid: Pid) -> u32 {
    if value & OWNER == tid.0.cast_unsigned() { value & WAITERS | OWNER_DIED } else { value }
}

impl Task<'_> {
    pub fn release_robust_futexes(&mut self) -> SysResult<()> {
        self.walk_robust_list(&mut Self::abandon)
    }

    /// The words of the locks that the thread holds, or is taking or releasing.
    pub fn robust_words(&mut self) -> SysResult<Vec<UserPtr<u32>>> {
        let mut words = Vec::new();
        let walked = self.walk_robust_list(&mut |_, link, offset, _| {
            words.push(word_of(link, offset));
            Ok(())
        });
        walked.map(|()| words)
    }

    fn walk_robust_list(
        &mut self,
        visit: &mut impl FnMut(&mut Self, u64, u64, bool) -> SysResult<()>,
    ) -> SysResult<()> {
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
                visit(self, link, offset, false)?;
            }
            link = next;
        }
        if pending == 0 { Ok(()) } else { visit(self, pending, offset, true) }
    }

    /// `pending` means that the thread was in the middle of taking or releasing the lock.
    fn abandon(&mut self, link: u64, offset: u64, pending: bool) -> SysResult<()> {
        let word = word_of(link, offset);
        let key = self.futex_key(word, false)?;
        let value = self.read(word)?;
        let owned = abandoned(value, self.local(self.tid)) != value;
        if link & INHERITING != 0 {
            return if owned { self.hand_over(word, key, OWNER_DIED) } else { Ok(()) };
        }
        if owned {
            self.write(word, &abandoned(value, self.local(self.tid)))?;
        }
        // An outsider may have begun to wait since the word was read.
        let has_waiters = value & WAITERS != 0 || self.is_hosts_futex(word.addr());
        if owned && has_waiters || pending && value & OWNER == 0 {
            self.wake_futex(word, key, 1, ANY_BITS)?;
        }
        Ok(())
    }
}
