//! Joins stretches, in order, into a report, and keeps a copy of it on disk meanwhile.

use std::time::{Duration, Instant};

use anyhow::Result;
use hindsight_symbols::Search;
use hindsight_timeline::{Found, Timeline};
use hindsight_vmm::{Moment, Tallies};

use super::job::{Ending, Stop, Stretch};
use super::store::Store;
use crate::catalog::Catalog;
use crate::console::StandardStreams;
use crate::failure::FailureDetails;
use crate::report::{Counts, Report, Task, Unfinished};
use crate::{terminal, text};

/// The most that SIGKILL or a power cut loses.
const BETWEEN_SAVES: Duration = Duration::from_secs(5);

pub struct Ledger<'a> {
    pub report: Report,
    pub state: Unfinished,
    pub work: Option<u64>,
    pub catalog: Catalog,
    store: Store<'a>,
    /// What the report does not have yet.
    tallies: Tallies,
    due: Instant,
    /// The first failure, for a debugger, unless it was found before the replay was resumed.
    pub first: Option<FailureDetails>,
}

impl<'a> Ledger<'a> {
    /// `report` is empty, or is an unfinished one of this task.
    pub fn new(mut report: Report, task: Task, catalog: Catalog, store: Store<'a>) -> Self {
        let fresh = Unfinished { reached: task.from, task, examining: None, first: None };
        let state = report.unfinished.take().unwrap_or(fresh);
        let (tallies, due) = (Tallies::new(), Instant::now() + BETWEEN_SAVES);
        Self { report, state, work: None, catalog, store, tallies, due, first: None }
    }

    /// Says whether the replay is over. A site's first failure is left in `state.examining`.
    pub fn enter(&mut self, stretch: Stretch, timeline: &mut Timeline) -> Result<bool> {
        let Stretch { reached, work, digest, tallies, ending } = stretch;
        tallies.into_iter().for_each(|(site, it)| *self.tallies.entry(site).or_default() += it);
        let from = std::mem::replace(&mut self.state.reached, reached);
        (self.work, self.report.digest) = (Some(work), digest.to_string());
        let (found, is_over) = match ending {
            Ending::Paused => (None, false),
            Ending::Failure(found) => (Some(found), false),
            Ending::Arrived => (None, true),
            Ending::End(status) => {
                (self.report.exit_status, self.report.signal) = text::code_and_signal(status);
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

    /// The timeline stands at the failure in `state.examining`. Says false if it is stopped.
    pub fn examine(
        &mut self,
        timeline: &mut Timeline,
        (search, streams): (&Search, &StandardStreams),
        stop: Stop<'_>,
    ) -> Result<bool> {
        let Some(found) = self.state.examining.clone() else { return Ok(true) };
        let mut details = FailureDetails::gather(timeline, found.failure.clone(), search)?;
        streams.make_way();
        terminal::say_lines(self.list(&found, &details).opening_lines());
        // Blame can take as long as the replay has.
        if self.store.is_asked_for() {
            self.save(timeline);
        }
        timeline.save_approach(&mut || stop());
        if !details.find_blame(timeline, search, &mut || stop())? {
            return Ok(false);
        }
        terminal::say_lines(self.list(&found, &details).blame_lines(true));
        self.state.examining = None;
        if self.state.first.is_none() {
            (self.state.first, self.first) = (Some(found), Some(details));
        }
        Ok(true)
    }

    fn list(&mut self, found: &Found, details: &FailureDetails) -> &crate::report::Failure {
        let (site, failures) = (self.catalog.site(found.site).id, &mut self.report.failures);
        failures.retain(|known| known.site != site);
        failures.push(crate::report::Failure { site, ..details.entry() });
        &failures[failures.len() - 1]
    }

    /// Whether it is to stop at a failure, and has met one.
    pub fn is_cut_short(&self) -> bool {
        !self.state.task.keep_going && !self.report.failures.is_empty()
    }

    pub fn counts(&mut self) -> Counts {
        let tallies = std::mem::take(&mut self.tallies).into_iter();
        self.report.add_sites(tallies.map(|(site, it)| self.catalog.site(site).with_tally(it)));
        self.report.assertions
    }

    pub fn save_if_due(&mut self, timeline: &mut Timeline) {
        if Instant::now() >= self.due {
            self.save(timeline);
        }
    }

    /// Trouble with the file is told at the end, if it lasts.
    fn save(&mut self, timeline: &mut Timeline) {
        timeline.save_failures();
        self.close(false, false);
        let _ = self.store.save(&self.report, false);
        self.due = Instant::now() + BETWEEN_SAVES;
    }

    /// Makes the report ready to be shown.
    pub fn close(&mut self, is_finished: bool, is_strict: bool) {
        self.counts();
        self.report.unfinished = (!is_finished).then(|| self.state.clone());
        self.report.judge(is_strict, self.is_cut_short());
    }

    pub fn save_last(&self) -> Result<()> {
        self.store.save(&self.report, true)
    }

    pub fn reached(&self) -> Moment {
        self.state.reached
    }
}
