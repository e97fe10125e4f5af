//! Bringing the next event's thread to its moment, and the pauses on the way.

use std::time::Instant;

use hindsight_replay_log::{Cause, Effect, Moment, Pid, Ticks, UserAddr};

use super::course::{Course, Goal};
use super::error::describe;
use super::lookout::{Hit, Writer, probe_for};
use super::place::Stage;
use super::{Pause, Replay, ReplayError, Resume};
use crate::assertion::CheckProgress;
use crate::error::VmmError;
use crate::fingerprint::register_check;
use crate::machine::ThreadInfo;
use crate::recorder::cause_of;
use crate::space::{Halt, Pace};

impl Replay {
    /// It pauses for the failures of every process, followed or not.
    pub(crate) fn advance(
        &mut self,
        course: &Course,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Pause, ReplayError> {
        if let Some(divergence) = &self.diverged {
            return Err(ReplayError::Diverged(divergence.clone()));
        }
        self.arm(course.observes);
        self.console.clock(self.place.clock);
        let pause = loop {
            if let Some(pause) = self.take_turn(course, interrupted).transpose() {
                break pause;
            }
        };
        match &pause {
            Err(ReplayError::Diverged(divergence)) => self.diverged = Some(divergence.clone()),
            Ok(Pause::Breakpoint | Pause::Stepped) => self.pass_breakpoint(),
            _ => {}
        }
        pause
    }

    /// A breakpoint where the current thread stands does not pause it.
    pub(crate) fn pass_breakpoint(&mut self) {
        self.place.shown.breakpoint = Some((self.place.current, self.moment().rip.0));
    }

    pub(crate) fn follows(&self, pid: Pid) -> bool {
        self.followed.is_none_or(|followed| followed == pid)
    }

    /// Runs a little, or applies one event.
    fn take_turn(
        &mut self,
        course: &Course,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Pause>, ReplayError> {
        let Some(goal) = self.cursor.next(&self.recording)?.map(|event| Goal::of(event)) else {
            return self.end().map(Some);
        };
        let thread = self.machine.thread(goal.thread).map_err(|error| self.failed(error))?;
        let (ThreadInfo { space, pid, .. }, rip) = (&thread.info, thread.registers.rip);
        let (space, pid) = (*space, *pid);
        self.place.current = goal.thread;
        if (Moment { event: self.place.event, ticks: Ticks(self.place.ticks), rip: UserAddr(rip) })
            >= course.until
        {
            return Ok(Some(Pause::Arrived));
        }
        if self.place.stage == Stage::Running {
            if self.place.work() >= course.work || interrupted() {
                return Ok(Some(Pause::Interrupted));
            }
            if !goal.is_synchronous() && (self.place.ticks, rip) == (goal.ticks, goal.rip) {
                self.arrive(goal)?;
            }
        }
        let is_heard = self.follows(pid);
        if self.place.stage >= Stage::Arrived {
            return match self.pause_before_event(goal, is_heard) {
                Some(pause) => Ok(Some(pause)),
                None => self.apply_next(course),
            };
        }
        if is_heard {
            if self.place.fresh.remove(&goal.thread) {
                self.place.shown.stepped = None;
                return Ok(Some(Pause::Exec));
            }
            if let Some(pause) = self.syscall_return(goal) {
                return Ok(Some(pause));
            }
        }
        let is_over =
            |id: &mut _| *id == goal.thread || is_heard && self.machine.thread(*id).is_err();
        if self.place.shown.stepped.take_if(is_over).is_some()
            || course.how == Resume::UntilProcess(pid)
        {
            return Ok(Some(Pause::Stepped));
        }
        if is_heard
            && self.place.stage == Stage::Running
            && self.armed.breakpoints.contains(&(space, rip))
            && self.place.shown.breakpoint != Some((goal.thread, rip))
        {
            return Ok(Some(Pause::Breakpoint));
        }
        self.run(goal, course)
    }

    fn syscall_return(&mut self, goal: Goal) -> Option<Pause> {
        let number = *self.place.calls.get(&goal.thread).filter(|_| self.armed.syscalls)?;
        let is_new = self.place.shown.returned.replace(goal.thread) != Some(goal.thread);
        is_new.then_some(Pause::SyscallReturn(number))
    }

    fn run(&mut self, goal: Goal, course: &Course) -> Result<Option<Pause>, ReplayError> {
        let (pace, from) = (self.pace(goal, course), self.moment());
        let trails = course.trails == Some(goal.thread);
        if trails && matches!(pace, Pace::Ticks(_)) {
            self.trail.clear();
        } else if trails {
            self.extend_trail();
        }
        let (halt, hit) = self.execute(goal, pace, course).map_err(|error| self.failed(error))?;
        if self.moment() != from {
            self.place.moved(goal.thread);
        }
        self.place.at_tick = matches!(halt, Halt::TicksSpent);
        self.place.at_watch = matches!(halt, Halt::Watch);
        self.place.stage = Stage::Running;
        self.check_progress(goal, &halt)?;
        if trails && self.place.stage == Stage::Arrived {
            self.extend_trail();
        }
        Ok(match halt {
            Halt::Failure(failure) => {
                self.place.stage = Stage::AtFailure;
                Some(Pause::Failure(failure))
            }
            Halt::Stepped { .. } if course.how == Resume::Step(goal.thread) => {
                self.place.shown.stepped = Some(goal.thread);
                hit.map(Pause::Watch)
            }
            _ => hit.map(Pause::Watch),
        })
    }

    fn execute(
        &mut self,
        goal: Goal,
        pace: Pace,
        course: &Course,
    ) -> Result<(Halt, Option<Hit>), VmmError> {
        let (from, thread) = (self.moment(), self.machine.thread(goal.thread)?);
        let (before, sights) = (thread.registers, self.sights(thread.info.space));
        let (probe, ranges) = probe_for(&sights);
        self.machine.ready(goal.thread)?.0.memory.watch(probe, &ranges);

        let (evaluates, start) = (course.evaluates && self.options.assertions, Instant::now());
        let ((ticks, halt), checks) =
            self.with_context(goal.thread, course.prints, |machine, context| {
                context.counts = evaluates;
                Ok((machine.run(goal.thread, pace, Some(context))?, context.checks))
            })?;
        self.stride.adapt(ticks, start.elapsed());
        self.place.ticks = self.place.ticks.saturating_add(ticks);
        let stays = matches!(halt, Halt::Failure(_)) || self.moment() == from;
        self.place.checks = if stays { checks } else { CheckProgress::default() };
        if !matches!(pace, Pace::Unwatched { .. })
            || matches!(halt, Halt::TicksSpent | Halt::Failure(_))
        {
            return Ok((halt, None));
        }
        let (space, objects, after) = self.machine.ready(goal.thread)?;
        let accesses = space.accesses_made(objects, &before, after)?;
        let touched = accesses.iter().flat_map(|memory| {
            sights
                .iter()
                .filter_map(|sight| sight.touched(memory.address, memory.len, memory.access))
        });
        Ok((halt, Hit::new(touched, from, goal.thread, Writer::Instruction)))
    }

    /// The trail holds moments that follow each other with nothing between.
    fn extend_trail(&mut self) {
        let spot = self.spot();
        if self.trail.last().is_some_and(|last| last.moment.event != spot.moment.event) {
            self.trail.clear();
        }
        if self.trail.last() != Some(&spot) {
            self.trail.push(spot);
        }
    }

    fn check_progress(&mut self, goal: Goal, halt: &Halt) -> Result<(), ReplayError> {
        let registers = self.registers(goal.thread).map_err(|error| self.failed(error))?;
        let (here, there) = ((self.place.ticks, registers.rip), (goal.ticks, goal.rip));
        let actual = match cause_of(halt, &registers) {
            Some(cause) if (cause, here) == (goal.cause, there) => return self.arrive(goal),
            Some(cause) => format!("thread {} met {}", goal.thread, describe(cause)),
            // Between ticks rip only rises.
            None if here > there
                || self.place.at_tick
                    && here.0 == there.0
                    && !goal.is_synchronous()
                    && here != there =>
            {
                format!("thread {} did not get there", goal.thread)
            }
            None => return Ok(()),
        };
        Err(self.divergence(self.expectation(goal), actual))
    }

    fn arrive(&mut self, goal: Goal) -> Result<(), ReplayError> {
        let registers = self.registers(goal.thread).map_err(ReplayError::Machine)?;
        if register_check(&registers) != goal.check {
            let actual = format!("thread {} has other values in its registers", goal.thread);
            return Err(self.divergence(self.expectation(goal), actual));
        }
        self.place.stage = Stage::Arrived;
        Ok(())
    }

    fn expectation(&self, goal: Goal) -> String {
        let moment = Moment { ticks: Ticks(goal.ticks), rip: UserAddr(goal.rip), ..self.moment() };
        format!("{} at {moment}", describe(goal.cause))
    }

    /// What a debugger should see before the event is applied.
    fn pause_before_event(&mut self, goal: Goal, is_heard: bool) -> Option<Pause> {
        if is_heard && self.place.stage == Stage::Arrived {
            let cause = match goal.cause {
                Cause::Signal(signal) => match self.syscall_return(goal) {
                    None => Some(Pause::Signal(signal)),
                    first => return first,
                },
                Cause::Syscall { number, .. } if self.armed.syscalls => {
                    Some(Pause::SyscallEntry(number))
                }
                _ => None,
            };
            if cause.is_some() {
                self.place.stage = Stage::CauseShown;
                return cause;
            }
        }
        if self.place.stage < Stage::LastMomentShown
            && (self.cursor.is_last() || self.ends_what_is_followed())
        {
            self.place.stage = Stage::LastMomentShown;
            return Some(Pause::LastMoment);
        }
        None
    }

    fn ends_what_is_followed(&self) -> bool {
        let mut effects = self.cursor.peek().into_iter().flat_map(|event| &event.effects);
        if let Some(followed) = self.followed {
            return effects.any(
                |effect| matches!(*effect, Effect::EndProcess { pid, .. } if pid == followed),
            );
        }
        let (made, ended) = effects.fold((0, 0), |(made, ended), effect| match effect {
            Effect::CreateSpace { .. } | Effect::ForkSpace { .. } => (made + 1, ended),
            Effect::EndSpace { .. } => (made, ended + 1),
            _ => (made, ended),
        });
        ended == self.machine.space_count() + made
    }

    fn apply_next(&mut self, course: &Course) -> Result<Option<Pause>, ReplayError> {
        let Some(event) = self.cursor.peek().cloned() else { return Ok(None) };
        if event.cause == Cause::Start {
            let reason = "it is a second start".to_owned();
            return Err(ReplayError::Invalid { event: self.place.event + 1, reason });
        }
        let hit = self.hit_by(&event);
        self.apply_event(self.place.event + 1, &event, course.prints)?;
        if course.how == Resume::Step(event.thread) && event.cause != Cause::Preempt {
            self.place.shown.stepped = Some(event.thread);
        }
        Ok(hit.map(Pause::Watch))
    }

    fn end(&mut self) -> Result<Pause, ReplayError> {
        if let Some(trailer) = self.cursor.trailer() {
            if trailer.digest != self.digest() {
                return Err(self.divergence(
                    format!("the digest {}", trailer.digest),
                    format!("it is {}", self.digest()),
                ));
            }
            self.exit_status = Some(trailer.status);
        }
        Ok(Pause::End)
    }

    /// An error on the way to the next event.
    pub(crate) fn failed(&self, error: impl Into<VmmError>) -> ReplayError {
        ReplayError::at(self.place.event + 1, error)
    }
}
