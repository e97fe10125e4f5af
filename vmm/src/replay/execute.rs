//! Bringing the next event's thread to the event's moment, and applying the event.
//!
//! A caller takes a [`Turn`], and in it either runs the thread a little or, once that has arrived,
//! applies the event. [`Replay::resume`] is the simplest such caller.

use std::rc::Rc;
use std::time::Instant;

use hindsight_abi::fast_path::CallMode;
use hindsight_replay_log::{
    AddrRange, Cause, Event, Moment, Pid, SpaceId, ThreadId, Ticks, UserAddr,
};
use hindsight_translator::{Access, Probe, Registers};

use super::error::describe;
use super::limit::{Goal, RunLimit, Stepping};
use super::position::Stage;
use super::ring::{CallSpan, PassedCalls};
use super::{Replay, ReplayError};
use crate::assertion::{CheckProgress, Failure};
use crate::error::VmmError;
use crate::event::cause_of;
use crate::fingerprint::event_check;
use crate::machine::ThreadInfo;
use crate::space::{RunExit, RunMode};

/// The next event's thread, as it stands now.
#[derive(Clone, Copy)]
pub struct Turn {
    pub thread: ThreadId,
    pub space: SpaceId,
    pub pid: Pid,
    pub moment: Moment,
    pub(super) goal: Goal,
}

impl Turn {
    /// That of the next event.
    pub fn cause(&self) -> Cause {
        self.goal.cause
    }
}

/// The addresses at which a run stops for a store, to report it.
#[derive(Default)]
pub struct Watched {
    /// In order of their starts.
    pub ranges: Vec<AddrRange>,
    /// It stops for a load too.
    pub loads: bool,
}

pub struct MemoryAccess {
    pub address: u64,
    pub len: u64,
    pub access: Access,
}

/// What one [`Replay::run`] did.
pub struct RunResult {
    /// False if the thread ran freely for a number of ticks, and not by instructions.
    pub was_stepped: bool,
    /// Whether it was asked for instructions, and executed them all.
    pub completed_step: bool,
    /// The thread is rewound to the site. The next run goes on after it.
    pub failure: Option<Failure>,
    /// If it ran one instruction that may have touched watched memory: all that this accessed.
    pub accesses: Vec<MemoryAccess>,
    /// There are none unless [`RunLimit::passes_calls`] is set.
    pub calls: PassedCalls,
}

/// A run that has begun.
pub(super) struct Flight {
    pub turn: Turn,
    pub mode: RunMode,
    span: Option<CallSpan>,
    before: Registers,
    start: Instant,
}

impl Flight {
    /// One that passes no calls.
    pub fn plain(turn: Turn, mode: RunMode, before: Registers) -> Self {
        Self { turn, mode, span: None, before, start: Instant::now() }
    }

    pub fn calls(&self) -> CallMode {
        if self.span.is_some() { CallMode::Replay } else { CallMode::Exit }
    }
}

/// Why [`Replay::resume`] has returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Failure(Failure),
    Interrupted,
    /// Nothing is left, and the digest has been checked.
    End,
}

