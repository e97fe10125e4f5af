//! The end of threads and processes.

use hindsight_vmm::{ExitStatus, Pid, SpaceId};

use crate::error::{RunError, tolerate};
use crate::futex::ANY_BITS;
use crate::heartbeat::Heartbeat;
use crate::kernel::Kernel;
use crate::process::{Change, Zombie};
use crate::task::Task;
use crate::user::UserPtr;
use crate::wait::Wake;

impl Task<'_> {
    /// Gives up what the thread holds in guest memory, for others that can see that memory.
    fn release_futexes(&mut self) -> Result<(), RunError> {
        tolerate(self.release_robust_futexes())?;
        self.release_owned_locks()?;
        let word = UserPtr::<u32>::new(self.thread().clear_tid);
        if !word.is_null() && self.shares_space() {
            tolerate(self.write(word, &0))?;
            if let Some(key) = tolerate(self.futex_key(word, false))? {
                self.kernel.wake_futex(key, 1, ANY_BITS);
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
        task.process_mut().threads.remove(&tid);
        let Task { id, pid, .. } = task;
        if let Some(parent) = self.threads.remove(&tid).and_then(|thread| thread.vfork_parent)
            && self.threads.get(&parent).is_some_and(|parent| parent.vfork_child == Some(tid))
        {
            self.wake(parent, Wake::Ready);
        }
        self.scheduler.policy.remove(tid);
        self.machine.end_thread(id)?;
        self.alert(pid);
        Ok(())
    }

    pub fn end_threads(&mut self, pid: Pid) -> Result<(), RunError> {
        let tids = self.tids(pid);
        for &tid in &tids {
            // No thread that is about to end should be handed a lock or a wake.
            self.futexes.cancel(tid);
        }
        tids.into_iter().try_for_each(|tid| self.end_thread(tid))
    }

    pub fn end_process(&mut self, pid: Pid, status: ExitStatus) -> Result<(), RunError> {
        let name = self.first_thread(pid).map(|thread| thread.name.clone()).unwrap_or_default();
        let groups = self.groups_at_stake(pid);
        self.note_resident_size(pid);
        self.end_threads(pid)?;
        self.timers.remove_all(pid, |_| true);
        self.undo_semaphores(pid);
        let Some(mut process) = self.processes.remove(&pid) else { return Ok(()) };
        self.leave_space(process.space)?;
        self.machine.end_process(pid, status)?;
        Heartbeat::beat();
        if let Some(ending) = self.awaited_endings.get_mut(&pid) {
            *ending = Some(status);
        }
        if pid == self.first_pid() {
            self.status = Some(status);
        }
        process.executable = None;
        self.zombies.insert(pid, Zombie { process, name });
        self.leave_terminal(pid);
        self.release_tracees(|_, thread| thread.is_traced_by(pid));
        self.orphan_children(pid);
        groups.into_iter().for_each(|group| self.hang_up_if_orphaned(group));
        self.tell_watchers(pid);
        self.tell_parent(pid, Change::Ended(status));
        Ok(())
    }

    /// Ends the space unless a process still lives in it.
    pub fn leave_space(&mut self, space: SpaceId) -> Result<(), RunError> {
        if self.processes.values().all(|process| process.space != space) {
            self.spaces.remove(&space);
            self.io_contexts.retain(|&(owner, _), _| owner != space);
            self.machine.end_space(space)?;
            self.release_unmapped_files()?;
        }
        Ok(())
    }
}
