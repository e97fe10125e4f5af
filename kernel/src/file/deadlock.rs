//! Names the process that holds a record lock, and finds deadlocks among guests.

use std::collections::BTreeSet;

use hindsight_vmm::Pid;

use super::locks::{Claim, LockOwner};
use crate::kernel::Kernel;
use crate::world::FileId;

impl Kernel {
    /// The processes other than `asker` whose locks on the file pass `test`.
    fn lock_holders(
        &self,
        asker: Pid,
        file: FileId,
        test: impl Fn(&LockOwner) -> bool,
    ) -> Vec<Pid> {
        let locks_of = |pid| self.processes.first_thread(pid)?.files.table.held_locks(file);
        let others = self.processes.pids().filter(|&pid| pid != asker);
        others.filter(|&pid| locks_of(pid).is_some_and(|locks| test(&locks))).collect()
    }

    /// A process other than `asker` that holds this very lock.
    pub fn holder_of(&self, lock: &Claim, asker: Pid) -> Option<Pid> {
        let holds = |owner: &LockOwner| owner.holds(lock);
        self.lock_holders(asker, lock.file, holds).first().copied()
    }

    /// Whether `pid` would be waiting, through any number of others, for a lock of its own.
    pub fn would_deadlock(&self, pid: Pid, claim: &Claim) -> bool {
        let (mut unseen, mut seen) = (vec![(pid, claim.clone())], BTreeSet::new());
        while let Some((waiter, claim)) = unseen.pop() {
            for holder in self.lock_holders(waiter, claim.file, |owner| owner.obstructs(&claim)) {
                if holder == pid {
                    return true;
                }
                if seen.insert(holder) {
                    let waits = self
                        .lock_waits
                        .iter()
                        .filter(|it| self.processes.process_of(it.tid) == Ok(holder));
                    unseen.extend(waits.filter_map(|wait| Some((holder, wait.claim.clone()?))));
                }
            }
        }
        false
    }
}
