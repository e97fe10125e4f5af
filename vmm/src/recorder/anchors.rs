//! Giving a place to a thread that has run directly, and so has no count of its ticks.
//!
//! An event at which it stops by itself needs none. For any other it runs on a little, translated, to learn which words
//! of its memory change. Then its whole state is logged as an [`Anchor`], or all but its pages to mark its progress.
//! Replay does not stop at a shadow, so the first use of one gets an anchor too.

use std::time::{Duration, Instant};

use hindsight_abi::layout::UNDO_LOG;
use hindsight_abi::undo::UndoEntry;
use hindsight_replay_log::{
    Anchor, ByteBuf, Cause, Effect, Register, SpaceId, ThreadId, TickCount, Ticks, UserAddr,
};
use hindsight_translator::{Access, Probe, Registers};
use zerocopy::IntoBytes;

use super::Recorder;
use super::witnesses::{self, Store};
use crate::error::VmmError;
use crate::fingerprint::{is_vsyscall, writable_entries};
use crate::space::{Fault, RunExit, RunMode};

/// The trace ends after so many stores, ticks or entries into the cache. The wall clock must have no say: on a busy
/// machine it would leave an anchor with no witness, and replay would then hash a page at every visit.
const MOST_STORES: usize = 1 << 13;
const MOST_TICKS: u64 = 1 << 16;
const MOST_ENTRIES: u64 = 128;
/// It also ends once the guest has computed this long in each of two runs, as `rep` instructions take no ticks.
const LONG_RUN: Duration = Duration::from_millis(1);
/// How far a thread is stepped toward a place where its flags are dead.
const MOST_STEPS: usize = 48;

/// A thread's last place that is known, to which it goes back if its process is killed before it has another.
#[derive(Clone, Copy)]
pub(super) struct Known {
    pub registers: Registers,
    pub unlogged: Option<u64>,
}

/// What has come of making an anchor.
pub(super) enum Placed {
    Exactly,
    /// The thread still has no count, and must run on.
    Partly,
    /// It has stopped by itself instead.
    AtExit(RunExit),
}

impl Recorder {
    /// Call once the first process exists, and before it runs. The host may not be able to.
    pub fn allow_direct_execution(&self) -> Result<(), VmmError> {
        self.machine
            .space_ids()
            .try_for_each(|it| self.machine.memory(it)?.turn_on_direct_execution())
    }

    /// The current thread has faulted, perhaps in direct execution. That can change what a translation would not.
    pub(super) fn log_traces_of_fault(
        &mut self,
        fault: Fault,
        registers: &Registers,
    ) -> Result<(), VmmError> {
        let (thread, space) = (self.current, self.machine.thread(self.current)?.info.space);
        if is_vsyscall(registers.rip) {
            return self
                .note(Effect::Registers { thread, values: vec![(Register::Rax, registers.rax)] });
        }
        // A processor may push the return address of a call before it finds that the target is not canonical.
        let (memory, below) =
            (self.machine.memory(space)?, UserAddr(registers.rsp.wrapping_sub(8)));
        let mut bytes = [0; 8];
        if fault == Fault::GeneralProtection
            && memory.regions().accessible(below, 8, Access::Write) == 8
            && self.unless_lost(memory.read(below, &mut bytes))? == Some(8)
        {
            self.note_write(space, below, &bytes)?;
        }
        Ok(())
    }

