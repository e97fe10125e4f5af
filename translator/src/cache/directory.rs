//! The list of all that indirect branches can reach, in every unit.
//!
//! The runtime searches it when a space's own table misses, so a new process finds the translations
//! of earlier ones without leaving the cache.

use std::ops::Range;

use hindsight_abi::directory::{CHAINS, Record, head_address};
use hindsight_abi::hash_address;
use hindsight_abi::layout::{CACHE, DIRECTORY, DIRECTORY_HEADS};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::CacheMemory;
use super::unit::{Key, UnitId};

const RECORD_LEN: u64 = size_of::<Record>() as u64;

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
        [DIRECTORY_HEADS, DIRECTORY.start..self.next]
    }

    pub fn clear(&mut self, memory: &mut impl CacheMemory) {
        *self = Self::new();
        memory.write(DIRECTORY_HEADS.start, self.heads.as_bytes());
    }

    /// Gives the store that lets guests find the new record.
    pub fn add(
        &mut self,
        memory: &mut impl CacheMemory,
        unit: UnitId,
        key: Key,
        entry: u64,
    ) -> (u64, [u8; 4]) {
        let (mode, rip) = key;
        let head = offset(self.next);
        let record = Record {
            rip,
            next: std::mem::replace(&mut self.heads[hash_address(rip)], head),
            entry: offset(entry),
            unit: unit.0,
            mode: mode as u8,
            ..Record::default()
        };
        memory.write(self.next, record.as_bytes());
        self.next += RECORD_LEN;
        (head_address(rip), head.to_le_bytes())
    }
}
