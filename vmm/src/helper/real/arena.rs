//! The arena: one file in memory with copies of the small stored files that are mapped most often.
//!
//! Every real process has a descriptor of it. So mapping the C library or a locale needs no descriptor to be passed, and
//! can wait in the [queue](crate::helper::queue).

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use hindsight_abi::layout::SETTINGS;
use hindsight_abi::settings::Settings;
use hindsight_replay_log::FileHash;
use rustc_hash::FxHashMap;

use crate::error::VmmError;
use crate::helper::{Call, Helper};
use crate::index;
use crate::objects::{Object, memory_file};

/// The file never reaches past this.
const CAPACITY: u64 = 48 << 20;
const LONGEST_FILE: u64 = 8 << 20;
/// Copying so many bytes takes about as long as passing one descriptor.
const BYTES_PER_PASS: u64 = 32 << 10;
const MOST_CANDIDATES: usize = 1 << 12;

pub struct Arena {
    file: File,
    end: Cell<u64>,
    /// Where each copy starts.
    copies: RefCell<FxHashMap<FileHash, u64>>,
    /// How often each of some other files has been passed.
    candidates: RefCell<FxHashMap<FileHash, u64>>,
}

impl Arena {
    pub fn new() -> Result<Self, VmmError> {
        let (end, copies, candidates) = Default::default();
        Ok(Self { file: memory_file()?, end, copies, candidates })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A mapping of the object is about to be made. Says where its copy starts, if it has one or deserves one by now.
    fn find(&self, object: &Object) -> Option<u64> {
        let (hash, len) = (stored_hash(object)?, object.end());
        if let Some(&start) = self.copies.borrow().get(&hash) {
            return Some(start);
        }
        let (mut candidates, start) = (self.candidates.borrow_mut(), self.end.get());
        if len > LONGEST_FILE || start + len > CAPACITY {
            return None;
        }
        if candidates.len() == MOST_CANDIDATES {
            candidates.clear();
        }
        let passes = candidates.entry(hash).or_default();
        *passes += 1;
        if *passes <= (len / BYTES_PER_PASS).max(2) {
            return None;
        }
        candidates.remove(&hash);
        let mut bytes = vec![0; index(len)];
        object.read(0, &mut bytes).ok()?;
        self.file.write_all_at(&bytes, start).ok()?;
        self.end.set(start + len);
        self.copies.borrow_mut().insert(hash, start);
        Some(start)
    }
}

/// That of a file which is wholly stored.
fn stored_hash(object: &Object) -> Option<FileHash> {
    object.hash().filter(|_| !object.file_to_map(false).1)
}

impl Helper {
    /// Whether mappings of the object may show the arena, and not its own file.
    pub fn has_in_arena(&self, object: &Object) -> bool {
        let copies = self.tasks.as_ref().map(|tasks| tasks.board.arena.copies.borrow());
        copies.zip(stored_hash(object)).is_some_and(|(all, hash)| all.contains_key(&hash))
    }

    /// As [`Self::change_soon`] for a private mapping of the object. Gives `None` unless the arena has that.
    pub fn map_from_arena(
        &self,
        object: &Object,
        [start, len, protection, flags, _, offset]: [u64; 6],
    ) -> Option<Result<io::Result<u64>, VmmError>> {
        let tasks = self.tasks.as_ref().filter(|_| self.may_queue(start))?;
        let copy = tasks.board.arena.find(object)?;
        let descriptor = SETTINGS.address() + offset_of!(Settings, arena) as u64;
        let inside = object.end().saturating_sub(offset).min(len);
        // What lies past the object's end must lie past the arena's, to be a bus error.
        let parts = [(start, inside, copy + offset), (start + inside, len - inside, CAPACITY)];
        let queued = parts.into_iter().filter(|&(_, len, _)| len != 0).try_for_each(
            |(start, len, offset)| {
                let call = Call::new(libc::SYS_mmap, &[start, len, protection, flags, 0, offset]);
                self.queue_change(start..start + len, call.loading(4, descriptor))
            },
        );
        Some(queued.map(|()| Ok(start)))
    }
}
