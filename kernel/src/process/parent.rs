//! What a parent is told of its children, and who adopts orphans.
//!
//! A process that ends is a zombie until its parent waits for it. One whose parent is no guest is
//! reaped at once, as the world's `init` would do.

use hindsight_vmm::Pid;

use super::Change;
use crate::kernel::Kernel;
use crate::scheduler::Wake;
use crate::signal::{SigInfo, Signal, Target};
use crate::time::clock_ticks;

const INIT: Pid = Pid(1);

impl Kernel {
    /// Notes a change for `wait`, and signals the parent as its action for `SIGCHLD` asks.
    pub fn tell_parent(&mut self, pid: Pid, change: Change) {
        let Some(child) = self.processes.any_mut(pid) else { return };
        child.family.unreported = Some(change);
        let (parent, uid, time) = (child.parent, child.credentials.uid.real, child.cpu_time);
        let ended = matches!(change, Change::Ended(_));
        let signal = if ended { child.family.exit_signal } else { Some(Signal::SIGCHLD) };
        let Some(action) = self.processes.get(parent).map(|it| it.signals.action(Signal::SIGCHLD))
        else {
            return self.processes.reap(pid);
        };
        let is_sigchld = signal == Some(Signal::SIGCHLD);
        let muted = is_sigchld && (action.is_ignore() || !ended && action.has(libc::SA_NOCLDSTOP));
        if let Some(signal) = signal.filter(|_| !muted) {
            let (code, status) = change.code_and_status();
            let info = SigInfo::from_child(signal, code, pid, uid, status, clock_ticks(time));
            self.send_signal(Target::Process(parent), info);
        }
        if is_sigchld && (action.is_ignore() || action.has(libc::SA_NOCLDWAIT)) {
            self.processes.reap(pid);
        }
        self.wake_waiters(parent);
    }

    /// The same for the process that traces a thread.
    pub fn tell_tracer(&mut self, tracer: Pid, (tid, uid): (Pid, u32), change: Change) {
        let Some(action) = self.processes.get(tracer).map(|it| it.signals.action(Signal::SIGCHLD))
        else {
            return;
        };
        if !action.is_ignore()
            && (matches!(change, Change::Ended(_)) || !action.has(libc::SA_NOCLDSTOP))
        {
            let (code, status) = change.code_and_status();
            let status = if code == libc::CLD_TRAPPED { status & 0x7f } else { status };
            self.send_signal(
                Target::Process(tracer),
                SigInfo::from_child(Signal::SIGCHLD, code, tid, uid, status, 0),
            );
        }
        self.wake_waiters(tracer);
    }

    fn wake_waiters(&mut self, pid: Pid) {
        for tid in self.processes.tids(pid) {
            if self.processes.thread(tid).is_some_and(|thread| thread.awaits_children) {
                self.scheduler.wake(tid, Wake::Ready);
            }
        }
    }

    /// `PR_SET_PDEATHSIG` is about the thread that made the child, not about its whole process.
    pub fn send_parent_death_signals(&mut self, parent: Pid, children: &[Pid]) {
        let Some(uid) = self.processes.any(parent).map(|it| it.credentials.uid.real) else {
            return;
        };
        for &child in children {
            let number = self.processes.get(child).map(|it| it.attributes.parent_death_signal);
            if let Ok(signal) = Signal::new(number.unwrap_or(0).into()) {
                let info = SigInfo::from_process(signal, libc::SI_USER, parent, uid);
                self.send_signal(Target::Process(child), info);
            }
        }
    }

    /// Gives the children of a process that has just ended to the nearest subreaper, or to `init`.
    pub fn orphan_children(&mut self, pid: Pid) {
        let Some(process) = self.processes.any_mut(pid) else { return };
        let (children, parent) = (std::mem::take(&mut process.family.children), process.parent);
        let pids = process.pids;
        let is_near = |id: &Pid| self.processes.get(*id).is_some_and(|it| it.pids == pids);
        let heir = std::iter::successors(Some(parent), |&it| Some(self.processes.get(it)?.parent))
            .take_while(is_near)
            .find(|&it| self.processes.get(it).is_some_and(|it| it.attributes.subreaper))
            .or(self.namespaces.pids.init(pids))
            .unwrap_or(INIT);
        let heir_thread = self.processes.tids(heir).first().copied().unwrap_or(heir);
        self.send_parent_death_signals(pid, &children);
        for child in children {
            self.halt(child);
            let Some(process) = self.processes.any_mut(child) else { continue };
            process.parent = heir;
            process.family.parent_thread = heir_thread;
            process.family.exit_signal = Some(Signal::SIGCHLD);
            let change = process.family.unreported;
            if let Some(heir) = self.processes.get_mut(heir) {
                heir.family.children.push(child);
            }
            if let Some(change @ Change::Ended(_)) = change {
                self.tell_parent(child, change);
            }
        }
    }
}
