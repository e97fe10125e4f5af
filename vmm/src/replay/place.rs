//! All that a replay knows of where it is, apart from the machine and the log.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::{Cause, DigestChain, Effect, Event, Moment, Pid, SpaceId, ThreadId};
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::{Replay, ReplayError};
use crate::assertion::CheckProgress;
use crate::machine::Snapshot;

/// About how many ticks take as long as one event.
pub const WORK_PER_EVENT: u64 = 1_000;

/// How far the next event has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Running,
    /// Its thread stands at a failed assertion.
    AtFailure,
    /// Its thread is at its moment, as recorded.
    Arrived,
    CauseShown,
    LastMomentShown,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub event: u64,
    /// The space that it is a fork of.
    pub parent: Option<SpaceId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    /// The last event applied, and the ticks since.
    pub event: u64,
    pub ticks: u64,
    pub earlier_work: u64,
    pub stage: Stage,
    /// The next instruction is known to tick.
    pub at_tick: bool,
    /// The next instruction may touch watched memory.
    pub at_watch: bool,
    pub checks: CheckProgress,
    pub current: ThreadId,
    pub clock: u64,
    pub digests: DigestChain,
    /// The last event with a memory digest, which matched.
    pub memory_checked: u64,
    /// The system call of each thread that has not run since it made one.
    pub calls: BTreeMap<ThreadId, u64>,
    /// The first threads of new programs, until they run.
    pub fresh: BTreeSet<ThreadId>,
    /// For each process, the event at which it began or last started a program.
    pub births: BTreeMap<Pid, u64>,
    /// The event that made each thread.
    pub starts: BTreeMap<ThreadId, u64>,
    pub origins: BTreeMap<SpaceId, Origin>,
    pub shown: Shown,
}

/// What the one who drives the replay has been told.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shown {
    /// Where a thread has paused already, so that a breakpoint there is passed.
    pub breakpoint: Option<(ThreadId, u64)>,
    /// The thread whose return from a system call has been reported.
    pub returned: Option<ThreadId>,
    /// A step is over, and pauses when a thread, that one if it still exists, is next about to run.
    pub stepped: Option<ThreadId>,
}

impl Place {
    /// Takes in an event that has been applied. `first_in` gives a space's first thread and its process.
    pub fn pass(&mut self, event: &Event, first_in: impl Fn(SpaceId) -> Option<(ThreadId, Pid)>) {
        if event.cause != Cause::Start {
            self.earlier_work = self.work().saturating_add(WORK_PER_EVENT);
            self.event += 1;
        }
        (self.ticks, self.stage, self.at_tick, self.at_watch) = (0, Stage::Running, false, false);
        self.checks = CheckProgress::default();
        match event.cause {
            Cause::Preempt | Cause::SyscallEnd => {}
            cause => {
                self.moved(event.thread);
                if let Cause::Syscall { number, .. } = cause {
                    self.calls.insert(event.thread, number);
                }
            }
        }
        for effect in &event.effects {
            match *effect {
                Effect::StartProcess { pid, .. } => drop(self.births.insert(pid, self.event)),
                Effect::EndProcess { pid, .. } => drop(self.births.remove(&pid)),
                Effect::CreateSpace { space } => self.began(space, None),
                Effect::ForkSpace { space, parent } => self.began(space, Some(parent)),
                Effect::EndSpace { space, .. } => drop(self.origins.remove(&space)),
                Effect::CreateThread { thread, .. } => drop(self.starts.insert(thread, self.event)),
                Effect::EndThread { thread } => {
                    self.moved(thread);
                    self.starts.remove(&thread);
                }
                Effect::Program { space, .. } => {
                    if let Some((thread, pid)) = first_in(space) {
                        self.births.insert(pid, self.event);
                        self.fresh.extend((self.event > 0).then_some(thread));
                    }
                }
                _ => {}
            }
        }
    }

    fn began(&mut self, space: SpaceId, parent: Option<SpaceId>) {
        self.origins.insert(space, Origin { event: self.event, parent });
    }

    /// The thread is no longer where it was.
    pub fn moved(&mut self, thread: ThreadId) {
        self.calls.remove(&thread);
        self.fresh.remove(&thread);
        self.shown.breakpoint.take_if(|&mut (shown, _)| shown == thread);
        self.shown.returned.take_if(|&mut shown| shown == thread);
    }

    /// Every pause at this moment is made again.
    pub fn forget_pauses(&mut self) {
        (self.shown, self.checks.is_reported) = (Shown::default(), false);
        self.stage = if self.stage < Stage::Arrived { Stage::Running } else { Stage::Arrived };
    }

    /// A measure of the time that replay takes to get here, which is the same on every machine.
    pub fn work(&self) -> u64 {
        self.earlier_work.saturating_add(self.ticks)
    }
}

/// A moment, and the work that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Spot {
    pub moment: Moment,
    pub work: u64,
}

/// A replay as it was once.
pub struct Saved {
    pub spot: Spot,
    pub place: Place,
    pub machine: Snapshot,
    cursor: Cursor,
}

impl Replay {
    pub(crate) fn spot(&self) -> Spot {
        Spot { moment: self.moment(), work: self.place.work() }
    }

    pub(crate) fn save(&mut self) -> Result<Saved, ReplayError> {
        let machine = self.machine.snapshot().map_err(ReplayError::Machine)?;
        Ok(Saved {
            spot: self.spot(),
            place: self.place.clone(),
            machine,
            cursor: self.cursor.clone(),
        })
    }

    pub(crate) fn restore(&mut self, saved: &Saved) -> Result<(), ReplayError> {
        self.machine.restore(&saved.machine).map_err(ReplayError::Machine)?;
        (self.place, self.cursor, self.diverged) =
            (saved.place.clone(), saved.cursor.clone(), None);
        Ok(())
    }

    /// The machine has been made as it was at `place`.
    pub(crate) fn adopt(&mut self, place: Place) -> Result<(), ReplayError> {
        self.cursor = Cursor::at(&self.recording, place.event.saturating_add(1))?;
        (self.place, self.diverged) = (place, None);
        Ok(())
    }
}
