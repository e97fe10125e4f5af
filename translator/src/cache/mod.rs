//! The code cache, which all the address spaces of a machine share.
//!
//! Its blocks fall into units: one for each [`Image`], and one for all the other code of each space.
//! Memory is reused only by a flush, and the cache is changed only while every guest is out of it.

mod chain;
mod directory;
mod saved;
mod unit;
mod view;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

use self::directory::Directory;
pub use self::saved::Worth;
use self::unit::{Unit, UnitId};
pub use self::view::{Image, Probe, View};
use crate::block::{self, Covered, LEAVE_LEN, Output, Request, Successor};
use crate::cpu::VirtualCpu;
use crate::exit::{self, Exit, ExitKind, Mode, Point, Recovery};
use crate::layout::{self, COLD, HOT, STEP_LEN, Spot};

/// The guest bytes that one block may come from.
const WINDOW: usize = 384;
/// More than any block needs in either area.
const HEADROOM: u64 = 64 << 10;
/// The blocks translated ahead of need at one time.
const MOST_AHEAD: usize = 8;
const MOST_AHEAD_EAGERLY: usize = 24;
/// Exit numbers set aside for the step of each mode.
const STEP_EXITS: u32 = 512;

pub trait GuestCode {
    /// Reads executable bytes, up to the first that is not.
    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> Fetched;
    /// The image that holds `address`, if one does.
    fn image(&self, address: u64) -> Option<Image>;
    /// Whether the code at `address` is the C library's, the C++ library's or the loader's.
    fn is_library(&self, address: u64) -> bool;
    /// The addresses in `range` that have checks, with their numbers, in order of number.
    fn checks(&self, range: Range<u64>) -> Vec<(u64, u16)>;
}

#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    pub len: usize,
    /// Some of the bytes can change with no call to [`CodeCache::invalidate`].
    pub volatile: bool,
    /// It is worth saying so if the code is hot.
    pub reports: bool,
}

/// The memory of [`layout::CACHE`], or of one space's [`layout::DATA`].
pub trait CacheMemory {
    fn write(&mut self, address: u64, bytes: &[u8]);
}

/// An instruction runs into memory that cannot be executed, at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfetchable {
    pub address: u64,
}

/// Where the guest is to go on, and how it got there.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub mode: Mode,
    pub rip: u64,
    /// A lookup missed `rip`, and the next one should hit.
    pub indirect: bool,
    /// A breakpoint at `rip` does not stop it this time.
    pub past_breakpoint: bool,
}

/// How far code that runs once may go. It also ends with its first branch or assertion.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub instructions: u32,
    /// It ends before this address, unless it starts there.
    pub before: Option<u64>,
    /// False for an instruction whose accesses the VMM has seen to: it logs and reports none.
    pub instrumented: bool,
    /// The checks before this one have been evaluated.
    pub first_check: u16,
}

impl Step {
    pub const ONE: Self =
        Self { instructions: 1, before: None, instrumented: true, first_check: 0 };
}

pub struct CodeCache<M> {
    memory: M,
    cpu: VirtualCpu,
    assertions: bool,
    out: Output,
    hot: u64,
    cold: u64,
    /// The number of flushes.
    generation: u64,
    units: Vec<Unit>,
    images: FxHashMap<(Image, Probe), UnitId>,
    directory: Directory,
    /// Some site is linked to a body, so any space may come to need that mode's table.
    has_bodies: bool,
    exits: Vec<Exit>,
    points: Vec<Point>,
    steps: [(Vec<Exit>, Vec<Point>); 2],
    breakpoints: BTreeSet<u64>,
    eager: bool,
    /// No breakpoint has ever been set, so no block of an image is ever dropped. One may then take the
    /// place of the jump to it, and nothing need be kept about its source or the branches to it.
    images_last: bool,
}

