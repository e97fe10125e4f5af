//! The pages of snapshots, which lie in stored files.
//!
//! A snapshot writes only the pages that the last one lacks, and each of those once. It leaves out a file of the last
//! one's that is mostly dead, and writes what it needs of that again. So the files of one have at most three times its size.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;

use xxhash_rust::xxh3::xxh3_128_with_seed;
use zerocopy::{FromBytes, IntoBytes};

use super::Start;
use crate::error::LogError;
use crate::store::INCOMING_PAGES;
use crate::{ByteBuf, Effect, FileHash, PAGE_SIZE, PageOwner, PageRun, Writer};

const PAGE: usize = 4096;
const FILE_PAGES: u32 = 2048;
/// A file with fewer pages in use is left out too, or each snapshot could add one for good.
const FEWEST_KEPT: u32 = 64;

/// The position of a file in its table, and the number of a page in it.
type Place = (usize, u32);

/// Where the pages of one snapshot are.
pub(super) struct PageTable {
    /// A guest that knew it could make two pages pass for one.
    seed: u64,
    places: HashMap<u128, Place>,
    files: Vec<PageFile>,
}

#[derive(Default)]
struct PageFile {
    /// `None` until it is written.
    hash: Option<FileHash>,
    pages: u32,
    used: u32,
    parts: Vec<(PageOwner, ByteBuf)>,
}

impl Default for PageTable {
    fn default() -> Self {
        Self { seed: RandomState::new().hash_one(()), places: HashMap::new(), files: Vec::new() }
    }
}

impl PageFile {
    fn is_worth_keeping(&self) -> bool {
        self.used >= FEWEST_KEPT.max(self.pages / 2)
    }

    fn add(&mut self, owner: PageOwner, start: u64, page: u32) {
        if self.parts.last().is_none_or(|last| last.0 != owner) {
            self.parts.push((owner, ByteBuf::new()));
        }
        let Some((_, runs)) = self.parts.last_mut() else { return };
        match PageRun::mut_from_suffix(runs) {
            Ok((_, PageRun { start: begun, first, count }))
                if begun.get() + u64::from(count.get()) * PAGE_SIZE == start
                    && first.get() + count.get() == page =>
            {
                *count += 1
            }
            _ => runs.extend(
                PageRun { start: start.into(), first: page.into(), count: 1.into() }.as_bytes(),
            ),
        }
    }
}

/// Makes the table of a new snapshot. Its first files are those of the last one.
pub(super) struct PageWriter {
    table: PageTable,
    /// The content of its last file, if that is not written yet.
    waiting: Vec<u8>,
    /// The bytes that it has written.
    pub written: u64,
}

impl PageWriter {
    pub fn after(last: &PageTable) -> Self {
        let files = last.files.iter().map(|it| PageFile {
            hash: it.hash,
            pages: it.pages,
            ..PageFile::default()
        });
        let places = HashMap::with_capacity(last.places.len());
        Self {
            table: PageTable { seed: last.seed, places, files: files.collect() },
            waiting: Vec::new(),
            written: 0,
        }
    }

    pub fn add(
        &mut self,
        (last, store): (&PageTable, &Start),
        owner: PageOwner,
        start: u64,
        page: &[u8],
    ) -> Result<(), LogError> {
        let hash = xxh3_128_with_seed(page, self.table.seed);
        let (file, number) = match self.table.places.get(&hash) {
            Some(&place) => place,
            None => {
                let old = last.places.get(&hash).filter(|it| last.files[it.0].is_worth_keeping());
                let place = old.copied().map_or_else(|| self.append(store, page), Ok)?;
                self.table.files[place.0].used += 1;
                *self.table.places.entry(hash).or_insert(place)
            }
        };
        self.table.files[file].add(owner, start, number);
        Ok(())
    }

    fn append(&mut self, store: &Start, page: &[u8]) -> Result<Place, LogError> {
        if self.waiting.len() == FILE_PAGES as usize * PAGE {
            self.write_waiting(store)?;
        }
        let files = &mut self.table.files;
        files.extend(self.waiting.is_empty().then(PageFile::default));
        self.waiting.extend_from_slice(page);
        let last = files.len() - 1;
        files[last].pages += 1;
        Ok((last, files[last].pages - 1))
    }

    fn write_waiting(&mut self, Start { files, budget, .. }: &Start) -> Result<(), LogError> {
        let Some(last) = self.table.files.last_mut().filter(|it| it.hash.is_none()) else {
            return Ok(());
        };
        let (name, len) =
            (last.hash.insert(FileHash::of(&self.waiting)).to_string(), self.waiting.len() as u64);
        if !files.has(&name) {
            budget.take_for_snapshot(len)?;
            let write = || {
                let mut file = files.create_file(INCOMING_PAGES)?;
                let written = file.write_all(&self.waiting).and_then(|()| Writer::close_file(file));
                written.map_err(|cause| {
                    LogError::io("write a snapshot into", files.path().into(), cause)
                })?;
                files.rename(INCOMING_PAGES, &name)
            };
            write().inspect_err(|_| {
                let _ = files.remove_file(INCOMING_PAGES);
                budget.free(len);
            })?;
            self.written += len;
        }
        self.waiting.clear();
        Ok(())
    }

    /// Gives the effects that bring the pages back.
    pub fn finish(&mut self, store: &Start) -> Result<(Vec<Effect>, PageTable), LogError> {
        self.write_waiting(store)?;
        let PageTable { seed, mut places, files } = std::mem::take(&mut self.table);
        let (mut kept, mut positions, mut effects) = (Vec::new(), Vec::new(), Vec::new());
        for mut file in files {
            positions.push(kept.len());
            if let Some(hash) = file.hash.filter(|_| file.used != 0) {
                let (len, parts) =
                    (u64::from(file.pages) * PAGE_SIZE, std::mem::take(&mut file.parts));
                effects.push(Effect::Pages { hash, len, parts });
                kept.push(file);
            }
        }
        places.values_mut().for_each(|place| place.0 = positions[place.0]);
        Ok((effects, PageTable { seed, places, files: kept }))
    }
}
