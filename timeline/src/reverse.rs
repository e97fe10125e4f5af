//! Running backward: replaying one stretch after another, latest first, to find the last stop.

use std::cell::Cell;
use std::rc::Rc;

use hindsight_replay_log::{Moment, ThreadId};
use hindsight_vmm::{Mark, ReplayError};

use crate::session::{Resume, RunPlan, StopReason};
use crate::{NEAR, Observer, Timeline};

/// After so many stops in one stretch, its last quarter is searched first.
const MOST_STOPS: usize = 64;
const LEAST_TO_SPLIT: u64 = 1 << 10;
/// More work than this takes long enough to be interrupted.
const FAR: u64 = 64 * NEAR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reverse {
    Continue,
    /// To before this thread's last instruction.
    Step(ThreadId),
}

/// What [`Timeline::scan_back`] found.
pub enum Scan {
    /// All the wanted stops from `start` on, in order.
    Stretch {
        start: Mark,
        stops: Vec<(Mark, StopReason)>,
    },
    Interrupted,
    /// Nothing lies between the floor and the end.
    Floor,
}

/// Is asked as often, and is never obeyed.
pub(crate) struct Patient<'a>(pub &'a mut dyn Observer);

impl Observer for Patient<'_> {
    fn interrupted(&mut self) -> bool {
        self.0.interrupted();
        false
    }
}

impl Timeline {
    /// Goes back to the last stop before this moment. Assertions are not evaluated.
    pub fn reverse(
        &mut self,
        how: Reverse,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.end_diversion()?;
        let trails = if let Reverse::Step(thread) = how { Some(thread) } else { None };
        let (here, floor) = (self.session.mark(), self.floor(trails));
        if let Some(previous) = trails.and_then(|thread| self.previous_on_trail(thread)) {
            return self.land(previous, StopReason::Stepped, observer);
        }
        let is_far = self.checkpoints.latest(here.moment.just_before(), &|_| true).mark.work + FAR
            < here.work;
        let bookmark = is_far.then(|| self.bookmark()).transpose()?;
        let mut end = here;
        loop {
            let anchors = self.session.anchors_found();
            match self.scan_before(end, floor, (trails, end == here), observer)? {
                // The trail lacks the steps that lead to an anchor whose moment was not known.
                Scan::Stretch { .. }
                    if trails.is_some() && self.session.anchors_found() != anchors => {}
                Scan::Stretch { start, mut stops } => {
                    self.trail = self.session.take_trail();
                    let step = self.trail.last().filter(|step| step.moment < end.moment);
                    // Of equals, the later in this list is taken.
                    let last = step
                        .map(|&step| (step, StopReason::Stepped))
                        .into_iter()
                        .chain(stops.pop());
                    match last.max_by_key(|(mark, _)| mark.moment) {
                        Some((mark, stop)) => return self.land(mark, stop, observer),
                        None => end = start,
                    }
                }
                Scan::Interrupted => {
                    match bookmark.filter(|_| end == here) {
                        Some(bookmark) => self.return_to(&bookmark)?,
                        None => drop(self.go_to(end, &mut Patient(observer))?),
                    }
                    return Ok(StopReason::Interrupted);
                }
                Scan::Floor if trails.is_some() => {
                    return self.land(here, StopReason::FirstMoment, observer);
                }
                Scan::Floor => return self.go_to_first_moment(floor, here, observer),
            }
        }
    }

    /// History starts, for a debugger, where the program or the thread that it looks at did.
    fn floor(&self, thread: Option<ThreadId>) -> Moment {
        let history = self.history();
        let birth = self.session.followed().and_then(|pid| history.births.get(&pid));
        let start = thread.and_then(|thread| history.starts.get(&thread));
        Moment::after(birth.max(start).copied().unwrap_or(0))
    }

    fn previous_on_trail(&self, thread: ThreadId) -> Option<Mark> {
        let breakpoints = self.breakpoints();
        let is_plain = breakpoints.watches.is_empty() && !breakpoints.syscalls;
        let index = self.trail.binary_search(&self.session.mark()).ok()?.checked_sub(1)?;
        (is_plain && self.session.current_thread_id() == thread).then(|| self.trail[index])
    }

    fn land(
        &mut self,
        mark: Mark,
        stop: StopReason,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        let observer = &mut Patient(observer);
        self.go_to(mark, observer)?;
        if matches!(
            stop,
            StopReason::Signal(_) | StopReason::SyscallEntry(_) | StopReason::SyscallReturn(_)
        ) {
            // So that going forward does not start with the same stop.
            let plan = RunPlan { observes: true, ..RunPlan::quietly_to(mark.moment.just_after()) };
            while ![&stop, &StopReason::Arrived, &StopReason::End]
                .contains(&&self.travel(plan, None, observer)?)
            {}
        }
        self.settle();
        Ok(stop)
    }

