//! Drives the main loop for real processes, whose clock runs by itself.
//!
//! A turn whose slice is under way is put aside, so each group can have one.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::rc::Rc;

use hindsight_vmm::{ExitStatus, Pid, Ran, Recorder, Registers, Slice, Stop, Ticks};

use crate::error::RunError;
use crate::exec::Program;
use crate::kernel::Kernel;
use crate::run::Driver;
use crate::scheduler::{Chaos, EnqueueReason, LONGEST_TURN, PreemptionPoint};
use crate::syscall;
use crate::task::Task;
use crate::time_limit::OnTimeout;
use crate::world::World;

/// What a stop takes from a turn, so that a loop of system calls does not starve other threads.
const STOP_COST: u64 = 256;

/// The same for a call on the fast path.
const CALL_COST: u64 = 32;
/// A turn at least this long ends with a look at whether the thread is only spinning.
const WATCHED_TURN: u64 = 1 << 13;

/// The ticks that the look for spinning lasts. A loop of up to six ticks is back where it was after them.
const SPIN_PROBE: u64 = 60;
/// The most that is left of a turn once another thread is starving. It is worth twenty changes of thread.
const HASTY_TURN: u64 = 1 << 17;
/// More than any slice has time for.
const ENDLESS: Ticks = Ticks(1 << 28);

/// Unless the user says otherwise, Linux shares the cores among so many groups, or twice as many as it has cores.
const MOST_GROUPS: usize = 64;

/// A thread whose registers come round unchanged is taken to be waiting for another.
#[derive(Clone, Copy)]
enum Probe {
    Due,
    Running(Registers),
    Over(EnqueueReason),
}

/// A turn is cut short for a thread that is starving, and then ends at a system call if it can. That is where a program lets
/// go of a lock that it otherwise holds, such as Python's. Anywhere else the other would find it taken again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Haste {
    None,
    Shortened,
    /// Its ticks are spent, and it runs on to its next call.
    UntilCall,
}

pub struct RealTimeOptions {
    /// The seed of a schedule that is unfair on purpose, if one is wanted.
    pub chaos: Option<u64>,
    /// The most threads that run at a time. By default every group runs one, unless the schedule is unfair on purpose.
    pub cores: Option<NonZero<usize>>,
    /// If not, every system call comes to the kernel.
    pub has_fast_path: bool,
    /// No thread runs directly, so every event has its ticks.
    pub is_counted: bool,
    /// Sees the threads when the world signals that the time is up.
    pub on_timeout: Option<OnTimeout>,
}

/// Runs until the last process has ended, finishes the recording, and says how the first one ended.
pub fn run_in_real_time(
    world: Rc<dyn World>,
    program: Program,
    recorder: Recorder,
    options: RealTimeOptions,
    notice: &mut dyn FnMut(&str),
) -> Result<ExitStatus, RunError> {
    let mut kernel = Kernel::new(recorder, world);
    if let Some(seed) = options.chaos {
        kernel.scheduler.set_policy(Chaos::new(seed));
    }
    kernel.on_timeout = options.on_timeout;
    kernel.host.has_fast_path = options.has_fast_path;
    let processors = kernel.world.inherited().cpus.iter().map(|it| it.count_ones() as usize);
    let default =
        if options.chaos.is_some() { 1 } else { MOST_GROUPS.max(2 * processors.sum::<usize>()) };
    let cores = options.cores.map_or(default, NonZero::get);
    kernel.host.cores = if cores > 1 && kernel.machine.allow_parallel_runs() { cores } else { 1 };
    kernel.start_first_process(program)?;
    kernel.set_up_host()?;
    if options.has_fast_path && !options.is_counted && options.chaos.is_none() {
        kernel.machine.allow_direct_execution()?;
    }
    let status = kernel.run(&mut RealTime { notice, turn: None, aside: BTreeMap::new() })?;
    kernel.machine.finish(status)?;
    Ok(status)
}

