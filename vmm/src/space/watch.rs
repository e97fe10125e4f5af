//! Telling translated code which memory is watched.
//!
//! It leaves the cache before every access that may touch it. Whether one does is decided later.

use hindsight_abi::layout::{WATCH_MAP, WIDE_WATCH_MAP, WIDEST_ACCESS};
use hindsight_abi::settings::MOST_WATCHED;
use hindsight_replay_log::AddrRange;
use hindsight_translator::{GuestCode, MemoryUse, Probe, Registers};

use super::{Memory, Space};
use crate::error::VmmError;
use crate::index;
use crate::objects::Objects;

const MAP_LEN: u64 = 1 << 16;

impl Memory {
    /// `ranges` are in order of their start.
    pub fn watch(&mut self, probe: Probe, ranges: &[AddrRange]) {
        self.cached(|cache, view| cache.set_probe(view, probe));
        if ranges.is_empty() || ranges == self.watched {
            return;
        }
        self.watched = ranges.to_vec();
        let shared = self.shared();
        shared.write(WATCH_MAP, &map(ranges, 0));
        shared.write(WIDE_WATCH_MAP, &map(ranges, WIDEST_ACCESS as u64 - 1));
        let groups = ranges.chunks(ranges.len().div_ceil(MOST_WATCHED));
        let settings = shared.settings();
        settings.watched_count.set(u32::try_from(groups.len()).expect("there are few groups"));
        for (group, bounds) in groups.zip(&settings.watched) {
            bounds.start.set(group[0].start.0);
            bounds.end.set(group.iter().map(|range| range.end.0).max().unwrap_or(0));
        }
    }
}

impl Space {
    pub fn is_library(&mut self, objects: &Objects, address: u64) -> Result<bool, VmmError> {
        self.memory.with_code(objects, |_, _, code| code.is_library(address))
    }

    /// What the one instruction that took the registers from `before` to `after` read and wrote.
    pub fn accesses_made(
        &mut self,
        objects: &Objects,
        before: &Registers,
        after: &Registers,
    ) -> Result<Vec<MemoryUse>, VmmError> {
        let Ok(decoded) = self.decode(objects, before.rip)? else { return Ok(Vec::new()) };
        Ok(decoded.accesses_made(
            (before, after),
            &self.vectors_for(&decoded)?,
            self.cpu().xsave_size() as u64,
        ))
    }
}

/// Marks the low 16 bits of every address in the ranges, and of the `reach` before each.
fn map(ranges: &[AddrRange], reach: u64) -> Vec<u8> {
    let mut map = vec![0; index(MAP_LEN)];
    for range in ranges {
        let start = range.start.0.wrapping_sub(reach);
        for offset in 0..range.len().saturating_add(reach).min(MAP_LEN) {
            map[index(start.wrapping_add(offset) % MAP_LEN)] = 1;
        }
    }
    map.extend_from_within(..8);
    map
}
