//! Adding code to the cache, and aiming the branches between its blocks.

use std::ops::Range;

use iced_x86::Register;

use super::unit::{Key, Target, UnitId};
use super::{CacheMemory, CodeCache, GuestCode, HEADROOM, STEP_EXITS};
use crate::assembler::Link;
use crate::block::Output;
use crate::exit::{Exit, ExitKind, Mode};
use crate::layout::{COLD, Slot, Spot};

impl<M: CacheMemory> CodeCache<M> {
    /// Whether a branch from `unit` to `rip` stays in the unit.
    pub(super) fn is_within(&self, unit: UnitId, code: &impl GuestCode, rip: u64) -> bool {
        match &self.units[usize::from(unit.0)].image {
            Some(range) => range.contains(&rip),
            None => code.image(rip).is_none(),
        }
    }

    /// Whether no block of `unit` is ever dropped.
    pub(super) fn blocks_last(&self, unit: UnitId) -> bool {
        self.images_last && self.units[usize::from(unit.0)].image.is_some()
    }

    /// Lists an entry, which restores `rcx` and jumps to the block. A block that is translated next follows the
    /// entry directly.
    pub(super) fn list(&mut self, unit: UnitId, key @ (mode, rip): Key) -> Target {
        self.begin();
        let code = &mut self.out.hot;
        let entry = code.here();
        code.load(Register::RCX, Slot::SpilledRcx);
        self.out.links.push((code.jump(entry), mode, rip));
        self.commit(unit, |_, _| true);
        self.directory.add(&mut self.memory, unit, key, entry);
        let target = self.unit(unit).targets.entry(key).or_default();
        target.is_listed = true;
        *target
    }

    /// Drops every block of `unit` that was made from a page that `range` touches.
    pub(super) fn drop_blocks(&mut self, unit: UnitId, range: &Range<u64>) {
        for key in self.unit(unit).take_made_from(range) {
            if self.cold + HEADROOM > COLD.end {
                return self.flush();
            }
            let Some(target) = self.unit(unit).targets.get_mut(&key) else { continue };
            let Some((start, end)) = target.block.take() else { continue };
            let target = *target;
            self.unit(unit).dropped.insert(start.address(), end.address());
            if self.unit(unit).last_link(&target).is_some() {
                self.begin();
                let target = self.units[usize::from(unit.0)].targets.entry(key).or_default();
                let stub = destination(target, key, &mut self.out);
                self.commit(unit, |_, _| true);
                self.aim_all(unit, key, stub, None);
            }
        }
    }

    /// `gone` is a branch whose place a block has taken.
    pub(super) fn aim_all(&mut self, unit: UnitId, key: Key, to: u64, gone: Option<Link>) {
        self.units[usize::from(unit.0)].visit_links(key, |link| {
            if Some(link) != gone {
                link.aim(to, |at, bytes| self.memory.write(at, bytes));
            }
        });
    }

    /// Where a branch goes to an address in another unit, which is not the same unit in every space.
    fn relay(&mut self, unit: UnitId, key @ (mode, rip): Key) -> u64 {
        *self.units[usize::from(unit.0)].relays.entry(key).or_insert_with(|| {
            let (start, code) = (self.out.hot.here(), &mut self.out.hot);
            code.spill_rax_rcx();
            code.constant(Register::RAX, rip);
            code.look_up(Register::RAX, mode, &mut self.out.cold);
            code.index(Register::RAX, mode);
            code.load(Register::RAX, Slot::SpilledRax);
            code.jump_through_table();
            // Only running off the end of the lower half leads here, and the fetch then faults.
            self.out.cold.restore_rax_rcx();
            self.out.stub(Exit { mode, rip, kind: ExitKind::Continue });
            start
        })
    }

    fn begin(&mut self) {
        self.begin_at(self.hot);
    }

    pub(super) fn begin_at(&mut self, hot: u64) {
        let exits = u32::try_from(self.exits.len()).expect("the cache bounds its exits");
        self.out.restart(hot, self.cold, 2 * STEP_EXITS + exits);
    }

    /// Aims the output's branches, and makes it part of `unit`.
    pub(super) fn commit(&mut self, unit: UnitId, is_within: impl Fn(&Self, u64) -> bool) {
        while let Some((link, mode, rip)) = self.out.links.pop() {
            self.has_bodies |= mode == Mode::Body;
            let destination = if is_within(self, rip) {
                let blocks_last = self.blocks_last(unit);
                let target =
                    self.units[usize::from(unit.0)].add_link((mode, rip), link, blocks_last);
                destination(target, (mode, rip), &mut self.out)
            } else {
                self.relay(unit, (mode, rip))
            };
            link.aim(destination, |at, bytes| self.out.hot.patch(at, bytes));
        }
        self.write_output();
        let owner = &mut self.units[usize::from(unit.0)];
        owner.len += self.out.hot.code().len() as u64;
        owner.has_sites |= self.out.has_sites;
        (self.hot, self.cold) = (self.out.hot.here(), self.out.cold.here());
        self.exits.append(&mut self.out.exits);
        self.points.append(&mut self.out.points);
    }

    pub(super) fn write_output(&mut self) {
        for code in [&self.out.hot, &self.out.cold] {
            self.memory.write(code.origin(), code.code());
        }
    }
}

/// Where a branch to `target` goes now. A stub that it needs is added to the output.
fn destination(target: &mut Target, (mode, rip): Key, out: &mut Output) -> u64 {
    let stub = || Spot::at(out.stub(Exit { mode, rip, kind: ExitKind::Continue }));
    target.block.map_or_else(|| *target.stub.get_or_insert_with(stub), |(start, _)| start).address()
}
