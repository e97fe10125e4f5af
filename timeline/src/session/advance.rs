//! Driving the replay a turn at a time, and deciding where a debugger sees it stop.

use std::time::Instant;

use hindsight_replay_log::{Cause, Effect, Event, Moment, ThreadId};
use hindsight_vmm::{Mark, Passed, ReplayError, RunLimit, Stepping, Turn};

use super::breakpoints::{Hit, Writer, watched};
use super::history::EventReport;
use super::{ReplaySession, Resume, RunPlan, StopReason};

impl ReplaySession {
    /// It stops for the failures of every process, followed or not.
    pub(crate) fn advance(
        &mut self,
        plan: &RunPlan,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<StopReason, ReplayError> {
        self.arm(plan.observes);
        loop {
            let Some(turn) = self.replay.next_turn()? else {
                return self.replay.finish().map(|()| StopReason::End);
            };
            if let Some(stop) = self.take_turn(&turn, plan, interrupted)? {
                if matches!(stop, StopReason::Breakpoint | StopReason::Stepped) {
                    self.pass_breakpoint();
                }
                return Ok(stop);
            }
        }
    }

    /// Stops, runs a little, or applies one event.
    fn take_turn(
        &mut self,
        turn: &Turn,
        plan: &RunPlan,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<StopReason>, ReplayError> {
        if turn.moment >= plan.until {
            return Ok(Some(StopReason::Arrived));
        }
        let is_running = !self.has_arrived() && !self.is_at_failure();
        let is_due = || plan.pause.is_some_and(|it| Instant::now() >= it);
        if is_running && (self.work() >= plan.work || interrupted() || is_due()) {
            return Ok(Some(StopReason::Interrupted));
        }
        if is_running && self.overlap(plan, interrupted)? {
            return Ok(self.torn_at().map(|_| StopReason::Interrupted));
        }
        if self.replay.check_arrival(turn)? {
            if (plan.until.event, plan.until.ticks) == (turn.moment.event, Moment::AT_STOP) {
                return Ok(Some(StopReason::Arrived));
            }
            self.stop_before_event(turn)
                .map_or_else(|| self.apply_next(plan), |stop| Ok(Some(stop)))
        } else {
            self.stop_before_run(turn, plan)
                .map_or_else(|| self.run(turn, plan), |stop| Ok(Some(stop)))
        }
    }

    /// Replays many events at once, if the plan allows that and it pays. Says whether it has.
    fn overlap(
        &mut self,
        plan: &RunPlan,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<bool, ReplayError> {
        let &RunPlan { until, work, evaluates, prints, overlaps, .. } = plan;
        let (stepping, passes_calls) = (Stepping::AsNeeded, true);
        let limit = RunLimit { until, work, stepping, evaluates, prints, passes_calls };
        let pass = &mut |passed: Passed<'_>| self.history.pass_overlapped(passed);
        Ok(overlaps && self.replay.overlap(&limit, self.followed, pass, interrupted)?)
    }

    /// What a debugger should see before the thread executes anything.
    fn stop_before_run(&mut self, turn: &Turn, plan: &RunPlan) -> Option<StopReason> {
        let (&Turn { thread, space, pid, .. }, rip) = (turn, turn.moment.rip.0);
        let is_followed = self.follows(pid);
        if is_followed {
            if self.history.fresh.remove(&thread) {
                self.history.reported.stepped = None;
                return Some(StopReason::Exec);
            }
            if let Some(stop) = self.syscall_return(thread) {
                return Some(stop);
            }
        }
        let is_over =
            |id: &mut _| *id == thread || is_followed && self.replay.thread(*id).is_none();
        if self.history.reported.stepped.take_if(is_over).is_some()
            || plan.how == Resume::UntilProcess(pid)
        {
            return Some(StopReason::Stepped);
        }
        let is_at_breakpoint = is_followed
            && !self.is_at_failure()
            && self.armed.addresses.contains(&(space, rip))
            && self.history.reported.breakpoint != Some((thread, rip));
        is_at_breakpoint.then_some(StopReason::Breakpoint)
    }

    fn syscall_return(&mut self, thread: ThreadId) -> Option<StopReason> {
        let number = *self.history.calls.get(&thread).filter(|_| self.armed.syscalls)?;
        let is_new = self.history.reported.returned.replace(thread) != Some(thread);
        is_new.then_some(StopReason::SyscallReturn(number))
    }

    fn run(&mut self, turn: &Turn, plan: &RunPlan) -> Result<Option<StopReason>, ReplayError> {
        let (thread, from) = (turn.thread, Mark { moment: turn.moment, work: self.work() });
        let trails = plan.trails == Some(thread);
        let stepping = match plan.how {
            Resume::Step(stepped) if stepped == thread => Stepping::Always,
            _ if trails => Stepping::NearEnd,
            _ => Stepping::AsNeeded,
        };
        let (&RunPlan { until, work, evaluates, prints, .. }, ranges) =
            (plan, self.watched_ranges(turn.space));
        let passes_calls = !self.armed.syscalls && self.armed.watches.is_empty();
        let limit = RunLimit { until, work, stepping, evaluates, prints, passes_calls };
        let result = self.replay.run(turn, &limit, &watched(&ranges))?;
        if self.moment() != from.moment {
            self.history.moved(thread);
        }
        self.history.pass_calls(thread, result.calls);
        if trails {
            if result.was_stepped {
                self.extend_trail(from)
            } else {
                self.trail.clear()
            }
            if self.has_arrived() {
                self.extend_trail(self.mark());
            }
        }
        if let Some(failure) = result.failure {
            return Ok(Some(StopReason::Failure(failure)));
        }
        if result.completed_step && stepping == Stepping::Always {
            self.history.reported.stepped = Some(thread);
        }
        let touched = result.accesses.iter().flat_map(|it| {
            ranges.iter().filter_map(|range| range.touched(it.address, it.len, it.access))
        });
        Ok(Hit::new(touched, from.moment, thread, Writer::Instruction).map(StopReason::Watch))
    }

    /// The trail holds moments that follow each other with nothing between.
    fn extend_trail(&mut self, mark: Mark) {
        if self.trail.last().is_some_and(|last| last.moment.event != mark.moment.event) {
            self.trail.clear();
        }
        if self.trail.last() != Some(&mark) {
            self.trail.push(mark);
        }
    }

    /// What a debugger should see before the event is applied.
    fn stop_before_event(&mut self, turn: &Turn) -> Option<StopReason> {
        let reported = self.history.reported.of_next_event;
        if self.follows(turn.pid) && reported == EventReport::Nothing {
            let cause = match turn.cause() {
                Cause::Signal(signal) => match self.syscall_return(turn.thread) {
                    None => Some(StopReason::Signal(signal)),
                    first => return first,
                },
                Cause::Syscall { number, .. } if self.armed.syscalls => {
                    Some(StopReason::SyscallEntry(number))
                }
                _ => None,
            };
            if cause.is_some() {
                self.history.reported.of_next_event = EventReport::Cause;
                return cause;
            }
        }
        if reported != EventReport::LastMoment
            && (self.is_next_event_last() || self.ends_what_is_followed())
        {
            self.history.reported.of_next_event = EventReport::LastMoment;
            return Some(StopReason::LastMoment);
        }
        None
    }

    fn ends_what_is_followed(&self) -> bool {
        let mut effects = self.next_event().into_iter().flat_map(|event| &event.effects);
        if let Some(followed) = self.followed {
            return effects.any(
                |effect| matches!(*effect, Effect::EndProcess { pid, .. } if pid == followed),
            );
        }
        let (made, ended) = effects.fold((0, 0), |(made, ended), effect| match effect {
            Effect::CreateSpace { .. } | Effect::ForkSpace { .. } => (made + 1, ended),
            Effect::EndSpace { .. } | Effect::LoseSpace { .. } => (made, ended + 1),
            _ => (made, ended),
        });
        ended == self.space_count() + made
    }

    fn apply_next(&mut self, plan: &RunPlan) -> Result<Option<StopReason>, ReplayError> {
        let hit = self.next_event().and_then(|event| self.hit_by(event));
        let Some(event) = self.replay.apply_next(plan.prints)? else { return Ok(None) };
        self.history.pass(&event);
        if plan.how == Resume::Step(event.thread)
            && !matches!(event.cause, Cause::Preempt | Cause::Outside)
        {
            self.history.reported.stepped = Some(event.thread);
        }
        Ok(hit.map(StopReason::Watch).or_else(|| self.fork_in(&event)))
    }

    fn fork_in(&self, event: &Event) -> Option<StopReason> {
        let maker = self.thread(event.thread).filter(|_| self.armed.forks)?.pid;
        event.effects.iter().find_map(|effect| match *effect {
            Effect::StartProcess { pid, .. } if self.follows(maker) => Some(StopReason::Fork(pid)),
            _ => None,
        })
    }
}
