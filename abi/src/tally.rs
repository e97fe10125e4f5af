//! The hash table in which the runtime counts evaluations of assertions. Only the VMM adds entries.

use crate::{Word, hash_address};

pub const ENTRIES: usize = 2048;

#[repr(C)]
pub struct TallyEntry {
    /// As in [`crate::Slots::site`]. Zero if the entry is free.
    pub site: Word,
    pub evaluated: Word,
    /// Evaluations of a `VASSERT_SOMETIMES` whose condition was true.
    pub happened: Word,
    /// The ticks that the bodies took.
    pub ticks: Word,
}

/// The indexes at which `site` may be, in the order of linear probing.
#[inline]
pub fn probes(site: u64) -> impl Iterator<Item = usize> {
    let first = hash_address(site) / ((1 << 16) / ENTRIES);
    (0..ENTRIES).map(move |step| (first + step) % ENTRIES)
}
