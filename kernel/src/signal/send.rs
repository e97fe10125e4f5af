//! Sending signals.

use super::Target;
use hindsight_vmm::Pid;

use super::pending::Pending;
use super::{Action, SigInfo, SigSet, Signal};
use crate::kernel::Kernel;
use crate::scheduler::Wake;
use crate::task::Task;

impl Kernel {
    pub fn pending_mut(&mut self, target: Target) -> Option<&mut Pending> {
        match target {
            Target::Process(pid) => Some(&mut self.processes.get_mut(pid)?.signals.pending),
            Target::Thread(tid) => Some(&mut self.processes.thread_mut(tid)?.signals.pending),
        }
    }

    /// Queues a signal, with no check of permissions or limits.
    pub fn send_signal(&mut self, target: Target, info: SigInfo) {
        let (Ok(signal), Ok(pid)) = (info.signal(), self.processes.process_of(target.id())) else {
            return;
        };
        self.halt(pid);
        if signal == Signal::SIGCONT {
            self.discard_signals(pid, SigSet::STOPPING);
            self.continue_process(pid);
        } else if signal == Signal::SIGKILL {
            self.let_run(pid);
            let is_stopped =
                |tid: &Pid| self.processes.thread(*tid).is_some_and(|it| it.trace.stop.is_some());
            Vec::from_iter(self.processes.tids(pid).into_iter().filter(is_stopped))
                .into_iter()
                .for_each(|tid| self.scheduler.enqueue(tid));
        } else if SigSet::STOPPING.contains(signal) {
            self.discard_signals(pid, Signal::SIGCONT.into());
        }
        // A blocked signal is kept, as it may get a handler before it is unblocked.
        let blocked =
            self.processes.thread(target.id()).is_none_or(|it| it.signals.mask.contains(signal));
        let is_traced =
            self.processes.thread(target.id()).is_some_and(|it| it.trace.tracee.is_some());
        if !blocked
            && !is_traced
            && self.processes.get(pid).is_some_and(|it| it.signals.ignores(signal))
        {
            return;
        }
        // Whichever thread runs next must not get past these.
        let is_own =
            SigSet::ALL.blockable().contains(signal) || is_traced && signal == Signal::SIGSTOP;
        let target = if is_own { target } else { Target::Process(pid) };
        if let Some(pending) = self.pending_mut(target) {
            pending.push(signal, info);
        }
        if self.signal_pipes.note_signal(signal) {
            self.wake_pollers(pid);
        }
        match target {
            Target::Process(pid) => self.wake_for_signal(pid),
            Target::Thread(tid) => self.wake_thread_for_signal(tid),
        }
    }

    /// Gives a turn to each blocked thread of the process that has a signal to take.
    pub fn wake_for_signal(&mut self, pid: Pid) {
        if self.processes.get(pid).is_some_and(|it| !it.signals.pending.set().is_empty()) {
            self.processes.tids(pid).into_iter().for_each(|tid| self.wake_thread_for_signal(tid));
        }
    }

    fn wake_thread_for_signal(&mut self, tid: Pid) {
        if let Some(task) = self.task(tid)
            && task.kernel.scheduler.is_blocked(tid)
            && (task.next_signal().is_some() || task.has_awaited_signal())
        {
            self.scheduler.enqueue(tid);
        }
    }

    /// Drops pending signals from a process and all its threads.
    pub fn discard_signals(&mut self, pid: Pid, signals: SigSet) {
        let threads = self.processes.tids(pid).into_iter().map(Target::Thread);
        for target in threads.chain([Target::Process(pid)]) {
            if let Some(pending) = self.pending_mut(target) {
                pending.discard(signals);
            }
        }
    }

    /// Has the threads of the process look again at the descriptors that they wait for.
    pub fn wake_pollers(&mut self, pid: Pid) {
        for tid in self.processes.tids(pid) {
            match self.processes.thread(tid).is_some_and(|thread| thread.polls_host) {
                true => self.scheduler.wake(tid, Wake::Ready),
                false => self.scheduler.wake_poller(tid),
            }
        }
    }
}

impl Task<'_> {
    /// Describes a signal that this task sends.
    pub fn signal_from_self(&self, signal: Signal, code: i32) -> SigInfo {
        SigInfo::from_process(signal, code, self.pid, self.process().credentials.uid.real)
    }

    /// Sends the calling thread a signal that its system call provoked, such as `SIGPIPE`.
    pub fn raise(&mut self, signal: Signal) {
        let info = self.signal_from_self(signal, libc::SI_USER);
        self.kernel.send_signal(Target::Thread(self.tid), info);
    }

    pub fn blocks_or_ignores(&self, signal: Signal) -> bool {
        self.thread().signals.mask.contains(signal)
            || self.process().signals.action(signal).is_ignore()
    }

    /// Sends a signal that the thread cannot run on without taking. Blocked or ignored, it kills.
    pub fn force(&mut self, info: SigInfo) {
        let Ok(signal) = info.signal() else { return };
        if self.blocks_or_ignores(signal) {
            self.process_mut().signals.action_mut(signal).handler = Action::DEFAULT;
            self.set_mask(self.thread().signals.mask & !SigSet::from(signal));
        }
        self.kernel.send_signal(Target::Thread(self.tid), info);
    }
}
