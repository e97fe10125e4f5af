//! Counts what processes use, and enforces the limits on CPU time and on their number.

use std::time::Duration;

use hindsight_vmm::Pid;

use super::{Process, Usage};
use crate::credentials::Capability;
use crate::kernel::Kernel;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;

impl Kernel {
    /// Call before the process leaves its space.
    pub fn note_resident_size(&mut self, pid: Pid) {
        let Some(usage) = self.processes.get(pid).map(|it| self.usage(it)) else { return };
        let bytes = usage.most_resident_bytes;
        if let Some(process) = self.processes.get_mut(pid) {
            process.most_resident_bytes = bytes;
        }
    }

    /// Without its children's.
    pub fn usage(&self, process: &Process) -> Usage {
        let resident =
            if process.threads.is_empty() { 0 } else { self.resident_bytes(process.space) };
        Usage {
            cpu_time: process.cpu_time,
            most_resident_bytes: process.most_resident_bytes.max(resident),
        }
    }
}

impl Task<'_> {
    /// Counts time that the thread has run, and enforces `RLIMIT_CPU`.
    pub fn charge(&mut self, time: Duration) {
        self.thread_mut().cpu_time += time;
        let process = self.process_mut();
        process.cpu_time += time;
        let seconds = process.cpu_time.as_secs();
        let limit = &mut process.limits[libc::RLIMIT_CPU as usize];
        let signal = if seconds >= limit.hard {
            Signal::SIGKILL
        } else if seconds >= limit.soft {
            // This is how Linux repeats the signal each second.
            limit.soft += 1;
            Signal::SIGXCPU
        } else {
            return;
        };
        self.kernel.send_signal(Target::Process(self.pid), SigInfo::from_kernel(signal));
    }

    /// Whether `RLIMIT_NPROC` allows one more thread. Only guests count against it.
    pub fn may_add_thread(&self) -> bool {
        let (process, kernel) = (self.process(), &self.kernel);
        let (limit, uid) = (process.limit(libc::RLIMIT_NPROC), process.credentials.uid.real);
        let owned = || {
            let processes = kernel.processes.all().filter(|(_, it)| it.credentials.uid.real == uid);
            processes.map(|(_, it)| it.threads.len().max(1) as u64).sum::<u64>()
        };
        ((kernel.processes.thread_count() + kernel.processes.zombie_count()) as u64) < limit
            || uid == 0
            || process.is_capable(Capability::SysResource)
            || owned() < limit
    }
}