    /// The debugger knows of this program and of this instruction.
    fn settle(&mut self) {
        self.session.pass_breakpoint();
        self.session.pass_exec();
    }

    fn go_to_first_moment(
        &mut self,
        floor: Moment,
        here: Mark,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        let observer = &mut Patient(observer);
        self.prepare_for(floor, &|_| true, observer)?;
        self.go_quietly(floor, None, observer)?;
        if let Some(pid) = self.session.followed() {
            let plan =
                RunPlan { how: Resume::UntilProcess(pid), ..RunPlan::quietly_to(here.moment) };
            while !matches!(
                self.travel(plan, None, observer)?,
                StopReason::Stepped | StopReason::Arrived | StopReason::End
            ) {}
        }
        self.settle();
        Ok(StopReason::FirstMoment)
    }

    /// Replays the last stretch between `floor` and `end`, and lists the stops in it that `observer`
    /// wants. With `closes_in`, it leaves checkpoints near the end.
    pub fn scan_back(
        &mut self,
        end: Mark,
        floor: Moment,
        closes_in: bool,
        observer: &mut dyn Observer,
    ) -> Result<Scan, ReplayError> {
        self.scan_before(end, floor, (None, closes_in), observer)
    }

    /// Shows an observer how much work a search backward has left, if it goes on to the very start.
    pub fn scan_gauge(&self) -> Rc<Cell<u64>> {
        self.scan_gauge.clone()
    }

    /// [`Self::scan_back`], and the session's trail gets the last instructions of the thread that it `trails`.
    fn scan_before(
        &mut self,
        end: Mark,
        floor: Moment,
        (trails, closes_in): (Option<ThreadId>, bool),
        observer: &mut dyn Observer,
    ) -> Result<Scan, ReplayError> {
        if end.moment <= floor.max(self.checkpoints.first().mark.moment) {
            return Ok(Scan::Floor);
        }
        self.restore_before(end.moment.just_before(), &|_| true, observer)?;
        if !self.go_quietly(floor, None, observer)? {
            return Ok(Scan::Interrupted);
        }
        let (mut start, mut stops) = (self.session.mark(), Vec::new());
        if start.moment >= end.moment {
            return Ok(Scan::Floor);
        }
        self.scanned = start.work..end.work;
        self.scan_gauge.set(end.work);
        self.session.take_trail();
        let plan = RunPlan { observes: true, trails, ..RunPlan::quietly_to(end.moment) };
        loop {
            let stop = self.travel(plan, closes_in.then_some(end.work), observer)?;
            let mut mark = self.session.mark();
            match &stop {
                StopReason::Arrived | StopReason::End => return Ok(Scan::Stretch { start, stops }),
                StopReason::Interrupted => return Ok(Scan::Interrupted),
                StopReason::Watch(hit) => mark.moment = hit.moment,
                _ => {}
            }
            if stop.is_optional() && observer.wants(&mut self.session, &stop) {
                stops.push((mark, stop));
            }
            let rest = end.work.saturating_sub(mark.work);
            if stops.len() >= MOST_STOPS && rest >= 4 * LEAST_TO_SPLIT {
                if !self.skip_to(end.work - rest / 4, end.moment, observer)? {
                    return Ok(Scan::Interrupted);
                }
                (start, stops) = (self.session.mark(), Vec::new());
                self.session.take_trail();
                if start.moment >= end.moment {
                    // There was no place to stop, so the stretch is searched whole.
                    return self.scan_before(
                        Mark { work: 0, ..end },
                        floor,
                        (trails, false),
                        observer,
                    );
                }
            }
        }
    }

    /// Goes on unobserved, and leaves a checkpoint. Says false if it is interrupted.
    fn skip_to(
        &mut self,
        work: u64,
        end: Moment,
        observer: &mut dyn Observer,
    ) -> Result<bool, ReplayError> {
        loop {
            match self.travel(RunPlan { work, ..RunPlan::quietly_to(end) }, None, observer)? {
                StopReason::Interrupted if self.session.work() < work => return Ok(false),
                StopReason::Interrupted | StopReason::Arrived | StopReason::End => break,
                _ => {}
            }
        }
        self.session.forget_stops();
        self.checkpoints.take(&mut self.session, false);
        Ok(true)
    }
}
