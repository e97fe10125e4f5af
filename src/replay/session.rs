//! Drives one job or many over the span, and shows what they find.

use std::sync::OnceLock;
use std::thread::{Builder, scope};

use anyhow::{Context, Result};
use hindsight_replay_log::Recording;
use hindsight_symbols::Search;
use hindsight_vmm::{Moment, ReplayOptions};

use super::crew::{Crew, Dismissal, News};
use super::job::Job;
use super::ledger::Ledger;
use super::progress::Progress;
use super::survey::Survey;
use crate::arguments::Shard;
use crate::console::StandardStreams;
use crate::interrupt;

/// Rather than replay this much work, look for the checkpoints that the jobs have saved.
const FAR: u64 = 1 << 30;

pub fn is_signalled() -> bool {
    interrupt::signal().is_some()
}

/// Each way to run it says whether it finished.
pub struct Session<'a> {
    pub recording: &'a Recording,
    pub options: ReplayOptions,
    pub search: &'a Search,
    pub streams: &'a StandardStreams,
    /// Another thread is taking it. One job needs it only to show its progress.
    pub survey: &'a OnceLock<Survey>,
    pub shard: Option<Shard>,
    pub progress: Option<Progress>,
    pub ledger: Ledger<'a>,
}

impl Session<'_> {
    /// `own` is this thread's job. With more than one, it only looks into the others' failures.
    pub fn run(&mut self, own: &mut Job, jobs: usize, to: Moment) -> Result<bool> {
        if !self.examine(own, false)? {
            return Ok(false);
        }
        if self.ledger.is_cut_short() {
            return Ok(true);
        }
        if jobs > 1 { self.run_crew(own, jobs, to) } else { self.run_alone(own, to) }
    }

    fn run_alone(&mut self, job: &mut Job, to: Moment) -> Result<bool> {
        if !job.go_to(self.ledger.reached(), &is_signalled)? {
            return Ok(false);
        }
        while !is_signalled() {
            let is_over = self.ledger.enter(job.evaluate(to), &mut job.timeline)?;
            if !self.examine(job, true)? {
                break;
            }
            if is_over || self.ledger.is_cut_short() {
                return Ok(true);
            }
            self.keep_up(job);
        }
        Ok(false)
    }

    fn run_crew(&mut self, own: &mut Job, jobs: usize, to: Moment) -> Result<bool> {
        let from = self.ledger.reached();
        let between = self.survey.wait().cuts.iter().map(|cut| cut.moment);
        let mut cuts = vec![from];
        cuts.extend(between.filter(|&cut| from < cut && cut < to));
        cuts.dedup();
        cuts.push(to);
        let crew = &Crew::new(cuts, jobs, self.ledger.state.task.keep_going);
        let (recording, options) = (self.recording, self.options);
        scope(|scope| {
            let _dismissal = Dismissal(crew);
            for number in 0..crew.jobs {
                Builder::new()
                    .spawn_scoped(scope, move || crew.work(number, recording, options))
                    .context("cannot start a job")?;
            }
            self.follow(crew, own)
        })
    }

    fn follow(&mut self, crew: &Crew, own: &mut Job) -> Result<bool> {
        // It stops only between stretches, so that a resumed replay prints nothing twice.
        let mut has_printed = false;
        while has_printed || !is_signalled() {
            for news in crew.read().context("a job has ended without a result")? {
                has_printed = matches!(news, News::Text(_));
                match news {
                    News::Text(text) => self.streams.write(&text),
                    News::Error(error) => return Err(error),
                    News::Stretch(stretch) => {
                        let is_over = self.ledger.enter(stretch, &mut own.timeline)?;
                        if !self.examine(own, false)? {
                            return Ok(false);
                        }
                        let is_over = is_over || self.ledger.is_cut_short();
                        if is_over || is_signalled() {
                            return Ok(is_over);
                        }
                    }
                }
            }
            self.keep_up(own);
        }
        Ok(false)
    }

    /// Looks into a site's first failure, if one has just been entered. Says false if it is stopped.
    fn examine(&mut self, job: &mut Job, is_there: bool) -> Result<bool> {
        let Some(found) = &self.ledger.state.examining else { return Ok(true) };
        if !is_there {
            if self.ledger.work.is_some_and(|work| work.saturating_sub(job.timeline.work()) > FAR) {
                job.timeline.save_failures();
                *job = Job::open(self.recording, self.options, self.streams.console())?;
            }
            if !job.visit(found, &is_signalled)? {
                return Ok(false);
            }
        }
        self.ledger.examine(&mut job.timeline, (self.search, self.streams), &is_signalled)
    }

    fn keep_up(&mut self, own: &mut Job) {
        self.ledger.save_if_due(&mut own.timeline);
        if let (Some(progress), Some(survey), Some(work)) =
            (&mut self.progress, self.survey.get(), self.ledger.work)
        {
            let cuts = survey.share(self.shard);
            let span = cuts[0].work..cuts[cuts.len() - 1].work.max(cuts[0].work);
            progress.update(work, span, || self.ledger.counts());
        }
    }
}
