//! Runs that append to the trace, for a tool.

use std::rc::Rc;

use hindsight_abi::fast_path::CallMode;
use hindsight_abi::trace::CAPACITY;
use hindsight_replay_log::{Recording, SpaceId};

use super::execute::Flight;
use super::{Replay, ReplayError, ReplayOptions, RunLimit, Turn};
use crate::assertion::CheckProgress;
use crate::console::{Console, Silence};
use crate::error::VmmError;
use crate::machine::MachinePool;
use crate::regions::Region;
use crate::space::{RunExit, RunMode, Runs, TracePlan};

impl Replay {
    /// One that evaluates and prints nothing, and whose traced runs follow `plan`. A pool serves only one plan.
    pub fn open_for_tool(
        pool: &MachinePool,
        recording: &Recording,
        options: ReplayOptions,
        plan: Rc<dyn TracePlan>,
    ) -> Result<Self, ReplayError> {
        let options = ReplayOptions { assertions: false, checks: None, ..options };
        let (replay, _) = Self::open(pool, recording, options, Box::new(Silence))?;
        replay.machine.set_trace_plan(plan);
        Ok(replay)
    }

    /// For one that is to print after all.
    pub fn set_console(&mut self, console: Box<dyn Console>) {
        self.console = console;
        self.set_clock(self.position.clock);
    }

    /// Whether a replay with assertions might have evaluated one by now.
    pub fn has_skipped_sites(&self) -> bool {
        self.machine.has_skipped_sites()
    }

    /// Whether a run from here appends the same records as one does from the same moment of another replay.
    pub fn is_between_records(&self) -> bool {
        !self.position.at_watch && !self.has_arrived()
    }

    /// As [`Self::run`], but it passes no calls, and replaces `records` with at most `room` new ones. Says whether it
    /// stands before an instruction whose records would not fit.
    ///
    /// `meanwhile` gets the old records, if it can while the thread runs. It may look at the replay's tables, but not at
    /// registers or memory.
    pub fn run_traced(
        &mut self,
        turn: &Turn,
        limit: &RunLimit,
        room: u64,
        records: &mut Vec<[u64; 2]>,
        meanwhile: &mut dyn FnMut(&Self, &[[u64; 2]]),
    ) -> Result<bool, ReplayError> {
        let (mode, room) = (self.run_mode(turn.goal, limit), room.min(CAPACITY));
        let mut run = || {
            let (space, objects, registers) = self.machine.ready(turn.thread)?;
            let irregular = match mode {
                RunMode::Unwatched { .. } => Some(space.irregular_records(objects, registers)?),
                _ => None,
            };
            if irregular.as_ref().is_some_and(|group| group.len() as u64 > room) {
                meanwhile(self, records);
                records.clear();
                return Ok(None);
            }
            space.memory.begin_trace(room);
            space.memory.look_for(objects, self.cursor.peek().filter(|_| turn.goal.is_anchor()))?;
            let flight = Flight::plain(*turn, mode, *registers);
            let (mut ticks, mut exit) = self.machine.start(turn.thread, mode, CallMode::Exit)?;
            meanwhile(self, records);
            while matches!(exit, RunExit::UnderWay) {
                (ticks, exit) = self.machine.resume(turn.thread)?;
            }
            let is_full = self.machine.memory(turn.space)?.end_trace(records)?;
            records.extend(irregular.into_iter().flatten().map(|record| record.0));
            Ok::<_, VmmError>(Some((flight, ticks, exit, is_full)))
        };
        let Some((flight, ticks, exit, is_full)) = run().map_err(|error| self.failed(error))?
        else {
            return Ok(true);
        };
        self.finish_run(flight, ticks, exit, CheckProgress::default()).map(|_| is_full)
    }

    /// Each of a space's regions, with the runs of its private pages that may no longer be as they were mapped.
    pub fn written_runs(&self, space: SpaceId) -> Result<Vec<(Region, Runs)>, VmmError> {
        self.machine.memory(space)?.written_runs()
    }

    /// Reads memory whatever its protection.
    pub fn read_protected(&self, space: SpaceId, at: u64, buf: &mut [u8]) -> Result<(), VmmError> {
        self.machine.memory(space)?.read_protected(at, buf)
    }
}
