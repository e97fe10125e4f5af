//! Runs one thread until something happens that is more than the translator's own business.

use std::time::Duration;

use hindsight_abi::control::COUNTS_PER_NANOSECOND;
use hindsight_abi::fast_path::CallMode;
use hindsight_abi::layout::{CONTROL_PAGE, COUNTERS, TICK_COUNTERS};
use hindsight_replay_log::{AddrRange, UserAddr};
use hindsight_translator::{
    ExitKind, External, Mode, Outcome, Phase, Registers, Relay, SITE_LEN, Step, flags,
};

use super::{CacheEntry, CacheExit, Fault, Space};
use crate::assertion::{self, Assertions, CheckProgress, Ending, Failure};
use crate::error::VmmError;
use crate::objects::Objects;

/// A run with a time limit looks at the clock after about this many ticks.
const TIMED_SHARE: u64 = 1 << 14;
/// How often a run goes back to a system call that lacked something. One call may need more windows than there are.
const MOST_SUPPLIES: u32 = 64;

/// The ticks of a [`RunMode::Direct`], which no run gets through.
pub const DIRECT_BUDGET: u64 = 1 << 60;

/// How far to run. A breakpoint at the start is passed.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub enum RunMode {
    /// Until that many ticks have retired and the next instruction would tick.
    Ticks(u64),
    /// As [`Self::Ticks`], but it may also end anywhere once about this much time has passed.
    TicksWithin(u64, Duration),
    /// For about this long, and directly where that pays. Its ticks are then an estimate, and once it has
    /// [lost count](super::Memory::is_uncounted) it ends only at an event, or if its helper is told to insist.
    Direct {
        time: Duration,
        /// It has lost count already.
        is_uncounted: bool,
    },
    /// At most that many instructions, ending with the first branch.
    Step { instructions: u32, before: Option<u64>, may_tick: bool },
    /// One instruction, whose accesses are not reported.
    Unwatched { may_tick: bool },
    /// One instruction, whose access is relayed like this.
    Relayed(Relay),
    /// Past the site at `rip`, whose assertion has been evaluated.
    OverSite,
}

/// Why a run ended. The registers are those before the instruction at `rip`.
#[derive(Clone, Debug)]
pub enum RunExit {
    TicksSpent,
    Stepped {
        instructions: u32,
    },
    Breakpoint,
    /// The instruction may touch watched memory.
    Watch,
    Syscall {
        next: u64,
    },
    External(External),
    Fault(Fault),
    /// The assertion at `rip` has failed and is rewound.
    Failure(Failure),
    /// The instruction uses memory that outsiders can write.
    Relay(RelayStop),
    /// It has not ended: see [`Space::resume`]. Neither its registers nor its ticks are known.
    UnderWay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelayStop {
    /// It is not relayed, or no route has its bytes.
    Unrouted,
    /// The real memory differs from the shadow.
    Changed,
    /// One of the two has faulted.
    Failed,
    /// The code itself lies here, and cannot be read yet.
    Code(AddrRange),
}

/// What a run needs from the rest of the machine.
pub struct RunContext<'a, 'b> {
    pub objects: &'a Objects,
    pub assertions: Option<&'a mut Assertions<'b>>,
    pub calls: CallMode,
    /// The caller has other things to do while the thread runs freely.
    pub may_leave: bool,
}

/// How far a run has come.
#[derive(Clone, Copy)]
pub(super) struct Run {
    how: CacheEntry,
    budget: u64,
    /// It began with the trap flag set.
    traps: bool,
    supplies_left: u32,
}

impl Space {
    /// Runs the thread that has `registers`. Gives the ticks that retired, and why the run ended.
    pub fn run(
        &mut self,
        context: RunContext<'_, '_>,
        registers: &mut Registers,
        run_mode: RunMode,
    ) -> Result<(u64, RunExit), VmmError> {
        let traps = registers.rflags & flags::TRAP != 0;
        let one = Step::ONE;
        let (budget, how) = match run_mode {
            RunMode::Ticks(ticks) | RunMode::TicksWithin(ticks, _) => {
                (ticks, CacheEntry::Onward { past_breakpoint: true })
            }
            RunMode::Direct { .. } => (DIRECT_BUDGET, CacheEntry::Onward { past_breakpoint: true }),
            RunMode::Step { instructions, before, may_tick } => {
                (may_tick.into(), CacheEntry::Once(Step { instructions, before, ..one }))
            }
            RunMode::Unwatched { may_tick } => {
                (may_tick.into(), CacheEntry::Once(Step { instrumented: false, ..one }))
            }
            RunMode::Relayed(relay) => (1, CacheEntry::Once(Step { relay, ..one })),
            RunMode::OverSite => (0, CacheEntry::Once(one)),
        };
        let checks =
            context.assertions.as_ref().map(|assertions| assertions.checks).unwrap_or_default();
        let is_single = traps || checks != CheckProgress::default();
        let how = if is_single { how.single(checks.next) } else { how };
        self.may_go_direct = match run_mode {
            RunMode::Direct { is_uncounted, .. } => {
                self.memory.allow_direct(!is_single, is_uncounted)
            }
            _ => self.memory.allow_direct(false, false),
        };
        let time = match run_mode {
            RunMode::Direct { .. } if self.may_go_direct => Some(self.memory.time_to_save()),
            RunMode::TicksWithin(_, time) | RunMode::Direct { time, .. } => Some(time),
            _ => None,
        };
        self.grant_ticks(budget, time);
        match &context.assertions {
            Some(assertions) => assertions.prepare(self),
            None => {
                let run = &self.memory.shared().settings().run;
                run.evaluates_sites.update(0);
                run.evaluates_checks.update(0);
            }
        }
        self.memory.close_windows_if_cut(context.objects);
        self.set_call_mode(context.calls);
        self.may_leave = context.may_leave;
        let supplies_left = if context.calls == CallMode::Exit { 0 } else { MOST_SUPPLIES };
        let mut run = Run { how, budget, traps, supplies_left };
        let exit = if matches!(run_mode, RunMode::OverSite) {
            registers.rip = registers.rip.wrapping_add(SITE_LEN);
            RunExit::Stepped { instructions: 1 }
        } else {
            self.run_within(context.objects, context.assertions, registers, &mut run)?
        };
        self.conclude(run, registers, exit)
    }

