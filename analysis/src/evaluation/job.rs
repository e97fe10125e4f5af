//! One timeline, evaluating a stretch at a time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hindsight_replay_log::Recording;
use hindsight_timeline::{Found, Purpose, StopReason, Timeline};
use hindsight_vmm::{Console, Digest, ExitStatus, Moment};
use hindsight_vmm::{ReplayOptions, Tallies, Tally};

use super::open_timeline;
use crate::error::{AnalysisError, Result};

/// How often the progress is told. Groups that are replayed at the same time are not cut short for that.
pub const STRETCH: Duration = Duration::from_millis(100);

/// Says that the work is no longer wanted. It is asked often.
pub type Stop<'a> = &'a dyn Fn() -> bool;

/// What a job found in a short while of evaluating.
pub struct Stretch {
    /// Everything before this has been evaluated.
    pub reached: Moment,
    pub work: u64,
    pub digest: Digest,
    pub tallies: Tallies,
    /// The events whose text may tell of a crash.
    pub alarms: BTreeSet<u64>,
    pub ending: Ending,
}

pub enum Ending {
    Paused,
    Failure(Found),
    Arrived,
    /// The recording is over. It has no status if it is incomplete.
    End(Option<ExitStatus>),
    Error(AnalysisError),
}

pub struct Job {
    pub timeline: Timeline,
    /// The timeline stands at the first moment that is not before this.
    reached: Moment,
}

impl Job {
    pub fn open(
        recording: &Recording,
        options: ReplayOptions,
        console: Box<dyn Console>,
    ) -> Result<Self> {
        let mut timeline = open_timeline(recording, options, console, Purpose::Replaying)?;
        timeline.watch_text(crate::crashes::raises_alarm);
        Ok(Self { timeline, reached: Moment::after(0) })
    }

    /// Evaluates and prints nothing on the way. Says false if it is stopped.
    pub fn go_to(&mut self, start: Moment, stop: Stop<'_>) -> Result<bool> {
        if !(self.reached..=self.timeline.moment()).contains(&start) {
            self.reached = Moment::END;
            if self.timeline.seek(start, &mut || stop())? == StopReason::Interrupted {
                return Ok(false);
            }
        }
        self.reached = start;
        Ok(true)
    }

    /// Goes to a failure that another job has met. Says false if it is stopped.
    pub fn visit(&mut self, found: &Found, stop: Stop<'_>) -> Result<bool> {
        self.reached = Moment::END;
        match self.timeline.evaluate_at(found, &mut || stop())? {
            StopReason::Interrupted => return Ok(false),
            StopReason::Failure(_) => self.reached = found.moment.just_after(),
            _ => return Err(AnalysisError::FailureNotRepeated(found.moment)),
        }
        Ok(true)
    }

    /// Goes on toward `until` for a short while.
    pub fn evaluate(&mut self, until: Moment, stop: Stop<'_>) -> Stretch {
        let before = self.timeline.tallies();
        // Seeking passes events too.
        self.timeline.take_noted_events();
        let passed = self.timeline.moment().event;
        let ending = self.advance(until, stop).unwrap_or_else(Ending::Error);
        self.reached = match &ending {
            Ending::Paused | Ending::Error(_) => self.timeline.moment().max(self.reached),
            Ending::Failure(found) => found.moment.just_after(),
            Ending::Arrived => until,
            Ending::End(_) => Moment::END,
        };
        let tallies = self.timeline.tallies().into_iter().filter_map(|(site, now)| {
            let then = before.get(&site).copied().unwrap_or_default();
            (now != then).then(|| (site, since(then, now)))
        });
        let (work, digest) = (self.timeline.work(), self.timeline.digest());
        let mut alarms = self.timeline.take_noted_events();
        alarms.retain(|&event| passed < event && event <= self.timeline.moment().event);
        Stretch { reached: self.reached, work, digest, tallies: tallies.collect(), alarms, ending }
    }

    fn advance(&mut self, until: Moment, stop: Stop<'_>) -> Result<Ending> {
        let (timeline, due) = (&mut self.timeline, Instant::now() + STRETCH);
        loop {
            return Ok(match timeline.evaluate_until(until, Some(due), &mut || stop())? {
                StopReason::Interrupted => Ending::Paused,
                StopReason::Failure(failure) => Ending::Failure(
                    timeline.found(&failure).ok_or(AnalysisError::NoThreadAtFailure)?,
                ),
                StopReason::Arrived => Ending::Arrived,
                StopReason::End => Ending::End(timeline.exit_status()),
                _ => continue,
            });
        }
    }
}

fn since(then: Tally, now: Tally) -> Tally {
    Tally {
        evaluated: now.evaluated.saturating_sub(then.evaluated),
        happened: now.happened.saturating_sub(then.happened),
        ticks: now.ticks.saturating_sub(then.ticks),
        failed: now.failed.saturating_sub(then.failed),
        skipped: now.skipped.saturating_sub(then.skipped),
    }
}
