//! Adding blocks to the cache and dropping them, and keeping the branches between them right.

use std::collections::VecDeque;
use std::ops::Range;

use hindsight_abi::Answered;
use hindsight_abi::layout::COLD;

use super::memory::CacheMemory;
use super::unit::{Key, PAGE_BITS, Target, Unit, UnitId};
use super::{CodeCache, HEADROOM};
use crate::block::Successor;
use crate::exit::{Exit, ExitKind, Mode};
use crate::guest::{GuestCode, Unfetchable};
use crate::link::Link;
use crate::output::Output;

const PAGE_MASK: u64 = (1 << PAGE_BITS) - 1;

impl<M: CacheMemory> CodeCache<M> {
    /// Gives the address of a block. Where a new one can lead is added to `ahead`, the likely first.
    pub(super) fn find_or_translate(
        &mut self,
        unit: UnitId,
        code: &mut impl GuestCode,
        mode: Mode,
        Successor { rip, indirect, .. }: Successor,
        ahead: &mut VecDeque<Successor>,
    ) -> Result<u64, Unfetchable> {
        let key = (mode, rip);
        let mut target = self.units[unit].target(key);
        if indirect && !target.is_in_directory() {
            // The page may be mapped on demand, and belong to an image then.
            if !code.is_executable(rip) {
                return Err(Unfetchable { address: rip });
            }
            target = self.add_to_directory(unit, key);
        }
        if let Some(block) = target.block() {
            return Ok(block);
        }

        // If the last thing written is a jump to this block, a permanent block takes its place.
        let is_permanent = self.blocks_are_permanent(unit);
        let last_link = self.units[unit].last_link(&target);
        let last_link = last_link.filter(|link| is_permanent && link.end() > self.reachable_end);
        let jump = last_link.and_then(|link| link.jump_ending_at(self.hot_end));
        let block = jump.unwrap_or(self.hot_end);
        self.begin_output(block);
        if self.has_breakpoint(mode, rip) {
            self.out.syscall(
                Exit { mode, rip, kind: ExitKind::Breakpoint },
                Answered::Breakpoint,
                0,
            );
        }
        let end =
            self.units[unit].image().map_or(u64::MAX, |range| ((range.end - 1) | PAGE_MASK) + 1);
        let extent = self.translate(code, mode, rip..end, self.units[unit].probe(), None)?;
        for &next in self.translator.successors() {
            match next.likely {
                true => ahead.push_front(next),
                false if self.eager => ahead.push_back(next),
                false => {}
            }
        }

        // What follows the last bytes of an image's page is likely to be another's, even if it is not mapped yet.
        let is_rest = self.units[unit].image().is_none() && code.has_image(rip & !PAGE_MASK);
        self.commit_output(unit, |unit, rip| !is_rest && unit.covers(code, rip));
        self.units[unit].skips_sites |= self.translator.skipped_sites();
        self.units[unit].add_block(key, block..self.hot_end);
        self.retarget_links(unit, key, block, jump.and(last_link));
        if !is_permanent {
            self.units[unit].note_source(key, extent.end);
        }
        Ok(block)
    }

    /// Drops every block of `unit` that was made from some of `range`. If there is no room for
    /// their stubs it gives false, and the unit must not run again.
    pub(super) fn drop_blocks(&mut self, unit: UnitId, range: &Range<u64>) -> bool {
        for key in self.units[unit].take_made_from(range) {
            if self.cold_end + HEADROOM > COLD.end {
                return false;
            }
            if self.units[unit].drop_block(key) {
                self.begin_output(self.hot_end);
                let stub = destination(self.units[unit].target_mut(key), key, &mut self.out);
                self.commit_output(unit, |_, _| true);
                self.retarget_links(unit, key, stub, None);
            }
        }
        true
    }

    pub(super) fn write_output(&mut self) {
        for code in [&self.out.hot, &self.out.cold] {
            self.memory.write(code.origin(), code.code());
        }
    }

    /// Whether no block of `unit` is ever dropped.
    fn blocks_are_permanent(&self, unit: UnitId) -> bool {
        self.images_are_permanent && self.units[unit].image().is_some()
    }

    /// Lets indirect branches find `key`. A block for it that is translated next follows the entry
    /// directly.
    fn add_to_directory(&mut self, unit: UnitId, key @ (mode, rip): Key) -> Target {
        self.begin_output(self.hot_end);
        let entry = self.out.indirect_entry(mode, rip);
        self.commit_output(unit, |_, _| true);
        self.patches.push(self.directory.add(&mut self.memory, unit, key, entry));
        self.units[unit].set_in_directory(key)
    }

    /// Sends the branches to `key` to the address `to`, but for one that a block has `overwritten`.
    fn retarget_links(&mut self, unit: UnitId, key: Key, to: u64, overwritten: Option<Link>) {
        // Only its own space runs a private unit.
        let reachable_end = self.units[unit].image().map_or(0, |_| self.reachable_end);
        self.units[unit].visit_links(key, |link| {
            if link.end() <= reachable_end {
                self.patches.push(link.patch(to));
            } else if Some(link) != overwritten {
                link.retarget(to, |at, bytes| self.memory.write(at, bytes));
            }
        });
    }

    fn begin_output(&mut self, hot: u64) {
        self.out.restart(hot, self.cold_end, self.side_table.next_exit());
    }

    /// Links the output's branches, and makes it part of a unit. A branch to an address that the unit
    /// does not cover takes a trampoline, since what lies there differs from space to space.
    fn commit_output(&mut self, id: UnitId, covers: impl Fn(&Unit, u64) -> bool) {
        let is_permanent = self.blocks_are_permanent(id);
        let (unit, out) = (&mut self.units[id], &mut self.out);
        while let Some((link, mode, rip)) = out.links.pop() {
            self.has_bodies |= mode == Mode::Body;
            let destination = if covers(unit, rip) {
                destination(unit.add_link((mode, rip), link, is_permanent), (mode, rip), out)
            } else {
                unit.trampoline((mode, rip), || out.trampoline(mode, rip))
            };
            link.retarget(destination, |at, bytes| out.hot.patch(at, bytes));
        }
        unit.len += out.hot.code().len() as u64;
        (self.hot_end, self.cold_end) = (out.hot.here(), out.cold.here());
        self.side_table.append(out);
        self.write_output();
    }
}

/// Where a branch to `target` goes now. A stub that it needs is added to the output.
fn destination(target: &mut Target, (mode, rip): Key, out: &mut Output) -> u64 {
    target.destination(|| out.stub(Exit { mode, rip, kind: ExitKind::Continue }))
}
