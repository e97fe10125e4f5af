//! Process groups, and stopping and continuing.
//!
//! A stopped process keeps its threads' waits, and none of its threads gets a turn.

use hindsight_vmm::Pid;

use super::{Change, Process};
use crate::kernel::Kernel;
use crate::signal::{SigInfo, Signal, Target};

impl Kernel {
    /// The session of a group that has a member, be it a zombie or one outside the guest.
    pub fn session_of_group(&self, group: Pid) -> Option<Pid> {
        let inherited = self.world.inherited();
        let member = self.processes.all().find(|(_, it)| it.group == group);
        member.map(|(_, it)| it.session).or((group == inherited.group).then_some(inherited.session))
    }

    /// Signals every member, with no check of permissions.
    pub fn signal_group(&mut self, group: Pid, info: SigInfo) {
        for pid in self.processes.group_members(group) {
            self.send_signal(Target::Process(pid), info);
        }
    }

    /// Whether no member has a parent in another group of the session, which could continue it.
    pub fn is_orphaned_group(&self, group: Pid) -> bool {
        let inherited = self.world.inherited();
        if group == inherited.group && group != inherited.session {
            // The user's shell made it.
            return false;
        }
        let anchors = |pid: Pid, member: &Process| match self.processes.get(member.parent) {
            Some(parent) => parent.group != group && parent.session == member.session,
            None => pid == inherited.pid && group != inherited.group && member.session != pid,
        };
        !self.processes.iter().any(|(pid, member)| member.group == group && anchors(pid, member))
    }

    /// The groups with a stopped member that the end of `pid` could orphan.
    pub fn groups_at_stake(&self, pid: Pid) -> Vec<Pid> {
        let children = self.processes.get(pid).into_iter().flat_map(|it| &it.family.children);
        let related = children.chain([&pid]).filter_map(|&pid| self.processes.get(pid));
        let mut groups: Vec<_> = related.map(|process| process.group).collect();
        groups.sort_unstable();
        groups.dedup();
        groups.retain(|&group| {
            self.processes.values().any(|it| it.group == group && it.stopped.is_some())
                && !self.is_orphaned_group(group)
        });
        groups
    }

    /// `_exit(2)`: nobody could continue a stopped member of a group that has become orphaned.
    pub fn hang_up_if_orphaned(&mut self, group: Pid) {
        if self.is_orphaned_group(group)
            && self.processes.values().any(|it| it.group == group && it.stopped.is_some())
        {
            for signal in [Signal::SIGHUP, Signal::SIGCONT] {
                self.signal_group(group, SigInfo::from_kernel(signal));
            }
        }
    }

    /// Takes the default action of a stop signal.
    pub fn stop_process(&mut self, pid: Pid, signal: Signal, sender: Option<Pid>) {
        let Some(group) = self.processes.get(pid).map(|process| process.group) else { return };
        if signal != Signal::SIGSTOP && self.is_orphaned_group(group) {
            return;
        }
        if let Some(process) = self.processes.get_mut(pid) {
            process.stopped = Some(signal);
        }
        self.interrupt_host_calls(pid);
        self.note_job_change(pid, true);
        self.tell_parent(pid, Change::Stopped(signal));
        if pid == self.first_pid() {
            self.first_process_stopped(signal, sender);
        }
    }

    /// What `SIGCONT` does as it is sent, whether or not it is blocked or ignored.
    pub fn continue_process(&mut self, pid: Pid) {
        self.machine.board().inspect(|board| board.resume_process(self.host.ids.for_host(pid)));
        self.note_job_change(pid, false);
        if self.let_run(pid) {
            self.tell_parent(pid, Change::Continued);
        }
    }

    /// Ends a stop without telling anyone. False if the process was not stopped.
    pub fn let_run(&mut self, pid: Pid) -> bool {
        let Some(process) = self.processes.get_mut(pid).filter(|it| it.stopped.is_some()) else {
            return false;
        };
        (process.stopped, process.family.unreported) = (None, None);
        for tid in self.processes.tids(pid) {
            self.scheduler.enqueue(tid);
            // Linux starts the call again, which may now find itself in a terminal's background.
            self.scheduler.wake_poller(tid);
        }
        true
    }
}
