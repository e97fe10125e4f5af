//! The list of all that indirect branches can reach, in every unit.
//!
//! The runtime searches it when a space's own table misses, so a new process finds the translations
//! of earlier ones without leaving the cache. [`layout::DIRECTORY`] has the form.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::CacheMemory;
use super::unit::{Key, UnitId};
use crate::layout::{self, CACHE, DIRECTORY, DIRECTORY_HEADS};

const RECORD_LEN: u64 = 24;
const CHAINS: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
pub struct Directory {
    heads: Vec<u32>,
    next: u64,
}

fn offset(address: u64) -> u32 {
    u32::try_from(address - CACHE.start).expect("the cache is smaller than 4 GiB")
}

impl Directory {
    pub fn new() -> Self {
        Self { heads: vec![0; CHAINS], next: DIRECTORY.start }
    }

    pub fn is_full(&self) -> bool {
        self.next + RECORD_LEN > DIRECTORY.end
    }

    /// The parts of the cache's memory that it has written.
    pub fn extents(&self) -> [Range<u64>; 2] {
        [DIRECTORY_HEADS..DIRECTORY_HEADS + 4 * CHAINS as u64, DIRECTORY.start..self.next]
    }

    pub fn clear(&mut self, memory: &mut impl CacheMemory) {
        *self = Self::new();
        memory.write(DIRECTORY_HEADS, &vec![0; 4 * CHAINS]);
    }

    pub fn add(&mut self, memory: &mut impl CacheMemory, unit: UnitId, key: Key, entry: u64) {
        let (mode, rip) = key;
        let chain = ((rip & 0xffff_ffff) as u32).wrapping_mul(layout::DIRECTORY_MULTIPLIER) >> 16;
        let next = std::mem::replace(&mut self.heads[chain as usize], offset(self.next));
        let places = u64::from(next) | u64::from(offset(entry)) << 32;
        let owner = u64::from(unit.0) | (mode as u64) << 16;
        memory.write(self.next, [rip, places, owner].map(u64::to_le_bytes).as_flattened());
        memory.write(DIRECTORY_HEADS + 4 * u64::from(chain), &offset(self.next).to_le_bytes());
        self.next += RECORD_LEN;
    }
}