struct RealTime<'a> {
    notice: &'a mut dyn FnMut(&str),
    /// The turn that the kernel is seeing to.
    turn: Option<(Pid, Turn)>,
    /// Those whose slices are under way.
    aside: BTreeMap<Pid, Turn>,
}

struct Turn {
    /// The ticks that are left of it.
    left: u64,
    /// The ticks that it has run for while no other thread was waiting for it, which are free.
    uncontested: u64,
    /// The present slice is such a one.
    is_free: bool,
    probe: Probe,
    haste: Haste,
    /// Whether its thread has run at all.
    has_run: bool,
}

/// What has come of one step of a turn.
enum Step {
    GoesOn,
    UnderWay,
    Over(EnqueueReason),
}

impl Driver for RealTime<'_> {
    type Ending = ExitStatus;

    fn notice(&mut self, text: &str) {
        (self.notice)(text);
    }

    fn ending(&mut self, kernel: &mut Kernel) -> Option<ExitStatus> {
        kernel.processes.first_status().filter(|_| kernel.processes.is_empty())
    }

    fn next_turn(&mut self, kernel: &mut Kernel) -> Result<Option<Pid>, RunError> {
        let last = self.turn.take().filter(|(_, turn)| turn.has_run);
        if let Some(mut task) = last.and_then(|(tid, _)| kernel.task(tid)) {
            task.take_over_robust_locks()?;
        }
        kernel.machine.snapshot_if_due()?;
        kernel.follow_host()?;
        kernel.follow_job(false)?;
        kernel.name_leftovers();
        loop {
            if let Some((tid, Ticks(left))) = kernel.next_free_turn() {
                let turn = Turn::new(left, kernel.processes.thread_count() > 1);
                return Ok(Some(self.turn.insert((tid, turn)).0));
            }
            kernel.contest_slices();
            kernel.machine.serve_runs()?;
            let ended = kernel.next_ended_slice().and_then(|tid| self.aside.remove_entry(&tid));
            let Some((tid, mut turn)) = ended else { return Ok(None) };
            let mut task = kernel.task(tid).expect("only a thread of its group can end a thread");
            let ran = task.take_up_slice()?;
            let step = turn.take_in(&mut task, ran)?;
            if self.settle(&mut task, turn, step) {
                return Ok(Some(tid));
            }
        }
    }

    fn advance(&mut self, task: &mut Task) -> Result<bool, RunError> {
        let (_, mut turn) = self.turn.take().expect("the thread has been given a turn");
        let step = turn.run_on(task)?;
        Ok(self.settle(task, turn, step))
    }

    fn idle(&mut self, kernel: &mut Kernel) -> Result<Option<ExitStatus>, RunError> {
        if !kernel.follow_job(!kernel.has_slices_under_way())? {
            kernel.idle()?;
        }
        Ok(None)
    }
}

impl RealTime<'_> {
    /// Says whether the kernel stays with the turn.
    fn settle(&mut self, task: &mut Task, turn: Turn, step: Step) -> bool {
        match step {
            Step::UnderWay => drop(self.aside.insert(task.tid, turn)),
            Step::GoesOn => self.turn = Some((task.tid, turn)),
            Step::Over(why) => {
                self.turn = Some((task.tid, turn));
                task.kernel.scheduler.enqueue_as(task.tid, why);
            }
        }
        matches!(step, Step::GoesOn)
    }
}

impl Turn {
    fn new(left: u64, has_company: bool) -> Self {
        let is_watched = left >= WATCHED_TURN && has_company;
        let probe = if is_watched { Probe::Due } else { Probe::Over(EnqueueReason::Spent) };
        Self { left, uncontested: 0, is_free: false, probe, haste: Haste::None, has_run: false }
    }

    /// Call before each slice that another thread waits for.
    fn hasten(&mut self, has_starving: bool) {
        match self.haste {
            // The rest stays random, so that a loop is not left at the same call each time.
            Haste::None if has_starving && self.left > HASTY_TURN => {
                (self.haste, self.left) =
                    (Haste::Shortened, HASTY_TURN - self.left % (HASTY_TURN / 2));
            }
            Haste::Shortened if self.left == 0 => {
                (self.haste, self.left) = (Haste::UntilCall, HASTY_TURN / 4);
            }
            _ => {}
        }
    }

