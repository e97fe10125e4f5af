//! The one id that guests know by another number than the host does.
//!
//! To whoever started it, the first process has the recorder's pid. So it has that to guests as well.

use hindsight_vmm::Pid;

#[derive(Clone, Copy, Default)]
pub struct Ids {
    /// The first process's ids for guests and for the host, until it has been reaped.
    first: Option<(Pid, Pid)>,
    /// The recorder's group, and the host's group of the guests that are in it.
    job: (Pid, Pid),
}

impl Ids {
    pub fn new(first: Pid, group: Pid, on_host: Pid) -> Self {
        Self { first: Some((first, on_host)), job: (group, on_host) }
    }

    pub fn for_host(self, id: Pid) -> Pid {
        self.first.filter(|first| first.0 == id).map_or(id, |first| first.1)
    }

    pub fn for_guests(self, id: Pid) -> Pid {
        self.first.filter(|first| first.1 == id).map_or(id, |first| first.0)
    }

    pub fn group_for_host(self, group: Pid) -> Pid {
        if group == self.job.0 { self.job.1 } else { self.for_host(group) }
    }

    pub fn group_for_guests(self, group: Pid) -> Pid {
        if group == self.job.1 { self.job.0 } else { group }
    }

    /// Gives the host's id, which may now come to be another's.
    pub fn reap(&mut self, pid: Pid) -> Pid {
        self.first.take_if(|first| first.0 == pid).map_or(pid, |first| first.1)
    }
}
