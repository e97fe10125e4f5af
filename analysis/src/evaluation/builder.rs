//! Joins stretches, in order, into a report.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hindsight_replay_log::FileHash;
use hindsight_timeline::{Found, Timeline};
use hindsight_vmm::{Moment, Tallies};

use super::job::{Ending, Stretch};
use super::{Listener, Settings};
use crate::crashes::MOST_ALARMS;
use crate::error::{AnalysisError, Result};
use crate::report::{self, Counts, Detected, Report, Unfinished};
use crate::{Catalog, FailureDetails};

/// The most that SIGKILL or a power cut loses.
const BETWEEN_SAVES: Duration = Duration::from_secs(5);

pub struct ReportBuilder<'a> {
    settings: Settings<'a>,
    report: Report,
    state: Unfinished,
    work: Option<u64>,
    catalog: Catalog,
    /// What the report does not have yet.
    tallies: Tallies,
    due: Instant,
    /// The first failure, unless it was found before the replay was resumed.
    first: Option<FailureDetails>,
}

impl<'a> ReportBuilder<'a> {
    /// `report` is blank, or is an unfinished one of the same task.
    pub fn new(mut report: Report, settings: Settings<'a>) -> Self {
        let task = settings.task.clone();
        let fresh = Unfinished {
            reached: task.from,
            task,
            examining: None,
            first: None,
            alarms: BTreeSet::new(),
        };
        let state = report.unfinished.take().unwrap_or(fresh);
        // The passes after that of the assertions start afresh.
        report.crashes.clear();
        report.failures.retain(|failure| !failure.kind.is_finding());
        report.detected = None;
        let catalog = Catalog::new(settings.recording, settings.options.checks);
        let (tallies, due) = (Tallies::new(), Instant::now() + BETWEEN_SAVES);
        Self { settings, report, state, work: None, catalog, tallies, due, first: None }
    }

    /// The report covers all that comes before this.
    pub fn reached(&self) -> Moment {
        self.state.reached
    }

    /// Leaves what comes before `start` to other shards.
    pub fn skip_to(&mut self, start: Moment) {
        self.state.reached = self.state.reached.max(start);
    }

    /// That at the end of the last stretch, if there has been one.
    pub fn work(&self) -> Option<u64> {
        self.work
    }

    /// The failure that waits for [`Self::examine`].
    pub fn unexamined(&self) -> Option<&Found> {
        self.state.examining.as_ref()
    }

    /// Says whether the replay is over. A site's first failure is left [unexamined](Self::unexamined).
    pub fn add_stretch(&mut self, stretch: Stretch, timeline: &mut Timeline) -> Result<bool> {
        let Stretch { reached, work, digest, tallies, alarms, ending } = stretch;
        self.state
            .alarms
            .extend(alarms.into_iter().take(MOST_ALARMS.saturating_sub(self.state.alarms.len())));
        tallies.into_iter().for_each(|(site, it)| *self.tallies.entry(site).or_default() += it);
        let from = std::mem::replace(&mut self.state.reached, reached);
        (self.work, self.report.digest) = (Some(work), digest.to_string());
        let (found, is_over) = match ending {
            Ending::Paused => (None, false),
            Ending::Failure(found) => (Some(found), false),
            Ending::Arrived => (None, true),
            Ending::End(status) => {
                (self.report.exit_status, self.report.signal) = report::code_and_signal(status);
                (None, true)
            }
            Ending::Error(error) => return Err(error),
        };
        timeline.note_span(from, reached, found.as_ref());
        self.state.examining = found.filter(|found| {
            let id = self.catalog.site(found.site).id;
            self.report.failures.iter().all(|known| known.site != id)
        });
        Ok(is_over)
    }

    /// Lists the unexamined failure, at which the timeline stands, and finds its blame. Says false if
    /// it is interrupted.
    pub fn examine(
        &mut self,
        timeline: &mut Timeline,
        listener: &mut dyn Listener,
    ) -> Result<bool> {
        let Some(found) = self.state.examining.clone() else { return Ok(true) };
        let Settings { search, is_interrupted, .. } = self.settings;
        let mut details = FailureDetails::gather(timeline, found.failure.clone(), search)?;
        listener.failure_found(self.list(&found, &details));
        if listener.saves_each_failure() {
            self.save(timeline, listener);
        }
        timeline.save_approach(&mut || is_interrupted());
        let interrupted = &mut || is_interrupted();
        let mut observer = listener.blame_observer(timeline, interrupted);
        if !details.find_blame(timeline, search, &mut *observer)? {
            return Ok(false);
        }
        drop(observer);
        listener.blame_found(self.list(&found, &details));
        self.state.examining = None;
        if self.state.first.is_none() {
            (self.state.first, self.first) = (Some(found), Some(details));
        }
        Ok(true)
    }

    fn list(&mut self, found: &Found, details: &FailureDetails) -> &report::Failure {
        let (site, failures) = (self.catalog.site(found.site).id, &mut self.report.failures);
        failures.retain(|known| known.site != site);
        failures.push(report::Failure { site, ..details.entry(self.settings.vocabulary.writer) });
        &failures[failures.len() - 1]
    }

    /// Whether it is to stop at a failure, and has met one.
    pub fn is_cut_short(&self) -> bool {
        !self.state.task.keep_going && self.report.has_failed_assertion()
    }

    pub fn alarms(&self) -> &BTreeSet<u64> {
        &self.state.alarms
    }

    /// Gives them as the report has them.
    pub fn add_crashes(&mut self, crashes: Vec<report::Crash>) -> &[report::Crash] {
        self.report.add_crashes(crashes);
        &self.report.crashes
    }

    /// Gives those that the report takes.
    pub fn add_findings(
        &mut self,
        findings: Vec<report::Failure>,
        detected: Detected,
    ) -> impl Iterator<Item = &report::Failure> {
        self.report.add_findings(findings, detected, self.state.task.keep_going);
        self.report.failures.iter().filter(|failure| failure.kind.is_finding())
    }

    pub fn counts(&mut self) -> Counts {
        let tallies = std::mem::take(&mut self.tallies).into_iter();
        self.report.add_sites(tallies.map(|(site, it)| self.catalog.site(site).with_tally(it)));
        self.report.assertions
    }

    pub fn save_if_due(&mut self, timeline: &mut Timeline, listener: &mut dyn Listener) {
        if Instant::now() >= self.due {
            self.save(timeline, listener);
        }
    }

    pub fn save(&mut self, timeline: &mut Timeline, listener: &mut dyn Listener) {
        timeline.save_failures();
        self.close(false, false);
        listener.save(&self.report);
        self.due = Instant::now() + BETWEEN_SAVES;
    }

    /// Makes the report ready to be shown.
    fn close(&mut self, is_finished: bool, is_strict: bool) {
        self.counts();
        self.report.unfinished = (!is_finished).then(|| self.state.clone());
        self.report.judge(is_strict, self.is_cut_short());
    }

    /// As [`Report::note_error`].
    pub fn note_error(&mut self, error: &AnalysisError) -> bool {
        self.report.note_error(error)
    }

    /// Adds the sites of these files and of the checks, so that those never reached are listed too.
    pub fn list_sites_in(&mut self, files: &BTreeSet<FileHash>) {
        self.report.sites.extend(self.catalog.all(files));
    }

    /// Gives the report and its first failure, with the details unless an earlier evaluation found it.
    pub fn finish(mut self, is_finished: bool) -> (Report, Option<Found>, Option<FailureDetails>) {
        self.close(is_finished, self.settings.is_strict);
        (self.report, self.state.first, self.first)
    }
}
