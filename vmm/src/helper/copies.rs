//! Small copies that the runtime makes for the VMM, which is far quicker than asking Linux.
//!
//! A write waits in shared memory, and the runtime makes it before whatever it is asked next. The
//! caller vouches that the memory is private, and that touching it cannot fault.

use std::cell::RefCell;
use std::ops::Range;

use hindsight_abi::control::Command;
use hindsight_abi::layout::{COPIED, REPLY};

use super::Helper;
use crate::error::VmmError;

/// Linux is as quick for more, as it copies only once.
const LONGEST: usize = 8 << 10;

/// The guest's side of each copy that waits, and how many bytes it has in [`COPIED`], after the last one's.
#[derive(Default)]
pub struct Copies(RefCell<Vec<(Range<u64>, u64)>>);

impl Copies {
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.0.borrow().iter().any(|(copy, _)| copy.start < range.end && range.start < copy.end)
    }

    /// How many wait. The runtime is about to make them.
    fn take(&self) -> u32 {
        u32::try_from(self.0.borrow_mut().drain(..).count()).expect("the list is short")
    }
}

impl Helper {
    /// Leaves a write for the runtime to make before its next command. Says whether there was room.
    pub fn write_soon(&self, address: u64, bytes: &[u8]) -> bool {
        let Some(kept) =
            self.add_copy(address..address + bytes.len() as u64, bytes.len(), |kept| {
                [address, kept]
            })
        else {
            return false;
        };
        self.shared().write(kept, bytes);
        true
    }

    /// The same for bytes that the helper has already, and that stay as they are until then.
    pub fn copy_soon(&self, address: u64, source: u64, len: usize) -> bool {
        self.add_copy(address..address + len as u64, 0, |_| [address, source]).is_some()
    }

    /// Has the runtime make a read, if the helper is awake and there is room. Says whether it has.
    pub fn read_quickly(&self, address: u64, bytes: &mut [u8]) -> Result<bool, VmmError> {
        let add = || {
            self.add_copy(address..address + bytes.len() as u64, bytes.len(), |_| {
                [REPLY.start, address]
            })
        };
        if self.mailbox.is_awake().then(add).flatten().is_none() {
            return Ok(false);
        }
        self.with_reply(bytes, || self.call(Command::Copy)).map(|()| true)
    }

    /// Readies `range` to be reached from outside: makes the changes that wait, if one of them is to it,
    /// and maps what it has of the stack. A range from 0 is for the page map, which needs no stack.
    pub(super) fn settle(&self, range: Range<u64>) -> Result<(), VmmError> {
        if range.start != 0 {
            self.grow_stack(range.clone())?;
        }
        if self.copies.overlaps(&range) {
            self.call(Command::Copy)
        } else {
            self.settle_queue(&range)
        }
    }

    /// `ends` gives the destination and the source, from the place in shared memory.
    fn add_copy(
        &self,
        range: Range<u64>,
        kept_len: usize,
        ends: impl Fn(u64) -> [u64; 2],
    ) -> Option<u64> {
        let mut copies = self.copies.0.borrow_mut();
        let kept = COPIED.start + copies.iter().map(|(_, len)| len).sum::<u64>();
        let entry = self.shared().settings().copies.get(copies.len())?;
        let has_room = kept + kept_len as u64 <= COPIED.end;
        if kept_len > LONGEST || !has_room || self.stack.lacks(&range) || self.has_mask_in(&range) {
            return None;
        }
        let [destination, source] = ends(kept);
        entry.destination.set(destination);
        entry.source.set(source);
        entry.len.set(range.end - range.start);
        copies.push((range, kept_len as u64));
        Some(kept)
    }

    pub(super) fn hand_over_copies(&self) {
        self.shared().control().mailbox.copies.set(self.copies.take());
    }
}
