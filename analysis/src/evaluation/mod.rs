//! Evaluating the assertions of a recording, with one job or many.
//!
//! Jobs evaluate the recording in stretches, and one [`ReportBuilder`] joins these in order. Where a
//! stretch ends depends on the host's speed, on the number of jobs and on interruptions, so no result
//! may depend on it.

mod builder;
mod counting;
mod detecting;
mod driver;
mod job;
mod output;
mod partition;
mod pool;
mod stand_in;
mod tools;

use std::ops::Range;
use std::sync::OnceLock;

use hindsight_replay_log::{LogError, Recording};
use hindsight_symbols::Search;
use hindsight_timeline::{Found, Observer, Purpose, Timeline};
use hindsight_vmm::{Console, Moment, ReplayError, ReplayOptions};

use self::builder::ReportBuilder;
use self::detecting::Detecting;
use self::driver::Driver;
use self::job::Job;
use self::partition::Partition;
use crate::error::{AnalysisError, Result};
use crate::report::{self, Counts, Report, Task, Verdict};
use crate::{Catalog, Detection, FailureDetails, Shard, Vocabulary};

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub recording: &'a Recording,
    pub options: ReplayOptions,
    pub search: &'a Search,
    pub task: &'a Task,
    pub shard: Option<Shard>,
    pub jobs: usize,
    /// Whether gaps in what was evaluated are failures too.
    pub is_strict: bool,
    pub vocabulary: Vocabulary,
    pub detection: Option<&'a Detection>,
    pub wants_coverage: bool,
    /// Is asked often. Once it says true, the evaluation ends with an unfinished report.
    pub is_interrupted: &'a (dyn Fn() -> bool + Sync),
}

/// Hears of an evaluation as it goes, in the recording's order and on the caller's thread.
pub trait Listener {
    /// Takes what the program and its assertions print. It is asked for more than once.
    fn console(&self) -> Box<dyn Console>;

    /// The first failure of a site, before its blame is known.
    fn failure_found(&mut self, failure: &report::Failure);

    /// Follows the search for its blame, which starts where `timeline` stands.
    fn blame_observer<'a>(
        &self,
        timeline: &Timeline,
        interrupted: &'a mut dyn FnMut() -> bool,
    ) -> Box<dyn Observer + 'a>;

    /// The same failure, with its blame.
    fn blame_found(&mut self, failure: &report::Failure);

    /// The replay is at `work` in `span`. The counts take some time to make.
    fn progress(&mut self, work: u64, span: Range<u64>, counts: &mut dyn FnMut() -> Counts);

    /// The assertions are done, and the recording is being replayed again for this purpose.
    fn begin_pass(&mut self, purpose: &str);

    /// A crash of the recorded program.
    fn crash(&mut self, crash: &report::Crash);

    /// What a detector has found.
    fn finding(&mut self, failure: &report::Failure);

    /// Gets an unfinished report every few seconds, from which another evaluation can go on.
    fn save(&mut self, report: &Report);

    /// Whether to save before a search for blame too, which can take as long as the replay has.
    fn saves_each_failure(&self) -> bool;
}

/// A timeline that numbers failures as a report does, with all copies of an assertion as one.
pub fn open_timeline(
    recording: &Recording,
    options: ReplayOptions,
    console: Box<dyn Console>,
    purpose: Purpose,
) -> Result<Timeline, ReplayError> {
    let mut timeline = Timeline::open(recording, options, console, purpose)?;
    Catalog::lend_to(&mut timeline);
    Ok(timeline)
}

/// An evaluation that is ready to start.
pub struct Evaluation<'a> {
    settings: Settings<'a>,
    job: Job,
}

pub struct Conclusion {
    pub report: Report,
    /// What left the report unfinished, if that was not an interruption.
    pub trouble: Option<AnalysisError>,
    /// Damage to the log that the replay did not reach.
    pub damage: Option<LogError>,
    /// In lcov's format.
    pub coverage: Option<String>,
    job: Job,
    first_failure: Option<Found>,
    /// Its blame, unless an earlier evaluation found it.
    first_details: Option<FailureDetails>,
    is_at_first_failure: bool,
}

