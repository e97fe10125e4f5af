//! How far the next event's thread may run at a time.

use hindsight_replay_log::{Cause, Event, Moment, ThreadId};

use super::Replay;
use super::position::Stage;
use crate::space::RunMode;

/// How many ticks before `until` [`Stepping::NearEnd`] starts to step.
const STEPPED_TICKS: u64 = 16;

/// What one [`Replay::run`] may do. It may stop sooner.
#[derive(Clone, Copy, Debug)]
pub struct RunLimit {
    /// It does not pass the first moment that is not before this one.
    pub until: Moment,
    /// Nor this much [work](Replay::work), unless it is stepping.
    pub work: u64,
    pub stepping: Stepping,
    /// Whether assertions are evaluated, if the replay has them.
    pub evaluates: bool,
    /// Whether what they print reaches the console.
    pub prints: bool,
    /// Whether it may pass system calls that only return a value and fill memory, which is far quicker
    /// than stopping for each. It passes no other event, and none while it steps or watches memory.
    pub passes_calls: bool,
}

/// When a run is a single instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepping {
    /// Only where the limit or the event cannot be reached otherwise.
    AsNeeded,
    /// Also for the last instructions before the limit, so that the caller sees each of them.
    NearEnd,
    Always,
}

/// The parts of the next event that say where to go.
#[derive(Clone, Copy)]
pub struct Goal {
    pub thread: ThreadId,
    pub ticks: u64,
    pub rip: u64,
    pub cause: Cause,
    pub check: u32,
}

impl Goal {
    pub fn of(&Event { thread, ticks, rip, cause, check, .. }: &Event) -> Self {
        Self { thread, ticks: ticks.0, rip: rip.0, cause, check }
    }

    /// Whether the thread stops there by itself.
    pub fn is_synchronous(self) -> bool {
        matches!(self.cause, Cause::Syscall { .. } | Cause::Instruction(_) | Cause::Fault(_))
    }
}

impl Replay {
    /// The longest run that can pass neither the goal nor the limit.
    pub(super) fn run_mode(&self, goal: Goal, limit: &RunLimit) -> RunMode {
        let position = &self.position;
        let to_goal = goal.ticks.saturating_sub(position.ticks);
        // A branch is charged before it runs, so one that faults needs a tick to spare.
        let left = to_goal.saturating_add(goal.is_synchronous().into());
        let step = |instructions| RunMode::Step {
            instructions,
            before: (left == 0).then_some(goal.rip),
            may_tick: left > 0,
        };
        let run = |ticks: u64| {
            RunMode::Ticks(
                ticks.min(self.stride.ticks()).min(limit.work.saturating_sub(position.work())),
            )
        };
        let to_until = (limit.until.event == position.event)
            .then(|| limit.until.ticks.0.saturating_sub(position.ticks))
            .filter(|&ticks| ticks <= to_goal);
        let shows_end = limit.stepping == Stepping::NearEnd;
        // The last tick is stepped, as the place to stop may lie anywhere between it and the next.
        let stepped = if shows_end && to_until.is_some() { STEPPED_TICKS } else { 1 };
        match to_until.or((!goal.is_synchronous()).then_some(to_goal)) {
            _ if position.stage == Stage::AtFailure && !position.checks.is_reported => {
                RunMode::OverSite
            }
            _ if position.at_watch => RunMode::Unwatched { may_tick: left > 0 },
            _ if limit.stepping == Stepping::Always => step(1),
            None => run(left),
            Some(ticks) if ticks > stepped || ticks == stepped && !position.at_tick => {
                run(ticks - stepped)
            }
            Some(_) if shows_end || to_until.is_some() => step(1),
            Some(_) => step(u32::MAX),
        }
    }
}
