//! Each task's scratch memory, in which the host leaves what a call has for the guest.

use std::ops::Range;

use hindsight_abi::layout::SCRATCH_AREAS;
use hindsight_replay_log::PAGE_SIZE;

use super::HostTask;
use crate::error::VmmError;
use crate::helper::batch::Call;
use crate::helper::{Helper, arg};

pub const SMALLEST: u64 = 64 << 10;
/// More than this is given back after the call that needed it.
pub const LARGEST_KEPT: u64 = 4 << 20;

/// The calls that map private memory of ours, which a forked child does not get.
pub(super) fn map_private(range: Range<u64>) -> [Call; 2] {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let (len, access) = (range.end - range.start, arg(libc::PROT_READ | libc::PROT_WRITE));
    [
        Call::new(libc::SYS_mmap, &[range.start, len, access, arg(flags), u64::MAX, 0]),
        Call::new(libc::SYS_madvise, &[range.start, len, arg(libc::MADV_DONTFORK)]),
    ]
}

impl Helper {
    /// Gives the selected task at least this much, if it can. What the memory held may be lost.
    pub fn grow_scratch(&self, len: u64) -> Result<bool, VmmError> {
        let (task, len) = (self.selected(), len.max(SMALLEST).next_power_of_two());
        if task.scratch().end - task.scratch().start >= len {
            return Ok(true);
        }
        let gap =
            self.tasks().scratch.borrow().gaps(&SCRATCH_AREAS).find(|it| it.end - it.start > len);
        let Some(range) = gap.map(|gap| gap.start..gap.start + len) else { return Ok(false) };
        if self.batch(&map_private(range.clone()))?.is_err() {
            return Ok(false);
        }
        self.free_scratch(&task)?;
        self.assign_scratch(&task, range);
        Ok(true)
    }

    /// The selected task's call is over.
    pub fn trim_scratch(&self) -> Result<(), VmmError> {
        let task = self.selected();
        let is_large = task.scratch().end - task.scratch().start > LARGEST_KEPT;
        if is_large { self.free_scratch(&task) } else { Ok(()) }
    }

    pub(super) fn assign_scratch(&self, task: &HostTask, range: Range<u64>) {
        self.tasks().scratch.borrow_mut().insert(range.start..range.end + PAGE_SIZE);
        task.scratch.set((range.start, range.end));
    }

    fn free_scratch(&self, task: &HostTask) -> Result<(), VmmError> {
        let (start, end) = task.scratch.take();
        if start != end {
            self.plain_syscall(libc::SYS_munmap, &[start, end - start]).map(drop)?;
            self.tasks().scratch.borrow_mut().remove(start..end + PAGE_SIZE);
        }
        Ok(())
    }
}
