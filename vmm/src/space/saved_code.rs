//! Translations kept on disk: for each program, the code cache that a recording of it ended with.
//!
//! Translation is invisible, so a file here changes only how soon a run gets up to speed.
//! Nothing here can fail: without a file, the code is translated again.

use std::io;

use hindsight_cache::{Folder, Frame};
use hindsight_translator::CacheUsage;

use super::Host;
use crate::cache_file::{CacheFile, require};
use crate::index;

const MOST_FILE_BYTES: u64 = 192 << 20;
const MOST_FOLDER_BYTES: u64 = 512 << 20;
/// A file is written again once a run has added this fraction to it.
const GROWTH: u64 = 16;
/// A file is deleted if a run had a use for less than this fraction of it.
const LEAST_USE: u64 = 8;
const PIECE: usize = 256 << 10;

/// One program's file. Its frames are the pieces of the code cache's memory, and then its state.
pub struct SavedCode {
    file: CacheFile,
    loaded: CacheUsage,
}

impl SavedCode {
    /// Loads what is kept for `program`, unless the host has run anything.
    pub fn open(host: &Host, program: &[u8]) -> Option<Self> {
        if host.setup.checks.is_some() || host.cache.borrow().usage().written != 0 {
            return None;
        }
        let file = CacheFile::new("translations", &host.setup.cpu, program)?;
        let mut saved = Self { file, loaded: CacheUsage::default() };
        let loaded = saved.load(host);
        tracing::debug!(?loaded, "looked for saved translations");
        if loaded.is_err() && host.cache.borrow().usage().written != 0 {
            host.cache.borrow_mut().flush();
        }
        saved.loaded = host.cache.borrow().usage();
        Some(saved)
    }

    pub fn has_loaded(&self) -> bool {
        self.loaded.all != 0
    }

    fn load(&self, host: &Host) -> io::Result<()> {
        let (file, mut bytes) = (self.file.open()?, Vec::new());
        file.read(file.last_frame()?, &mut bytes)?;
        let (mut cache, mut frame) = (host.cache.borrow_mut(), Frame::FIRST);
        require(cache.load(&bytes))?;
        for (start, len) in pieces(cache.extents()) {
            frame = file.read(frame, &mut bytes)?;
            require(bytes.len() == len)?;
            cache.memory().shared.fill(start, &bytes)?;
        }
        Ok(())
    }

    /// Keeps what the host has translated, if that is worth the time.
    pub fn close(self, host: &Host) {
        let (now, mut folder) = (host.cache.borrow().usage(), self.file.folder());
        if now.used < now.written / LEAST_USE {
            folder.remove(&self.file.name());
        } else if now.all.saturating_sub(self.loaded.all) > self.loaded.all / GROWTH {
            let saved = self.save(host, &mut folder);
            tracing::debug!(?saved, "saving translations");
            folder.trim(MOST_FOLDER_BYTES);
        } else {
            folder.touch(&self.file.name());
        }
    }

    fn save(&self, host: &Host, folder: &mut Folder) -> io::Result<()> {
        let (cache, name) = (host.cache.borrow(), self.file.name());
        let state = cache.save().ok_or(io::ErrorKind::Unsupported)?;
        let len: usize = pieces(cache.extents()).map(|(_, len)| len).sum();
        require((state.len() + len) as u64 <= MOST_FILE_BYTES && folder.make_writable())?;
        let (mut file, mut bytes) = (folder.create(&name)?, vec![0; PIECE]);
        for (start, len) in pieces(cache.extents()) {
            cache.memory().shared.read(start, &mut bytes[..len]);
            file.bytes(&bytes[..len])?;
        }
        let last = file.bytes(&state)?;
        file.finish(last)
    }
}

/// The start and length of each.
fn pieces(extents: [std::ops::Range<u64>; 4]) -> impl Iterator<Item = (u64, usize)> {
    extents.into_iter().flat_map(|extent| {
        let end = extent.end;
        extent.step_by(PIECE).map(move |start| (start, PIECE.min(index(end - start))))
    })
}
