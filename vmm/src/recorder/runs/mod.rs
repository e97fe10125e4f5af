//! The runs of real threads, of which one for each [group](super::groups) can be under way.
//!
//! The kernel starts a slice and goes on to other things. The recorder sees to what the run needs meanwhile, such as
//! translations, and the kernel takes it up again once it has ended.

mod halt;
mod wait;

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use hindsight_abi::fast_path::CallMode;
use hindsight_replay_log::{SpaceId, ThreadId};
use hindsight_translator::Registers;

use super::anchors::{Known, Placed};
use super::fast_path::{FastPath, Ran, Usage};
use super::order::Place;
use super::ring::registers_after;
use super::{Left, Occasion, PROGRESS_NANOS, Recorder, Slice, Stop};
use crate::error::{Invalid, VmmError};
use crate::event::WORK_PER_EVENT;
use crate::helper::Helper;
use crate::space::{DIRECT_BUDGET, RunExit, RunMode};

/// How long a thread runs on once another has come to wait for it.
const GRACE: Duration = Duration::from_millis(1);
/// How long a thread that has lost count gets to come to an event, before it is given an anchor.
pub(super) const PATIENCE: Duration = Duration::from_millis(2);
/// About what it takes to stop a direct thread at a shadow, and to let it through.
const SHADOW_COST: Duration = Duration::from_micros(50);
const PROGRESS: Duration = Duration::from_nanos(PROGRESS_NANOS);
/// A thread that others have halted so many times in a row is attended to.
const MOST_HALTS: u32 = 8;

/// The kernel answers these with no waiting.
const QUICK_CALLS: [i64; 4] = [libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mprotect, libc::SYS_brk];

/// How long a slice may keep its turn.
#[derive(Clone, Copy)]
pub struct Pace {
    pub time: Duration,
    /// Another thread waits for it, so a call that is going to wait ends it.
    pub is_contested: bool,
    /// Nothing depends on its ticks, so it may run directly, and then keeps its turn until somebody waits for it.
    pub may_go_direct: bool,
    /// It ends if its thread seems to be waiting for another, by running `pause` over and over.
    pub ends_spins: bool,
}

pub(super) struct Run {
    pub thread: ThreadId,
    pub space: SpaceId,
    left: Left,
    usage: Usage,
    stage: Stage,
    /// The thread's ticks since its last event, if it has run since.
    unlogged: Option<u64>,
    /// The ticks that it has been granted, and the registers that it had then.
    budget: u64,
    before: Registers,
    deadline: Instant,
    last_check: Instant,
    is_contested: bool,
    /// It has become contested while it ran.
    is_urged: bool,
    /// It then starts at an event and with no route, so it has used no shadow that the log does not know of.
    pub may_go_direct: bool,
    /// When it is to be given an anchor, if it is still running for lack of an event.
    anchor_due: Instant,
    /// The ticks up to its last partial anchor.
    unsure: u64,
    /// The processor time up to there that the kernel has not been told of.
    uncharged: Duration,
    /// Where the call belongs that it has ended in, if that sends.
    sending: Option<u64>,
}

enum Stage {
    UnderWay,
    Ended(RunExit),
    /// Its last event is in the log.
    Over(Stop),
    Failed(VmmError),
}

impl Run {
    fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::UnderWay)
    }
}

