//! The boot of a guest kernel, which is the same whatever the plan. So the runs of a search can all branch from its end.

use std::collections::BTreeSet;

use hindsight_vmm::RawSyscall;

use super::Simulator;
use super::plan::Plan;
use super::turn::Scheduling;
use crate::task::Task;

/// It takes no decision.
pub fn plan() -> Plan {
    Plan { only: Some(BTreeSet::new()), ..Plan::default() }
}

impl Simulator {
    pub(super) fn is_booting(&self) -> bool {
        self.after_boot.is_some()
    }

    /// The run's own plan comes into force when the launcher draws a seed for the kernel.
    pub(super) fn watch_boot(&mut self, task: &Task, raw: RawSyscall) {
        let is_over = task.pid == task.kernel.first_pid()
            && raw.number == libc::SYS_getrandom.cast_unsigned();
        if let Some(plan) = self.after_boot.take_if(|_| is_over) {
            self.world.reseed(plan.entropy());
            self.priorities.restart(&plan);
            self.scheduling = Scheduling::draw(&plan);
            (self.plan, self.system_calls) = (plan, 0);
            self.boot_events = task.kernel.machine.event_count();
        }
    }
}
