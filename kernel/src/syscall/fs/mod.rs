//! The calls that name files.

pub mod attribute;
pub mod directory;
pub mod entry;
pub mod metadata;
pub mod open;
pub mod resolve;
pub mod status;

pub use self::open::open_executable;
use crate::errno::Errno;

/// For calls that act on a symbolic link itself.
const NO_FOLLOW: i32 = libc::AT_SYMLINK_NOFOLLOW;
/// The flags that most `*at` calls take.
const PATH_FLAGS: i32 = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH;

fn check_flags(flags: i32, known: i32) -> Result<(), Errno> {
    if flags & !known == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}
