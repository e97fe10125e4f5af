//! A file in the user's cache that decides what code runs. So it must be the user's own, whole, and written by this
//! very executable for this virtual CPU.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use hindsight_cache::{Compression, Folder, Reader, user_cache};
use hindsight_translator::VirtualCpu;
use xxhash_rust::xxh3::xxh3_128;

pub struct CacheFile {
    folder: PathBuf,
    pub key: u128,
}

impl CacheFile {
    /// The one for `subject` in this folder of the cache. It need not exist.
    pub fn new(folder: &str, cpu: &VirtualCpu, subject: &[u8]) -> Option<Self> {
        let own = std::fs::metadata("/proc/self/exe").ok()?;
        let build = (own.dev(), own.ino(), own.len(), own.ctime(), own.ctime_nsec());
        let key = xxh3_128(&postcard::to_stdvec(&(build, cpu.feature_names(), subject)).ok()?);
        // The user may have made it a link to another disk.
        let folder = user_cache()?.join(folder);
        Some(Self { folder: folder.canonicalize().unwrap_or(folder), key })
    }

    /// It is opened for each use, so that a recording holds no descriptor for it.
    pub fn folder(&self) -> Folder {
        Folder::new(self.folder.clone(), self.key, Compression::None)
    }

    pub fn name(&self) -> String {
        format!("{:032x}", self.key)
    }

    pub fn open(&self) -> io::Result<Reader> {
        let file = self.folder().open(&self.name())?;
        require(file.is_private()).map(|()| file)
    }
}

pub fn require(condition: bool) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
