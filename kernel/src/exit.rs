//! The end of threads and processes.

use hindsight_vmm::{ExitStatus, Occasion, Pid, SpaceId};

use crate::error::{RunError, tolerate};
use crate::futex::ANY_BITS;
use crate::heartbeat::Heartbeat;
use crate::kernel::Kernel;
use crate::process::Change;
use crate::scheduler::Wake;
use crate::signal::{SigInfo, Signal};
use crate::task::Task;
use crate::user::UserPtr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Thread,
    Process,
}

impl Task<'_> {
    /// The thread may first stop for its tracer.
    pub fn exit(&mut self, scope: Scope, status: ExitStatus) -> Result<(), RunError> {
        self.exit_after_stop(scope, status, None)
    }

    /// The same for the process, which this signal kills.
    pub fn die_of(&mut self, info: SigInfo) -> Result<(), RunError> {
        let signal = info.signal().unwrap_or(Signal::SIGKILL);
        self.exit_after_stop(
            Scope::Process,
            ExitStatus::Killed(signal.number()),
            Some((signal, info)),
        )
    }

    fn exit_after_stop(
        &mut self,
        scope: Scope,
        status: ExitStatus,
        cause: Option<(Signal, SigInfo)>,
    ) -> Result<(), RunError> {
        let is_wanted = self.tracee().is_some_and(|it| it.wants(libc::PTRACE_EVENT_EXIT));
        if !is_wanted || status == ExitStatus::Killed(Signal::SIGKILL.number()) {
            return self.exit_now(scope, status, cause);
        }
        let own = self.tid;
        for tid in self
            .kernel
            .processes
            .tids(self.pid)
            .into_iter()
            .filter(|&it| scope == Scope::Process && it != own)
        {
            self.kernel.end_tracing(tid, status);
            self.kernel.end_thread(tid)?;
        }
        let message = Change::Ended(status).wait_status().cast_unsigned().into();
        self.stop_at_event(libc::PTRACE_EVENT_EXIT, message, move |task| {
            task.kernel.machine.begin(task.id, Occasion::Tracer)?;
            task.exit_now(scope, status, cause)
        });
        Ok(())
    }

    fn exit_now(
        &mut self,
        scope: Scope,
        status: ExitStatus,
        cause: Option<(Signal, SigInfo)>,
    ) -> Result<(), RunError> {
        cause.map_or(Ok(()), |(signal, info)| self.log_signal(signal, info))?;
        let (pid, tid) = (self.pid, self.tid);
        if scope == Scope::Process || self.process().threads.len() == 1 {
            return self.kernel.end_process(pid, status);
        }
        let departure =
            self.is_real().then(|| self.kernel.machine.departure(self.id)).transpose()?;
        self.kernel.end_tracing(tid, status);
        self.kernel.end_thread(tid)?;
        departure.map_or(Ok(()), |departure| self.kernel.machine.dismiss(departure))?;
        let heir = self.kernel.processes.tids(pid).first().copied().unwrap_or(pid);
        let children = self.kernel.processes.move_children(pid, |maker| maker == tid, heir);
        self.kernel.send_parent_death_signals(pid, &children);
        Ok(())
    }

    /// Gives up what the thread holds in guest memory, for others that can see that memory.
    fn release_futexes(&mut self) -> Result<(), RunError> {
        tolerate(self.release_robust_futexes())?;
        self.release_owned_locks()?;
        let word = UserPtr::<u32>::new(self.thread().clear_tid);
        if !word.is_null() && self.shares_space() {
            tolerate(self.write(word, &0))?;
            if let Some(key) = tolerate(self.futex_key(word, false))? {
                tolerate(self.wake_futex(word, key, 1, ANY_BITS))?;
            }
        }
        Ok(())
    }
}

impl Kernel {
    /// Ends one thread. The caller ends the process, or gives it a new thread, if this was its last.
    pub fn end_thread(&mut self, tid: Pid) -> Result<(), RunError> {
        self.unblock(tid);
        self.futexes.cancel(tid);
        let Some(mut task) = self.task(tid) else { return Ok(()) };
        task.release_futexes()?;

        let Task { id, pid, .. } = task;
        self.scheduler.remove_thread(tid);
        if let Some(parent) =
            self.processes.remove_thread(tid).and_then(|thread| thread.vfork_parent)
            && self.processes.thread(parent).is_some_and(|parent| parent.vfork_child == Some(tid))
        {
            self.scheduler.wake(parent, Wake::Ready);
        }

        self.machine.end_thread(id)?;
        self.wake_for_signal(pid);
        Ok(())
    }

    pub fn end_threads(&mut self, pid: Pid) -> Result<(), RunError> {
        let tids = self.processes.tids(pid);
        for &tid in &tids {
            // No thread that is about to end should be handed a lock or a wake.
            self.futexes.cancel(tid);
        }
        tids.into_iter().try_for_each(|tid| self.end_thread(tid))
    }

    pub fn end_process(&mut self, pid: Pid, status: ExitStatus) -> Result<(), RunError> {
        let name =
            self.processes.first_thread(pid).map(|thread| thread.name.clone()).unwrap_or_default();
        let groups = self.groups_at_stake(pid);
        self.note_resident_size(pid);
        self.processes.tids(pid).into_iter().for_each(|tid| self.end_tracing(tid, status));
        self.end_threads(pid)?;
        self.timers.remove_all(pid, |_| true);
        let time = self.ipc_time();
        self.ipc.semaphores.undo(&mut self.scheduler, pid, time);
        let Some(space) = self.processes.make_zombie(pid, name, status) else { return Ok(()) };
        let on_host = self.host.ids.for_host(pid);
        // The process must be the last to detach a segment, after the recorder.
        let is_early = self.is_deserted(space) && !self.objects.has_segments();
        let dying = is_early.then(|| self.machine.begin_kill(on_host, space)).transpose()?;
        self.leave_space(space)?;
        self.machine.board().inspect(|board| _ = board.end_process(on_host));
        drop(dying);
        self.machine.end_process(pid, status)?;
        Heartbeat::beat();

        self.leave_terminal(pid);
        self.end_pid_namespace_of(pid);
        self.orphan_children(pid);
        groups.into_iter().for_each(|group| self.hang_up_if_orphaned(group));
        self.tell_watchers(pid);
        self.announce_end(pid, status);
        Ok(())
    }

    fn is_deserted(&self, space: SpaceId) -> bool {
        self.processes.values().all(|process| process.space != space)
    }

    /// Ends the space unless a process still lives in it.
    pub fn leave_space(&mut self, space: SpaceId) -> Result<(), RunError> {
        if self.is_deserted(space) {
            self.spaces.remove(space);
            self.io_contexts.remove_all(space);
            self.machine.end_space(space)?;
            self.mapped_files().release_unmapped_files()?;
        }
        Ok(())
    }
}
