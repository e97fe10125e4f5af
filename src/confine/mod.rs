//! Takes from a replay the powers that it does not need, in case a recording finds a fault in us.
//!
//! `docs/trust.md` says what this promises. It binds the calling thread and all that it starts later.

mod calls;
pub mod files;

use std::io;
use std::path::PathBuf;

/// Leaves no network, no program to run but the helpers, and nothing to change outside `writable`,
/// which are directories or files.
pub fn confine(writable: &[PathBuf]) -> io::Result<()> {
    tracing::debug!(?writable, landlock = files::is_available(), "confining");
    rustix::thread::set_no_new_privs(true)?;
    files::restrict(writable)?;
    calls::restrict()
}
