//! Stopping runs, for something outside their groups to read or change those.

use std::time::Instant;

use hindsight_replay_log::{Cause, Effect, ObjectId, Register, ThreadId};

use super::{PATIENCE, Run, Stage};
use crate::error::VmmError;
use crate::event::cause_of;
use crate::recorder::order::Place;
use crate::recorder::{Recorder, SignalChanges, Stop};
use crate::space::{RunExit, RunMode};

impl Recorder {
    pub fn halt_all(&mut self) {
        self.halt_where(|_, _| true);
    }

    /// Ends the runs that are `wanted`, and logs where their threads stand. That comes before the open event, none of
    /// whose effects has concerned them so far. Whoever takes a run up gets its error.
    pub(in crate::recorder) fn halt_where(&mut self, wanted: impl Fn(&Self, &Run) -> bool) {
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
    pub(in crate::recorder) fn has_direct_user(&self, object: ObjectId) -> bool {
        let mut direct = self.runs.iter().filter(|run| run.may_go_direct && run.is_under_way());
        direct.any(|run| self.regions(run.space).is_ok_and(|regions| regions.shows(object)))
    }

    /// Whether a run has an error for whoever takes it up.
    pub(in crate::recorder) fn has_failed_run(&self) -> bool {
        self.runs.iter().any(|run| matches!(run.stage, Stage::Failed(_)))
    }

    /// Gets every run out of the cache, and logs nothing.
    pub(in crate::recorder) fn stop_all_runs(&mut self) {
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
        *self.halts.entry(thread).or_default() += 1;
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
