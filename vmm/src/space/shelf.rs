//! Translations kept on disk: for each program, the code cache that a recording of it ended with.
//!
//! Translation is invisible, so a file here changes only how soon a run gets up to speed. It is code
//! that we run, though, so it must be the user's own, whole, and written by this very executable.
//! Nothing here can fail: without a file, the code is translated again.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hindsight_translator::CacheUsage;
use rustix::process::geteuid;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed, xxh3_128};
use zerocopy::IntoBytes;

use super::Host;
use crate::index;
use crate::user_cache::{has_room, user_cache};

const MOST_FILE_BYTES: u64 = 192 << 20;
const MOST_FOLDER_BYTES: u64 = 512 << 20;
/// A file is written again once a run has added this fraction to it.
const GROWTH: u64 = 16;
/// A file is deleted if a run had a use for less than this fraction of it.
const LEAST_USE: u64 = 8;
const PIECE: usize = 256 << 10;

/// A file has the length and the checksum of the cache's state, that state, the cache's memory, and the
/// checksum of that. Both checksums are seeded.
pub struct Shelf {
    path: PathBuf,
    seed: u64,
    loaded: CacheUsage,
}

impl Shelf {
    /// Loads what is kept for `program`, unless the host has run anything.
    pub fn open(host: &Host, program: &[u8]) -> Option<Self> {
        if host.setup.checks.is_some() || host.cache.borrow().usage().written != 0 {
            return None;
        }
        let own = fs::metadata("/proc/self/exe").ok()?;
        let build = (own.dev(), own.ino(), own.len(), own.ctime(), own.ctime_nsec());
        let key =
            xxh3_128(&postcard::to_stdvec(&(build, host.setup.cpu.feature_names(), program)).ok()?);
        let path = user_cache()?.join(format!("translations/{key:032x}"));
        let mut shelf = Self { path, seed: (key >> 64) as u64, loaded: CacheUsage::default() };
        if shelf.load(host).is_err() && host.cache.borrow().usage().written != 0 {
            host.cache.borrow_mut().flush();
        }
        shelf.loaded = host.cache.borrow().usage();
        Some(shelf)
    }

    fn load(&self, host: &Host) -> io::Result<()> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let mut file = File::options().read(true).custom_flags(flags).open(&self.path)?;
        let (about, mut head) = (file.metadata()?, [0u64; 2]);
        let is_private = about.uid() == geteuid().as_raw() && about.mode() & 0o077 == 0;
        require(about.is_file() && is_private && about.len() <= MOST_FILE_BYTES)?;
        file.read_exact(head.as_mut_bytes())?;
        require(head[0] < about.len())?;
        let mut bytes = vec![0; index(head[0])];
        file.read_exact(&mut bytes)?;
        let mut cache = host.cache.borrow_mut();
        require(xxh3_64_with_seed(&bytes, self.seed) == head[1] && cache.load(&bytes))?;

        let (mut hasher, mut bytes) = (Xxh3::with_seed(self.seed), vec![0; PIECE]);
        for (start, len) in pieces(cache.extents()) {
            file.read_exact(&mut bytes[..len])?;
            hasher.update(&bytes[..len]);
            cache.memory().shared.fill(start, &bytes[..len])?;
        }
        file.read_exact(head[0].as_mut_bytes())?;
        require(hasher.digest() == head[0])
    }

    /// Keeps what the host has translated, if that is worth the time.
    pub fn close(self, host: &Host) {
        let now = host.cache.borrow().usage();
        if now.used < now.written / LEAST_USE {
            let _ = fs::remove_file(&self.path);
        } else if now.all.saturating_sub(self.loaded.all) > self.loaded.all / GROWTH {
            let unfinished = self
                .path
                .with_extension(format!("{:?}", rustix::thread::gettid().as_raw_nonzero()));
            if self
                .save(host, &unfinished)
                .and_then(|()| fs::rename(&unfinished, &self.path))
                .is_err()
            {
                let _ = fs::remove_file(unfinished);
            }
            self.path.parent().into_iter().for_each(evict);
        } else {
            let _ = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    fn save(&self, host: &Host, path: &Path) -> io::Result<()> {
        let cache = host.cache.borrow();
        let state = cache.save().ok_or(io::ErrorKind::Unsupported)?;
        let len: usize = pieces(cache.extents()).map(|(_, len)| len).sum();
        require((state.len() + len + 24) as u64 <= MOST_FILE_BYTES)?;
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        require(has_room(&file)?)?;
        let mut file = BufWriter::new(file);
        file.write_all([state.len() as u64, xxh3_64_with_seed(&state, self.seed)].as_bytes())?;
        file.write_all(&state)?;
        let (mut hasher, mut bytes) = (Xxh3::with_seed(self.seed), vec![0; PIECE]);
        for (start, len) in pieces(cache.extents()) {
            cache.memory().shared.read(start, &mut bytes[..len]);
            hasher.update(&bytes[..len]);
            file.write_all(&bytes[..len])?;
        }
        file.write_all(hasher.digest().as_bytes())?;
        file.flush()
    }
}

fn require(condition: bool) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// The start and length of each.
fn pieces(extents: [std::ops::Range<u64>; 4]) -> impl Iterator<Item = (u64, usize)> {
    extents.into_iter().flat_map(|extent| {
        let end = extent.end;
        extent.step_by(PIECE).map(move |start| (start, PIECE.min(index(end - start))))
    })
}

/// Deletes the files that were used longest ago, until the rest fit.
fn evict(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let described = entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path())));
    let mut files: Vec<_> =
        described.map(|(it, path)| (it.modified().ok(), it.len(), path)).collect();
    files.sort();
    let mut total = 0;
    for (_, len, path) in files.into_iter().rev() {
        total += len;
        if total > MOST_FOLDER_BYTES {
            let _ = fs::remove_file(path);
        }
    }
}
