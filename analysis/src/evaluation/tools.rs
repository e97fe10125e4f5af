//! The passes that follow the assertions: crashes, the detectors, and coverage.
//!
//! A detector must see a process from its start. So it is one job's work, and the last shard's.

use std::time::Instant;

use hindsight_vmm::Moment;

use super::Settings;
use super::driver::Driver;
use super::job::{Job, STRETCH};
use crate::error::Result;
use crate::{CrashSearch, ToolRun, coverage};

impl Driver<'_, '_> {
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

    /// Says whether it finished.
    pub fn run_tools(&mut self, job: &mut Job, covered: &mut Option<String>) -> Result<bool> {
        let Settings { task, shard, detection, wants_coverage, .. } = self.settings;
        let detection = detection.filter(|_| shard.is_none_or(|shard| shard.index == shard.count));
        if detection.is_none() && !wants_coverage {
            return Ok(true);
        }
        self.builder.save(&mut job.timeline, self.listener);
        let end = self.builder.reached().min(task.to);
        if wants_coverage {
            let start = self.partition.wait().cuts_of(shard)[0].moment;
            *covered = self.pass("coverage", start..end, coverage)?;
        }
        if let Some(detection) = detection {
            let found =
                self.pass("detectors", task.from..end, |run| detection.run(run, task.keep_going))?;
            let Some((findings, detected)) = found.filter(|_| covered.is_some() || !wants_coverage)
            else {
                return Ok(false);
            };
            self.builder.add_findings(findings, detected).for_each(|it| self.listener.finding(it));
        }
        Ok(covered.is_some() || !wants_coverage)
    }

    fn pass<T>(
        &mut self,
        purpose: &str,
        span: std::ops::Range<Moment>,
        tool: impl FnOnce(&mut ToolRun<'_>) -> Result<T>,
    ) -> Result<T> {
        let Settings { recording, options, search, is_interrupted, .. } = self.settings;
        let (total, mut due, mut furthest) =
            (self.builder.work().unwrap_or(0), Instant::now() + STRETCH, 0);
        self.listener.begin_pass(purpose);
        let is_interrupted = &mut |work: u64| {
            if Instant::now() >= due {
                (due, furthest) = (Instant::now() + STRETCH, work.max(furthest).min(total));
                self.listener.progress(furthest, 0..total, &mut || self.builder.counts());
            }
            is_interrupted()
        };
        tool(&mut ToolRun { recording, options, search, span, is_interrupted })
    }
}
