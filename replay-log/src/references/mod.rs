//! Bytes by reference. A large write is a list of runs, each a part of a bulk chunk or of a stored file.
//!
//! Bulk chunks and stored files hold only bytes, so no reference leads to another.

mod block_table;
mod read;
mod stored_blocks;
mod write;

pub(crate) use read::{RunReader, SourceCache, Spent};
use serde::{Deserialize, Serialize};
pub(crate) use write::RunWriter;

use crate::FileHash;

/// The content of a bulk chunk, which is the least that a reader can check and decompress.
pub(crate) const BULK_BYTES: usize = 128 << 10;
/// How many chunks back a source may lie.
pub(crate) const REACH_CHUNKS: u64 = 2048;
/// The runs in a chunk, and also its sources.
pub(crate) const MOST_RUNS: usize = 4096;
/// The bytes in the runs of a chunk.
pub(crate) const MOST_RUN_BYTES: usize = 65 << 20;
/// The bytes that the writer puts in the runs of one event.
pub(crate) const MOST_EVENT_BYTES: usize = 64 << 20;
/// The reader keeps a bulk chunk in the slot that its number gives, and the writer reckons with that.
const CACHE_SLOTS: usize = 128;
/// The writer finds repeats in blocks of this size, counted from the start of a write or a file.
const BLOCK_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// How far the bulk chunk's head lies before that of the chunk which names it. Until that is
    /// written, `chunks` is the bulk chunk's own number.
    Bulk {
        chunks: u64,
        bytes: u64,
    },
    Stored(FileHash),
}

fn cache_slot(chunk: u64) -> usize {
    usize::try_from(chunk % CACHE_SLOTS as u64).expect("there are few slots")
}
