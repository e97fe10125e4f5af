//! The changes that only a machine of real processes makes. Replay makes the same by [`Machine::apply`].

use std::rc::Rc;

use hindsight_replay_log::{Pid, SpaceId, ThreadId};

use super::slot::SpaceSlot;
use super::{MOST_SPACES, MOST_THREADS, Machine, within};
use crate::error::{Invalid, VmmError};
use crate::helper::Helper;
use crate::helper::real::{Board, HostTask};

impl Machine {
    pub fn board(&self) -> Option<&Rc<Board>> {
        self.host.board()
    }

    /// Whether code can be added to the cache while helpers run it.
    pub fn can_patch_cache(&self) -> bool {
        self.host.pool.can_patch_cache()
    }

    /// So many cores are busy with runs, which leaves fewer to spin on.
    pub fn note_busy_cores(&self, count: usize) {
        self.host.pool.note_busy_cores(count);
    }

    pub fn task(&self, id: ThreadId) -> Result<&Rc<HostTask>, Invalid> {
        self.thread(id)?.task.as_ref().ok_or(Invalid::NoThread(id))
    }

    /// The helper of a real thread, whichever task is selected there.
    pub fn helper(&self, id: ThreadId) -> Result<&Helper, Invalid> {
        Ok(self.memory(self.thread(id)?.info.space)?.helper())
    }

    /// A thread of the process that the host knows as `pid`, and one whose call, if any, may be cut short if there is one.
    pub fn thread_of(&self, pid: Pid) -> Option<ThreadId> {
        let tasks = self.threads().filter_map(|it| Some((it.info.id, it.task.as_ref()?)));
        let own = tasks.filter(|(_, task)| task.pid() == pid);
        own.min_by_key(|(_, task)| (task.is_in_fragile_call(), task.has_call())).map(|(id, _)| id)
    }

    /// Has the thread call `clone`. With a `new` space, that is the child's.
    pub fn clone_task(
        &mut self,
        id: ThreadId,
        flags: u64,
        new: Option<SpaceId>,
    ) -> Result<Rc<HostTask>, VmmError> {
        within(self.threads.len(), MOST_THREADS)?;
        let space = self.thread(id)?.info.space;
        let (memory, task) = (self.memory(space)?, self.task(id)?);
        // Another process of the space must not take its place.
        if task.is_gone() {
            return Err(VmmError::Refused(rustix::io::Errno::AGAIN.into()));
        }
        memory.helper().select(task)?;
        let Some(new) = new else { return memory.helper().clone_task(flags) };
        within(self.slots.len(), MOST_SPACES)?;
        let child = memory.fork_real(flags).map_err(VmmError::into_refusal)?;
        let task = child.helper().selected();
        self.slots.insert(new, SpaceSlot::live(child, self.program(space).cloned()));
        Ok(task)
    }

    /// Has a task of the `old` space call `execve`. Gives the task that it then is, in the `new` one.
    pub fn exec(
        &mut self,
        task: &Rc<HostTask>,
        old: SpaceId,
        new: SpaceId,
    ) -> Result<Rc<HostTask>, VmmError> {
        let memory = self.memory(old)?;
        memory.helper().select(task)?;
        let memory = memory.exec()?;
        let task = memory.helper().selected();
        self.slots.insert(new, SpaceSlot::live(memory, None));
        Ok(task)
    }
}
