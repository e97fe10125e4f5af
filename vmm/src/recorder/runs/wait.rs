//! Waiting for runs that are under way.

use std::time::{Duration, Instant};

use hindsight_replay_log::ThreadId;

use super::{GRACE, PATIENCE};
use crate::error::VmmError;
use crate::helper::Helper;
use crate::recorder::{Ran, Recorder};

/// How often a run that is overdue is checked for what could keep it from ending.
const LIFE_CHECK: Duration = Duration::from_millis(200);
/// How often an idle recorder looks whether the events that wait for a digest or a stored file can be logged.
const DIGEST_CHECK: Duration = Duration::from_millis(50);

impl Recorder {
    /// Another thread now waits for this one's slice to end.
    pub fn contest(&mut self, thread: ThreadId) {
        let run = self.runs.iter_mut().find(|run| run.thread == thread && !run.is_contested);
        if let Some(run) = run {
            (run.is_contested, run.is_urged) = (true, true);
            run.deadline = run.deadline.min(Instant::now() + GRACE);
            run.last_check = run.deadline;
            run.anchor_due = Instant::now() + PATIENCE;
        }
    }

    /// Goes on with each run that has left the cache.
    pub fn serve_runs(&mut self) -> Result<(), VmmError> {
        let mut index = 0;
        for _ in 0..self.runs.len() {
            let run = &self.runs[index];
            if run.is_under_way() && self.machine.memory(run.space)?.helper().has_stopped() {
                let mut run = self.runs.remove(index);
                self.resume(&mut run)?;
                self.runs.push(run);
                self.count_busy_cores();
            } else {
                index += 1;
            }
        }
        Ok(())
    }

    /// Waits until a run has ended or there may be a notice, or for `time` at most.
    pub fn wait(&mut self, time: Option<Duration>) -> Result<(), VmmError> {
        let Some(board) = self.board().cloned() else { return Ok(()) };
        let time = time.into_iter().chain(self.time_to_next_capture()).min();
        let end = time.and_then(|time| Instant::now().checked_add(time));
        if self.runs.is_empty() {
            let digests = (!self.order.is_empty()).then_some(DIGEST_CHECK);
            let time = time.into_iter().chain(digests).min();
            board.sleep(board.rung(), time, || board.has_notice());
            return Ok(());
        }
        self.close()?;
        loop {
            let rung = board.rung();
            self.take_in_copies()?;
            self.serve_runs()?;
            let now = Instant::now();
            if self.next_ended().is_some() || board.has_notice() || end.is_some_and(|it| it <= now)
            {
                return Ok(());
            }
            let patience = self.watch_runs(now)?;
            self.write_what_is_due()?;
            if self.log.is_snapshot_due() {
                return Ok(());
            }
            let has_stopped = || self.helpers().any(Helper::has_stopped);
            let Some(latest) = self.helpers().last() else { return Ok(()) };
            latest.spin_for_run(|| board.rung() != rung || has_stopped());
            if !has_stopped() {
                let left = end.map_or(patience, |end| patience.min(end - now));
                board.sleep(rung, Some(left), has_stopped);
                if latest.has_stopped() {
                    latest.note_slept();
                }
            }
        }
    }

    /// Waits a little for this run alone, and takes it up if it ends. Otherwise a tight writer to a file could halt those
    /// that map it each time before they have woken, or before the kernel has answered their calls.
    pub(super) fn attend(&mut self, thread: ThreadId) -> Result<Option<Ran>, VmmError> {
        self.halts.remove(&thread);
        let end = Instant::now() + GRACE;
        let Some(board) = self.board().cloned() else { return Ok(None) };
        loop {
            let rung = board.rung();
            self.serve_runs()?;
            if self.runs.iter().any(|run| run.thread == thread && !run.is_under_way()) {
                return self.take_up(thread);
            }
            let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(None) };
            let helper = self.machine.helper(thread)?;
            board.sleep(rung, Some(left), || helper.has_stopped());
        }
    }

    /// Urges the runs whose time is up, and says how long it is until they need another look.
    fn watch_runs(&mut self, now: Instant) -> Result<Duration, VmmError> {
        let mut patience = if self.storing.is_idle() { LIFE_CHECK } else { DIGEST_CHECK };
        for run in &mut self.runs {
            let (helper, is_late) = (self.machine.memory(run.space)?.helper(), now >= run.deadline);
            let is_overdue = now >= run.last_check + LIFE_CHECK;
            if is_overdue {
                run.last_check = now;
            }
            helper.check_run(is_overdue)?;
            if is_late || run.is_urged {
                helper.urge_run(is_late);
            }
            if run.may_go_direct {
                if now >= run.anchor_due {
                    helper.insist();
                }
                patience = patience.min((run.anchor_due - now).max(GRACE));
            }
            // It may yet enter a call that waits, and the later it is, the less likely that is.
            let late = || (now - run.deadline).max(GRACE);
            patience = patience.min(if is_late { late() } else { run.deadline - now });
        }
        Ok(patience)
    }
}
