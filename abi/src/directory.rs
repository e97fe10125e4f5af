//! The directory: a chained hash table, in the code cache, of all that indirect branches can reach.
//!
//! The translator writes it. The runtime searches it when a space's own lookup table misses.

use crate::hash_address;
use crate::layout::DIRECTORY_HEADS;

/// One translation of one guest address.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "derives", derive(zerocopy::Immutable, zerocopy::IntoBytes))]
#[repr(C)]
pub struct Record {
    pub rip: u64,
    /// The offset in the cache of the chain's next record, or zero.
    pub next: u32,
    /// The offset in the cache of the code.
    pub entry: u32,
    /// The unit that the code is part of.
    pub unit: u16,
    /// A [`crate::Mode`].
    pub mode: u8,
    pub padding: [u8; 5],
}

pub const CHAINS: usize = 1 << 16;

/// The address of the head of the chain that has the records for `rip`.
pub const fn head_address(rip: u64) -> u64 {
    DIRECTORY_HEADS.start + (size_of::<u32>() * hash_address(rip)) as u64
}