/// Starting a slice, and taking it up again.
impl Recorder {
    /// Gives `None` if the slice is under way. [`Self::next_ended`] then names the thread in time.
    pub fn start(
        &mut self,
        thread: ThreadId,
        slice: Slice,
        Pace { time, is_contested, may_go_direct, ends_spins }: Pace,
        given: Option<&FastPath>,
    ) -> Result<Option<Ran>, VmmError> {
        let space = self.machine.thread(thread)?.info.space;
        self.reap_keepers()?;
        self.take_in_copies()?;
        self.halt(space);
        self.reap_forks(space)?;
        self.forget_vector_state(thread);
        // A log whose clock lags would get one more event.
        self.order.is_put_off = self.clock.saturating_sub(self.logged_clock) < PROGRESS_NANOS;
        let begun = self.begin_slice(thread);
        self.order.is_put_off = false;
        begun?;
        self.renew_leases()?;
        let memory = self.machine.memory_mut(space)?;
        let may_go_direct = may_go_direct && memory.can_go_direct();
        let is_aloof = may_go_direct && memory.has_shadows();
        if is_aloof {
            memory.withhold_all();
        }
        // A thread that only computes would leave no trace of its progress among the events of others.
        if (is_aloof || !self.runs.is_empty()) && self.unlogged.is_some() {
            self.event()?;
        }
        let (usage, now) = (self.prepare_calls(thread, given, ends_spins)?, Instant::now());
        self.machine.helper(thread)?.prepare_run(is_contested);
        let ran = self.drive(Run {
            thread,
            space,
            left: Left::new(Some(slice.ticks.0), slice.instructions),
            usage,
            stage: Stage::UnderWay,
            unlogged: None,
            budget: 0,
            before: Registers::initial(),
            deadline: now + time,
            last_check: now + time,
            is_contested,
            is_urged: false,
            may_go_direct,
            anchor_due: now + PROGRESS,
            unsure: 0,
            uncharged: Duration::ZERO,
            sending: None,
        })?;
        let is_starving = self.halts.get(&thread).is_some_and(|&count| count >= MOST_HALTS);
        if ran.is_none() && is_starving { self.attend(thread) } else { Ok(ran) }
    }

    /// The thread whose run has been waiting longest to be [taken up](Self::take_up).
    pub fn next_ended(&self) -> Option<ThreadId> {
        self.runs.iter().find(|run| !run.is_under_way()).map(|run| run.thread)
    }

    /// The processor time that a slice which is under way has had, and that its end will leave out. It is zero unless
    /// the slice has run for long.
    pub fn take_uncharged(&mut self, thread: ThreadId) -> Duration {
        let run = self.runs.iter_mut().find(|run| run.thread == thread);
        run.map(|run| std::mem::take(&mut run.uncharged)).unwrap_or_default()
    }

    /// As [`Self::start`], for the rest of the slice.
    pub fn take_up(&mut self, thread: ThreadId) -> Result<Option<Ran>, VmmError> {
        self.turn_to(thread)?;
        self.forget_vector_state(thread);
        let index = self.runs.iter().position(|run| run.thread == thread && !run.is_under_way());
        let mut run = self.runs.remove(index.ok_or(Invalid::NoThread(thread))?);
        self.unlogged = run.unlogged.take();
        if matches!(run.stage, Stage::Over(Stop::Syscall(_))) && self.has_call_ended(thread) {
            self.begin(thread, Occasion::SyscallEnd)?;
        }
        match self.judge(&mut run)? {
            Some(stop) => self.conclude_calls(thread, stop, &run.usage, run.left.retired).map(Some),
            None => self.drive(run),
        }
    }

    /// Gives the stop with which the run's end ends its slice, if it does.
    fn judge(&mut self, run: &mut Run) -> Result<Option<Stop>, VmmError> {
        if !self.place(run, !run.is_contested)? {
            (run.stage, run.anchor_due) = (Stage::UnderWay, Instant::now() + PROGRESS);
            run.left.ticks = Some(DIRECT_BUDGET);
            run.uncharged += self.take_time_so_far(run.thread, &mut run.usage)?;
            return Ok(None);
        }
        match std::mem::replace(&mut run.stage, Stage::UnderWay) {
            Stage::Ended(exit) => {
                self.halts.remove(&run.thread);
                let stop = self.take_exit(run.thread, &mut run.left, exit)?;
                run.sending.take().inspect(|&number| self.order.open = Place::Begun(number));
                Ok(stop)
            }
            Stage::Over(stop) => Ok(Some(stop)),
            Stage::Failed(error) => Err(error),
            Stage::UnderWay => Err(VmmError::UnderWay),
        }
    }

