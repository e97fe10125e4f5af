//! Runs one thread until something happens that is more than the translator's own business.

use std::time::Duration;

use hindsight_abi::control::COUNTS_PER_NANOSECOND;
use hindsight_abi::layout::{CONTROL_PAGE, COUNTERS, TICK_COUNTERS};
use hindsight_replay_log::UserAddr;
use hindsight_translator::{ExitKind, External, Mode, Outcome, Registers, SITE_LEN, Step, flags};

use super::{Fault, Left, Space, Way};
use crate::assertion::{self, Assertions, CheckProgress, Ending, Failure};
use crate::error::VmmError;
use crate::objects::Objects;

/// A run with a time limit looks at the clock after about this many ticks.
const TIMED_SHARE: u64 = 1 << 14;

/// How far to run. A breakpoint at the start is passed.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub enum Pace {
    /// Until that many ticks have retired and the next instruction would tick.
    Ticks(u64),
    /// The same, but it may also end anywhere once about this much time has passed.
    TicksWithin(u64, Duration),
    /// At most that many instructions, ending with the first branch.
    Step { instructions: u32, before: Option<u64>, may_tick: bool },
    /// One instruction, whose accesses are not reported.
    Unwatched { may_tick: bool },
    /// Past the site at `rip`, whose assertion has been evaluated.
    OverSite,
}

/// Why a run ended. The registers are those before the instruction at `rip`.
#[derive(Clone, Debug)]
pub enum Halt {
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
}

/// What a run needs from the rest of the machine.
pub struct Surroundings<'a, 'b> {
    pub objects: &'a Objects,
    pub assertions: Option<&'a mut Assertions<'b>>,
}

impl Space {
    /// Also gives the ticks that retired.
    pub fn run(
        &mut self,
        around: Surroundings<'_, '_>,
        registers: &mut Registers,
        pace: Pace,
    ) -> Result<(u64, Halt), VmmError> {
        let traps = registers.rflags & flags::TRAP != 0;
        let one = Step::ONE;
        let (budget, way) = match pace {
            Pace::Ticks(ticks) | Pace::TicksWithin(ticks, _) => {
                (ticks, Way::Onward { past_breakpoint: true })
            }
            Pace::Step { instructions, before, may_tick } => {
                (may_tick.into(), Way::Once(Step { instructions, before, ..one }))
            }
            Pace::Unwatched { may_tick } => {
                (may_tick.into(), Way::Once(Step { instrumented: false, ..one }))
            }
            Pace::OverSite => (0, Way::Once(one)),
        };
        let checks =
            around.assertions.as_ref().map(|assertions| assertions.checks).unwrap_or_default();
        let is_single = traps || checks != CheckProgress::default();
        let way = if is_single { way.single(checks.next) } else { way };
        self.grant_ticks(
            budget,
            if let Pace::TicksWithin(_, time) = pace { Some(time) } else { None },
        );
        match &around.assertions {
            Some(assertions) => assertions.prepare(self),
            None => {
                let run = &self.memory.shared().settings().run;
                run.evaluates_sites.set(0);
                run.evaluates_checks.set(0);
            }
        }
        let halt = if matches!(pace, Pace::OverSite) {
            registers.rip = registers.rip.wrapping_add(SITE_LEN);
            Halt::Stepped { instructions: 1 }
        } else {
            self.run_within(around, registers, way, budget)?
        };
        let halt = match halt {
            Halt::Stepped { .. } if traps => {
                Halt::Fault(Fault::Debug { next: UserAddr(registers.rip) })
            }
            halt => halt,
        };
        Ok((self.ticks_retired(budget)?, halt))
    }

