//! How far the next event's thread may run at a time.

use hindsight_replay_log::{Cause, Event, Moment, ThreadId, TickCount, Ticks};

use super::Replay;
use super::position::Stage;
use crate::space::{RunMode, is_near};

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
    pub ticks: TickCount,
    pub rip: u64,
    pub cause: Cause,
    pub check: u32,
}

impl Goal {
    pub fn of(&Event { thread, ticks, rip, cause, check, .. }: &Event) -> Self {
        Self { thread, ticks, rip: rip.0, cause, check }
    }

    /// Whether the thread stops there by itself.
    pub fn is_synchronous(self) -> bool {
        matches!(self.cause, Cause::Syscall { .. } | Cause::Instruction(_) | Cause::Fault(_))
    }

    /// Whether only the thread's whole state tells that it is there.
    pub fn is_anchor(self) -> bool {
        self.ticks.exact().is_none() && !self.is_synchronous()
    }
}

impl Replay {
    /// That of the next event. An anchor that has been found before is known by its ticks.
    pub(super) fn goal(&self) -> Option<Goal> {
        let goal = Goal::of(self.cursor.peek()?);
        let found = self.anchors.get(&self.position.event).filter(|_| goal.is_anchor());
        Some(
            found.map_or(goal, |&ticks| Goal { ticks: TickCount::new(Ticks(ticks), true), ..goal }),
        )
    }

    /// Whether the thread has the general registers of the next event's anchor.
    pub(super) fn may_be_at_anchor(&self, goal: Goal) -> bool {
        let anchor = self.next_event().and_then(Event::anchor).filter(|_| goal.is_anchor());
        anchor.zip(self.registers(goal.thread).ok()).is_some_and(|it| is_near(it.0, &it.1))
    }

    /// The longest run that can pass neither the goal nor the limit.
    pub(super) fn run_mode(&self, goal: Goal, limit: &RunLimit) -> RunMode {
        let position = &self.position;
        let to_goal = goal.ticks.most().0.saturating_sub(position.ticks);
        let stops_by_itself = goal.is_synchronous() || goal.is_anchor();
        // A branch is charged before it runs, so one that faults needs a tick to spare.
        let left = to_goal.saturating_add(stops_by_itself.into());
        let step = |instructions| RunMode::Step {
            instructions,
            before: (left == 0 || goal.is_anchor()).then_some(goal.rip),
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
        match to_until.or((!stops_by_itself).then_some(to_goal)) {
            _ if position.stage == Stage::AtFailure && !position.checks.is_reported => {
                RunMode::OverSite
            }
            _ if position.at_watch => RunMode::Unwatched { may_tick: left > 0 },
            _ if limit.stepping == Stepping::Always => step(1),
            // A free run would stop here again.
            _ if self.may_be_at_anchor(goal) => step(1),
            None => run(left),
            Some(ticks) if ticks > stepped || ticks == stepped && !position.at_tick => {
                run(ticks - stepped)
            }
            Some(_) if shows_end || to_until.is_some() => step(1),
            Some(_) => step(u32::MAX),
        }
    }
}
