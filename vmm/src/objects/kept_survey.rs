//! What surveys have found in a file, kept on disk for the next recording that runs it.
//!
//! A large file's hash is not known when it first runs. So an entry is found by the file's length and first page, and counts
//! only if the file has all the pages that its surveys have read.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use hindsight_replay_log::{ByteBuf, PAGE_SIZE};
use hindsight_translator::{Hazard, VirtualCpu};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::ObjectFile;
use crate::PAGE;
use crate::cache_file::{CacheFile, require};

const MOST_FOLDER_BYTES: u64 = 64 << 20;
/// The folder is trimmed after one in so many files.
const TRIMS_AFTER: u128 = 16;
/// Fewer pages are examined in about the time that it takes to load them.
const FEWEST_PAGES: usize = 16;
/// An entry is written again once a run has added this fraction to it.
const GROWTH: usize = 16;
const MOST_AT_ONCE: usize = 64;

/// All go by offsets in the file.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub pages: BTreeMap<u64, Examined>,
    /// The hash of each page on which those rest.
    sources: BTreeMap<u64, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Examined {
    pub hazard: Hazard,
    /// A bit for each of its bytes: see [`hindsight_translator::Survey::starts_in`].
    pub starts: ByteBuf,
    /// See [`hindsight_translator::Survey::traps_in`].
    pub traps: Option<Vec<Range<u16>>>,
}

impl Findings {
    /// A survey is given these whole pages. One that has changed since it was last read makes the findings true of no file.
    pub fn note_read(&mut self, start: u64, bytes: &[u8]) {
        for (offset, page) in (start..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
            let hash = xxh3_64(page);
            let known = self.sources.entry(offset).or_insert(hash);
            if *known != hash {
                *known = 0;
            }
        }
    }

    fn are_true_of(&self, file: &ObjectFile) -> bool {
        let (sources, mut bytes) = (Vec::from_iter(&self.sources), Vec::new());
        let runs = sources.chunk_by(|first, second| second.0 - first.0 == PAGE_SIZE);
        runs.flat_map(|run| run.chunks(MOST_AT_ONCE)).all(|run| {
            bytes.resize(run.len() * PAGE, 0);
            file.read(*run[0].0, &mut bytes).is_ok()
                && bytes.chunks(PAGE).zip(run).all(|(page, &(_, &hash))| xxh3_64(page) == hash)
        })
    }
}

/// One file's entry. Nothing here can fail: without it, the file is examined again.
pub struct KeptSurvey {
    file: CacheFile,
    loaded_pages: usize,
}

impl KeptSurvey {
    pub fn open(code: &ObjectFile, cpu: &VirtualCpu) -> Option<(Self, Findings)> {
        let mut subject = vec![0; PAGE];
        code.read(0, &mut subject).ok()?;
        subject.extend(code.size().ok()?.to_le_bytes());
        let file = CacheFile::new("surveys", cpu, &subject)?;
        let loaded = file.open().and_then(|it| it.value::<Findings>(it.last_frame()?));
        let findings = loaded.ok().filter(|it| it.are_true_of(code)).unwrap_or_default();
        let loaded_pages = findings.pages.len();
        tracing::debug!(loaded_pages, "looked for a kept survey");
        Some((Self { file, loaded_pages }, findings))
    }

    pub fn close(self, findings: &Findings) {
        let count = findings.pages.len();
        if count >= FEWEST_PAGES && count > self.loaded_pages + self.loaded_pages / GROWTH {
            let saved = self.save(findings);
            tracing::debug!(?saved, count, "keeping a survey");
        } else if self.loaded_pages != 0 {
            self.file.folder().touch(&self.file.name());
        }
    }

    fn save(&self, findings: &Findings) -> io::Result<()> {
        let (mut folder, name) = (self.file.folder(), self.file.name());
        require(folder.make_writable())?;
        if self.file.key.is_multiple_of(TRIMS_AFTER) {
            folder.trim(MOST_FOLDER_BYTES);
        }
        let mut file = folder.create(&name)?;
        file.value(findings).and_then(|last| file.finish(last))
    }
}
