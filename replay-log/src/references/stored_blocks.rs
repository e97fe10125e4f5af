//! Which blocks the stored files hold.
//!
//! Files are hashed only in step with the large writes that could match them, so storing one costs
//! nothing here. Only files that an event has named count, since a pack holds no others.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::BLOCK_BYTES;
use super::block_table::BlockTable;
use crate::directory::Directory;
use crate::{FileHash, store};

const MOST_FILES: usize = 4096;
/// 3 MiB of table, for 512 MiB of files.
const MOST_BLOCKS: usize = 128 << 10;
const MOST_FILE_BYTES: u64 = (MOST_BLOCKS * BLOCK_BYTES) as u64;
/// A place is a file's number times this, plus an offset.
const FILE_SPAN: u64 = 2 * MOST_FILE_BYTES;
/// How many bytes of files are hashed for each byte that is written.
const PACE: usize = 32;
const MOST_AT_ONCE: usize = 8 << 20;
const READ_BYTES: usize = 128 << 10;

pub struct StoredBlocks {
    directory: Arc<Directory>,
    /// In the order in which they were named. The first has the number `forgotten`.
    files: VecDeque<FileHash>,
    forgotten: u64,
    known: BTreeSet<FileHash>,
    /// For each unfinished file, the place at which hashing goes on. The last comes first.
    waiting: VecDeque<u64>,
    table: BlockTable,
    buffer: Vec<u8>,
}

impl StoredBlocks {
    pub fn new(directory: Arc<Directory>) -> Self {
        let (files, forgotten, known, waiting, buffer) = Default::default();
        let table = BlockTable::new(MOST_BLOCKS);
        Self { directory, files, forgotten, known, waiting, table, buffer }
    }

    pub fn add(&mut self, file: FileHash) {
        if !self.known.insert(file) {
            return;
        }
        self.waiting.push_back((self.forgotten + self.files.len() as u64) * FILE_SPAN);
        self.files.push_back(file);
        if self.files.len() > MOST_FILES
            && let Some(oldest) = self.files.pop_front()
        {
            self.known.remove(&oldest);
            self.waiting.pop_front_if(|place| *place / FILE_SPAN == self.forgotten);
            self.forgotten += 1;
        }
    }

    pub fn find(&self, hash: u128) -> Option<u64> {
        self.table.get(hash).filter(|&place| self.locate(place).is_some())
    }

    /// The file and the offset.
    pub fn locate(&self, place: u64) -> Option<(FileHash, u64)> {
        let position = usize::try_from((place / FILE_SPAN).checked_sub(self.forgotten)?).ok()?;
        Some((*self.files.get(position)?, place % FILE_SPAN))
    }

    /// Does the hashing that a write of this length pays for.
    pub fn advance(&mut self, written: usize) {
        let mut allowance = (written * PACE).min(MOST_AT_ONCE);
        while allowance > 0
            && let Some(place) = self.waiting.pop_back()
        {
            let unfinished = self.hash_from(place, &mut allowance);
            self.waiting.extend(unfinished);
        }
    }

    /// Gives the place to go on from. A file that cannot be read is only not referred to.
    fn hash_from(&mut self, mut place: u64, allowance: &mut usize) -> Option<u64> {
        *allowance = allowance.saturating_sub(BLOCK_BYTES);
        let stored = store::open(&self.directory, self.locate(place)?.0).ok()?;
        self.buffer.resize(READ_BYTES, 0);
        loop {
            let offset = place % FILE_SPAN;
            let left = stored.len.min(MOST_FILE_BYTES).checked_sub(offset)?;
            let bytes = &mut self.buffer[..usize::try_from(left).ok()?.min(READ_BYTES)];
            stored.file.read_exact_at(bytes, offset).ok()?;
            for block in bytes.chunks(BLOCK_BYTES) {
                // Zeros are cheaper to take from the log.
                if block.iter().any(|&byte| byte != 0) {
                    self.table.insert(xxh3_128(block), place);
                }
                place += block.len() as u64;
            }
            *allowance = allowance.saturating_sub(bytes.len());
            if left == bytes.len() as u64 {
                return None;
            }
            if *allowance == 0 {
                return Some(place);
            }
        }
    }
}
