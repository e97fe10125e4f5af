//! How a system call blocks.
//!
//! A handler that cannot finish returns a [`Wait`]. The scheduler then runs other threads, or sleeps
//! in the world, and later calls the wait's continuation in an event of its own.

use std::time::Duration;

use hindsight_vmm::Pid;

use crate::error::{SysError, SysResult};
use crate::kernel::Kernel;
use crate::scheduler::Wake;
use crate::task::Task;
use crate::world::Interest;

/// The rest of a blocked system call.
pub type Continuation = Box<dyn FnOnce(&mut Task, Wake) -> SysResult>;

/// What a blocked system call waits for, and the rest of the call.
pub struct Wait {
    pub watches: Vec<Interest>,
    /// A time on the monotonic clock.
    pub deadline: Option<Duration>,
    pub then: Continuation,
}

/// Blocks the calling thread until a watch is ready, the deadline passes or a signal arrives.
pub fn block<T>(
    watches: Vec<Interest>,
    deadline: Option<Duration>,
    then: impl FnOnce(&mut Task, Wake) -> SysResult + 'static,
) -> SysResult<T> {
    Err(SysError::Block(Box::new(Wait { watches, deadline, then: Box::new(then) })))
}

impl Kernel {
    pub fn block(&mut self, tid: Pid, Wait { watches, deadline, then }: Wait) {
        if let Some(thread) = self.processes.thread_mut(tid) {
            thread.continuation = Some(then);
            self.scheduler.block(tid, watches, deadline);
        }
    }

    /// Forgets the thread's wait, and gives the rest of its system call.
    pub fn unblock(&mut self, tid: Pid) -> Option<Continuation> {
        self.scheduler.unblock(tid);
        self.processes.thread_mut(tid)?.continuation.take()
    }
}
