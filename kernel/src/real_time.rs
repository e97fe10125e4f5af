//! Drives the main loop for real processes, whose clock runs by itself.

use std::rc::Rc;

use hindsight_vmm::{ExitStatus, Pid, Ran, Recorder, Registers, Slice, Ticks};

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
/// More than any slice has time for.
const ENDLESS: Ticks = Ticks(1 << 28);

/// A thread whose registers come round unchanged is taken to be waiting for another.
#[derive(Clone, Copy)]
enum Probe {
    Due,
    Running(Registers),
    Over(EnqueueReason),
}

pub struct RealTimeOptions {
    /// The seed of a schedule that is unfair on purpose, if one is wanted.
    pub chaos: Option<u64>,
    /// If not, every system call comes to the kernel.
    pub has_fast_path: bool,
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
    kernel.start_first_process(program)?;
    kernel.set_up_host()?;
    let status = kernel.run(&mut RealTime {
        notice,
        left: 0,
        uncontested: 0,
        probe: Probe::Due,
        has_run: false,
    })?;
    kernel.machine.finish(status)?;
    Ok(status)
}

struct RealTime<'a> {
    notice: &'a mut dyn FnMut(&str),
    /// The ticks that are left of the turn.
    left: u64,
    /// The ticks that the turn has run for while no other thread was ready, which are free.
    uncontested: u64,
    probe: Probe,
    /// Whether the turn's thread has run at all.
    has_run: bool,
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
        if let Some(mut task) =
            kernel.scheduler.running().and_then(|tid| kernel.task(tid)).filter(|_| self.has_run)
        {
            task.take_over_robust_locks()?;
        }
        self.has_run = false;
        kernel.follow_host()?;
        kernel.follow_job(false)?;
        let Some((tid, Ticks(ticks))) = kernel.scheduler.next_turn() else { return Ok(None) };
        let is_watched = ticks >= WATCHED_TURN && kernel.processes.thread_count() > 1;
        self.probe = if is_watched { Probe::Due } else { Probe::Over(EnqueueReason::Spent) };
        (self.left, self.uncontested) = (ticks, 0);
        Ok(Some(tid))
    }

    fn advance(&mut self, task: &mut Task) -> Result<bool, RunError> {
        self.has_run = true;
        let ending = self.run_on(task)?;
        ending.inspect(|&why| task.kernel.scheduler.enqueue_as(task.tid, why));
        Ok(ending.is_none())
    }

    fn idle(&mut self, kernel: &mut Kernel) -> Result<Option<ExitStatus>, RunError> {
        if !kernel.follow_job(true)? {
            kernel.idle()?;
        }
        Ok(None)
    }
}

impl RealTime<'_> {
    /// Runs one more slice, or says why the turn is over.
    fn run_on(&mut self, task: &mut Task) -> Result<Option<EnqueueReason>, RunError> {
        if task.kernel.scheduler.take_yield(task.tid) {
            return Ok(Some(EnqueueReason::Yielded));
        }
        if task.kernel.scheduler.is_uncontested() && !matches!(self.probe, Probe::Running(_)) {
            let slice = task.kernel.free_slice();
            self.uncontested += task.run_slice(slice, u64::MAX)?.0;
            // Hangups and job control are seen to between turns, so even this turn must end.
            let is_spent =
                self.uncontested >= LONGEST_TURN && task.kernel.scheduler.is_uncontested();
            return Ok(is_spent.then_some(EnqueueReason::Spent));
        }
        let left = Ticks(self.left);
        let slice = match self.probe {
            Probe::Over(why) if self.left == 0 => return Ok(Some(why)),
            Probe::Due if self.left == 0 => {
                self.probe = Probe::Running(task.registers()?);
                Slice { ticks: Ticks(SPIN_PROBE), instructions: 0 }
            }
            Probe::Due => Slice { instructions: 0, ..task.kernel.next_slice(left) },
            Probe::Running(before) => {
                let spins = task.registers()? == before;
                self.probe =
                    Probe::Over(if spins { EnqueueReason::Spinning } else { EnqueueReason::Spent });
                // The turn itself must be able to end between two ticks.
                task.kernel.next_slice(Ticks(1))
            }
            Probe::Over(_) => task.kernel.next_slice(left),
        };
        self.left = self.left.saturating_sub(task.run_slice(slice, self.left / CALL_COST + 1)?.0);
        Ok(None)
    }
}

impl Task<'_> {
    /// Runs the thread to its next stop, or for `most_calls`, and answers that. Gives what it costs in ticks.
    fn run_slice(&mut self, slice: Slice, most_calls: u64) -> Result<Ticks, RunError> {
        let (start, start_ticks) = (self.kernel.now(), self.kernel.machine.total_ticks());
        let most_calls = if self.kernel.scheduler.heeds_syscalls() { 1 } else { most_calls };
        let Ran { stop, calls, waited, begun, .. } =
            self.run_on_host(slice, most_calls.try_into().unwrap_or(u32::MAX))?;
        self.kernel.beat();
        let now = self.kernel.now();
        if calls != 0 {
            self.kernel.scheduler.reconsider_turn(self.tid, PreemptionPoint::Syscall);
        }
        self.answer_stop(stop, now.saturating_sub(start + waited), |task, call| match begun {
            Some(begun) => syscall::host::finish(task, call, begun),
            None => syscall::dispatch(task, call),
        })?;
        self.kernel.follow_host()?;
        self.kernel.process_events(now);
        Ok(Ticks(
            self.kernel.machine.total_ticks().0 - start_ticks.0 + calls * CALL_COST + STOP_COST,
        ))
    }
}

impl Kernel {
    /// How far to run a thread that has `left` of its turn.
    fn next_slice(&mut self, left: Ticks) -> Slice {
        let has_timers = self.timers.any_armed();
        self.machine.limit_slices(self.scheduler.time_until_due(has_timers));
        Slice { ticks: left, instructions: self.scheduler.extra_instructions(has_timers) }
    }

    /// How far to run a thread for which no other waits.
    fn free_slice(&mut self) -> Slice {
        let slice = self.next_slice(ENDLESS);
        if self.timers.any_armed() { slice } else { Slice { instructions: 0, ..slice } }
    }
}