    /// Gives the run its ticks. Half of them go to the counters, so that a short run needs no refill.
    fn grant_ticks(&self, budget: u64, time: Option<Duration>) {
        let (shared, counters) = (self.memory.shared(), u64::from(COUNTERS));
        let most_share = if time.is_some() { TIMED_SHARE } else { 1 << 30 };
        let nanos = time
            .map_or(0, |time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).clamp(1, 1 << 40));
        let (run, control) = (&shared.settings().run, shared.control());
        run.most_share.set(most_share);
        run.time_limit.set(nanos * u64::from(COUNTS_PER_NANOSECOND));
        run.budget.set(budget);
        control.deadline.set(0);
        control.is_late.set(0);
        let share = (budget / (2 * counters)).min(most_share);
        let filled = u32::try_from(share + 1).expect("a share fits a counter");
        shared.view(TICK_COUNTERS).iter().for_each(|counter| counter.set(filled));
        control.slots.ticks.set(budget - counters * share);
    }

    fn ticks_retired(&self, budget: u64) -> Result<u64, VmmError> {
        let shared = self.memory.shared();
        let held: u64 = shared.view(TICK_COUNTERS).iter().map(|it| u64::from(it.get())).sum();
        let left = shared.slots().ticks.get().wrapping_add(held).wrapping_sub(COUNTERS.into());
        budget.checked_sub(left).ok_or(VmmError::WildStore(CONTROL_PAGE))
    }

    fn run_within(
        &mut self,
        Surroundings { objects, mut assertions }: Surroundings<'_, '_>,
        registers: &mut Registers,
        mut way: Way,
        budget: u64,
    ) -> Result<Halt, VmmError> {
        let mut last = None;
        loop {
            let start = registers.rip;
            let (mode, left, instructions) =
                self.enter(objects, registers, (Mode::Normal, last), way)?;
            last = Some(left);
            match (mode, left) {
                (Mode::Body, _) => {
                    let assertions = assertions.as_deref_mut().ok_or(VmmError::Corrupted(start))?;
                    let ticks = self.ticks_retired(budget)?;
                    match assertion::finish(self, objects, assertions, registers, left, ticks)? {
                        Ending::Failed(failure) => return Ok(Halt::Failure(failure)),
                        Ending::CheckDone if assertions.reads.is_none() => {
                            (way, last) = (way.single(assertions.checks.next), None);
                            continue;
                        }
                        Ending::CheckDone => {}
                        Ending::SiteDone => registers.rip = registers.rip.wrapping_add(SITE_LEN),
                    }
                    // It may have been slow, and whoever waits may want to interrupt.
                    return Ok(Halt::Stepped { instructions });
                }
                (_, Left::Exit(ExitKind::TicksSpent)) => return Ok(Halt::TicksSpent),
                (_, Left::Exit(ExitKind::Breakpoint)) => return Ok(Halt::Breakpoint),
                (_, Left::Exit(ExitKind::Watch)) => return Ok(Halt::Watch),
                (_, Left::Exit(ExitKind::Syscall { len })) => {
                    return Ok(Halt::Syscall { next: registers.rip + u64::from(len) });
                }
                (_, Left::Exit(ExitKind::Emulate)) => {
                    match self.emulate(objects, registers, &mut |_, _, _| Ok(()))? {
                        Outcome::External(external) => return Ok(Halt::External(external)),
                        Outcome::Raise(raise) => return Ok(Halt::Fault(self.raised(raise))),
                        // `popf` may have set the trap flag.
                        Outcome::Done if registers.rflags & flags::TRAP != 0 => {
                            return Ok(Halt::Stepped { instructions });
                        }
                        Outcome::Done => {}
                    }
                }
                // Had it come round to here again, a breakpoint here would have stopped it first.
                _ if left.is_stale() && registers.rip == start => continue,
                _ => {
                    if let Some(fault) =
                        self.fault(objects, registers, left, &mut |_, _, _| Ok(()))?
                    {
                        return Ok(Halt::Fault(fault));
                    }
                }
            }
            match &mut way {
                Way::Once(_) => return Ok(Halt::Stepped { instructions }),
                Way::Onward { .. } if self.memory.shared().control().is_late.is_set() => {
                    return Ok(Halt::TicksSpent);
                }
                Way::Onward { past_breakpoint } => *past_breakpoint = false,
            }
        }
    }
}