impl Replay {
    /// Runs to the next failed assertion, or to the end. `interrupted` is asked every few
    /// milliseconds and at many events, so keep it cheap.
    pub fn resume(
        &mut self,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Outcome, ReplayError> {
        let limit = RunLimit {
            until: Moment::END,
            work: u64::MAX,
            stepping: Stepping::AsNeeded,
            evaluates: true,
            prints: true,
            passes_calls: true,
        };
        while let Some(turn) = self.next_turn()? {
            if interrupted() {
                return Ok(Outcome::Interrupted);
            }
            if self.check_arrival(&turn)? {
                self.apply_next(true)?;
            } else if let Some(failure) = self.run(&turn, &limit, &Watched::default())?.failure {
                return Ok(Outcome::Failure(failure));
            }
        }
        self.finish().map(|()| Outcome::End)
    }

    /// Makes the next event's thread the current one. `None` at the end of the log.
    pub fn next_turn(&mut self) -> Result<Option<Turn>, ReplayError> {
        if let Some(divergence) = &self.diverged {
            return Err(ReplayError::Diverged(divergence.clone()));
        }
        self.cursor.next(&self.recording)?;
        let Some(goal) = self.goal() else { return Ok(None) };
        self.has_met_uncounted |= goal.ticks.exact().is_none();
        let thread = self.machine.thread(goal.thread).map_err(|error| self.failed(error))?;
        let (ThreadInfo { space, pid, .. }, rip) = (&thread.info, UserAddr(thread.registers.rip));
        let moment = Moment { event: self.position.event, ticks: Ticks(self.position.ticks), rip };
        self.position.current = goal.thread;
        Ok(Some(Turn { thread: goal.thread, space: *space, pid: *pid, moment, goal }))
    }

    /// Says whether the thread is at the event's moment. Call before each run, as nothing stops a
    /// thread for a signal or a preemption.
    pub fn check_arrival(
        &mut self,
        &Turn { moment, goal, .. }: &Turn,
    ) -> Result<bool, ReplayError> {
        if self.position.stage == Stage::Running
            && !goal.is_synchronous()
            && moment.rip.0 == goal.rip
        {
            let is_there = match goal.ticks.exact() {
                Some(ticks) => moment.ticks == ticks,
                None => self.is_at_anchor(goal).map_err(|error| self.failed(error))?,
            };
            if is_there {
                self.arrive(goal).map_err(|error| self.latch(error))?;
            }
        }
        Ok(self.has_arrived())
    }

    fn is_at_anchor(&mut self, goal: Goal) -> Result<bool, VmmError> {
        let Some(event) = self.cursor.peek().filter(|_| self.may_be_at_anchor(goal)) else {
            return Ok(false);
        };
        let (space, objects, registers) = self.machine.ready(goal.thread)?;
        space.memory.look_for(objects, Some(event))?;
        let is_there = space.is_at(objects, registers, event)?;
        self.anchors.extend(is_there.then_some((self.position.event, self.position.ticks)));
        Ok(is_there)
    }

    /// Runs a thread that has not arrived, for a few milliseconds at most. If it passes calls, the turn
    /// is over.
    pub fn run(
        &mut self,
        turn: &Turn,
        limit: &RunLimit,
        watched: &Watched,
    ) -> Result<RunResult, ReplayError> {
        let flight = self.prepare_run(turn, limit, watched).map_err(|error| self.failed(error))?;
        let (evaluates, thread) = (limit.evaluates && self.options.assertions, turn.thread);
        let ran =
            self.with_context(thread, limit.prints, flight.span.as_ref(), |machine, context| {
                context.counts = evaluates;
                let (ticks, exit) =
                    machine.run_with(thread, flight.mode, Some(context), flight.calls())?;
                Ok((ticks, exit, context.checks))
            });
        let (ticks, exit, checks) = ran.map_err(|error| self.failed(error))?;
        self.finish_run(flight, ticks, exit, checks)
    }

    pub(super) fn finish_run(
        &mut self,
        Flight { turn, mode, span, before, start }: Flight,
        ticks: u64,
        exit: RunExit,
        checks: CheckProgress,
    ) -> Result<RunResult, ReplayError> {
        self.stride.adapt(ticks, start.elapsed());
        let calls = match span {
            Some(span) => {
                self.pass_calls(&turn, span, ticks).map_err(|error| self.failed(error))?
            }
            None => {
                self.position.ticks = self.position.ticks.saturating_add(ticks);
                PassedCalls::default()
            }
        };
        let stays = matches!(exit, RunExit::Failure(_)) || self.moment() == turn.moment;
        self.position.checks = if stays { checks } else { CheckProgress::default() };
        let accesses = match (mode, &exit) {
            (_, RunExit::TicksSpent | RunExit::Failure(_)) => Vec::new(),
            (RunMode::Unwatched { .. }, _) => {
                self.accesses_made(turn.thread, &before).map_err(|error| self.failed(error))?
            }
            _ => Vec::new(),
        };
        let goal = self.goal().unwrap_or(turn.goal);
        self.position.at_tick = matches!(exit, RunExit::TicksSpent);
        self.position.at_watch = matches!(exit, RunExit::Watch);
        self.position.stage = Stage::Running;
        self.check_progress(goal, &exit).map_err(|error| self.latch(error))?;
        let completed_step = matches!(exit, RunExit::Stepped { .. });
        let mut failure = None;
        if let RunExit::Failure(failed) = exit {
            (self.position.stage, failure) = (Stage::AtFailure, Some(failed));
        }
        Ok(RunResult {
            was_stepped: !matches!(mode, RunMode::Ticks(_)),
            completed_step,
            failure,
            accesses,
            calls,
        })
    }

    pub(super) fn prepare_run(
        &mut self,
        turn: &Turn,
        limit: &RunLimit,
        watched: &Watched,
    ) -> Result<Flight, VmmError> {
        let (thread, mode) = (turn.thread, self.run_mode(turn.goal, limit));
        let probe = match watched {
            Watched { ranges, .. } if ranges.is_empty() => Probe::None,
            Watched { loads: false, .. } => Probe::Stores,
            Watched { loads: true, .. } => Probe::Accesses,
        };
        let (space, objects, _) = self.machine.ready(thread)?;
        space.memory.watch(probe, &watched.ranges);
        space.memory.look_for(objects, self.cursor.peek().filter(|_| turn.goal.is_anchor()))?;
        let conditions = self.conditions.of(turn.space);
        if !conditions.is_empty() {
            space.set_conditions(conditions)?;
        }
        let runs_freely = matches!(mode, RunMode::Ticks(_)) && watched.ranges.is_empty();
        let span =
            (limit.passes_calls && runs_freely).then(|| self.call_span(turn, limit)).flatten();
        span.iter().try_for_each(|span| self.offer_calls(turn, span))?;
        let mode = span.as_ref().map_or(mode, |span| RunMode::Ticks(span.budget));
        Ok(Flight {
            turn: *turn,
            mode,
            span,
            before: self.registers(thread)?,
            start: Instant::now(),
        })
    }

    /// Those of the one instruction that the thread has run since it had the registers `before`.
    fn accesses_made(
        &mut self,
        thread: ThreadId,
        before: &Registers,
    ) -> Result<Vec<MemoryAccess>, VmmError> {
        let (space, objects, after) = self.machine.ready(thread)?;
        let accesses = space.accesses_made(objects, before, after)?.into_iter();
        let accesses =
            accesses.map(|it| MemoryAccess { address: it.address, len: it.len, access: it.access });
        Ok(accesses.collect())
    }

    fn check_progress(&mut self, goal: Goal, exit: &RunExit) -> Result<(), ReplayError> {
        let registers = self.registers(goal.thread).map_err(|error| self.failed(error))?;
        let (here, is_counted) =
            ((self.position.ticks, registers.rip), goal.ticks.exact().is_some());
        let there = (goal.ticks.most().0, goal.rip);
        let is_there = here == there || !is_counted && here < there && here.1 == there.1;
        // Only a run that may pass calls has the ticks to go so far, so what it met there does not count.
        let is_astray = here.0 > there.0.saturating_add(1);
        let actual = match cause_of(exit, &registers).filter(|_| !is_astray) {
            Some(cause) if cause == goal.cause && is_there => return self.arrive(goal),
            Some(cause) => format!("thread {} met {}", goal.thread, describe(cause)),
            // Between ticks rip only rises.
            None if here > there && (goal.is_synchronous() || !is_counted) => {
                return Err(self.missed(goal));
            }
            None if here > there
                || self.position.at_tick
                    && here.0 == there.0
                    && !goal.is_synchronous()
                    && is_counted
                    && here != there =>
            {
                format!("thread {} did not get there", goal.thread)
            }
            None => return Ok(()),
        };
        Err(self.divergence(self.expectation(goal), actual))
    }

    /// How far past its event a thread gets depends on the run, so the divergence is at the event's moment.
    fn missed(&self, goal: Goal) -> ReplayError {
        let actual = format!("thread {} did not get there", goal.thread);
        let mut error = self.divergence(self.expectation(goal), actual);
        if let ReplayError::Diverged(divergence) = &mut error {
            divergence.at = self.moment_of(goal);
        }
        error
    }

    fn arrive(&mut self, goal: Goal) -> Result<(), ReplayError> {
        let registers = self.registers(goal.thread).map_err(ReplayError::Machine)?;
        if event_check(goal.cause, goal.ticks, &registers) != goal.check {
            let actual = format!("thread {} has other values in its registers", goal.thread);
            return Err(self.divergence(self.expectation(goal), actual));
        }
        self.position.stage = Stage::Arrived;
        Ok(())
    }

    fn moment_of(&self, goal: Goal) -> Moment {
        let ticks = goal.ticks.exact().unwrap_or(Moment::AT_STOP);
        Moment { ticks, rip: UserAddr(goal.rip), ..self.moment() }
    }

    fn expectation(&self, goal: Goal) -> String {
        format!("{} at {}", describe(goal.cause), self.moment_of(goal))
    }

    /// Applies the next event, once its thread has arrived, and gives it.
    pub fn apply_next(&mut self, prints: bool) -> Result<Option<Rc<Event>>, ReplayError> {
        let Some(event) = self.cursor.peek().cloned() else { return Ok(None) };
        let number = self.position.event + 1;
        if event.cause == Cause::Start {
            let reason = "it is a second start".to_owned();
            return Err(ReplayError::Invalid { event: number, reason });
        }
        self.apply_event(number, &event, prints).map_err(|error| self.latch(error))?;
        Ok(Some(event))
    }

    /// At the end of the log, checks the trailer's digest and takes its exit status.
    pub fn finish(&mut self) -> Result<(), ReplayError> {
        let Some(trailer) = self.cursor.trailer() else { return Ok(()) };
        if trailer.digest != self.digest() {
            let expected = format!("the digest {}", trailer.digest);
            let error = self.divergence(expected, format!("it is {}", self.digest()));
            return Err(self.latch(error));
        }
        self.exit_status = trailer.ending.status();
        Ok(())
    }

    /// Keeps a divergence, so that every later turn gives it too.
    pub(super) fn latch(&mut self, error: ReplayError) -> ReplayError {
        if let ReplayError::Diverged(divergence) = &error {
            self.diverged = Some(divergence.clone());
        }
        error
    }

    /// An error on the way to the next event.
    pub(super) fn failed(&self, error: impl Into<VmmError>) -> ReplayError {
        ReplayError::at(self.position.event + 1, error)
    }
}
