//! The undo log, to which the body of an assertion appends the old bytes before every store.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU8, AtomicU16, Ordering::Relaxed};

use crate::{Word, Word32};

/// Translated code stores the address as eight bytes, and then the tag over the last of them. A load
/// that spanned both stores would stall, so the address is read in pieces.
#[repr(C)]
pub struct UndoEntry {
    address_low: Word32,
    address_middle: AtomicU16,
    address_high: AtomicU8,
    tag: AtomicU8,
    /// The bytes that were at the address, zero-extended.
    pub old: Word,
}

/// Added to the tag of an entry that only reports a load.
pub const LOAD_MARK: u8 = 0x80;
/// Added to the tags of all entries of one load but the first.
pub const CONTINUED_MARK: u8 = 0x40;
/// Added, where loads are reported, to the tags of the entries that the C library and its kin make.
pub const LIBRARY_MARK: u8 = 0x20;

impl UndoEntry {
    pub const TAG_OFFSET: usize = offset_of!(Self, tag);

    #[inline]
    pub fn address(&self) -> u64 {
        u64::from(self.address_low.get())
            | u64::from(self.address_middle.load(Relaxed)) << 32
            | u64::from(self.address_high.load(Relaxed)) << 48
    }

    /// The size of the access (1, 2, 4 or 8), plus any marks.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag.load(Relaxed)
    }
}
