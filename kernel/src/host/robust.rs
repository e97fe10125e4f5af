//! The robust locks of a real thread, for the case that an outsider kills it.
//!
//! Linux then releases those on its list, at once. For a lock in a file that is right, as outsiders may wait for
//! it. But in the guests' own shared memory the store would race with whichever guest is running. So while a
//! thread holds only such locks and does not have the turn, the host has no list, and the kernel knows the locks.

use hindsight_vmm::{ObjectId, Pid, UserAddr, VmmError};

use crate::error::{RunError, tolerate};
use crate::futex::{Key, abandoned};
use crate::kernel::Kernel;
use crate::task::Task;

const HEAD_LEN: u64 = 24;

/// A lock's word.
pub type Held = (ObjectId, u64);

impl Task<'_> {
    /// Call at the end of the thread's turn.
    pub fn take_over_robust_locks(&mut self) -> Result<(), RunError> {
        if !self.thread().held_locks.is_empty()
            || !self.kernel.machine.regions(self.space)?.shares_stores()
        {
            return Ok(());
        }
        let words = tolerate(self.robust_words())?.unwrap_or_default();
        let (hosts, words): (Vec<_>, _) =
            words.into_iter().partition(|word| self.is_hosts_futex(word.addr()));
        if !hosts.is_empty() && !self.kernel.machine.has_listed_locks(self.id) {
            return Ok(());
        }
        let held =
            Vec::from_iter(words.into_iter().filter_map(
                |word| match self.futex_key(word, false) {
                    Ok(Key::Shared(object, offset)) => Some((object, offset)),
                    _ => None,
                },
            ));
        if !held.is_empty() {
            self.set_hosts_list(UserAddr(0))?;
            self.thread_mut().held_locks = held;
        }
        Ok(())
    }

    /// Call before the thread runs.
    pub(super) fn return_robust_locks(&mut self) -> Result<(), VmmError> {
        match std::mem::take(&mut self.thread_mut().held_locks).is_empty() {
            true => Ok(()),
            false => self.set_hosts_list(self.thread().robust_list),
        }
    }

    fn set_hosts_list(&self, head: UserAddr) -> Result<(), VmmError> {
        match self.kernel.machine.has_listed_locks(self.id) {
            true => Ok(()),
            false => self.mirror(libc::SYS_set_robust_list, &[head.0, HEAD_LEN]),
        }
    }
}

impl Kernel {
    /// The process has been killed.
    pub(super) fn release_held_locks(&mut self, pid: Pid) -> Result<(), VmmError> {
        for tid in self.processes.tids(pid) {
            let held =
                self.task(tid).map(|mut task| std::mem::take(&mut task.thread_mut().held_locks));
            let tid = self.seen_by(pid, tid);
            for (object, offset) in held.into_iter().flatten() {
                self.machine.update_word(object, offset, |word| abandoned(word, tid))?;
            }
        }
        Ok(())
    }
}