    /// The current thread has no count. Opens an event with an anchor, unless the thread stops by itself on the way
    /// there or its process is killed. An anchor is only a partial one if the thread is to run on, and it then has
    /// `unsure`: the ticks since the thread's last exact place.
    pub(super) fn anchor(&mut self, unsure: Option<&mut u64>) -> Result<Placed, VmmError> {
        let (thread, start) = (self.current, Instant::now());
        let space = self.machine.thread(thread)?.info.space;
        let result = self.approach_anchor(thread, space, unsure.is_none());
        self.machine.memory_mut(space)?.watch(Probe::None, &[]);
        let alive = self.machine.memory(space)?.helper().check_alive();
        let anchor = match self.unless_lost(alive.and(result))? {
            Some(Ok(anchor)) => anchor,
            Some(Err(exit)) => return Ok(Placed::AtExit(exit)),
            None => return self.fall_back(thread).map(|()| Placed::Exactly),
        };
        let registers = Registers::from_array(anchor.registers);
        let ticks = TickCount::new(Ticks(self.unlogged.unwrap_or(0)), false).estimate();
        self.open_event(Cause::Preempt)?;
        let (is_partial, witnesses) = (unsure.is_some(), anchor.witnesses.len());
        self.note(Effect::Anchor(anchor.into()))?;
        tracing::debug!(%thread, is_partial, witnesses, cost = ?start.elapsed(), "an anchor");
        let Some(unsure) = unsure else {
            self.machine.memory_mut(space)?.penalise(super::runs::PATIENCE + start.elapsed());
            return Ok(Placed::Exactly);
        };
        self.close()?;
        *unsure += ticks.0;
        self.unlogged = Some(TickCount::allowance(Ticks(*unsure)).0);
        self.uncounted.insert(thread, Known { registers, unlogged: None });
        Ok(Placed::Partly)
    }

    /// The current thread has no count, and has stopped at its first use of a shadow since its last event. Opens an event
    /// there, and says whether its process has lived for that. Had it come there before with these registers, it would
    /// have stopped then, so they are all that its anchor needs.
    pub(super) fn anchor_at_shadow(&mut self) -> Result<bool, VmmError> {
        let (thread, described) = (self.current, self.describe_use());
        let Some(anchor) = self.unless_lost(described)? else {
            return self.fall_back(thread).map(|()| false);
        };
        self.open_event(Cause::Outside)?;
        self.note(Effect::Anchor(anchor.into())).map(|()| true)
    }

    fn describe_use(&mut self) -> Result<Anchor, VmmError> {
        let (space, objects, &mut registers) = self.machine.ready(self.current)?;
        // A gather that faults has changed some of its vector registers, but its extents heed its mask.
        let is_masked = space.decode(objects, registers.rip)?.is_ok_and(|it| it.is_masked());
        let vector = is_masked.then(|| space.vector_state()).transpose()?;
        Ok(Anchor {
            registers: registers.to_array(),
            flags: 0,
            vector: vector.map(|it| ByteBuf::from(it.image())).unwrap_or_default(),
            witnesses: Vec::new(),
            pages: None,
            shadows: space.memory.shadow_regions().map(|it| it.range).collect(),
        })
    }

    /// The thread's process has been killed.
    fn fall_back(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        let Some(Known { registers, unlogged }) = self.uncounted.remove(&thread) else {
            return Ok(());
        };
        self.unlogged = unlogged;
        self.cut_short(thread, registers)
    }

    fn approach_anchor(
        &mut self,
        thread: ThreadId,
        space: SpaceId,
        is_whole: bool,
    ) -> Result<Result<Anchor, RunExit>, VmmError> {
        let stores = match self.trace_stores(thread, space)? {
            Ok(stores) => stores,
            Err(exit) => return Ok(Err(exit)),
        };
        let flags = match self.step_to_boundary(thread)? {
            Ok(flags) => flags,
            Err(exit) => return Ok(Err(exit)),
        };
        let (space, objects, registers) = self.machine.ready(thread)?;
        let (vector, memory) = (ByteBuf::from(space.vector_state()?.image()), &space.memory);
        let mut pages = std::collections::BTreeMap::new();
        let witnesses = witnesses::choose(&stores, |address| {
            let start = address & !(crate::PAGE as u64 - 1);
            let page = pages.entry(start).or_insert_with(|| {
                let mut page = vec![0; crate::PAGE];
                let is_writable = memory.reach(objects, start, 1, Access::Write) == 1;
                (is_writable && memory.read_exact(UserAddr(start), &mut page).is_ok())
                    .then_some(page)
            });
            Some(u64::from_le_bytes(
                *page.as_ref()?[crate::index(address - start)..].first_chunk()?,
            ))
        });
        let shadows = Vec::from_iter(memory.shadow_regions().map(|it| it.range));
        let pages = is_whole.then(|| writable_entries(memory, objects, &shadows)).transpose()?;
        let pages = pages.map(|entries| ByteBuf::from(entries.as_bytes()));
        Ok(Ok(Anchor { registers: registers.to_array(), flags, vector, witnesses, pages, shadows }))
    }

