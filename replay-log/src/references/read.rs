//! Gathers the bytes that runs stand for.

use std::fmt;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::xxh3_64;

use super::{CACHE_SLOTS, MOST_RUN_BYTES, MOST_RUNS, REACH_CHUNKS, Source, cache_slot};
use crate::FileHash;
use crate::chunk::{ChunkReader, Decompressor, Place};
use crate::directory::{Directory, FILES};
use crate::error::{Damage, Fault, LogError};
use crate::limits::Limit;
use crate::records::varint;
use crate::store::{self, StoredFile};

/// What the runs of a chunk have asked for so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spent {
    runs: usize,
    bytes: usize,
}

/// The sources that were used last. All the readers of a recording share one.
pub(crate) struct SourceCache {
    root: Arc<Directory>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bulk: Vec<(Option<Place>, Vec<u8>)>,
    decompressor: Decompressor,
    file: Option<StoredFile>,
}

impl fmt::Debug for SourceCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SourceCache").finish_non_exhaustive()
    }
}

impl SourceCache {
    pub fn new(root: Arc<Directory>) -> Self {
        Self { root, state: Mutex::default() }
    }
}

pub(crate) struct RunReader<'a> {
    /// Has just read the chunk that holds the runs.
    pub log: &'a ChunkReader,
    /// With none, runs are passed over and give no bytes.
    pub cache: Option<&'a SourceCache>,
    /// The size of an event past which it is refused.
    pub most_bytes: usize,
}

impl RunReader<'_> {
    /// Takes the runs that add up to `len` from `input`, and appends their bytes to `out`.
    pub fn take(
        &self,
        input: &mut &[u8],
        mut len: usize,
        sources: &[Source],
        spent: &mut Spent,
        out: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        spent.bytes = spent.bytes.saturating_add(len);
        if len == 0 || spent.bytes > MOST_RUN_BYTES {
            return Err(Damage::Reference.into());
        }
        if spent.bytes > self.most_bytes {
            return Err(Damage::TooLarge(Limit::Event).into());
        }
        let mut cache = self.cache.map(|cache| {
            out.reserve(len);
            (&*cache.root, cache.state.lock().unwrap_or_else(PoisonError::into_inner))
        });
        while len > 0 {
            let source = *sources.get(varint::take_usize(input)?).ok_or(Damage::Reference)?;
            let (offset, count) = (varint::take_usize(input)?, varint::take_usize(input)?);
            spent.runs += 1;
            if !(1..=len).contains(&count) || spent.runs > MOST_RUNS || offset > Limit::File.bytes()
            {
                return Err(Damage::Reference.into());
            }
            len -= count;
            match source {
                Source::Bulk { chunks, bytes } => {
                    let place = self.log.place_before(chunks, bytes);
                    let place =
                        place.filter(|_| chunks <= REACH_CHUNKS).ok_or(Damage::Reference)?;
                    if let Some((_, state)) = &mut cache {
                        let run = state.bulk_at(self.log, place)?.get(offset..offset + count);
                        out.extend_from_slice(run.ok_or(Damage::Reference)?);
                    }
                }
                Source::Stored(hash) => {
                    let (checksum, rest) = input.split_first_chunk().ok_or(Damage::Encoding)?;
                    *input = rest;
                    if let Some((root, state)) = &mut cache {
                        let start = out.len();
                        out.resize(start + count, 0);
                        let checksum = u64::from_le_bytes(*checksum);
                        state.read_stored(
                            root,
                            hash,
                            offset as u64,
                            checksum,
                            &mut out[start..],
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl State {
    fn bulk_at(&mut self, log: &ChunkReader, place: Place) -> Result<&[u8], Fault> {
        self.bulk.resize_with(CACHE_SLOTS, Default::default);
        let (held, content) = &mut self.bulk[cache_slot(place.chunk)];
        if *held != Some(place) {
            *held = None;
            if !log.read_bulk(place, &mut self.decompressor, content)? {
                return Err(Damage::Reference.into());
            }
            *held = Some(place);
        }
        Ok(content)
    }

    /// The run's own checksum saves hashing the whole file.
    fn read_stored(
        &mut self,
        root: &Directory,
        hash: FileHash,
        offset: u64,
        checksum: u64,
        out: &mut [u8],
    ) -> Result<(), Fault> {
        let stored = match self.file.take().filter(|file| file.hash == hash) {
            Some(stored) => stored,
            None => store::open(&root.open_child(FILES)?, hash)?,
        };
        match stored.file.read_exact_at(out, offset) {
            Ok(()) if xxh3_64(out) == checksum => {
                self.file = Some(stored);
                Ok(())
            }
            Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => {
                Err(LogError::io("read", stored.path, cause).into())
            }
            // The log is to blame only if the file is intact.
            _ => Err(store::get(&root.open_child(FILES)?, hash)
                .map_or_else(Fault::from, |_| Damage::Reference.into())),
        }
    }
}
