//! The whole cache as bytes, for a later process to go on with.
//!
//! An image's unit is keyed by its content and address, so what was true of it stays true. The caller
//! sees to it that the bytes come back unchanged, to the same build with the same virtual CPU.

use std::ops::Range;

use hindsight_abi::layout::{COLD, HOT};

use super::CodeCache;
use super::memory::CacheMemory;
use crate::block::Probe;

/// The bytes of hot code in the cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheUsage {
    /// Those of the images that a space has run since the cache was loaded.
    pub used: u64,
    /// Those of all images.
    pub all: u64,
    /// All of them, with the private units', which are of no use to a later process.
    pub written: u64,
}

impl<M: CacheMemory> CodeCache<M> {
    pub fn usage(&self) -> CacheUsage {
        let images = || self.units.iter().filter(|unit| unit.image().is_some());
        let used = images().filter(|unit| unit.is_used).map(|unit| unit.len).sum();
        CacheUsage {
            used,
            all: images().map(|unit| unit.len).sum(),
            written: self.hot_end - HOT.start,
        }
    }

    /// The parts of the cache's memory that hold anything.
    pub fn extents(&self) -> [Range<u64>; 4] {
        let [heads, records] = self.directory.extents();
        [heads, records, HOT.start..self.hot_end, COLD.start..self.cold_end]
    }

    /// All that is known besides the memory. Only a cache that no debugger has used can be saved.
    pub fn save(&self) -> Option<Vec<u8>> {
        let Self { hot_end, cold_end, units, directory, side_table, .. } = self;
        let is_unprobed =
            units.iter().all(|unit| matches!(unit.probe(), Probe::None | Probe::Trace));
        let is_plain = self.images_are_permanent && !self.assertions && is_unprobed;
        let state = (hot_end, cold_end, units, directory, side_table);
        is_plain.then(|| postcard::to_stdvec(&state).ok()).flatten()
    }

    /// Takes what [`Self::save`] gave, and says whether it could: only a new cache can. The caller must
    /// then fill the [`Self::extents`].
    pub fn load(&mut self, saved: &[u8]) -> bool {
        let is_new =
            self.hot_end == HOT.start && self.images_are_permanent && self.units.is_empty();
        let Some(state) = is_new.then(|| postcard::from_bytes(saved).ok()).flatten() else {
            return false;
        };
        (self.hot_end, self.cold_end, self.units, self.directory, self.side_table) = state;
        self.translator.has_skipped_sites |= self.units.iter().any(|unit| unit.skips_sites);
        if self.assertions {
            self.units.forget_images(|unit| unit.skips_sites);
        }
        true
    }
}