    /// Starts one more slice, unless the turn is over.
    fn run_on(&mut self, task: &mut Task) -> Result<Step, RunError> {
        self.has_run = true;
        if task.kernel.scheduler.take_yield(task.tid) || task.must_give_way() {
            return Ok(Step::Over(EnqueueReason::Yielded));
        }
        // Hangups and job control are seen to between turns, so even an uncontested one must end.
        let is_uncontested = task.is_uncontested();
        if is_uncontested && self.uncontested >= LONGEST_TURN {
            return Ok(Step::Over(EnqueueReason::Spent));
        }
        self.is_free = is_uncontested && !matches!(self.probe, Probe::Running(_));
        if !is_uncontested {
            self.hasten(task.kernel.scheduler.has_starving());
        }
        let left = Ticks(self.left);
        let slice = match self.probe {
            _ if self.is_free && task.has_timers() => task.next_slice(ENDLESS),
            _ if self.is_free => Slice { ticks: ENDLESS, instructions: 0 },
            Probe::Over(why) if self.left == 0 => return Ok(Step::Over(why)),
            Probe::Due if self.left == 0 => {
                self.probe = Probe::Running(task.registers()?);
                Slice { ticks: Ticks(SPIN_PROBE), instructions: 0 }
            }
            Probe::Due => Slice { ticks: left, instructions: 0 },
            Probe::Running(before) => {
                let spins = task.registers()? == before;
                self.probe =
                    Probe::Over(if spins { EnqueueReason::Spinning } else { EnqueueReason::Spent });
                // The turn itself must be able to end between two ticks.
                task.next_slice(Ticks(1))
            }
            Probe::Over(_) => task.next_slice(left),
        };
        let most_calls = match () {
            () if task.kernel.scheduler.heeds_syscalls() => 1,
            () if self.is_free => u32::MAX,
            () if self.haste == Haste::UntilCall => 1,
            () => (self.left / CALL_COST + 1).try_into().unwrap_or(u32::MAX),
        };
        let ran = task.start_slice(slice, most_calls, self.is_free)?;
        self.take_in(task, ran)
    }

    /// Answers the stop of a slice that has ended, and charges the turn for it.
    fn take_in(&mut self, task: &mut Task, ran: Option<Ran>) -> Result<Step, RunError> {
        let Some(Ran { stop, calls, time, ticks, has_spun, begun, .. }) = ran else {
            return Ok(Step::UnderWay);
        };
        task.kernel.beat();
        let now = task.kernel.now();
        task.kernel.scheduler.note_ticks(task.tid, ticks);
        if has_spun {
            task.kernel.scheduler.request_yield(task.tid);
        }
        if self.haste == Haste::UntilCall && (calls != 0 || matches!(stop, Stop::Syscall(_))) {
            (self.left, self.probe) = (0, Probe::Over(EnqueueReason::Spent));
        }
        if calls != 0 {
            task.kernel.scheduler.reconsider_turn(task.tid, PreemptionPoint::Syscall);
        }
        match (stop, begun) {
            (Stop::Syscall(call), Some(begun)) => task.answer_begun(call, time, begun)?,
            _ => task.answer_stop(stop, time, syscall::dispatch)?,
        }
        task.kernel.follow_host()?;
        task.kernel.process_events(now);
        let cost = ticks.0 + calls * CALL_COST + STOP_COST;
        match self.is_free {
            true => self.uncontested += cost,
            false => self.left = self.left.saturating_sub(cost),
        }
        Ok(Step::GoesOn)
    }
}

impl Task<'_> {
    /// How far to run a thread that has `left` of its turn.
    fn next_slice(&mut self, left: Ticks) -> Slice {
        let has_timers = self.has_timers();
        Slice { ticks: left, instructions: self.kernel.scheduler.extra_instructions(has_timers) }
    }
}
