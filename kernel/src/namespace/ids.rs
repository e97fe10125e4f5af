//! Ids on their way into and out of a guest.

use hindsight_vmm::Pid;

use super::PidNamespace;
use crate::kernel::Kernel;
use crate::task::Task;

impl Kernel {
    /// The id that the process knows a global one by.
    pub fn seen_by(&self, pid: Pid, id: Pid) -> Pid {
        self.processes.any(pid).map_or(id, |it| self.namespaces.pids.local(it.pids, id))
    }
}

impl Task<'_> {
    pub fn is_in_pid_namespace(&self) -> bool {
        self.process().pids != PidNamespace::FIRST
    }

    pub fn local(&self, id: Pid) -> Pid {
        self.kernel.seen_by(self.pid, id)
    }

    /// For an id that the guest has named.
    pub fn global(&self, id: Pid) -> Pid {
        self.kernel.namespaces.pids.global(self.process().pids, id)
    }

    /// A global id as a system call returns it.
    pub fn id_value(&self, id: Pid) -> u64 {
        self.local(id).0.cast_unsigned().into()
    }

    /// For an id that the host has given.
    pub fn id_for_guest(&self, id: Pid) -> Pid {
        self.local(self.kernel.host.ids.for_guests(id))
    }

    /// For an id that the guest has named.
    pub fn id_for_host(&self, id: Pid) -> Pid {
        self.kernel.host.ids.for_host(self.global(id))
    }
}
