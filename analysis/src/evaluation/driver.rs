//! Drives one job or many over the span, and tells the listener what they find.

use std::sync::OnceLock;
use std::sync::mpsc::Receiver;
use std::thread::{Builder, scope};

use hindsight_vmm::Moment;

use super::builder::ReportBuilder;
use super::job::Job;
use super::partition::Partition;
use super::pool::{CancelGuard, JobPool, Message};
use super::stand_in::Passage;
use super::{Listener, Settings};
use crate::error::{AnalysisError, Result};

/// Rather than replay this much work, look for the checkpoints that the jobs have saved.
const FAR: u64 = 1 << 30;

/// Each way to run it says whether it finished.
pub struct Driver<'a, 'b> {
    pub settings: Settings<'a>,
    pub listener: &'b mut dyn Listener,
    /// Another thread is reading it. One job needs it only to show its progress.
    pub partition: &'b OnceLock<Partition>,
    pub builder: ReportBuilder<'a>,
}

impl Driver<'_, '_> {
    /// Moves the report to the start of this shard, and gives its end, unless it is interrupted.
    pub fn narrow_to_shard(&mut self) -> Result<Option<Moment>> {
        let Settings { task, shard, .. } = self.settings;
        if shard.is_none() && (task.from, task.to) == (Moment::after(0), Moment::END) {
            return Ok(Some(Moment::END));
        }
        let partition = self.partition.wait();
        if let Some(moment) = partition.missing {
            return Err(AnalysisError::NoSuchMoment(moment));
        }
        if self.is_interrupted() {
            return Ok(None);
        }
        let cuts = partition.cuts_of(shard);
        self.builder.skip_to(cuts[0].moment);
        Ok(Some(cuts[cuts.len() - 1].moment))
    }

    fn is_interrupted(&self) -> bool {
        (self.settings.is_interrupted)()
    }

    /// `own` is this thread's job. With more than one, it only looks into the others' failures.
    pub fn run(&mut self, own: &mut Job, to: Moment) -> Result<bool> {
        if !self.examine(own, false)? {
            return Ok(false);
        }
        if self.builder.is_cut_short() {
            return Ok(true);
        }
        if self.settings.jobs > 1 { self.run_pool(own, to) } else { self.run_alone(own, to) }
    }

    /// Says false if the rest is left to [`Self::run`].
    pub fn follow_stand_in(&mut self, passages: Receiver<Passage>, own: &mut Job) -> Result<bool> {
        if self.partition.wait().may_have_crash {
            return Ok(false);
        }
        let mut console = self.listener.console();
        for (output, stretch) in passages {
            output.iter().for_each(|it| it.write_to(&mut *console));
            if self.builder.add_stretch(stretch, &mut own.timeline)? {
                return Ok(true);
            }
            self.save_and_tell_progress(own);
        }
        Ok(false)
    }

    fn run_alone(&mut self, job: &mut Job, to: Moment) -> Result<bool> {
        if !job.go_to(self.builder.reached(), self.settings.is_interrupted)? {
            return Ok(false);
        }
        while !self.is_interrupted() {
            let stretch = job.evaluate(to, self.settings.is_interrupted);
            let is_over = self.builder.add_stretch(stretch, &mut job.timeline)?;
            if !self.examine(job, true)? {
                break;
            }
            if is_over || self.builder.is_cut_short() {
                return Ok(true);
            }
            self.save_and_tell_progress(job);
        }
        Ok(false)
    }

    fn run_pool(&mut self, own: &mut Job, to: Moment) -> Result<bool> {
        let from = self.builder.reached();
        let between = self.partition.wait().cuts.iter().map(|cut| cut.moment);
        let mut cuts = vec![from];
        cuts.extend(between.filter(|&cut| from < cut && cut < to));
        cuts.dedup();
        cuts.push(to);
        let pool = &JobPool::new(cuts, self.settings.jobs, self.settings.task.keep_going);
        let Settings { recording, options, .. } = self.settings;
        scope(|scope| {
            let _cancel_guard = CancelGuard(pool);
            for number in 0..pool.jobs {
                Builder::new()
                    .spawn_scoped(scope, move || pool.work(number, recording, options))
                    .map_err(AnalysisError::StartJob)?;
            }
            self.follow(pool, own)
        })
    }

    fn follow(&mut self, pool: &JobPool, own: &mut Job) -> Result<bool> {
        // It stops only between stretches, so that a resumed replay prints nothing twice.
        let (mut has_printed, mut console) = (false, self.listener.console());
        while has_printed || !self.is_interrupted() {
            for message in pool.read().ok_or(AnalysisError::JobLost)? {
                has_printed = matches!(message, Message::Output(_));
                match message {
                    Message::Output(output) => output.write_to(&mut *console),
                    Message::Error(error) => return Err(error),
                    Message::Stretch(stretch) => {
                        let is_over = self.builder.add_stretch(stretch, &mut own.timeline)?;
                        if !self.examine(own, false)? {
                            return Ok(false);
                        }
                        let is_over = is_over || self.builder.is_cut_short();
                        if is_over || self.is_interrupted() {
                            return Ok(is_over);
                        }
                    }
                }
            }
            self.save_and_tell_progress(own);
        }
        Ok(false)
    }

    /// Looks into a site's first failure, if one has just been added. `is_there` says that `job`
    /// stands at it already. Says false if it is interrupted.
    fn examine(&mut self, job: &mut Job, is_there: bool) -> Result<bool> {
        let Some(found) = self.builder.unexamined() else { return Ok(true) };
        if !is_there {
            let (Settings { recording, options, .. }, work) = (self.settings, self.builder.work());
            if work.is_some_and(|work| work.saturating_sub(job.timeline.work()) > FAR) {
                job.timeline.save_failures();
                *job = Job::open(recording, options, self.listener.console())?;
            }
            if !job.visit(found, self.settings.is_interrupted)? {
                return Ok(false);
            }
        }
        self.builder.examine(&mut job.timeline, self.listener)
    }

    fn save_and_tell_progress(&mut self, own: &mut Job) {
        self.builder.save_if_due(&mut own.timeline, self.listener);
        if let Some(partition) = self.partition.get() {
            let (cuts, reached) = (partition.cuts_of(self.settings.shard), self.builder.reached());
            let work = cuts[cuts.partition_point(|cut| cut.moment <= reached).max(1) - 1].work;
            let span = cuts[0].work..cuts[cuts.len() - 1].work.max(cuts[0].work);
            self.listener.progress(work, span, &mut || self.builder.counts());
        }
    }
}
