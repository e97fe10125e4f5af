//! Stored files that many short-lived recordings share, so that each is copied only once.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use crate::FileHash;
use crate::directory::Directory;
use crate::error::LogError;
use crate::store::{self, StoredFile};

/// The device, the inode, the length, and the time of the last change.
type Version = (u64, u64, u64, i64, i64);

/// The recordings get hard links, so damage to one would be damage to all: none of them is to be kept.
pub struct Stock {
    directory: Directory,
    hashes: Mutex<BTreeMap<Version, FileHash>>,
}

impl Stock {
    /// It must lie in the same file system as the recordings.
    pub fn create(path: &Path) -> Result<Self, LogError> {
        Ok(Self { directory: Directory::create(path)?, hashes: Mutex::default() })
    }

    /// Links the copy of `source` into `files`, or else has `copy` make one there.
    pub(crate) fn put(
        &self,
        files: &Directory,
        source: &File,
        copy: impl FnOnce() -> Result<StoredFile, LogError>,
    ) -> Result<StoredFile, LogError> {
        // A file with no name is one in memory, which is not seen twice.
        let Some(about) = source.metadata().ok().filter(|it| it.nlink() != 0) else {
            return copy();
        };
        let version = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
        let hashes = || self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        let known = hashes().get(&version).copied();
        if let Some(hash) = known.filter(|hash| self.directory.link(&hash.to_string(), files)) {
            return store::open(files, hash);
        }
        let stored = copy()?;
        if files.link(&stored.hash.to_string(), &self.directory) {
            hashes().insert(version, stored.hash);
        }
        Ok(stored)
    }
}
