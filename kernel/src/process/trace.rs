//! Threads that another guest holds still with `ptrace`, as LeakSanitizer does to scan them.
//!
//! An attached thread gets no turn until it is released. It keeps its wait, if it has one.

use crate::process::thread::Thread;
use hindsight_vmm::Pid;

use crate::kernel::Kernel;

impl Kernel {
    /// Lets the traced threads that pass `test` run again.
    pub fn release_tracees(&mut self, test: impl Fn(&Thread) -> bool) {
        let traced = self.processes.threads().filter(|it| it.trace.is_some() && test(it));
        for tid in traced.map(|it| it.tid).collect::<Vec<_>>() {
            if let Some(thread) = self.processes.thread_mut(tid) {
                thread.trace = None;
            }
            self.scheduler.enqueue(tid);
        }
    }

    /// The process of the thread, if `tracer` has yet to hear of its stop.
    pub fn take_trace_stop(&mut self, tracer: Pid, tid: Pid, keep: bool) -> Option<Pid> {
        let thread = self.processes.thread_mut(tid)?;
        let trace = thread.trace.as_mut().filter(|it| it.tracer == tracer && it.unreported)?;
        trace.unreported = keep;
        Some(thread.pid)
    }
}
