//! How tracing begins and ends, and follows a tracee through `clone`, `execve` and its exit.

use hindsight_vmm::{ExitStatus, Pid};
use syscalls::Sysno;

use super::{CallTracing, ThreadTrace, Tracee, TraceeExit, Tracer};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::process::Change;
use crate::process::thread::Thread;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;

impl Kernel {
    /// The threads that the process traces.
    pub fn tracees_of(&self, pid: Pid) -> impl Iterator<Item = (&Thread, &Tracee)> {
        let threads = self.tracing.is_used.then(|| self.processes.threads()).into_iter().flatten();
        threads
            .filter_map(|it| Some((it, it.trace.tracee.as_ref()?)))
            .filter(move |it| it.1.tracer.pid == pid)
    }

    pub fn exits_for(&self, pid: Pid) -> impl Iterator<Item = TraceeExit> {
        self.tracing.exits.iter().copied().filter(move |it| it.tracer.pid == pid)
    }

    /// Only now does a process's parent hear of its end.
    pub fn forget_exit(&mut self, tid: Pid) {
        let position = self.tracing.exits.iter().position(|it| it.tid == tid);
        let exit = position.map(|it| self.tracing.exits.remove(it));
        if let Some(exit) = exit.filter(|_| self.processes.zombie(tid).is_some()) {
            self.tell_parent(tid, Change::Ended(exit.status));
        }
    }

    pub fn attach(&mut self, tid: Pid, tracee: Tracee) {
        self.tracing.is_used = true;
        let Some(mut task) = self.task(tid) else { return };
        task.kernel.halt(task.pid);
        task.thread_mut().trace.tracee = Some(tracee);
        if task.process().stopped.is_some() {
            self.request_trap(tid);
        }
    }

    pub fn detach(&mut self, tid: Pid, signal: Option<SigInfo>) {
        if let Some(mut task) = self.task(tid) {
            task.resume(CallTracing::Off, false, signal);
            task.thread_mut().trace.tracee = None;
        }
    }

    fn report_exit(&mut self, tracer: Tracer, (pid, tid): (Pid, Pid), status: ExitStatus) {
        let Some((group, uid)) =
            self.processes.any(pid).map(|it| (it.group, it.credentials.uid.real))
        else {
            return;
        };
        self.tracing.exits.push(TraceeExit { tracer, tid, group, uid, status });
        self.tell_tracer(tracer.pid, (tid, uid), Change::Ended(status));
    }

    /// The thread is about to end. Its tracees are free, and its own tracer is told, though of a leader only when the process ends.
    pub fn end_tracing(&mut self, tid: Pid, status: ExitStatus) {
        let Some(thread) = self.processes.thread_mut(tid).filter(|_| self.tracing.is_used) else {
            return;
        };
        let (own, tracee) = (Tracer { pid: thread.pid, tid }, thread.trace.tracee.take());
        match tracee.map(|it| it.tracer) {
            Some(tracer) if tid != own.pid => self.report_exit(tracer, (own.pid, tid), status),
            tracer if tid == own.pid => {
                self.processes.get_mut(tid).into_iter().for_each(|it| it.family.tracer = tracer)
            }
            _ => {}
        }
        let tracees = self.tracees_of(own.pid).filter(|it| it.1.tracer == own);
        for (tid, options, stop) in
            Vec::from_iter(tracees.map(|(thread, it)| (thread.tid, it.options, thread.trace.stop)))
        {
            // A signal that the tracer has not seen is not lost.
            self.detach(
                tid,
                stop.filter(|it| !it.is_reported && it.code < 0x80).and_then(|it| it.info),
            );
            if options & libc::PTRACE_O_EXITKILL != 0 {
                self.send_signal(Target::Thread(tid), SigInfo::from_kernel(Signal::SIGKILL));
            }
        }
        let exits = self.exits_for(own.pid).filter(|it| it.tracer == own);
        Vec::from_iter(exits).into_iter().for_each(|it| self.forget_exit(it.tid));
    }

