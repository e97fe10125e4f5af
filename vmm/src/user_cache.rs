//! Where Hindsight keeps what it can make again.

use std::fs::File;
use std::io;
use std::path::PathBuf;

/// A cache leaves this much of a disk to others.
const SPARED_BYTES: u64 = 256 << 20;

/// `$XDG_CACHE_HOME/hindsight`, which may not exist yet.
pub fn user_cache() -> Option<PathBuf> {
    // The XDG Base Directory Specification says to ignore a relative path.
    let absolute =
        |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|it| it.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(base.join("hindsight"))
}

/// Whether the disk that holds a cache's `file` has room for more.
pub fn has_room(file: &File) -> io::Result<bool> {
    let disk = rustix::fs::fstatvfs(file)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize) >= SPARED_BYTES)
}
