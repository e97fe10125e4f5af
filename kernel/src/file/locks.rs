//! Which process holds which record locks, and who waits for one.
//!
//! The world decides who gets a lock, but sees all guests as one process. This copy of the ranges
//! serves to name a holder and to find deadlocks.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;
use rangemap::RangeMap;

use crate::file::world_file::WorldFile;
use crate::world::{FileId, RangeLock};

/// A process's record locks on one file.
pub struct LockOwner {
    /// The description that holds them in the world.
    pub file: WorldFile,
    /// The kind of lock on each range.
    held: RefCell<RangeMap<u64, i16>>,
}

/// A lock of some kind on a range of a file, or its release.
#[derive(Clone)]
pub struct Claim {
    pub file: FileId,
    pub range: Range<u64>,
    pub kind: i16,
}

/// A thread's attempt to get a lock. It counts for as long as the blocked call holds it.
pub struct LockWait {
    pub tid: Pid,
    pub file: FileId,
    /// Only a lock that a process would own can be part of a deadlock.
    pub claim: Option<Claim>,
}

impl LockOwner {
    pub fn new(file: WorldFile) -> Self {
        Self { file, held: RefCell::default() }
    }

    /// Notes what the world has granted.
    pub fn note(&self, Claim { range, kind, .. }: Claim) {
        match kind {
            RangeLock::UNLOCK => self.held.borrow_mut().remove(range),
            _ => self.held.borrow_mut().insert(range, kind),
        }
    }

    /// Whether it holds this very lock.
    pub fn holds(&self, lock: &Claim) -> bool {
        self.held.borrow().get_key_value(&lock.range.start) == Some((&lock.range, &lock.kind))
    }

    pub fn obstructs(&self, claim: &Claim) -> bool {
        let held = self.held.borrow();
        held.overlapping(&claim.range)
            .any(|(_, &kind)| [kind, claim.kind].contains(&RangeLock::WRITE))
    }
}

/// The threads that wait for locks.
#[derive(Default)]
pub struct LockWaits(Vec<Weak<LockWait>>);

impl LockWaits {
    pub fn iter(&self) -> impl Iterator<Item = Rc<LockWait>> {
        self.0.iter().filter_map(Weak::upgrade)
    }

    pub fn add(&mut self, wait: LockWait) -> Rc<LockWait> {
        let wait = Rc::new(wait);
        self.0.retain(|wait| wait.strong_count() != 0);
        self.0.push(Rc::downgrade(&wait));
        wait
    }

    /// The threads that wait for a lock on the file.
    pub fn waiters(&self, file: FileId) -> Vec<Pid> {
        self.iter().filter(|wait| wait.file == file).map(|wait| wait.tid).collect()
    }
}
