//! The lives of real processes, and what is logged when one is killed from outside.

use std::collections::BTreeSet;
use std::rc::Rc;

use hindsight_replay_log::{Backing, ByteBuf, Effect, ObjectId, Pid, SpaceId, ThreadId};

use super::Recorder;
use super::changes::Numbered;
use super::last_digest::LastDigest;
use crate::error::VmmError;
use crate::helper::arg;
use crate::helper::real::{Board, Dying, HostTask, Notice};

#[derive(Default)]
pub(super) struct Processes {
    /// The task of the thread that is created next.
    pub unclaimed: Option<Rc<HostTask>>,
    /// That of the space that ends next, whose memory the host has taken.
    pub last_digest: Option<LastDigest>,
    /// In each a thread was running when it was killed.
    pub cut_short: BTreeSet<SpaceId>,
}

/// The task of a thread that is about to end. It then executes a program, or is dismissed.
pub struct Departure(Rc<HostTask>, SpaceId);

/// Ids here are the host's.
impl Recorder {
    /// It has one if the guests are real processes.
    pub fn board(&self) -> Option<&Rc<Board>> {
        self.machine.board()
    }

    /// Has the thread call `clone`, and gives the child's space and id. [`Self::create_thread`] comes next.
    pub fn clone_task(&mut self, thread: ThreadId, flags: u64) -> Result<(SpaceId, Pid), VmmError> {
        let passed = libc::CLONE_THREAD
            | libc::CLONE_FILES
            | libc::CLONE_FS
            | libc::CLONE_SYSVSEM
            | libc::CLONE_PARENT
            | libc::CLONE_NEWUSER
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWUTS
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWCGROUP;
        let parent = self.machine.thread(thread)?.info.space;
        let new =
            (flags & arg(libc::CLONE_VM) == 0).then(|| SpaceId(self.next_number(Numbered::Space)));
        self.event()?;
        let task = self.machine.clone_task(thread, flags & arg(passed), new)?;
        new.map_or(Ok(()), |space| self.note(Effect::ForkSpace { space, parent }))?;
        Ok((new.unwrap_or(parent), self.processes.unclaimed.insert(task).tid))
    }

    pub fn departure(&self, thread: ThreadId) -> Result<Departure, VmmError> {
        Ok(Departure(self.machine.task(thread)?.clone(), self.machine.thread(thread)?.info.space))
    }

    /// Gives the task's new space, where [`Self::create_thread`] comes next. If the old one has no threads
    /// left, it must be ended before anything else is changed.
    pub fn exec(&mut self, Departure(task, old): Departure) -> Result<SpaceId, VmmError> {
        if self.machine.threads().all(|thread| thread.info.space != old) {
            self.processes.last_digest = Some(self.take_last_digest(old)?);
        }
        let space = SpaceId(self.next_number(Numbered::Space));
        self.event()?;
        self.processes.unclaimed = Some(self.machine.exec(&task, old, space)?);
        self.note(Effect::CreateSpace { space }).map(|()| space)
    }

    /// Kills the last process of a space, which has no threads left. The space must be ended before anything else is
    /// changed, which can be done while the host frees the memory.
    pub fn begin_kill(&mut self, pid: Pid, space: SpaceId) -> Result<Option<Dying>, VmmError> {
        let Some(board) = self.board().cloned() else { return Ok(None) };
        self.processes.last_digest = Some(self.take_last_digest(space)?);
        Ok(board.kill(pid))
    }

    /// Ends the task of a thread that has ended while its process goes on.
    pub fn dismiss(&mut self, Departure(task, space): Departure) -> Result<(), VmmError> {
        if task.is_gone() { Ok(()) } else { self.machine.memory(space)?.helper().dismiss(&task) }
    }

    /// Frees the id of a process that has ended.
    pub fn reap(&self, pid: Pid) -> Result<(), VmmError> {
        let parent = self.board().and_then(|board| board.reap(pid));
        let Some(thread) = parent.and_then(|parent| self.machine.thread_of(parent)) else {
            return Ok(());
        };
        let arguments = [arg(pid.0), 0, arg(libc::WNOHANG | libc::__WALL)];
        self.host(thread)?.syscall(libc::SYS_wait4, &arguments).map(drop)
    }

    /// Call until there is none, before any thread runs.
    pub fn next_notice(&mut self) -> Result<Option<Notice>, VmmError> {
        let is_news =
            |it: &Notice| !matches!(*it, Notice::Killed(pid) if self.forks.has_process(pid));
        let notice =
            self.board().and_then(|board| std::iter::from_fn(|| board.next_notice()).find(is_news));
        if let Some(Notice::Killed(pid)) = notice
            && let Some(thread) = self.machine.thread_of(pid)
        {
            let space = self.machine.thread(thread)?.info.space;
            self.halt(space);
            let recovered = self.machine.memory_mut(space)?.recover();
            self.unless_lost(recovered)?;
            self.log_lost_stores(space)?;
        }
        Ok(notice)
    }

    /// Changes a word of the guests' own shared memory, if that still exists.
    pub fn update_word(
        &mut self,
        object: ObjectId,
        offset: u64,
        new: impl FnOnce(u32) -> u32,
    ) -> Result<(), VmmError> {
        self.halt_users(object);
        let (mut word, Ok(memory)) = ([0; 4], self.machine.objects.get(object)) else {
            return Ok(());
        };
        memory.read(offset, &mut word)?;
        let bytes = ByteBuf::from(new(u32::from_ne_bytes(word)).to_ne_bytes());
        self.change(Effect::WriteObject { object, offset, bytes })
    }

    /// A process has been killed, perhaps some way past its last event, and Linux has released its robust
    /// futexes. Replay will do neither. So this logs the memory that it could write and that others can read.
    fn log_lost_stores(&mut self, space: SpaceId) -> Result<(), VmmError> {
        let was_running = self.processes.cut_short.remove(&space);
        let writable = Vec::from_iter(self.regions(space)?.iter().filter(|it| it.protection.write));
        for region in writable {
            match region.backing {
                Backing::Shared { object, offset } => {
                    self.log_whole(object, offset..offset + region.range.len())?
                }
                _ if !was_running => {}
                _ => {
                    for (addr, bytes) in self.written_pages(space, region.range)? {
                        self.note_write(space, addr, &bytes)?;
                    }
                }
            }
        }
        Ok(())
    }
}