impl<'a> Evaluation<'a> {
    /// Fails at once if this host cannot replay the recording.
    pub fn open(settings: Settings<'a>, listener: &dyn Listener) -> Result<Self> {
        Ok(Self {
            job: Job::open(settings.recording, settings.options, listener.console())?,
            settings,
        })
    }

    /// Fills in `report`, which is blank or is an unfinished one of the same task. A divergence and
    /// damage are results, and any other error is given only if nothing has been evaluated.
    pub fn run(self, report: Report, listener: &mut dyn Listener) -> Result<Conclusion> {
        let Self { settings, mut job } = self;
        let Settings { recording, options, task, is_interrupted, .. } = settings;
        let (partition, counted) = (OnceLock::new(), counting::count(settings)?);
        let builder = ReportBuilder::new(report, settings);
        let mut driver = Driver { settings, listener, partition: &partition, builder };
        let mut coverage = None;
        let outcome = std::thread::scope(|scope| {
            let read = || {
                partition.set(Partition::read(
                    recording,
                    task.from..task.to,
                    &counted,
                    is_interrupted,
                ))
            };
            std::thread::Builder::new()
                .spawn_scoped(scope, read)
                .map_err(AnalysisError::StartThread)?;
            let to = driver.narrow_to_shard()?;
            let run = |to| {
                let stands_in = options.checks.is_none()
                    && (driver.builder.reached()..to) == (Moment::after(0)..Moment::END)
                    && settings.shard.is_none();
                let mut early = Detecting::start(scope, settings, task.from..task.to, stands_in)?;
                let passages = early.as_mut().and_then(|it| it.passages.take());
                let is_over =
                    passages.map_or(Ok(false), |it| driver.follow_stand_in(it, &mut job))?;
                Ok((is_over || driver.run(&mut job, to)?)
                    && driver.find_crashes()?
                    && driver.run_tools(scope, early, &mut job, &mut coverage)?)
            };
            Ok::<_, AnalysisError>(to.map_or(Ok(false), run))
        })?;
        job.timeline.save_failures();

        let (mut builder, mut trouble) = (driver.builder, None);
        let is_finished = match outcome {
            // The partition may have been cut short.
            Ok(is_finished) => is_finished && !is_interrupted(),
            Err(error) if builder.note_error(&error) => true,
            // A scheduler signals every process of a job, and so kills those that hold the guests.
            Err(_) if is_interrupted() => false,
            Err(error @ (AnalysisError::NoHeap(_) | AnalysisError::NoSuchAllocator(_))) => {
                return Err(error);
            }
            Err(error) if builder.work().is_none() => return Err(error),
            Err(error) => {
                trouble = Some(error);
                false
            }
        };
        if is_finished && options.assertions {
            builder.list_sites_in(&partition.wait().files);
        }
        let is_cut_short = builder.is_cut_short();
        let (mut report, first_failure, first_details) = builder.finish(is_finished);
        // What comes before damage still replays, and may be all that was asked for.
        let damage = recording.trailer().err().filter(|_| report.error.is_none());
        if damage.is_some() && report.result == Verdict::Incomplete {
            report.result = Verdict::Passed;
        }
        let is_at_first_failure = is_cut_short && first_details.is_some();
        Ok(Conclusion {
            report,
            trouble,
            damage,
            coverage,
            job,
            first_failure,
            first_details,
            is_at_first_failure,
        })
    }
}

impl Conclusion {
    /// A timeline that may stand anywhere.
    pub fn into_timeline(self) -> Timeline {
        self.job.timeline
    }

    /// A timeline that stands at the first failure, for a debugger. `None` if no assertion failed.
    pub fn into_first_failure(
        mut self,
        search: &Search,
    ) -> Result<Option<(Timeline, FailureDetails)>> {
        let Some(found) = self.first_failure else { return Ok(None) };
        if !self.is_at_first_failure {
            self.job.visit(&found, &|| false)?;
        }
        let gather = || FailureDetails::gather(&self.job.timeline, found.failure, search);
        let details = self.first_details.map_or_else(gather, Ok)?;
        Ok(Some((self.job.timeline, details)))
    }
}
