//! One thread's turn in a simulation, and the virtual time that it takes.

use std::time::Duration;

use hindsight_vmm::Stop;

use super::Simulator;
use super::faults::is_in_loader;
use super::plan::Decision;
use super::preemption::{PreemptionSearch, STRETCH_BITS};
use super::run_limit::RunLimit;
use crate::error::RunError;
use crate::scheduler::EnqueueReason;
use crate::task::Task;

const TICK_NANOS: u64 = 5;
pub const STRETCH_TICKS: u64 = 1 << STRETCH_BITS;
/// After this many ticks a thread lets the others go first.
const QUANTUM: u64 = 1 << 18;

/// How far one thread has come through its quantum, and through its stretch between two system calls.
#[derive(Default)]
pub struct Progress {
    /// The stretches that it has begun while there was another thread.
    chances: u64,
    /// Ticks into its stretch, once that has begun.
    ticks: Option<u64>,
    used_quantum: u64,
    search: Option<PreemptionSearch>,
}

impl Simulator {
    /// Runs the thread to its next stop, and says whether its turn goes on.
    pub(super) fn advance(&mut self, task: &mut Task) -> Result<bool, RunError> {
        let mut progress = self.progress.remove(&task.tid).unwrap_or_default();
        let goes_on = self.advance_task(task, &mut progress)?;
        if task.kernel.processes.has_thread(task.tid) {
            self.progress.insert(task.tid, progress);
        }
        Ok(goes_on)
    }

    fn advance_task(&mut self, task: &mut Task, progress: &mut Progress) -> Result<bool, RunError> {
        let limit = match self.plan.script {
            Some(_) => self.follow_script(task)?,
            None => self.follow_seed(task, progress)?,
        };
        let Some(limit) = limit else { return Ok(false) };
        let (stop, cost) = limit.run(task)?;
        let time = Duration::from_nanos(cost * TICK_NANOS);
        self.world.pass_time(time);
        self.running_time.add_run(time);
        progress.used_quantum += cost;
        progress.ticks = match stop {
            Stop::Syscall(_) => None,
            _ => progress.ticks.map(|done| done + cost).filter(|&done| done < STRETCH_TICKS),
        };

        let threads = task.kernel.processes.thread_count();
        task.answer_stop(stop, time, |task, call| self.system_call(task, call))?;
        if task.kernel.processes.thread_count() > threads {
            // Priorities alone say which of the two goes first.
            task.kernel.scheduler.take_yield(task.tid);
        }
        task.kernel.process_events(task.kernel.now());
        if self.world.take_readiness_changed() {
            task.kernel.poll(Some(Duration::ZERO));
        }
        Ok(true)
    }

    /// How far the thread runs next, or `None` if its turn is over.
    fn follow_seed(
        &mut self,
        task: &mut Task,
        progress: &mut Progress,
    ) -> Result<Option<RunLimit>, RunError> {
        let (tid, now) = (task.tid, task.kernel.now());
        let yields = task.kernel.scheduler.take_yield(task.tid);
        if yields || progress.used_quantum >= QUANTUM {
            progress.used_quantum = 0;
            task.kernel.scheduler.enqueue_as(tid, EnqueueReason::Spent);
            return Ok(None);
        }
        if self.priorities.is_outranked(tid, now) {
            task.kernel.scheduler.enqueue_as(tid, EnqueueReason::Woken);
            return Ok(None);
        }
        if progress.ticks.is_none()
            && progress.search.as_mut().is_none_or(PreemptionSearch::outlasts_stretch)
        {
            self.begin_stretch(task, progress);
        }
        let limit = match (&mut progress.search, progress.ticks) {
            (Some(search), Some(ticks)) => search.next_limit(task, ticks)?,
            (None, Some(ticks)) => Some(RunLimit::Ticks(STRETCH_TICKS - ticks)),
            // The stretch has ended before the search did.
            (_, None) => None,
        };
        if let Some(PreemptionSearch { hold, .. }) = progress.search.take_if(|_| limit.is_none()) {
            progress.used_quantum = 0;
            task.kernel.scheduler.enqueue_as(tid, EnqueueReason::Yielded);
            self.priorities.hold(tid, now + hold);
        }
        Ok(limit)
    }

    fn begin_stretch(&mut self, task: &mut Task, progress: &mut Progress) {
        progress.ticks = Some(0);
        if task.kernel.processes.thread_count() > 1 && !is_in_loader(task) {
            let subject = task.tid.0.cast_unsigned();
            let decision = Decision { fault: None, subject, chance: progress.chances };
            progress.chances += 1;
            if progress.search.is_none()
                && let Some(mut random) = self.plan.take(decision)
            {
                progress.search = Some(PreemptionSearch::new(&self.plan, &mut random));
                self.preemptions.push(decision);
            }
        }
    }
}
