//! What one address space can reach of the code cache.
//!
//! A space gets into a unit only through the VMM or through its own lookup tables, and the runtime
//! fills those only from units that the space is a member of. So leaving a unit takes no change to
//! the code that other spaces share.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_abi::layout::{self, MEMBERS, TABLE_LEN};

use super::memory::CacheMemory;
use super::unit::UnitId;
use crate::block::Probe;
use crate::exit::Mode;

pub struct View<M> {
    /// The space's own [`layout::DATA`].
    memory: M,
    /// The cache's count of flushes when the space last used it. `None` while `memory` may hold anything.
    generation: Option<u64>,
    probe: Probe,
    /// The end and the unit of each image that the space has run, by start.
    images: BTreeMap<u64, (u64, UnitId)>,
    /// The unit of the space's code that lies in no image.
    private: Option<UnitId>,
    /// Whether each mode's lookup table holds only what the space may reach.
    valid_tables: [bool; 2],
    /// The normal mode's has no entry, as no code has run yet.
    has_blank_table: bool,
}

const _: () = assert!(UnitId::COUNT as u64 <= MEMBERS.end - MEMBERS.start);

impl<M: CacheMemory> View<M> {
    pub fn new(memory: M) -> Self {
        let (probe, images, private, valid_tables) = Default::default();
        Self {
            memory,
            generation: None,
            probe,
            images,
            private,
            valid_tables,
            has_blank_table: false,
        }
    }

    /// Spares a new space the emptying of its normal lookup table.
    pub fn note_blank_table(&mut self) {
        self.has_blank_table = true;
    }

    /// Whether its code reads [`layout::WATCH_DATA`].
    pub fn is_watched(&self) -> bool {
        matches!(self.probe, Probe::Stores | Probe::Accesses)
    }

    /// Whether its code writes the undo log outside the bodies of assertions.
    pub fn is_traced(&self) -> bool {
        matches!(self.probe, Probe::Trace | Probe::Tool)
    }

    pub fn has_tool(&self) -> bool {
        self.probe == Probe::Tool
    }

    pub(super) fn probe(&self) -> Probe {
        self.probe
    }

    /// Leaves every unit, since their code was made for another probe.
    pub(super) fn restart(&mut self, probe: Probe) {
        self.probe = probe;
        self.leave_all();
    }

    /// Leaves every unit if the cache has been flushed since the space last used it.
    pub(super) fn catch_up(&mut self, generation: u64) {
        if self.generation.replace(generation) != Some(generation) {
            self.leave_all();
        }
    }

    fn leave_all(&mut self) {
        (self.private, self.valid_tables) = Default::default();
        self.images.clear();
        self.memory.write(MEMBERS.start, &[0; UnitId::COUNT]);
    }

    pub(super) fn image_at(&self, address: u64) -> Option<UnitId> {
        let (_, &(end, unit)) = self.images.range(..=address).next_back()?;
        (address < end).then_some(unit)
    }

    pub(super) fn join_image(&mut self, range: &Range<u64>, unit: UnitId) {
        self.leave_images(range);
        self.images.insert(range.start, (range.end, unit));
        self.set_member(unit, true);
    }

    pub(super) fn leave_images(&mut self, range: &Range<u64>) {
        while let Some((&start, &(end, unit))) = self.images.range(..range.end).next_back()
            && end > range.start
        {
            self.images.remove(&start);
            self.set_member(unit, false);
        }
    }

    pub(super) fn private_unit(&self) -> Option<UnitId> {
        self.private
    }

    pub(super) fn join_private_unit(&mut self, unit: UnitId) {
        self.private = Some(unit);
        self.set_member(unit, true);
    }

    pub(super) fn leave_private_unit(&mut self) -> Option<UnitId> {
        self.private.take().inspect(|&unit| self.set_member(unit, false))
    }

    fn set_member(&mut self, unit: UnitId, is_member: bool) {
        self.memory.write(MEMBERS.start + u64::from(unit.0), &[is_member.into()]);
        if !is_member {
            self.valid_tables = [false; 2];
        }
    }

    /// Empties a lookup table if it may lead to code that the space must not run.
    pub(super) fn prepare_table(&mut self, mode: Mode) {
        if !std::mem::replace(&mut self.valid_tables[mode as usize], true) {
            let tags = layout::table(mode) + TABLE_LEN;
            let is_blank = mode == Mode::Normal && std::mem::take(&mut self.has_blank_table);
            for offset in (0..if is_blank { 0 } else { TABLE_LEN }).step_by(4096) {
                self.memory.write(tags + offset, &[0; 4096]);
            }
            // Zero is the tag of an address in the first slot, and of none in any other.
            self.memory.write(tags, &[1]);
        }
    }
}
