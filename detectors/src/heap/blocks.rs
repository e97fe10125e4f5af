//! The table of live blocks, by their starts.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use rustc_hash::FxHasher;

use super::Block;

pub type Blocks = HashMap<u64, Block, BuildHasherDefault<Neighbourly>>;

/// Blocks that start in the same kilobyte get buckets side by side, so a growing heap seldom misses the cache.
#[derive(Default)]
pub struct Neighbourly(u64);

impl Hasher for Neighbourly {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(self.0 << 8 | u64::from(byte)));
    }

    #[inline]
    fn write_u64(&mut self, start: u64) {
        self.0 = start;
    }

    /// The table takes the bucket from the low bits, and tells neighbours apart by the highest seven.
    #[inline]
    fn finish(&self) -> u64 {
        let (mut kilobyte, within) = (FxHasher::default(), self.0 % 1024);
        kilobyte.write_u64(self.0 / 1024);
        kilobyte.finish().wrapping_add(within / 16) ^ (within / 8) << 57
    }
}
