//! Stopping for a tracer, and going on.

use hindsight_vmm::Pid;

use super::{CallTracing, StopKind, TraceStop};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::process::Change;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;

/// Linux's, which the C library lacks.
pub const EVENT_STOP: i32 = 128;

/// What a thread's tracer leaves it to do.
#[derive(PartialEq, Eq)]
pub enum Readiness {
    Stopped,
    /// It has done something, and must be looked at again.
    Changed,
    Free,
}

impl Task<'_> {
    /// The thread has a tracer.
    pub(super) fn stop_for_tracer(
        &mut self,
        (code, info, kind): (i32, Option<SigInfo>, StopKind),
        then: impl FnOnce(&mut Task, Option<SigInfo>) -> Result<(), RunError> + 'static,
    ) {
        self.kernel.tracing.stops += 1;
        let (tid, number) = (self.tid, self.kernel.tracing.stops);
        let trace = &mut self.thread_mut().trace;
        trace.stop = Some(TraceStop { code, info, kind, is_reported: false, number });
        trace.then = Some(Box::new(then));
        if let Some(tracer) = trace.tracee.as_ref().map(|it| it.tracer) {
            let uid = self.process().credentials.uid.real;
            self.kernel.tell_tracer(tracer.pid, (tid, uid), Change::Trapped(code));
        }
    }

    /// A stop that is for no signal.
    pub(super) fn trap_of(&self, code: i32, kind: StopKind) -> (i32, Option<SigInfo>, StopKind) {
        let signal = Signal::new(code & 0x7f).unwrap_or(Signal::SIGTRAP);
        let (tid, uid) = (self.local(self.tid), self.process().credentials.uid.real);
        (code, Some(SigInfo::from_process(signal, code, tid, uid)), kind)
    }

    /// `event` is a `PTRACE_EVENT_*`.
    pub fn stop_at_event(
        &mut self,
        event: i32,
        message: u64,
        then: impl FnOnce(&mut Task) -> Result<(), RunError> + 'static,
    ) {
        self.tracee_mut().into_iter().for_each(|it| it.message = message);
        let kind =
            if event == libc::PTRACE_EVENT_SECCOMP { StopKind::Seccomp } else { StopKind::Other };
        self.stop_for_tracer(self.trap_of(libc::SIGTRAP | event << 8, kind), |task, _| then(task));
    }

    /// Lets the tracer drop or change a signal that the thread has taken from its queue.
    pub fn stop_at_signal(&mut self, signal: Signal, info: SigInfo) {
        self.stop_for_tracer(
            (signal.number().into(), Some(info), StopKind::Other),
            |task, info| match info.and_then(|info| Some((info.signal().ok()?, info))) {
                Some((signal, info)) if task.thread().signals.mask.contains(signal) => {
                    task.kernel.send_signal(Target::Thread(task.tid), info);
                    Ok(())
                }
                Some((signal, info)) => task.act_on_signal(signal, info),
                None => Ok(()),
            },
        );
    }

    /// Whether it must leave its system call, in order to stop.
    pub fn owes_trap(&self) -> bool {
        self.tracee().is_some_and(|it| it.owes_trap) && self.thread().vfork_child.is_none()
    }

    /// A group stop, or what `PTRACE_INTERRUPT` has asked for.
    fn trap(&mut self) {
        let (stopped, is_seized) =
            (self.process().stopped, self.tracee().is_some_and(|it| it.is_seized));
        self.tracee_mut().into_iter().for_each(|it| it.owes_trap = false);
        let signal = i32::from(stopped.unwrap_or(Signal::SIGTRAP).number());
        match (is_seized, stopped) {
            (true, _) => self.stop_for_tracer(
                self.trap_of(signal | EVENT_STOP << 8, StopKind::Other),
                |_, _| Ok(()),
            ),
            (false, Some(_)) => {
                self.stop_for_tracer((signal, None, StopKind::Other), |_, _| Ok(()))
            }
            (false, None) => {}
        }
    }

    /// Call before anything else is done for a thread that is to run.
    pub fn see_to_tracer(&mut self) -> Result<Readiness, RunError> {
        self.disarm()?;
        let is_killed = self.process().signals.pending.set().contains(Signal::SIGKILL);
        let trace = &mut self.thread_mut().trace;
        if is_killed {
            (trace.stop, trace.then) = (None, None);
        } else if trace.stop.is_some() {
            return Ok(Readiness::Stopped);
        } else if let Some(then) = trace.then.take() {
            let injected = trace.injected.take();
            return then(self, injected).map(|()| Readiness::Changed);
        } else if self.owes_trap() && !self.kernel.scheduler.is_blocked(self.tid) {
            self.trap();
            return Ok(Readiness::Changed);
        }
        Ok(Readiness::Free)
    }

    /// Ends the thread's stop. A `signal` that is not the stop's own comes from the tracer.
    pub fn resume(&mut self, calls: CallTracing, steps: bool, signal: Option<SigInfo>) {
        self.tracee_mut().into_iter().for_each(|it| (it.calls, it.steps) = (calls, steps));
        let trace = &mut self.thread_mut().trace;
        if let Some(stop) = trace.stop.take() {
            let own = stop.info.filter(|_| stop.code < 0x80);
            trace.injected =
                signal.map(|new| own.filter(|it| it.signal() == new.signal()).unwrap_or(new));
        }
        self.kernel.scheduler.enqueue(self.tid);
    }

    /// `PTRACE_LISTEN`. False unless the thread is in a stop that allows that.
    pub fn listen(&mut self) -> bool {
        let stop = self.thread_mut().trace.stop.as_mut().filter(|it| it.code >> 8 == EVENT_STOP);
        let listens =
            stop.map(|it| (it.kind, it.is_reported) = (StopKind::Listening, true)).is_some();
        if listens && self.owes_trap() {
            self.kernel.request_trap(self.tid);
        }
        listens
    }
}

impl Kernel {
    /// Has a tracee stop as soon as it can. One that only listens stops anew.
    pub fn request_trap(&mut self, tid: Pid) {
        let Some(thread) = self.processes.thread_mut(tid) else { return };
        let Some(tracee) = &mut thread.trace.tracee else { return };
        tracee.owes_trap = true;
        thread.trace.stop.take_if(|it| it.kind == StopKind::Listening);
        let pid = thread.pid;
        self.halt(pid);
        self.scheduler.enqueue(tid);
    }

    /// The process has been stopped, or continued. A tracer that has not seized a thread hears only of the first.
    pub fn note_job_change(&mut self, pid: Pid, is_stopped: bool) {
        for tid in self
            .processes
            .tids(pid)
            .into_iter()
            .filter(|_| self.tracing.is_used)
            .collect::<Vec<_>>()
        {
            let tracee = self.processes.thread(tid).and_then(|it| it.trace.tracee.as_ref());
            if tracee.is_some_and(|it| is_stopped || it.is_seized) {
                self.request_trap(tid);
            }
        }
    }
}
