//! The code cache, which all the address spaces of a machine share.
//!
//! Its blocks fall into units: one for each [`crate::Image`], and a private one for all the other code
//! of each space. Memory is reused only by a flush, for which every guest must be out of the cache. Otherwise
//! guests may run while it grows: new code is finished first, and then single stores lead them to it.

mod anchors;
mod directory;
mod linking;
mod memory;
mod saved;
mod side_table;
#[cfg(test)]
mod tests;
mod unit;
mod units;
mod view;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use hindsight_abi::layout::{self, COLD, HOT, STEP_LEN};

use self::anchors::Anchors;
use self::directory::Directory;
pub use self::memory::CacheMemory;
pub use self::saved::CacheUsage;
use self::side_table::SideTable;
use self::unit::{Unit, UnitId};
use self::units::Units;
pub use self::view::View;
use crate::block::{BlockExtent, BlockTranslator, Probe, Request, Successor};
use crate::cpu::VirtualCpu;
use crate::exit::{Exit, Mode, Recovery};
use crate::guest::{Fetched, GuestCode, Unfetchable};
use crate::linkage::SYSCALL_SITE_LEN;
use crate::output::Output;
use crate::relay::Relay;

/// The most guest bytes that one block may come from.
const WINDOW: usize = 384;
pub const LONGEST_BLOCK: u64 = WINDOW as u64;
/// More than any block needs, in the hot area or the cold one.
const HEADROOM: u64 = 64 << 10;
/// The most blocks that are translated ahead of need at one time.
const MOST_AHEAD: usize = 16;
const MOST_AHEAD_EAGERLY: usize = 24;
/// The exit numbers set aside for the step of each mode. Those of blocks come after them.
const STEP_EXITS: u32 = 512;

/// Where the guest is to go on, and how it got there.
#[derive(Clone, Copy, Debug)]
pub struct EntryRequest {
    pub mode: Mode,
    pub rip: u64,
    /// An indirect branch failed to find `rip`, and the next one should succeed.
    pub indirect: bool,
    /// A breakpoint at `rip` does not stop the guest this time.
    pub past_breakpoint: bool,
}

/// How far a step may go. A step is code that runs once. It also ends with its first branch or
/// assertion.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub instructions: u32,
    /// It ends before this address, unless it starts there.
    pub before: Option<u64>,
    /// Its accesses are logged and watched as usual. False where the VMM has seen to them.
    pub instrumented: bool,
    /// The checks with lower numbers have been evaluated already.
    pub first_check: u16,
    pub relay: Relay,
}

impl Step {
    pub const ONE: Self = Self {
        instructions: 1,
        before: None,
        instrumented: true,
        first_check: 0,
        relay: Relay::Off,
    };
}

pub struct CodeCache<M> {
    memory: M,
    cpu: VirtualCpu,
    assertions: bool,
    translator: BlockTranslator,
    out: Output,
    /// How far [`HOT`] and [`COLD`] are filled.
    hot_end: u64,
    cold_end: u64,
    /// The number of flushes.
    generation: u64,
    entries: u64,
    units: Units,
    directory: Directory,
    side_table: SideTable,
    /// The side table of the last step in each mode.
    steps: [SideTable; 2],
    /// Some site is linked to a body, so any space may come to need the bodies' lookup table.
    has_bodies: bool,
    breakpoints: BTreeSet<u64>,
    anchors: Anchors,
    /// The instructions that blocks relay, in every space.
    relayed: BTreeSet<u64>,
    /// Unlikely successors are translated ahead of need too, and more of them.
    eager: bool,
    /// No breakpoint, anchor or relay has ever been set, so no block of an image is ever dropped. One may then take the
    /// place of the jump to it, and nothing need be kept about its source or the branches to it.
    images_are_permanent: bool,
    /// Other spaces may be running.
    is_in_use: bool,
    /// If so, they may run the hot code up to here.
    reachable_end: u64,
    /// The stores that will lead them to the new code.
    patches: Vec<(u64, [u8; 4])>,
}

