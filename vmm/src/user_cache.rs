//! The user's cache, and the room that is left for it.

use std::fs::File;
use std::io;

pub use hindsight_replay_log::user_cache;

/// A cache leaves this much of a disk to others.
const SPARED_BYTES: u64 = 256 << 20;

/// Whether the disk that holds a cache's `file` has room for more.
pub fn has_room(file: &File) -> io::Result<bool> {
    let disk = rustix::fs::fstatvfs(file)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize) >= SPARED_BYTES)
}
