//! Drives the kernel's main loop on the virtual clock, and judges when the run is over.

use std::time::Duration;

use hindsight_vmm::Pid;

use super::{Ending, Simulator, Supervisor};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::run::Driver;
use crate::task::Task;
use crate::world::Node;

/// The kernel waits for some things, such as locks, by trying again and again. If nothing else has
/// happened for this long, it never will.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(60);

/// The running time that nodes get to start in, however soon the user's program ends.
const START_UP: Duration = Duration::from_millis(250);

pub struct VirtualTime<'a> {
    simulator: &'a mut Simulator,
    supervisor: &'a mut dyn Supervisor,
    /// The node of the thread that has the turn.
    node: Node,
    /// How many processes there were before the turn's latest step.
    processes: usize,
    /// When the last sleep ends that was begun before all threads came to wait.
    horizon: Option<Duration>,
    /// Whether the nodes have yet to reach their first wait.
    is_starting: bool,
}

impl<'a> VirtualTime<'a> {
    pub(super) fn new(simulator: &'a mut Simulator, supervisor: &'a mut dyn Supervisor) -> Self {
        let is_starting = simulator.nodes.count() != 0;
        Self {
            simulator,
            supervisor,
            node: Node::CHECKER,
            processes: 0,
            horizon: None,
            is_starting,
        }
    }

    /// Whether no thread will ever run again. Call when none is ready.
    fn is_deadlocked(&mut self, kernel: &Kernel) -> bool {
        let (now, last) = (kernel.now(), kernel.scheduler.last_deadline());
        let horizon = *self.horizon.get_or_insert(last.unwrap_or(now));
        let only_retries =
            |last| now > horizon + LONGEST_STANDSTILL && last < now + LONGEST_STANDSTILL;
        !self.simulator.world.has_alarm()
            && kernel.timers.next_wall_expiry().is_none()
            && kernel.scheduler.holds_until().is_none()
            && last.is_none_or(only_retries)
    }
}

impl Driver for VirtualTime<'_> {
    type Ending = Ending;

    fn notice(&mut self, text: &str) {
        self.supervisor.notice(text);
    }

    fn ending(&mut self, kernel: &mut Kernel) -> Option<Ending> {
        let used = self.simulator.running_time.get();
        match kernel.processes.first_status() {
            Some(_) if self.is_starting && used < START_UP => {}
            Some(status) => return Some(Ending::Finished(status)),
            None if self.simulator.hang_after.is_some_and(|it| used > it) => {
                return Some(Ending::Hang);
            }
            None => {}
        }
        self.supervisor.wants_to_stop().then_some(Ending::Stopped)
    }

    fn start_processes(&mut self, kernel: &mut Kernel) -> Result<(), RunError> {
        self.simulator.nodes.note_exits(kernel)?;
        self.simulator.nodes.start_due(kernel)
    }

    fn next_turn(&mut self, kernel: &mut Kernel) -> Result<Option<Pid>, RunError> {
        self.simulator.choose_successor();
        let turn = kernel.scheduler.next_turn().or_else(|| {
            kernel.process_events(kernel.now());
            kernel.poll(Some(Duration::ZERO));
            kernel.scheduler.next_turn()
        });
        let Some(Task { pid, tid, .. }) = turn.and_then(|(tid, _)| kernel.task(tid)) else {
            return Ok(None);
        };
        (self.node, self.processes) = (self.simulator.nodes.of(pid), kernel.processes.count());
        self.simulator.world.enter(self.node);
        Ok(Some(tid))
    }

    fn advance(&mut self, task: &mut Task) -> Result<bool, RunError> {
        self.horizon = None;
        self.simulator.advance(task)
    }

    fn after_step(&mut self, kernel: &mut Kernel, turn_goes_on: bool) {
        let before = std::mem::replace(&mut self.processes, kernel.processes.count());
        if self.processes > before {
            self.simulator.running_time.add_process();
        }
        if !turn_goes_on || self.processes != before {
            self.simulator.nodes.adopt_new_processes(kernel, self.node);
        }
    }

    fn idle(&mut self, kernel: &mut Kernel) -> Result<Option<Ending>, RunError> {
        if self.is_starting && kernel.scheduler.holds_until().is_none() {
            self.is_starting = false;
            if kernel.processes.first_status().is_some() {
                return Ok(None);
            }
        }
        if self.is_deadlocked(kernel) {
            return Ok(Some(Ending::Deadlock));
        }
        let before = kernel.now();
        kernel.idle()?;
        self.simulator.running_time.add_wait(kernel.now().saturating_sub(before));
        Ok(None)
    }
}
