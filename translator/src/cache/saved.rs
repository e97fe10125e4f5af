//! The whole cache as bytes, for a later process to go on with.
//!
//! An image's unit is keyed by its content and address, so what was true of it stays true. The caller
//! sees to it that the bytes come back unchanged, to the same build with the same virtual CPU.

use std::ops::Range;

use super::unit::Unit;
use super::{CacheMemory, CodeCache, Probe};
use crate::layout::{COLD, HOT};

/// How much of the cache's code belongs to images.
#[derive(Clone, Copy, Debug, Default)]
pub struct Worth {
    /// Those that a space has run since the cache was loaded.
    pub used: u64,
    pub all: u64,
    /// With the code that is of no use to a later process.
    pub written: u64,
}

impl<M: CacheMemory> CodeCache<M> {
    pub fn worth(&self) -> Worth {
        let images = || self.units.iter().filter(|unit| unit.image.is_some());
        let used = images().filter(|unit| unit.is_used).map(|unit| unit.len).sum();
        Worth { used, all: images().map(|unit| unit.len).sum(), written: self.hot - HOT.start }
    }

    /// The parts of the cache's memory that hold anything.
    pub fn extents(&self) -> [Range<u64>; 4] {
        let [heads, records] = self.directory.extents();
        [heads, records, HOT.start..self.hot, COLD.start..self.cold]
    }

    /// All that is known besides the memory. Only a cache that no debugger has used can be saved.
    pub fn save(&self) -> Option<Vec<u8>> {
        let Self { hot, cold, units, images, directory, exits, points, .. } = self;
        let is_plain = self.images_last && !self.assertions && units.iter().all(is_unprobed);
        let state = (hot, cold, units, images, directory, exits, points);
        is_plain.then(|| postcard::to_stdvec(&state).ok()).flatten()
    }

    /// Takes what [`Self::save`] gave, if it is new. The caller must then fill the [`Self::extents`].
    pub fn load(&mut self, saved: &[u8]) -> bool {
        let is_new = self.hot == HOT.start && self.images_last && self.units.is_empty();
        let Some(state) = is_new.then(|| postcard::from_bytes(saved).ok()).flatten() else {
            return false;
        };
        (self.hot, self.cold, self.units, self.images, self.directory, self.exits, self.points) =
            state;
        if self.assertions {
            self.images.retain(|_, unit| !self.units[usize::from(unit.0)].has_sites);
        }
        true
    }
}

fn is_unprobed(unit: &Unit) -> bool {
    unit.probe == Probe::None
}
