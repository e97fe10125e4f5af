//! Turns large writes into runs, and puts the blocks that are new into bulk chunks.

use std::mem;
use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::block_table::BlockTable;
use super::stored_blocks::StoredBlocks;
use super::{
    BLOCK_BYTES, BULK_BYTES, CACHE_SLOTS, MOST_EVENT_BYTES, MOST_RUN_BYTES, MOST_RUNS,
    REACH_CHUNKS, Source, cache_slot,
};
use crate::directory::Directory;
use crate::error::LogError;
use crate::outbox::{Outbox, TARGET_BYTES};
use crate::records::{MOST_PIECES, varint};
use crate::{Content, Effect, Event};

/// 1.5 MiB of table, for 256 MiB of bulk.
const MOST_BLOCKS: usize = 64 << 10;
/// How far back a block is used, which leaves room for the bulk that its own chunk still brings.
const HORIZON_CHUNKS: u64 = REACH_CHUNKS - (MOST_RUN_BYTES / BULK_BYTES) as u64 - 2;
/// With this many runs, a chunk ends after the event.
const TARGET_RUNS: usize = 512;
/// With this many, the rest of the event goes in as new bytes, which take few.
const MOST_SOUGHT_RUNS: usize = 1500;
/// The bytes that must be written for each bulk chunk that the reader has to read again. So
/// scattered repeats make it decompress at most four times as much as it delivers.
const REREAD_PRICE: usize = BULK_BYTES / 4;
const MOST_CREDIT: usize = 32 * REREAD_PRICE;

const _: () = assert!(TARGET_BYTES + MOST_EVENT_BYTES <= MOST_RUN_BYTES);
const _: () =
    assert!(MOST_SOUGHT_RUNS + 2 * (MOST_PIECES + 3) + MOST_EVENT_BYTES / BULK_BYTES <= MOST_RUNS);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// A chunk's number times [`BULK_BYTES`], plus an offset.
    Bulk(u64),
    Stored(u64),
}

impl Place {
    fn plus(self, len: usize) -> Self {
        match self {
            Self::Bulk(place) => Self::Bulk(place + len as u64),
            Self::Stored(place) => Self::Stored(place + len as u64),
        }
    }
}

pub(crate) struct RunWriter {
    /// The content of the next chunks.
    bulk: Vec<u8>,
    logged: BlockTable,
    stored: StoredBlocks,
    /// The chunks that a reader has in its cache by now.
    cached: [u64; CACHE_SLOTS],
    credit: usize,
    /// These three are of the chunk of records that is being filled.
    sources: Vec<Source>,
    runs: usize,
    len: usize,
}

impl RunWriter {
    pub fn new(files: Arc<Directory>) -> Self {
        Self {
            bulk: Vec::new(),
            logged: BlockTable::new(MOST_BLOCKS),
            stored: StoredBlocks::new(files),
            cached: [0; _],
            credit: 0,
            sources: Vec::new(),
            runs: 0,
            len: 0,
        }
    }

    /// Lets later events refer to the stored files that this one names.
    pub fn learn_files(&mut self, event: &Event) {
        for effect in &event.effects {
            if let Effect::CreateObject {
                content: Content::Fixed(hash) | Content::Copy(hash),
                ..
            }
            | Effect::FillObject { hash, .. } = *effect
            {
                self.stored.add(hash);
            }
        }
    }

    /// Whether a chunk with these runs and that many bytes of records should end.
    #[inline]
    pub fn fills_chunk(&self, records_len: usize) -> bool {
        records_len + self.len >= TARGET_BYTES || self.runs >= TARGET_RUNS
    }

    /// Sends the waiting bulk, and gives the sources of the runs so far.
    pub fn cut(&mut self, outbox: &mut Outbox) -> Result<Vec<Source>, LogError> {
        if !self.bulk.is_empty() {
            outbox.send_bulk(mem::take(&mut self.bulk))?;
        }
        (self.runs, self.len) = (0, 0);
        Ok(mem::take(&mut self.sources))
    }

