//! All that a replay knows of where it is, apart from the machine and the log.

use hindsight_replay_log::{DigestChain, Moment, ThreadId};
use serde::{Deserialize, Serialize};

use super::Replay;
use crate::assertion::{CheckProgress, Progress};
use crate::event::WORK_PER_EVENT;

/// How far the next event's thread has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Stage {
    #[default]
    Running,
    /// It stands at a failed assertion.
    AtFailure,
    /// It is at the event's moment, with the recorded registers.
    Arrived,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// The last event applied, and the ticks since.
    pub(super) event: u64,
    pub(super) ticks: u64,
    earlier_work: u64,
    pub(super) stage: Stage,
    /// The next instruction is known to tick.
    pub(super) at_tick: bool,
    /// The next instruction may touch watched memory.
    pub(super) at_watch: bool,
    pub(super) checks: CheckProgress,
    pub(super) current: ThreadId,
    pub(super) clock: u64,
    pub(super) digests: DigestChain,
    /// The last event with a memory digest, which matched.
    pub(super) memory_checked: u64,
}

impl Position {
    /// Moves past events that have been applied, whose ticks it has.
    pub(super) fn pass(&mut self, events: u64) {
        self.earlier_work = self.work().saturating_add(events * WORK_PER_EVENT);
        self.event += events;
        (self.ticks, self.stage, self.at_tick, self.at_watch) = (0, Stage::Running, false, false);
        self.checks = CheckProgress::default();
    }

    /// It must stand just after an event.
    pub(super) fn set_work(&mut self, work: u64) {
        self.earlier_work = work;
    }

    pub(super) fn work(&self) -> u64 {
        self.earlier_work.saturating_add(self.ticks)
    }
}

/// A moment, and the [work](Replay::work) that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    pub moment: Moment,
    pub work: u64,
}

impl Replay {
    pub fn mark(&self) -> Mark {
        Mark { moment: self.moment(), work: self.position.work() }
    }

    pub(super) fn progress(&self) -> Progress {
        let Position { event, ticks, clock, .. } = self.position;
        Progress { event, ticks, clock }
    }

    pub(super) fn set_clock(&mut self, unix_nanos: u64) {
        self.position.clock = unix_nanos;
        self.console.clock(unix_nanos);
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    /// Takes up a position that it had before at this same moment.
    pub fn set_position(&mut self, position: Position) {
        self.console.clock(position.clock);
        (self.position, self.diverged, self.overlap.torn_at) = (position, None, None);
    }

    /// An assertion that has failed at this moment is evaluated again by the next run.
    pub fn forget_failure(&mut self) {
        self.position.checks.is_reported = false;
        if self.position.stage == Stage::AtFailure {
            self.position.stage = Stage::Running;
        }
    }
}
