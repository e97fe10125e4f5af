//! One thread's turn in a simulation, and the virtual time that it takes.

use std::time::Duration;

use hindsight_vmm::Stop;

use super::Simulator;
use super::faults::is_in_loader;
use super::plan::{Decision, Plan, Purpose};
use super::preemption::{PreemptionSearch, STRETCH_BITS, aimed_hold};
use super::run_limit::RunLimit;
use super::update::Update;
use crate::error::RunError;
use crate::scheduler::EnqueueReason;
use crate::task::Task;

const TICK_NANOS: u64 = 5;
pub const STRETCH_TICKS: u64 = 1 << STRETCH_BITS;
/// After this many ticks a thread lets the others go first.
const QUANTUM: u64 = 1 << 18;

/// How a seed shares the processor, apart from its preemptions.
pub enum Scheduling {
    Priorities,
    /// Threads take short turns. Those grow, or a long run would be all switches.
    RoundRobin {
        quantum: u64,
    },
    /// A thread has a new priority after each system call, as in partial-order sampling.
    Sampling(fastrand::Rng),
}

impl Scheduling {
    pub fn draw(plan: &Plan) -> Self {
        let mut random = plan.random(Purpose::Scheduling, &[]);
        match random.u8(..8) {
            0 => Self::RoundRobin { quantum: 1 << random.u32(4..14) },
            1 => Self::Sampling(random),
            _ => Self::Priorities,
        }
    }
}

/// How far one thread has come through its quantum, and through its stretch between two system calls.
#[derive(Default)]
pub struct Progress {
    /// The stretches that it has begun while there was another thread.
    chances: u64,
    /// Ticks into its stretch, once that has begun.
    ticks: Option<u64>,
    used_quantum: u64,
    search: Option<PreemptionSearch>,
    /// It has had a new priority since it last ran.
    has_drawn: bool,
    update: Option<Update>,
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
        let now = task.kernel.now();
        if let Some(&until) =
            self.pauses.get(&self.nodes.of(task.pid)).filter(|&&until| now < until)
        {
            task.kernel.scheduler.enqueue_as(task.tid, EnqueueReason::Woken);
            self.priorities.hold(task.tid, until);
            return Ok(false);
        }
        if self.reached.is_none() && !self.is_booting() && task.kernel.processes.thread_count() > 1
        {
            self.reached = Some(Vec::new());
            task.kernel.machine.stop_at(self.plan.aims.clone());
        }
        let limit = match self.plan.script {
            Some(_) => self.follow_script(task)?,
            None => self.follow_seed(task, progress)?,
        };
        let Some(limit) = limit else { return Ok(false) };
        let is_split = progress.update.take().map_or(Ok(false), |it| it.resume(task))?;
        let (stop, cost) = if is_split { RunLimit::Instructions(1) } else { limit }.run(task)?;
        let time = Duration::from_nanos(cost * TICK_NANOS);
        self.world.pass_time(time);
        self.running_time.add_run(time);
        (progress.used_quantum, progress.has_drawn) = (progress.used_quantum + cost, false);
        progress.ticks = match stop {
            Stop::Syscall(_) => None,
            _ => progress.ticks.map(|done| done + cost).filter(|&done| done < STRETCH_TICKS),
        };

        if let Stop::Reached(aim) = stop {
            let mut random = self.plan.random(Purpose::Aim, &[aim.site.address, aim.passes]);
            self.reached.get_or_insert_default().push(aim);
            task.answer_stop(stop, time, |task, call| self.system_call(task, call))?;
            progress.update = Update::begin(task)?;
            self.preempt(task, progress, aimed_hold(&mut random));
            return Ok(false);
        }

        if let Stop::Syscall(call) = stop {
            for other in self.progress.values_mut() {
                other.update.take_if(|it| it.is_ended_by(call));
            }
        }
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
        let has_rival = self.priorities.ready() != 0;
        let quantum = match &mut self.scheduling {
            Scheduling::RoundRobin { quantum } if has_rival => {
                let now = *quantum;
                *quantum =
                    QUANTUM.min(now + u64::from(progress.used_quantum >= now) * now.div_ceil(64));
                now
            }
            Scheduling::Sampling(random)
                if has_rival && progress.ticks.is_none() && !progress.has_drawn =>
            {
                self.priorities.redraw(tid, random);
                progress.has_drawn = true;
                QUANTUM
            }
            _ => QUANTUM,
        };
        if yields || progress.used_quantum >= quantum {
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
            (None, Some(ticks)) if quantum < QUANTUM => {
                Some(RunLimit::Ticks((STRETCH_TICKS - ticks).min(quantum)))
            }
            (None, Some(ticks)) => Some(RunLimit::Ticks(STRETCH_TICKS - ticks)),
            // The stretch has ended before the search did.
            (_, None) => None,
        };
        if let Some(PreemptionSearch { hold, .. }) = progress.search.take_if(|_| limit.is_none()) {
            self.preempt(task, progress, hold);
        }
        Ok(limit)
    }

    fn preempt(&self, task: &mut Task, progress: &mut Progress, hold: Duration) {
        progress.used_quantum = 0;
        task.kernel.scheduler.enqueue_as(task.tid, EnqueueReason::Yielded);
        self.priorities.hold(task.tid, task.kernel.now() + hold);
    }

    fn begin_stretch(&mut self, task: &mut Task, progress: &mut Progress) {
        progress.ticks = Some(0);
        if task.kernel.processes.thread_count() > 1 && !self.is_booting() && !is_in_loader(task) {
            let subject = task.tid.0.cast_unsigned();
            let decision = Decision { fault: None, subject, chance: progress.chances };
            progress.chances += 1;
            if progress.search.is_none()
                && let Some(mut random) = self.plan.take(decision, None)
            {
                progress.search = Some(PreemptionSearch::new(&self.plan, &mut random));
                self.preemptions.push(decision);
            }
        }
    }
}
