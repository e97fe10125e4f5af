//! The calls that work on descriptors of any kind.

pub mod asynchronous;
pub mod control;
pub mod descriptor;
pub mod device;
pub mod lock;
pub mod read;
pub mod special;
pub mod sync;
mod terminal;
pub mod transfer;
pub mod write;

use crate::errno::Errno;

/// Where a read or a write happens, and the flags of `preadv2`.
#[derive(Clone, Copy, Default)]
struct Placement {
    /// `None` is the file's own position.
    offset: Option<i64>,
    flags: u32,
    dont_wait: bool,
}

impl Placement {
    fn at(offset: i64) -> Result<Self, Errno> {
        if offset < 0 {
            Err(Errno::EINVAL)
        } else {
            Ok(Self { offset: Some(offset), ..Self::default() })
        }
    }

    fn with_flags(offset: i64, flags: u32) -> Result<Self, Errno> {
        let place = if offset == -1 { Self::default() } else { Self::at(offset)? };
        Ok(Self { flags, dont_wait: flags & libc::RWF_NOWAIT.cast_unsigned() != 0, ..place })
    }

    fn offset_after(self, done: usize) -> Option<i64> {
        self.offset.map(|offset| offset.saturating_add_unsigned(done as u64))
    }
}
