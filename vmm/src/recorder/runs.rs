//! The runs of real threads, of which one for each [group](super::groups) can be under way.
//!
//! The kernel starts a slice and goes on to other things. The recorder sees to what the run needs meanwhile, such as
//! translations, and the kernel takes it up again once it has ended.

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use hindsight_abi::fast_path::CallMode;
use hindsight_replay_log::{Cause, Effect, ObjectId, Register, SpaceId, ThreadId};
use hindsight_translator::Registers;

use super::anchors::{Known, Placed};
use super::fast_path::{FastPath, Ran, SignalChanges, Usage};
use super::order::Place;
use super::ring::registers_after;
use super::{Left, Occasion, PROGRESS_NANOS, Recorder, Slice, Stop};
use crate::error::{Invalid, VmmError};
use crate::event::{WORK_PER_EVENT, cause_of};
use crate::helper::Helper;
use crate::space::{DIRECT_BUDGET, RunExit, RunMode};

/// How long a thread runs on once another has come to wait for it.
const GRACE: Duration = Duration::from_millis(1);
/// How long a thread that has lost count gets to come to an event, before it is given an anchor.
pub(super) const PATIENCE: Duration = Duration::from_millis(2);
/// About what it takes to stop a direct thread at a shadow, and to let it through.
const SHADOW_COST: Duration = Duration::from_micros(50);
const PROGRESS: Duration = Duration::from_nanos(PROGRESS_NANOS);
/// How often a run that is overdue is checked for what could keep it from ending.
const LIFE_CHECK: Duration = Duration::from_millis(200);
/// How often an idle recorder looks whether the events that wait for a digest or a stored file can be logged.
const DIGEST_CHECK: Duration = Duration::from_millis(50);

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
        self.drive(Run {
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
        })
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

/// Waiting.
impl Recorder {
    /// Another thread now waits for this one's slice to end.
    pub fn contest(&mut self, thread: ThreadId) {
        let run = self.runs.iter_mut().find(|run| run.thread == thread && !run.is_contested);
        if let Some(run) = run {
            (run.is_contested, run.is_urged) = (true, true);
            run.deadline = run.deadline.min(Instant::now() + GRACE);
            run.last_check = run.deadline;
            run.anchor_due = Instant::now() + PATIENCE;
        }
    }

    /// Goes on with each run that has left the cache.
    pub fn serve_runs(&mut self) -> Result<(), VmmError> {
        let mut index = 0;
        for _ in 0..self.runs.len() {
            let run = &self.runs[index];
            if run.is_under_way() && self.machine.memory(run.space)?.helper().has_stopped() {
                let mut run = self.runs.remove(index);
                self.resume(&mut run)?;
                self.runs.push(run);
                self.count_busy_cores();
            } else {
                index += 1;
            }
        }
        Ok(())
    }

    /// Waits until a run has ended or there may be a notice, or for `time` at most.
    pub fn wait(&mut self, time: Option<Duration>) -> Result<(), VmmError> {
        let Some(board) = self.board().cloned() else { return Ok(()) };
        let time = time.into_iter().chain(self.time_to_next_capture()).min();
        let end = time.and_then(|time| Instant::now().checked_add(time));
        if self.runs.is_empty() {
            let digests = (!self.order.is_empty()).then_some(DIGEST_CHECK);
            let time = time.into_iter().chain(digests).min();
            board.sleep(board.rung(), time, || board.has_notice());
            return Ok(());
        }
        self.close()?;
        loop {
            let rung = board.rung();
            self.take_in_copies()?;
            self.serve_runs()?;
            let now = Instant::now();
            if self.next_ended().is_some() || board.has_notice() || end.is_some_and(|it| it <= now)
            {
                return Ok(());
            }
            let patience = self.watch_runs(now)?;
            self.write_what_is_due()?;
            if self.log.is_snapshot_due() {
                return Ok(());
            }
            let has_stopped = || self.helpers().any(Helper::has_stopped);
            let Some(latest) = self.helpers().last() else { return Ok(()) };
            latest.spin_for_run(|| board.rung() != rung || has_stopped());
            if !has_stopped() {
                let left = end.map_or(patience, |end| patience.min(end - now));
                board.sleep(rung, Some(left), has_stopped);
                if latest.has_stopped() {
                    latest.note_slept();
                }
            }
        }
    }

    /// Urges the runs whose time is up, and says how long it is until they need another look.
    fn watch_runs(&mut self, now: Instant) -> Result<Duration, VmmError> {
        let mut patience = if self.storing.is_idle() { LIFE_CHECK } else { DIGEST_CHECK };
        for run in &mut self.runs {
            let (helper, is_late) = (self.machine.memory(run.space)?.helper(), now >= run.deadline);
            let is_overdue = now >= run.last_check + LIFE_CHECK;
            if is_overdue {
                run.last_check = now;
            }
            helper.check_run(is_overdue)?;
            if is_late || run.is_urged {
                helper.urge_run(is_late);
            }
            if run.may_go_direct {
                if now >= run.anchor_due {
                    helper.insist();
                }
                patience = patience.min((run.anchor_due - now).max(GRACE));
            }
            // It may yet enter a call that waits, and the later it is, the less likely that is.
            let late = || (now - run.deadline).max(GRACE);
            patience = patience.min(if is_late { late() } else { run.deadline - now });
        }
        Ok(patience)
    }
}