    /// Waits until the run that is under way has left the cache, and goes on with it.
    pub fn resume(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
    ) -> Result<(u64, RunExit), VmmError> {
        let mut run = self.under_way.take().expect("a run is under way");
        let exit = self.run_within(objects, None, registers, &mut run)?;
        self.conclude(run, registers, exit)
    }

    fn conclude(
        &mut self,
        run: Run,
        registers: &Registers,
        exit: RunExit,
    ) -> Result<(u64, RunExit), VmmError> {
        let exit = match exit {
            RunExit::UnderWay => {
                self.under_way = Some(run);
                return Ok((0, exit));
            }
            RunExit::Stepped { .. } if run.traps => {
                RunExit::Fault(Fault::Debug { next: UserAddr(registers.rip) })
            }
            exit => exit,
        };
        self.call_mode = CallMode::Exit;
        self.memory.shared().settings().run.has_conditions.update(0);
        Ok((self.ticks_retired(run.budget)?, exit))
    }

    /// Gives the run its ticks. Half of them go to the counters, so that a short run needs no refill.
    fn grant_ticks(&self, budget: u64, time: Option<Duration>) {
        let (shared, counters) = (self.memory.shared(), u64::from(COUNTERS));
        let most_share = if time.is_some() { TIMED_SHARE } else { 1 << 30 };
        let nanos = time
            .map_or(0, |time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).clamp(1, 1 << 40));
        let (run, control) = (&shared.settings().run, shared.control());
        run.most_share.update(most_share);
        run.time_limit.update(nanos * u64::from(COUNTS_PER_NANOSECOND));
        run.budget.update(budget);
        control.deadline.update(0);
        control.is_late.update(0);
        let share = (budget / (2 * counters)).min(most_share);
        let filled = u32::try_from(share + 1).expect("a share fits a counter");
        shared.view(TICK_COUNTERS).iter().for_each(|counter| counter.set(filled));
        control.slots.ticks.set(budget - counters * share);
    }

    fn ticks_retired(&self, budget: u64) -> Result<u64, VmmError> {
        let shared = self.memory.shared();
        let held: u64 = shared.view(TICK_COUNTERS).iter().map(|it| u64::from(it.get())).sum();
        let unspent = shared.slots().ticks.get().wrapping_add(held).wrapping_sub(COUNTERS.into());
        budget.checked_sub(unspent).ok_or(VmmError::WildStore(CONTROL_PAGE))
    }

    /// A run that may go direct has a time limit only so that its balance is seen to. The recorder ends it.
    fn is_due_to_end(&self, exit: CacheExit) -> bool {
        let control = self.memory.shared().control();
        if self.may_go_direct && !matches!(exit, CacheExit::Missed) {
            control.deadline.set(0);
            control.is_late.set(0);
        }
        control.is_late.is_set() || self.memory.helper.must_leave(self.memory.is_uncounted())
    }