    /// If the run of the current thread has ended at no event and with no count, takes it to an event or an anchor.
    /// Says false if that is a partial one, as it may be if the run `goes_on`.
    fn place(&mut self, run: &mut Run, goes_on: bool) -> Result<bool, VmmError> {
        let is_anywhere =
            matches!(run.stage, Stage::Ended(RunExit::TicksSpent | RunExit::Stepped { .. }));
        if is_anywhere && self.uncounted.contains_key(&run.thread) {
            run.stage = match self.anchor(goes_on.then_some(&mut run.unsure))? {
                Placed::Exactly => Stage::Over(Stop::SliceSpent),
                Placed::Partly => return Ok(false),
                Placed::AtExit(exit) => Stage::Ended(exit),
            };
        }
        if run.may_go_direct && matches!(run.stage, Stage::Ended(RunExit::Relay(_))) {
            self.machine.memory_mut(run.space)?.penalise(SHADOW_COST);
            if self.uncounted.contains_key(&run.thread) && !self.anchor_at_shadow()? {
                run.stage = Stage::Over(Stop::SliceSpent);
            }
        }
        Ok(true)
    }

    /// Runs the current thread until its slice is over, or is under way.
    fn drive(&mut self, mut run: Run) -> Result<Option<Ran>, VmmError> {
        let thread = run.thread;
        let stop = loop {
            let mode = match self.next_mode(thread, run.left)? {
                Continue(mode) => mode,
                Break(stop) => break stop,
            };
            if self.machine.is_jammed() {
                self.halt_all();
            }
            self.close()?;
            run.unlogged = self.unlogged.take();
            self.enter(&mut run, mode)?;
            if run.is_under_way() {
                self.runs.push(run);
                self.count_busy_cores();
                if self.runs.len() == 1 {
                    self.write_what_is_due()?;
                }
                return Ok(None);
            }
            self.unlogged = run.unlogged.take();
            if let Some(stop) = self.judge(&mut run)? {
                break stop;
            }
        };
        self.conclude_calls(thread, stop, &run.usage, run.left.retired).map(Some)
    }

    fn enter(&mut self, run: &mut Run, mode: RunMode) -> Result<(), VmmError> {
        let (budget, mode) = match mode {
            RunMode::TicksWithin(_, time) if run.may_go_direct => {
                let is_uncounted = self.uncounted.contains_key(&run.thread);
                (DIRECT_BUDGET, RunMode::Direct { time, is_uncounted })
            }
            RunMode::Ticks(budget) | RunMode::TicksWithin(budget, _) => (budget, mode),
            _ => {
                let ran = self.step_real(run.thread, mode, &mut run.unlogged)?;
                ran.iter().for_each(|&(retired, _)| run.left.spend(retired));
                run.stage = ran.map_or(Stage::Over(Stop::SliceSpent), |it| Stage::Ended(it.1));
                return Ok(());
            }
        };
        (run.budget, run.before) = (budget, self.registers(run.thread)?);
        self.expect_calls((run.thread, run.space), run.unlogged.unwrap_or(0), budget);
        self.count_busy_cores();
        let calls = if run.usage.is_fast { CallMode::Record } else { CallMode::Exit };
        let ran = self.machine.start(run.thread, mode, calls);
        self.account(run, ran)
    }

    /// Runs a few instructions, and waits for them. Gives `None` if the thread's process has been killed.
    pub(super) fn step_real(
        &mut self,
        thread: ThreadId,
        mode: RunMode,
        unlogged: &mut Option<u64>,
    ) -> Result<Option<(u64, RunExit)>, VmmError> {
        let (before, ran) = (self.registers(thread)?, self.machine.run(thread, mode, None));
        let ran = self.unless_lost(ran)?;
        match &ran {
            Some((retired, _)) => {
                *unlogged = Some(unlogged.unwrap_or(0) + retired);
                self.count_ticks(*retired);
            }
            None => self.cut_short(thread, before)?,
        }
        Ok(ran)
    }