    /// Gives the exit with which the thread has stopped by itself, if it has.
    fn run_on(&mut self, thread: ThreadId, mode: RunMode) -> Result<Option<RunExit>, VmmError> {
        let (retired, exit) = self.machine.run(thread, mode, None)?;
        self.unlogged = Some(self.unlogged.unwrap_or(0) + retired);
        self.count_ticks(retired);
        Ok(Some(exit).filter(|it| !matches!(it, RunExit::TicksSpent | RunExit::Stepped { .. })))
    }

    fn trace_stores(
        &mut self,
        thread: ThreadId,
        space: SpaceId,
    ) -> Result<Result<Vec<Store>, RunExit>, VmmError> {
        let memory = self.machine.memory_mut(space)?;
        memory.helper().prepare_run(false);
        memory.watch(Probe::Trace, &[]);
        let (shared, task) = (memory.helper().shared().clone(), self.machine.task(thread)?.clone());
        let (log, cursor) = (shared.view(UNDO_LOG), &shared.slots().undo_cursor);
        let first = UNDO_LOG.range().end - (MOST_STORES * size_of::<UndoEntry>()) as u64;
        cursor.set(first);
        let last_entry = self.machine.cache_entries() + MOST_ENTRIES;
        let (mut ticks, mut was_long) = (1, false);
        while ticks <= MOST_TICKS && self.machine.cache_entries() < last_entry {
            if self.machine.is_jammed() {
                self.stop_all_runs();
            }
            let (start, before) = (Instant::now(), task.cpu_time().unwrap_or_default());
            if let Some(exit) = self.run_on(thread, RunMode::Ticks(ticks))? {
                return Ok(Err(exit));
            }
            // The host's count lags while the task runs, so it can exceed the time that has passed.
            let computed = task.cpu_time().unwrap_or_default().saturating_sub(before);
            let is_long = computed.min(start.elapsed()) >= LONG_RUN;
            if is_long && was_long {
                break;
            }
            (ticks, was_long) = (if is_long { ticks } else { 4 * ticks }, is_long);
        }
        self.machine.memory_mut(space)?.watch(Probe::None, &[]);
        let count = crate::index(cursor.get().wrapping_sub(first)) / size_of::<UndoEntry>();
        let stores = log[log.len() - MOST_STORES..].iter().take(count).map(|entry| Store {
            address: entry.address(),
            len: entry.tag().into(),
            old: entry.old.get(),
        });
        Ok(Ok(stores.collect()))
    }

    /// Gives the arithmetic flags that count where it ends. It takes at least one step, as the instruction at which
    /// direct execution has ended may be one that traps, and so has changed what replay would not.
    fn step_to_boundary(&mut self, thread: ThreadId) -> Result<Result<u64, RunExit>, VmmError> {
        let mut defined = 0;
        for steps in 0.. {
            let (space, objects, registers) = self.machine.ready(thread)?;
            if let Ok(next) = space.decode(objects, registers.rip)? {
                if steps > 0 && next.replaces_flags() {
                    return Ok(Ok(0));
                }
                if steps >= MOST_STEPS && next.is_boundary() {
                    break;
                }
                defined = next.defined_flags(defined);
            }
            let step = RunMode::Step { instructions: 1, before: None, may_tick: true };
            if let Some(exit) = self.run_on(thread, step)? {
                return Ok(Err(exit));
            }
        }
        Ok(Ok(defined))
    }
}