    fn run_within(
        &mut self,
        objects: &Objects,
        mut assertions: Option<&mut Assertions<'_>>,
        registers: &mut Registers,
        Run { how, budget, supplies_left, .. }: &mut Run,
    ) -> Result<RunExit, VmmError> {
        let mut last = None;
        loop {
            let start = registers.rip;
            let is_free_run = matches!(how, CacheEntry::Onward { .. }) && !self.is_entered;
            // The caller gets the others out of the cache before its next run.
            if is_free_run && self.memory.host.is_jammed() {
                return Ok(RunExit::Stepped { instructions: 0 });
            }
            let (mode, exit, instructions) =
                self.enter(objects, registers, (Mode::Normal, last), *how)?;
            last = Some(exit);
            tracing::trace!(?exit, rip = %UserAddr(registers.rip), "left the cache");
            if self.may_go_direct && !matches!(exit, CacheExit::UnderWay) {
                self.memory.settle_balance(self.ticks_retired(*budget)?, exit);
            }
            if let Some(stop) = self.relay_stop(objects, registers, exit)? {
                return Ok(RunExit::Relay(stop));
            }
            match (mode, exit) {
                (_, CacheExit::UnderWay) => return Ok(RunExit::UnderWay),
                (Mode::Body, _) => {
                    let assertions = assertions.as_deref_mut().ok_or(VmmError::Corrupted(start))?;
                    let ticks = self.ticks_retired(*budget)?;
                    match assertion::finish(self, objects, assertions, registers, exit, ticks)? {
                        Ending::Failed(failure) => return Ok(RunExit::Failure(failure)),
                        Ending::CheckDone if assertions.reads.is_none() => {
                            (*how, last) = (how.single(assertions.checks.next), None);
                            continue;
                        }
                        Ending::CheckDone => {}
                        Ending::SiteDone => registers.rip = registers.rip.wrapping_add(SITE_LEN),
                    }
                    // It may have been slow, and whoever waits may want to interrupt.
                    return Ok(RunExit::Stepped { instructions });
                }
                (_, CacheExit::Exit(ExitKind::TicksSpent)) if self.may_go_direct => {}
                // The log of a trace is full.
                (_, CacheExit::Exception { phase: Phase::Undo, .. }) => {
                    self.memory.trace.is_full = true;
                    return Ok(RunExit::Stepped { instructions: 0 });
                }
                (_, CacheExit::Exit(ExitKind::Spinning)) => {
                    return Ok(RunExit::Stepped { instructions: 0 });
                }
                (_, CacheExit::Exit(ExitKind::TicksSpent)) => return Ok(RunExit::TicksSpent),
                (_, CacheExit::Exit(ExitKind::Breakpoint)) => {
                    // Its condition may have lacked a window.
                    self.supply_call(objects)?;
                    return Ok(RunExit::Breakpoint);
                }
                (
                    _,
                    CacheExit::Exit(ExitKind::Watch)
                    | CacheExit::Exception { phase: Phase::Scan, .. },
                ) => return Ok(RunExit::Watch),
                (_, CacheExit::Exit(ExitKind::Syscall { len })) => {
                    if let CacheEntry::Onward { past_breakpoint } = how
                        && *supplies_left != 0
                        && self.supply_call(objects)?
                    {
                        (*past_breakpoint, *supplies_left) = (true, *supplies_left - 1);
                        continue;
                    }
                    return Ok(RunExit::Syscall { next: registers.rip + u64::from(len) });
                }
                (_, CacheExit::Exit(ExitKind::Emulate)) => {
                    // The runtime may manage the next one.
                    self.supply_call(objects)?;
                    match self.emulate(objects, registers, &mut |_, _, _| Ok(()))? {
                        Outcome::External(external) => return Ok(RunExit::External(external)),
                        Outcome::Raise(raise) => return Ok(RunExit::Fault(self.raised(raise))),
                        // `popf` may have set the trap flag.
                        Outcome::Done if registers.rflags & flags::TRAP != 0 => {
                            return Ok(RunExit::Stepped { instructions });
                        }
                        Outcome::Done => {}
                    }
                }
                // Had it come round to here again, a breakpoint here would have stopped it first.
                _ if exit.is_stale() && registers.rip == start => continue,
                _ => {
                    if let Some(fault) =
                        self.fault(objects, registers, exit, &mut |_, _, _| Ok(()))?
                    {
                        self.memory.keep_faulting_records();
                        return Ok(RunExit::Fault(fault));
                    }
                }
            }
            match how {
                CacheEntry::Once(_) => return Ok(RunExit::Stepped { instructions }),
                CacheEntry::Onward { .. } if self.is_due_to_end(exit) => {
                    return Ok(RunExit::TicksSpent);
                }
                CacheEntry::Onward { past_breakpoint } => *past_breakpoint = false,
            }
        }
    }
}