    /// The thread's process has been killed while it ran. It stands at the last place that is known.
    pub(super) fn cut_short(
        &mut self,
        thread: ThreadId,
        registers: Registers,
    ) -> Result<(), VmmError> {
        let thread = self.machine.thread_mut(thread)?;
        thread.registers = registers;
        self.processes.cut_short.insert(thread.info.space);
        Ok(())
    }

    /// Takes in what has come of entering the cache. The run is not in the list.
    fn account(
        &mut self,
        run: &mut Run,
        ran: Result<(u64, RunExit), VmmError>,
    ) -> Result<(), VmmError> {
        let (thread, ran) = (run.thread, self.unless_lost(ran)?);
        if matches!(ran, Some((_, RunExit::UnderWay))) {
            return Ok(());
        }
        let has_call = self.machine.task(thread)?.has_call();
        let sending = self.machine.helper(thread)?.sending().filter(|_| has_call);
        let goes_on_soon = matches!(ran, Some((_, RunExit::Syscall { .. })))
            && QUICK_CALLS.contains(&self.registers(thread)?.rax.cast_signed());
        let (calls, sending) = self.end_calls(thread, sending, goes_on_soon)?;
        run.usage.note_end(calls.count);
        if calls.count != 0 {
            let work = calls.count * WORK_PER_EVENT;
            (self.work_before_digest, run.unlogged) =
                (self.work_before_digest.saturating_sub(work), None);
        }
        let (memory, unlogged) = (self.machine.memory(run.space)?, run.unlogged);
        let earlier = self.uncounted.remove(&thread).filter(|_| calls.count == 0);
        let known = || {
            let registers = registers_after(memory.shared(), &calls).unwrap_or(run.before);
            earlier.unwrap_or(Known { registers, unlogged })
        };
        let Some((retired, exit)) = ran else {
            let Known { registers, unlogged } = known();
            (run.stage, run.unlogged) = (Stage::Over(Stop::SliceSpent), unlogged);
            return self.cut_short(thread, registers);
        };
        if earlier.is_some() || memory.is_uncounted() {
            self.uncounted.insert(thread, known());
        }
        let counted = run.budget - calls.ticks_left;
        run.unlogged = Some((calls.unlogged + retired).saturating_sub(counted));
        run.left.spend(retired);
        if run.usage.has_spun(memory.shared()) {
            (run.left.ticks, run.left.instructions) = (None, 0);
        }
        self.count_ticks(retired);
        (run.stage, run.sending) = (Stage::Ended(exit), sending);
        Ok(())
    }

    /// Goes on with a run that has left the cache. The run is not in the list.
    fn resume(&mut self, run: &mut Run) -> Result<(), VmmError> {
        self.fetch_calls(run.thread)?;
        self.count_busy_cores();
        let ran = self.machine.resume(run.thread);
        self.account(run, ran)
    }

    fn helpers(&self) -> impl Iterator<Item = &Helper> {
        let running = self.runs.iter().filter(|run| run.is_under_way());
        running.filter_map(|run| Some(self.machine.memory(run.space).ok()?.helper()))
    }

    fn count_busy_cores(&self) {
        self.machine.note_busy_cores(self.helpers().filter(|it| it.is_computing()).count());
    }

    /// The first sequence number of the calls that send and have not been logged. One that has kept its turn for
    /// long holds up nothing, as a crash of the recorder would lose all that waits.
    pub(super) fn first_sending(&self) -> Option<u64> {
        let recent = self.runs.iter().filter(|run| run.last_check <= run.deadline);
        let numbers = recent.filter_map(|run| match run.stage {
            Stage::UnderWay => self.machine.memory(run.space).ok()?.helper().sending(),
            _ => run.sending,
        });
        numbers.min()
    }
}
