//! Changes of mappings that the host is not going to refuse, and that so need no turn of their own.
//!
//! They wait in shared memory, and the runtime makes them before whatever it is asked next.

use std::io;
use std::ops::Range;

use hindsight_abi::batch::{BatchCall, MOST_QUEUED};
use hindsight_abi::control::Command;
use hindsight_abi::layout::BATCH;
use rustix::process::{Resource, getrlimit};

use super::{Call, Helper};
use crate::error::{Doing, VmmError};

/// Above any `vm.mmap_min_addr` that is in use.
const LOWEST: u64 = 1 << 20;

/// Whether a mapping with `MAP_NORESERVE` counts against nothing.
pub(super) fn is_memory_unlimited() -> bool {
    [Resource::As, Resource::Data].into_iter().all(|it| getrlimit(it).current.is_none())
        && std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode != b"2\n")
}

impl Helper {
    fn queued(&self) -> &[BatchCall] {
        let count = self.shared().control().mailbox.queued.get() as usize;
        &self.shared().view(BATCH).queue[..count.min(MOST_QUEUED)]
    }

    /// Makes a call whose first arguments are a range, perhaps later. The caller vouches that the range holds no shared
    /// file, and that the helper has few mappings.
    pub fn change_soon(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        if !self.may_queue(arguments[0]) {
            return self.plain_syscall(number, arguments);
        }
        let range = arguments[0]..arguments[0].saturating_add(arguments[1]);
        self.queue_change(range, Call::new(number, arguments)).map(|()| Ok(arguments[0]))
    }

    /// Whether such a change from `start` on can wait.
    pub(super) fn may_queue(&self, start: u64) -> bool {
        // A VM makes no host call on its way to a run.
        self.pool.is_memory_unlimited && self.sealed.is_none() && !self.has_vm() && start >= LOWEST
    }

    pub(super) fn queue_change(&self, range: Range<u64>, call: Call) -> Result<(), VmmError> {
        if self.copies.overlaps(&range) {
            self.batch(&[]).map(drop)?;
        }
        self.call_soon(call)
    }

    /// Has the task that gets the next command make a call before that, which must not fail.
    pub fn call_soon(&self, call: Call) -> Result<(), VmmError> {
        if self.queued().len() == MOST_QUEUED {
            self.batch(&[]).map(drop)?;
        }
        let count = self.queued().len();
        // If the queue is still full, the process has been killed.
        if let Some(place) = self.shared().view(BATCH).queue.get(count) {
            call.write_to(place);
            self.shared().control().mailbox.queued.set(u32::try_from(count + 1).unwrap_or(0));
        }
        Ok(())
    }

    /// Makes the changes that wait, if one of them is to `range`.
    pub(super) fn settle_queue(&self, range: &Range<u64>) -> Result<(), VmmError> {
        let overlaps = |call: &BatchCall| {
            let start = call.args[0].get();
            start < range.end && range.start < start.saturating_add(call.args[1].get())
        };
        if self.queued().iter().any(overlaps) { self.call(Command::Copy) } else { Ok(()) }
    }

    /// Call after each command.
    pub(super) fn check_queue(&self) -> Result<(), VmmError> {
        match self.shared().control().mailbox.queue_error.get() {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno.cast_signed()))
                .doing("change a guest's mappings"),
        }
    }
}