    /// Appends to `out` the runs that stand for `bytes`.
    pub fn put(
        &mut self,
        bytes: &[u8],
        out: &mut Vec<u8>,
        outbox: &mut Outbox,
    ) -> Result<(), LogError> {
        self.len += bytes.len();
        if bytes.len() >= BLOCK_BYTES {
            self.stored.advance(bytes.len());
        }
        let (mut run, mut start, mut end) = (None::<Place>, 0, 0);
        for block in bytes.chunks(BLOCK_BYTES) {
            self.credit = (self.credit + block.len()).min(MOST_CREDIT);
            let hash = xxh3_128(block);
            let place = match self.find(hash, block.len(), outbox.next_chunk()) {
                Some(place) => place,
                None => self.add(hash, block, outbox)?,
            };
            if run.is_none_or(|run| run.plus(end - start) != place) {
                if let Some(ended) = run.replace(place) {
                    self.put_run(ended, &bytes[start..end], out);
                }
                start = end;
            }
            end += block.len();
        }
        if let Some(last) = run {
            self.put_run(last, &bytes[start..], out);
        }
        Ok(())
    }

    fn find(&mut self, hash: u128, len: usize, next_chunk: u64) -> Option<Place> {
        if self.runs >= MOST_SOUGHT_RUNS {
            return None;
        }
        if let Some(place) = self.logged.get(hash)
            && chunk_of(place) + HORIZON_CHUNKS >= next_chunk
            && self.pay_for(chunk_of(place))
            && self.pay_for(chunk_of(place + len as u64 - 1))
        {
            return Some(Place::Bulk(place));
        }
        self.stored.find(hash).map(Place::Stored)
    }

    /// Whether the reader has the chunk, or can be asked to read it again.
    fn pay_for(&mut self, chunk: u64) -> bool {
        let cached = &mut self.cached[cache_slot(chunk)];
        if *cached != chunk && self.credit >= REREAD_PRICE {
            (*cached, self.credit) = (chunk, self.credit - REREAD_PRICE);
        }
        *cached == chunk
    }

    fn add(&mut self, hash: u128, block: &[u8], outbox: &mut Outbox) -> Result<Place, LogError> {
        let place = outbox.next_chunk() * BULK_BYTES as u64 + self.bulk.len() as u64;
        self.logged.insert(hash, place);
        for chunk in [place, place + block.len() as u64 - 1].map(chunk_of) {
            self.cached[cache_slot(chunk)] = chunk;
        }
        let mut rest = block;
        while !rest.is_empty() {
            if self.bulk.is_empty() {
                self.bulk = outbox.spare();
                self.bulk.reserve_exact(TARGET_BYTES);
            }
            let now;
            (now, rest) = rest.split_at(rest.len().min(TARGET_BYTES - self.bulk.len()));
            self.bulk.extend_from_slice(now);
            if self.bulk.len() == TARGET_BYTES {
                outbox.send_bulk(mem::take(&mut self.bulk))?;
            }
        }
        Ok(Place::Bulk(place))
    }

    fn put_run(&mut self, place: Place, bytes: &[u8], out: &mut Vec<u8>) {
        match place {
            Place::Bulk(mut place) => {
                let end = place + bytes.len() as u64;
                while place < end {
                    let offset = place % BULK_BYTES as u64;
                    let len = (BULK_BYTES as u64 - offset).min(end - place);
                    let source = Source::Bulk { chunks: chunk_of(place), bytes: 0 };
                    self.put_numbers(source, offset, len, out);
                    place += len;
                }
            }
            Place::Stored(place) => {
                let (file, offset) = self.stored.locate(place).expect("it has just been found");
                self.put_numbers(Source::Stored(file), offset, bytes.len() as u64, out);
                out.extend(xxh3_64(bytes).to_le_bytes());
            }
        }
    }

    fn put_numbers(&mut self, source: Source, offset: u64, len: u64, out: &mut Vec<u8>) {
        let position = self.sources.iter().rposition(|&it| it == source).unwrap_or_else(|| {
            self.sources.push(source);
            self.sources.len() - 1
        });
        [position as u64, offset, len].into_iter().for_each(|number| varint::put(out, number));
        self.runs += 1;
    }
}

fn chunk_of(place: u64) -> u64 {
    place / BULK_BYTES as u64
}
