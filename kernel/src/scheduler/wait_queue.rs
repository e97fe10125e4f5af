//! Threads that wait for an object of the kernel's own, such as a message queue.

use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;

/// Threads that wait for the same thing.
#[derive(Default)]
pub struct WaitQueue(Vec<Weak<Pid>>);

impl WaitQueue {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|sleeper| sleeper.strong_count() == 0)
    }

    /// The thread is one of them for as long as its continuation holds the result.
    pub fn join(&mut self, tid: Pid) -> Rc<Pid> {
        let sleeper = Rc::new(tid);
        self.0.retain(|sleeper| sleeper.strong_count() != 0);
        self.0.push(Rc::downgrade(&sleeper));
        sleeper
    }

    pub(super) fn into_tids(self) -> impl Iterator<Item = Pid> {
        self.0.into_iter().filter_map(|it| it.upgrade()).map(|tid| *tid)
    }
}
