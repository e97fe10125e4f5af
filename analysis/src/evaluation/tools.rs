//! The passes that follow the assertions: crashes, the detectors, and coverage.

use std::thread::Scope;
use std::time::Instant;

use super::Settings;
use super::detecting::Detecting;
use super::driver::Driver;
use super::job::{Job, STRETCH};
use crate::error::Result;
use crate::{CrashSearch, ToolRun, coverage};

impl<'a> Driver<'a, '_> {
    /// Says whether it finished.
    pub fn find_crashes(&mut self) -> Result<bool> {
        let Settings {
            recording, options, search, vocabulary, task, shard, is_interrupted, ..
        } = self.settings;
        let partition = self.partition.wait();
        if !partition.may_have_crash && self.builder.alarms().is_empty() {
            return Ok(true);
        }
        let span = partition.cuts_of(shard)[0].moment..self.builder.reached().min(task.to);
        let crashes = CrashSearch { recording, options, search, vocabulary, is_interrupted }
            .among(span, self.builder.alarms())?;
        self.builder.add_crashes(crashes).iter().for_each(|crash| self.listener.crash(crash));
        Ok(!is_interrupted())
    }

    /// Says whether it finished. `early` has been detecting since the start.
    pub fn run_tools<'s>(
        &mut self,
        scope: &'s Scope<'s, '_>,
        early: Option<Detecting>,
        job: &mut Job,
        covered: &mut Option<String>,
    ) -> Result<bool>
    where
        'a: 's,
    {
        let Settings { task, wants_coverage, .. } = self.settings;
        let span = task.from..self.builder.reached().min(task.to);
        let detecting = match early {
            Some(early) if early.span != span => {
                Detecting::start(scope, self.settings, span, false)?
            }
            early => early,
        };
        if detecting.is_some() || wants_coverage {
            self.builder.save(&mut job.timeline, self.listener);
        }
        if wants_coverage {
            *covered = self.cover()?;
            if covered.is_none() {
                return Ok(false);
            }
        }
        let Some(detecting) = detecting else { return Ok(true) };
        self.listener.begin_pass("detectors");
        let Some((findings, detected)) = detecting.wait(&mut |work| self.tell_progress(work))?
        else {
            return Ok(false);
        };
        self.builder.add_findings(findings, detected).for_each(|it| self.listener.finding(it));
        Ok(true)
    }

    fn cover(&mut self) -> Result<Option<String>> {
        let Settings { recording, options, search, task, shard, is_interrupted, .. } =
            self.settings;
        let span =
            self.partition.wait().cuts_of(shard)[0].moment..self.builder.reached().min(task.to);
        let mut due = Instant::now() + STRETCH;
        self.listener.begin_pass("coverage");
        let is_interrupted = &mut |work: u64| {
            if Instant::now() >= due {
                due = Instant::now() + STRETCH;
                self.tell_progress(work);
            }
            is_interrupted()
        };
        coverage(&mut ToolRun { recording, options, search, span, is_interrupted })
    }

    fn tell_progress(&mut self, work: u64) {
        let total = self.builder.work().unwrap_or(0);
        self.listener.progress(work.min(total), 0..total, &mut || self.builder.counts());
    }
}
