//! Where Hindsight keeps what it can make again.

use std::path::PathBuf;

/// `$XDG_CACHE_HOME/hindsight`, which may not exist yet.
pub fn user_cache() -> Option<PathBuf> {
    // The XDG Base Directory Specification says to ignore a relative path.
    let absolute =
        |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|it| it.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(base.join("hindsight"))
}
