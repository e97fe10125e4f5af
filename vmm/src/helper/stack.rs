//! The main stack, of which a helper maps only as much as has been used.
//!
//! To the region table the stack is whole from the start, and with no limit it has 4 GiB. Linux would
//! count all that against `ulimit -v` and `ulimit -d`. So its lower part, which holds only zeros, stays
//! unmapped until the guest, the VMM or a change of mappings reaches it. None of them can tell.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use hindsight_replay_log::PAGE_SIZE;

use super::Helper;
use crate::error::VmmError;
use crate::regions::USER_RANGE;

const TOP: u64 = USER_RANGE.end.0;
/// Mapped at once: the whole of the usual stack.
const FIRST_LEN: u64 = 8 << 20;
/// It grows by this much more than is needed, if the host allows.
const SLACK: u64 = 8 << 20;

const READ_WRITE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;
const FLAGS: u64 =
    (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE) as u64;

/// The start and the end of the part that is not mapped yet. If there is none, both are the stack's start.
#[derive(Clone)]
pub struct Stack(Cell<(u64, u64)>);

impl Default for Stack {
    fn default() -> Self {
        Self(Cell::new((TOP, TOP)))
    }
}

impl Stack {
    /// Whether some of `range` is not mapped yet.
    pub fn lacks(&self, range: &Range<u64>) -> bool {
        let (start, end) = self.0.get();
        range.start.max(start) < range.end.min(end)
    }

    pub fn is_whole(&self) -> bool {
        !self.lacks(&(0..TOP))
    }
}

impl Helper {
    /// Maps the stack down to `range`, if that has a part which it lacks. Says whether it had.
    pub fn grow_stack(&self, range: Range<u64>) -> Result<bool, VmmError> {
        if !self.stack.lacks(&range) {
            return Ok(false);
        }
        let (start, end) = self.stack.0.get();
        let needed = (range.start - range.start % PAGE_SIZE).max(start);
        let mut bottom = needed.saturating_sub(SLACK).max(start);
        let arguments = |bottom| [bottom, end - bottom, READ_WRITE, FLAGS, u64::MAX, 0];
        if self.plain_syscall(libc::SYS_mmap, &arguments(bottom))?.is_err() {
            bottom = needed;
            self.take_room("grow the stack", end - bottom, || {
                self.plain_syscall(libc::SYS_mmap, &arguments(bottom))
            })?;
        }
        self.stack.0.set((start, bottom));
        Ok(true)
    }

    pub fn is_stack_whole(&self) -> bool {
        self.stack.is_whole()
    }

    /// The part of `range` that lies above what the stack lacks, or all of it if it has none of that.
    pub fn above_unmapped_stack(&self, range: Range<u64>) -> Range<u64> {
        if self.stack.lacks(&range) { self.stack.0.get().1..range.end } else { range }
    }

    /// Makes a `call` on a range of memory as if the stack were all mapped.
    pub fn memory_call(
        &self,
        number: i64,
        arguments: &[u64],
        call: impl Fn(&[u64]) -> Result<io::Result<u64>, VmmError>,
    ) -> Result<io::Result<u64>, VmmError> {
        let (start, end) = self.stack.0.get();
        let range = arguments[0]..arguments[0].saturating_add(arguments[1]);
        match (number, &arguments[2..]) {
            (libc::SYS_mmap, &[READ_WRITE, FLAGS, ..]) if range.end == start => {
                return self.extend_stack(range);
            }
            // It takes the place of the lowest part.
            (libc::SYS_mmap | libc::SYS_munmap, _) if range.contains(&start) => {
                let result = call(arguments)?;
                if result.is_ok() {
                    self.stack.0.set((range.end, end.max(range.end)));
                }
                return Ok(result);
            }
            // These would change nothing in memory that is writable and untouched.
            (libc::SYS_mprotect, &[READ_WRITE]) | (libc::SYS_madvise, _)
                if (start..end).contains(&range.start) =>
            {
                let rest = [end, range.end.saturating_sub(end), arguments[2]];
                return call(&rest);
            }
            (libc::SYS_mremap, &[len, _, to]) => {
                self.grow_stack(to..to.saturating_add(len))?;
            }
            _ => {}
        }
        self.grow_stack(range)?;
        call(arguments)
    }

    /// Adds `range` below the stack, or makes it the stack.
    fn extend_stack(&self, range: Range<u64>) -> Result<io::Result<u64>, VmmError> {
        let (_, end) = self.stack.0.get();
        let bottom = range.start.max(TOP - FIRST_LEN).min(end);
        if bottom < end {
            let arguments = [bottom, end - bottom, READ_WRITE, FLAGS, u64::MAX, 0];
            if let Err(error) = self.plain_syscall(libc::SYS_mmap, &arguments)? {
                return Ok(Err(error));
            }
        }
        if range.start < bottom {
            let replaced = [range.start, bottom.min(range.end) - range.start];
            if let Err(error) = self.plain_syscall(libc::SYS_munmap, &replaced)? {
                return Ok(Err(error));
            }
        }
        self.stack.0.set((range.start, bottom));
        Ok(Ok(range.start))
    }
}
