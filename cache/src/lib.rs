//! Where Hindsight keeps what it can make again, and the one kind of file that it keeps there.
//!
//! Checkpoints and translations are both [`Folder`]s of checksummed frames. What a cache holds may be
//! damaged, stale or forged, so every read can fail, and the caller then does without.

mod folder;
mod frames;

use std::path::PathBuf;

pub use self::folder::{Folder, unique_name};
pub use self::frames::{Compression, Frame, MOST_FRAME_BYTES, Reader, Writer};

/// `$XDG_CACHE_HOME/hindsight`, which may not exist yet.
pub fn user_cache() -> Option<PathBuf> {
    // The XDG Base Directory Specification says to ignore a relative path.
    let absolute =
        |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|it| it.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(base.join("hindsight"))
}