impl<M: CacheMemory> CodeCache<M> {
    /// With `assertions`, sites can enter their bodies; without, they are NOPs. `memory` is zeros.
    pub fn new(memory: M, cpu: VirtualCpu, assertions: bool) -> Self {
        Self {
            memory,
            cpu,
            assertions,
            translator: BlockTranslator::new(),
            out: Output::default(),
            hot_end: HOT.start,
            cold_end: COLD.start,
            generation: 0,
            entries: 0,
            units: Units::default(),
            directory: Directory::new(),
            side_table: SideTable::new(2 * STEP_EXITS),
            steps: [0, STEP_EXITS].map(SideTable::new),
            has_bodies: false,
            breakpoints: BTreeSet::new(),
            anchors: Anchors::default(),
            relayed: BTreeSet::new(),
            eager: false,
            images_are_permanent: true,
            is_in_use: false,
            reachable_end: 0,
            patches: Vec::new(),
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// How far each of the [`layout::CACHE_AREAS`] is filled.
    pub fn area_ends(&self) -> [u64; 3] {
        let [_, records, hot, cold] = self.extents();
        [records.end, hot.end, cold.end]
    }

    /// Whether code outside assertions can lead into a body, which uses [`layout::BODY_DATA`].
    pub fn has_bodies(&self) -> bool {
        self.has_bodies
    }

    /// Whether an assertion's site has ever become a NOP.
    pub fn has_skipped_sites(&self) -> bool {
        self.translator.has_skipped_sites
    }

    /// The address at which a space is to enter the cache. The code is translated if need be.
    pub fn entry(
        &mut self,
        view: &mut View<impl CacheMemory>,
        code: &mut impl GuestCode,
        request: EntryRequest,
    ) -> Result<u64, Unfetchable> {
        self.entries += 1;
        if !self.is_in_use {
            self.update_anchors();
        }
        if self.is_full() {
            self.flush();
        }
        self.reachable_end = if self.is_in_use { self.hot_end } else { 0 };
        let entry = self.prepare_entry(view, code, request);
        self.patches.drain(..).for_each(|(address, bytes)| self.memory.patch(address, bytes));
        entry
    }

    /// How often it has been asked for an [entry](Self::entry).
    pub fn entries(&self) -> u64 {
        self.entries
    }

    /// Whether other spaces run, or have left the cache by exits that are yet to be looked up. While they do, nothing
    /// may set a breakpoint or a relay, or ask a cache that [needs quiet](Self::needs_quiet) for an entry.
    pub fn set_in_use(&mut self, is_in_use: bool) {
        self.is_in_use = is_in_use;
    }

    fn prepare_entry(
        &mut self,
        view: &mut View<impl CacheMemory>,
        code: &mut impl GuestCode,
        EntryRequest { mode, rip, indirect, past_breakpoint }: EntryRequest,
    ) -> Result<u64, Unfetchable> {
        view.catch_up(self.generation);
        let (first, mut ahead) = (Successor { rip, indirect, likely: true }, VecDeque::new());
        // An instruction that runs over the end of its image depends on what the space has there, so it
        // fails in the image's unit, and goes to the private one.
        let shared = self.image_unit(view, code, rip).and_then(|unit| {
            Some((unit, self.find_or_translate(unit, code, mode, first, &mut ahead).ok()?))
        });
        let (unit, block) = match shared {
            Some(found) => found,
            None => {
                let unit = self.private_unit(view);
                (unit, self.find_or_translate(unit, code, mode, first, &mut ahead)?)
            }
        };
        self.translate_ahead(unit, code, mode, ahead);
        view.prepare_table(Mode::Normal);
        if self.has_bodies || mode == Mode::Body {
            view.prepare_table(Mode::Body);
        }
        let skips_exit = past_breakpoint && self.has_breakpoint(mode, rip);
        Ok(if skips_exit { block + SYSCALL_SITE_LEN } else { block })
    }

    /// Lets the runtime find its own way into the cache, for a space that is to start outside it.
    pub fn prepare_view(&self, view: &mut View<impl CacheMemory>) {
        view.catch_up(self.generation);
        view.prepare_table(Mode::Normal);
    }

    /// While leaving the cache is expensive, it pays to translate code that may never run.
    pub fn set_eager(&mut self, eager: bool) {
        self.eager = eager;
    }

    /// The address of code that runs once from `rip`, breakpoint or not, and the most that it runs.
    /// It lasts until the next step in the same mode.
    pub fn step(
        &mut self,
        view: &View<impl CacheMemory>,
        code: &mut impl GuestCode,
        (mode, rip): (Mode, u64),
        step: Step,
    ) -> Result<(u64, BlockExtent), Unfetchable> {
        let start = layout::step_area(mode);
        self.out.restart(start, start + STEP_LEN / 2, mode as u32 * STEP_EXITS);
        let extent = self.translate(code, mode, rip..u64::MAX, view.probe(), Some(step))?;
        self.has_bodies |= self.out.exits.iter().any(|exit| exit.mode == Mode::Body);
        self.write_output();
        self.steps[mode as usize].clear();
        self.steps[mode as usize].append(&mut self.out);
        Ok((start, extent))
    }

    /// The exit whose number is in [`hindsight_abi::Slot::Exit`].
    pub fn exit(&self, number: u32) -> Option<Exit> {
        self.steps.get((number / STEP_EXITS) as usize).unwrap_or(&self.side_table).exit(number)
    }

    /// How to undo a fault at an address in the cache.
    pub fn recover(&self, host: u64) -> Option<Recovery> {
        if (HOT.start..self.hot_end).contains(&host) {
            return self.side_table.recover(host);
        }
        let step = host.checked_sub(layout::step_area(Mode::Normal))? / STEP_LEN;
        self.steps.get(usize::try_from(step).ok()?)?.recover(host)
    }

    /// Takes from the space every block made from some of `range`, and the images that it touches.
    pub fn invalidate(&mut self, view: &mut View<impl CacheMemory>, range: Range<u64>) {
        view.catch_up(self.generation);
        if !range.is_empty() {
            view.leave_images(&range);
            if view.private_unit().is_some_and(|unit| !self.drop_blocks(unit, &range)) {
                self.release(view);
            }
        }
    }

    /// The images whose [content](crate::Image::content) was `old` have `new` from now on.
    pub fn rename_content(&mut self, old: [u8; 32], new: [u8; 32]) {
        self.units.rename_content(old, new);
    }

    /// Chooses the accesses that the space's code reports from now on.
    pub fn set_probe(&mut self, view: &mut View<impl CacheMemory>, probe: Probe) {
        if view.probe() != probe {
            self.release(view);
            view.restart(probe);
        }
    }

    /// Drops the code that only this space could run.
    pub fn release(&mut self, view: &mut View<impl CacheMemory>) {
        view.catch_up(self.generation);
        if let Some(unit) = view.leave_private_unit() {
            self.units[unit] = Unit::default();
        }
    }

    /// Breakpoints stop every space, and not the bodies of assertions.
    pub fn set_breakpoints(&mut self, addresses: BTreeSet<u64>) {
        let old = std::mem::replace(&mut self.breakpoints, addresses);
        (&old ^ &self.breakpoints).into_iter().for_each(|address| self.retranslate(address));
    }

    /// Has blocks relay the instruction at this address from now on.
    pub fn relay(&mut self, address: u64) {
        if self.relayed.insert(address) {
            self.retranslate(address);
        }
    }

    /// Whether [`Self::relay`] would change nothing.
    pub fn relays(&self, address: u64) -> bool {
        self.relayed.contains(&address)
    }

    fn retranslate(&mut self, address: u64) {
        self.reachable_end = 0;
        if std::mem::take(&mut self.images_are_permanent) {
            self.flush();
        }
        let mut unit = UnitId(0);
        while self.units.contains(unit) {
            if !self.drop_blocks(unit, &(address..address.saturating_add(1))) {
                return self.flush();
            }
            unit.0 += 1;
        }
    }

    /// Drops all code.
    pub fn flush(&mut self) {
        assert!(!self.is_in_use, "every guest is out of the cache");
        (self.hot_end, self.cold_end, self.has_bodies) = (HOT.start, COLD.start, false);
        self.generation += 1;
        self.directory.clear(&mut self.memory);
        self.units.clear();
        self.side_table.clear();
    }

    fn has_breakpoint(&self, mode: Mode, rip: u64) -> bool {
        mode == Mode::Normal && self.breakpoints.contains(&rip)
    }

    /// Whether the next [`Self::entry`] drops code that other spaces could run.
    pub fn needs_quiet(&self) -> bool {
        self.is_full() || self.anchors.are_stale()
    }

    /// Whether the next [`Self::entry`] flushes it.
    pub fn is_full(&self) -> bool {
        self.hot_end + HEADROOM > HOT.end
            || self.cold_end + HEADROOM > COLD.end
            || self.units.is_full()
            || self.directory.is_full()
    }

    /// The unit of the image that holds `rip`, if one does. The space joins it.
    fn image_unit(
        &mut self,
        view: &mut View<impl CacheMemory>,
        code: &impl GuestCode,
        rip: u64,
    ) -> Option<UnitId> {
        view.image_at(rip).or_else(|| {
            let image = code.image(rip)?;
            let range = image.range.clone();
            // Branches to what used to be there would leave the cache every time.
            if view.private_unit().is_some_and(|unit| self.units[unit].has_target_in(&range)) {
                self.release(view);
            }
            let unit = self.units.for_image(image, view.probe());
            self.units[unit].is_used = true;
            view.join_image(&range, unit);
            Some(unit)
        })
    }

    fn private_unit(&mut self, view: &mut View<impl CacheMemory>) -> UnitId {
        view.private_unit().unwrap_or_else(|| {
            let unit = self.units.add_private(view.probe());
            view.join_private_unit(unit);
            unit
        })
    }

    /// Translates a few of the blocks in `ahead`, and of those that they lead to.
    fn translate_ahead(
        &mut self,
        unit: UnitId,
        code: &mut impl GuestCode,
        mode: Mode,
        mut ahead: VecDeque<Successor>,
    ) {
        let mut left = if self.eager { MOST_AHEAD_EAGERLY } else { MOST_AHEAD };
        while left > 0
            && !self.is_full()
            && let Some(next) = ahead.pop_front()
        {
            let before = (self.hot_end, self.side_table.point_count());
            if self.units[unit].covers(code, next.rip) {
                // What cannot be fetched is a fault only if the guest gets there.
                let _ = self.find_or_translate(unit, code, mode, next, &mut ahead);
            }
            left -= usize::from((self.hot_end, self.side_table.point_count()) != before);
        }
    }

    /// Appends to the output a block from the start of `source`, and reads nothing past its end.
    fn translate(
        &mut self,
        code: &mut impl GuestCode,
        mode: Mode,
        source: Range<u64>,
        probe: Probe,
        step: Option<Step>,
    ) -> Result<BlockExtent, Unfetchable> {
        let (mut bytes, rip) = ([0; WINDOW], source.start);
        let room = usize::try_from(source.end - rip).map_or(WINDOW, |room| room.min(WINDOW));
        let Fetched { len, volatile, counts_runs } = code.fetch(rip, &mut bytes[..room]);
        let before = step.and_then(|step| step.before);
        let checks = match mode {
            Mode::Normal => code.checks(rip..rip + len as u64),
            Mode::Body => Vec::new(),
        };
        let anchor =
            |at| self.anchors.test_at(at).filter(|_| mode == Mode::Normal && step.is_none());
        let stops_at = |at: u64| {
            before == Some(at)
                || anchor(at).is_some()
                || mode == Mode::Normal && self.breakpoints.contains(&at)
                || step.is_none() && self.relayed.contains(&at)
                || checks.iter().any(|check| check.0 == at)
        };
        let first_check = step.map_or(0, |step| step.first_check);
        let due = checks.iter().filter(|&&(at, number)| at == rip && number >= first_check);
        let due: Vec<u16> = due.map(|&(_, number)| number).collect();
        let instrumented = step.is_none_or(|step| step.instrumented);
        let request = Request {
            mode,
            rip,
            bytes: &bytes[..len],
            volatile,
            counts_runs: counts_runs && step.is_none(),
            cpu: &self.cpu,
            assertions: self.assertions,
            stops_at: &stops_at,
            checks: &due,
            anchor: anchor(rip),
            most_instructions: step.map_or(usize::MAX, |step| step.instructions.max(1) as usize),
            is_step: step.is_some(),
            relay: match step {
                Some(step) => step.relay,
                None if self.relayed.contains(&rip) => Relay::Through,
                None => Relay::Off,
            },
            is_library: probe == Probe::BodyLoads && code.is_library(rip),
            logs_stores: instrumented && mode == Mode::Body,
            tracing: &|at| code.tracing(at),
            probe: if instrumented { probe.in_mode(mode) } else { Probe::None },
        };
        let extent = self.translator.translate(&request, &mut self.out);
        extent.ok_or(Unfetchable { address: rip.wrapping_add(len as u64) })
    }
}