impl<M: CacheMemory> CodeCache<M> {
    /// With `assertions`, sites can enter their bodies; without, they are NOPs. `memory` is zeros.
    pub fn new(memory: M, cpu: VirtualCpu, assertions: bool) -> Self {
        Self {
            memory,
            cpu,
            assertions,
            out: Output::new(),
            hot: HOT.start,
            cold: COLD.start,
            generation: 0,
            units: Vec::new(),
            images: FxHashMap::default(),
            directory: Directory::new(),
            has_bodies: false,
            exits: Vec::new(),
            points: Vec::new(),
            steps: Default::default(),
            breakpoints: BTreeSet::new(),
            eager: false,
            images_last: true,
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

    /// Where the space is to enter the cache.
    pub fn entry(
        &mut self,
        view: &mut View<impl CacheMemory>,
        code: &mut impl GuestCode,
        Arrival { mode, rip, indirect, past_breakpoint }: Arrival,
    ) -> Result<u64, Unfetchable> {
        if self.is_full() {
            self.flush();
        }
        view.catch_up(self.generation);
        let (first, mut ahead) = (Successor { rip, indirect, likely: true }, VecDeque::new());
        // An instruction that runs over the end of its image depends on what the space has there.
        let shared = self
            .image_unit(view, code, rip)
            .and_then(|unit| Some((unit, self.provide(unit, code, mode, first, &mut ahead).ok()?)));
        let (unit, block) = match shared {
            Some(found) => found,
            None => {
                let unit = self.private_unit(view);
                (unit, self.provide(unit, code, mode, first, &mut ahead)?)
            }
        };
        self.translate_ahead(unit, code, mode, ahead);
        view.prepare_table(Mode::Normal);
        if self.has_bodies || mode == Mode::Body {
            view.prepare_table(Mode::Body);
        }
        Ok(if past_breakpoint && self.stops(mode, rip) { block + LEAVE_LEN } else { block })
    }

    /// While leaving the cache is expensive, it pays to translate code that may never run.
    pub fn set_eager(&mut self, eager: bool) {
        self.eager = eager;
    }

    /// Code that runs once from `rip`, breakpoint or not, and the most that it runs.
    /// It lasts until the next step in the same mode.
    pub fn step(
        &mut self,
        view: &View<impl CacheMemory>,
        code: &mut impl GuestCode,
        (mode, rip): (Mode, u64),
        step: Step,
    ) -> Result<(u64, Covered), Unfetchable> {
        let start = layout::step_area(mode);
        self.out.restart(start, start + STEP_LEN / 2, mode as u32 * STEP_EXITS);
        let covered = self.translate(code, mode, rip..u64::MAX, view.probe, Some(step))?;
        self.write_output();
        let (exits, points) = &mut self.steps[mode as usize];
        exits.clone_from(&self.out.exits);
        points.clone_from(&self.out.points);
        Ok((start, covered))
    }

    /// The exit whose number is in [`layout::Slot::Exit`].
    pub fn exit(&self, number: u32) -> Option<Exit> {
        match self.steps.get((number / STEP_EXITS) as usize) {
            Some((exits, _)) => exits.get((number % STEP_EXITS) as usize).copied(),
            None => self.exits.get((number - 2 * STEP_EXITS) as usize).copied(),
        }
    }

    /// How to undo a fault at an address in the cache.
    pub fn recover(&self, host: u64) -> Option<Recovery> {
        if (HOT.start..self.hot).contains(&host) {
            return exit::recover(&self.points, host);
        }
        let step = host.checked_sub(layout::step_area(Mode::Normal))? / STEP_LEN;
        exit::recover(&self.steps.get(usize::try_from(step).ok()?)?.1, host)
    }

    /// Takes from the space every block made from a page that `range` touches.
    pub fn invalidate(&mut self, view: &mut View<impl CacheMemory>, range: Range<u64>) {
        view.catch_up(self.generation);
        if !range.is_empty() {
            view.leave_images(&range);
            view.private.into_iter().for_each(|unit| self.drop_blocks(unit, &range));
        }
    }

    pub fn set_probe(&mut self, view: &mut View<impl CacheMemory>, probe: Probe) {
        if std::mem::replace(&mut view.probe, probe) != probe {
            self.release(view);
            view.leave_all();
        }
    }

    /// Drops the code that only this space could run.
    pub fn release(&mut self, view: &mut View<impl CacheMemory>) {
        view.catch_up(self.generation);
        if let Some(unit) = view.private.take() {
            view.set_member(unit, false);
            *self.unit(unit) = Unit::default();
        }
    }

    /// Breakpoints stop every space, and not the bodies of assertions.
    pub fn set_breakpoints(&mut self, addresses: BTreeSet<u64>) {
        if !addresses.is_empty() && std::mem::take(&mut self.images_last) {
            self.flush();
        }
        let old = std::mem::replace(&mut self.breakpoints, addresses);
        for address in &old ^ &self.breakpoints {
            // A flush on the way leaves no more units.
            for unit in (0..u16::MAX).map(UnitId) {
                if usize::from(unit.0) >= self.units.len() {
                    break;
                }
                self.drop_blocks(unit, &(address..address.saturating_add(1)));
            }
        }
    }

    fn stops(&self, mode: Mode, rip: u64) -> bool {
        mode == Mode::Normal && self.breakpoints.contains(&rip)
    }

    fn is_full(&self) -> bool {
        self.hot + HEADROOM > HOT.end
            || self.cold + HEADROOM > COLD.end
            || self.units.len() + 2 > UnitId::COUNT
            || self.directory.is_full()
    }

    /// Drops all code.
    pub fn flush(&mut self) {
        (self.hot, self.cold, self.has_bodies) = (HOT.start, COLD.start, false);
        self.generation += 1;
        self.directory.clear(&mut self.memory);
        self.units.clear();
        self.images.clear();
        self.exits.clear();
        self.points.clear();
    }

    fn unit(&mut self, id: UnitId) -> &mut Unit {
        &mut self.units[usize::from(id.0)]
    }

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
            let leads_there = |unit: &Unit| unit.targets.keys().any(|key| range.contains(&key.1));
            if view.private.is_some_and(|unit| leads_there(self.unit(unit))) {
                self.release(view);
            }
            let unit = *self.images.entry((image, view.probe)).or_insert_with(|| {
                add_unit(&mut self.units, Unit::new(Some(range.clone()), view.probe))
            });
            self.unit(unit).is_used = true;
            view.join_image(&range, unit);
            Some(unit)
        })
    }

    fn private_unit(&mut self, view: &mut View<impl CacheMemory>) -> UnitId {
        view.private.unwrap_or_else(|| {
            let unit = add_unit(&mut self.units, Unit::new(None, view.probe));
            view.set_member(unit, true);
            *view.private.insert(unit)
        })
    }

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
            let before = (self.hot, self.points.len());
            if self.is_within(unit, code, next.rip) {
                // What cannot be fetched is a fault only if the guest gets there.
                let _ = self.provide(unit, code, mode, next, &mut ahead);
            }
            left -= usize::from((self.hot, self.points.len()) != before);
        }
    }

    /// Finds or makes a block. Where a new one can lead is added to `ahead`, the likely first.
    fn provide(
        &mut self,
        unit: UnitId,
        code: &mut impl GuestCode,
        mode: Mode,
        Successor { rip, indirect, .. }: Successor,
        ahead: &mut VecDeque<Successor>,
    ) -> Result<u64, Unfetchable> {
        let (key, Unit { targets, image, probe, .. }) = ((mode, rip), self.unit(unit));
        let (end, probe) = (image.as_ref().map_or(u64::MAX, |range| range.end), *probe);
        let mut target = targets.get(&key).copied().unwrap_or_default();
        if indirect && !target.is_listed {
            target = self.list(unit, key);
        }
        if let Some((block, _)) = target.block {
            return Ok(block.address());
        }
        let (lasts, last_link) = (self.blocks_last(unit), self.unit(unit).last_link(&target));
        let jump = last_link.and_then(|link| link.jump_ending_at(self.hot)).filter(|_| lasts);
        self.begin_at(jump.unwrap_or(self.hot));
        if self.stops(mode, rip) {
            self.out.leave(Exit { mode, rip, kind: ExitKind::Breakpoint });
        }
        let block = self.out.hot.origin();
        let covered = self.translate(code, mode, rip..end, probe, None)?;
        for &next in &self.out.successors {
            match next.likely {
                true => ahead.push_front(next),
                false if self.eager => ahead.push_back(next),
                false => {}
            }
        }
        let replaced = jump.and(last_link);
        self.commit(unit, |cache, rip| cache.is_within(unit, code, rip));
        let extent = (Spot::at(block), Spot::at(self.hot));
        self.unit(unit).targets.entry(key).or_default().block = Some(extent);
        self.aim_all(unit, key, block, replaced);
        if !lasts {
            self.unit(unit).note_source(key, covered.end);
        }
        Ok(block)
    }

    /// Translates from the start of `source`, and reads nothing past its end.
    fn translate(
        &mut self,
        code: &mut impl GuestCode,
        mode: Mode,
        source: Range<u64>,
        probe: Probe,
        step: Option<Step>,
    ) -> Result<Covered, Unfetchable> {
        let (mut bytes, rip) = ([0; WINDOW], source.start);
        let room = usize::try_from(source.end - rip).map_or(WINDOW, |room| room.min(WINDOW));
        let Fetched { len, volatile, reports } = code.fetch(rip, &mut bytes[..room]);
        let before = step.and_then(|step| step.before);
        let checks = match mode {
            Mode::Normal => code.checks(rip..rip + len as u64),
            Mode::Body => Vec::new(),
        };
        let stops_at = |at: u64| {
            before == Some(at)
                || mode == Mode::Normal && self.breakpoints.contains(&at)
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
            reports: reports && step.is_none(),
            cpu: &self.cpu,
            assertions: self.assertions,
            stops_at: &stops_at,
            checks: &due,
            most_instructions: step.map_or(usize::MAX, |step| step.instructions.max(1) as usize),
            once: step.is_some(),
            is_library: probe == Probe::BodyLoads && code.is_library(rip),
            logs_stores: instrumented && mode == Mode::Body,
            probe: match (mode, probe) {
                (Mode::Normal, Probe::BodyLoads)
                | (Mode::Body, Probe::Stores | Probe::Accesses) => Probe::None,
                _ if instrumented => probe,
                _ => Probe::None,
            },
        };
        block::translate(&request, &mut self.out)
            .ok_or(Unfetchable { address: rip.wrapping_add(len as u64) })
    }
}

fn add_unit(units: &mut Vec<Unit>, unit: Unit) -> UnitId {
    units.push(unit);
    UnitId(u16::try_from(units.len() - 1).expect("a full cache is flushed first"))
}