/// Stopping runs, for something outside their groups to read or change those.
impl Recorder {
    pub fn halt_all(&mut self) {
        self.halt_where(|_, _| true);
    }

    /// Ends the runs that are `wanted`, and logs where their threads stand. That comes before the open event, none of
    /// whose effects has concerned them so far. Whoever takes a run up gets its error.
    pub(super) fn halt_where(&mut self, wanted: impl Fn(&Self, &Run) -> bool) {
        let is_due = |run: &Run| run.is_under_way() || run.unlogged.is_some();
        let due = self.runs.iter().filter(|run| is_due(run) && wanted(self, run));
        let threads = Vec::from_iter(due.map(|run| run.thread));
        if threads.is_empty() {
            return;
        }
        for &thread in &threads {
            self.machine.helper(thread).iter().for_each(|helper| helper.urge_run(true));
        }
        let saved = (self.open.take(), self.current, self.unlogged.take());
        self.order.open = Place::Last;
        for thread in threads {
            let Some(index) = self.runs.iter().position(|run| run.thread == thread) else {
                continue;
            };
            let mut run = self.runs.remove(index);
            if let Err(error) = self.halt_run(&mut run) {
                (run.stage, run.unlogged) = (Stage::Failed(error), None);
            }
            self.runs.insert(index, run);
        }
        (self.open, self.current, self.unlogged) = saved;
    }

    /// Whether a run that may go direct is under way in a space that maps the object.
    pub(super) fn has_direct_user(&self, object: ObjectId) -> bool {
        let mut direct = self.runs.iter().filter(|run| run.may_go_direct && run.is_under_way());
        direct.any(|run| self.regions(run.space).is_ok_and(|regions| regions.shows(object)))
    }

    /// Whether a run has an error for whoever takes it up.
    pub(super) fn has_failed_run(&self) -> bool {
        self.runs.iter().any(|run| matches!(run.stage, Stage::Failed(_)))
    }

    /// Gets every run out of the cache, and logs nothing.
    pub(super) fn stop_all_runs(&mut self) {
        self.helpers().for_each(|helper| helper.urge_run(true));
        for index in 0..self.runs.len() {
            let mut run = self.runs.remove(index);
            if let Err(error) = self.stop_run(&mut run) {
                (run.stage, run.unlogged) = (Stage::Failed(error), None);
            }
            self.runs.insert(index, run);
        }
    }

    fn stop_run(&mut self, run: &mut Run) -> Result<(), VmmError> {
        let end = Instant::now() + PATIENCE;
        while run.is_under_way() {
            let helper = self.machine.helper(run.thread)?;
            if run.may_go_direct && !helper.await_stop(end) {
                helper.insist();
            }
            helper.pause()?;
            self.resume(run)?;
        }
        Ok(())
    }

    fn halt_run(&mut self, run: &mut Run) -> Result<(), VmmError> {
        let thread = run.thread;
        self.stop_run(run)?;
        // A signal must be able to come between two ticks.
        let (instructions, is_counted) =
            (std::mem::take(&mut run.left.instructions), !self.uncounted.contains_key(&thread));
        if matches!(run.stage, Stage::Ended(RunExit::TicksSpent)) && instructions != 0 && is_counted
        {
            self.enter(run, RunMode::Step { instructions, before: None, may_tick: true })?;
        }
        (self.current, self.unlogged) = (thread, run.unlogged.take());
        self.place(run, false)?;
        let has_call = self.machine.task(thread)?.has_call();
        match &run.stage {
            Stage::Ended(RunExit::Syscall { .. }) if has_call => {
                run.stage = Stage::Over(self.judge(run)?.unwrap_or(Stop::SliceSpent))
            }
            Stage::Ended(RunExit::Fault(_)) => {
                run.stage = Stage::Over(self.judge(run)?.unwrap_or(Stop::SliceSpent))
            }
            Stage::Ended(RunExit::Relay(_)) => self.open_event(Cause::Outside)?,
            // Any other instruction that has stopped it has had no effect, and will stop it again.
            Stage::Ended(exit) if self.uncounted.contains_key(&thread) => {
                let registers = self.registers(thread)?;
                self.open_event(cause_of(exit, &registers).ok_or(VmmError::UnderWay)?)?;
                let values = vec![(Register::Rcx, registers.rcx), (Register::R11, registers.r11)];
                self.note(Effect::Registers { thread, values })?;
                run.stage = Stage::Over(Stop::SliceSpent);
            }
            _ => {
                run.stage = Stage::Over(Stop::SliceSpent);
                if self.unlogged.is_some() {
                    self.open_event(Cause::Preempt)?;
                }
            }
        }
        self.close()
    }

    /// Those of a run that has ended, and has not been taken up.
    pub fn signal_changes_so_far(&self, thread: ThreadId) -> Option<SignalChanges> {
        let run = self.runs.iter().find(|run| run.thread == thread && !run.is_under_way())?;
        self.signal_changes(thread, &run.usage).ok()
    }

    /// Keeps the fast path from changing a file, or takes one such request back.
    pub fn note_mapped(&mut self, file: [u64; 2], is_mapped: bool) -> Result<(), VmmError> {
        self.board().inspect(|board| board.note_mapped(file, is_mapped));
        self.helpers().filter(|_| is_mapped).try_for_each(|helper| helper.await_changes(file))
    }
}