    /// Tells of a process's end: first its tracer, unless that is its parent anyway.
    pub fn announce_end(&mut self, pid: Pid, status: ExitStatus) {
        let tracer = self
            .processes
            .any(pid)
            .and_then(|process| process.family.tracer.filter(|it| it.pid != process.parent));
        match tracer.filter(|it| self.processes.has_thread(it.tid)) {
            Some(tracer) => self.report_exit(tracer, (pid, pid), status),
            None => self.tell_parent(pid, Change::Ended(status)),
        }
    }
}

impl Task<'_> {
    /// The task has made the thread `child` with these flags of `clone`.
    pub fn trace_child(&mut self, child: Pid, flags: i32, exit_signal: Option<Signal>) {
        let Some(own) = self.tracee() else { return };
        let event = match exit_signal {
            _ if flags & libc::CLONE_VFORK != 0 => libc::PTRACE_EVENT_VFORK,
            Some(Signal::SIGCHLD) => libc::PTRACE_EVENT_FORK,
            _ => libc::PTRACE_EVENT_CLONE,
        };
        let is_reported = own.wants(event) && flags & libc::CLONE_UNTRACED == 0;
        let (tracee, number) =
            (Tracee::new(own.tracer, own.is_seized, own.options), self.thread().trace.call);
        if is_reported {
            self.note_event(event, self.id_for_tracer(child));
        } else if flags & libc::CLONE_PTRACE == 0 {
            return;
        }
        let is_seized = tracee.is_seized;
        self.kernel.attach(child, tracee);
        self.kernel.processes.thread_mut(child).into_iter().for_each(|it| it.trace.call = number);
        match is_seized {
            true => self.kernel.request_trap(child),
            false => {
                let info = SigInfo::from_process(Signal::SIGSTOP, libc::SI_USER, Pid(0), 0);
                self.kernel.send_signal(Target::Thread(child), info);
            }
        }
    }

    pub fn id_for_tracer(&self, id: Pid) -> u64 {
        let tracer = self.tracee().map_or(self.pid, |it| it.tracer.pid);
        self.kernel.seen_by(tracer, id).0.cast_unsigned().into()
    }

    /// The thread is about to take the place of all its process's. Gives what it then has of its tracing.
    pub fn keep_tracing(&mut self) -> ThreadTrace {
        let (old, new) =
            (Tracer { pid: self.pid, tid: self.tid }, Tracer { pid: self.pid, tid: self.pid });
        let tracee = self
            .thread_mut()
            .trace
            .tracee
            .take()
            .map(|it| Tracee { debug: Default::default(), ..it });
        let others = self.kernel.processes.tids(self.pid).into_iter().filter(|&it| it != old.tid);
        others.for_each(|tid| self.kernel.end_tracing(tid, ExitStatus::Exited(0)));
        self.process_mut().family.tracer = None;
        for tid in Vec::from_iter(self.kernel.tracees_of(self.pid).map(|it| it.0.tid)) {
            let tracee =
                self.kernel.processes.thread_mut(tid).and_then(|it| it.trace.tracee.as_mut());
            tracee.into_iter().for_each(|it| it.tracer = new);
        }
        self.kernel
            .tracing
            .exits
            .iter_mut()
            .filter(|it| it.tracer == old)
            .for_each(|it| it.tracer = new);
        ThreadTrace {
            call: tracee.as_ref().map(|_| Sysno::execve as u64),
            tracee,
            ..ThreadTrace::default()
        }
    }

    /// The thread has a new program, and had the id `former` before.
    pub fn report_exec(&mut self, former: Pid) -> Result<(), RunError> {
        let Some(tracee) = self.tracee() else { return Ok(()) };
        let event = tracee
            .wants(libc::PTRACE_EVENT_EXEC)
            .then(|| (libc::PTRACE_EVENT_EXEC, self.id_for_tracer(former)));
        if event.is_none() && !tracee.is_seized {
            self.raise(Signal::SIGTRAP);
        }
        self.return_after(event, 0)
    }
}
