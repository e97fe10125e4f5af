//! Descriptors that stand for processes.
//!
//! To the world a pidfd is the reading end of a pipe, so it can be polled like any file. The process
//! holds the other end: it writes a byte when it ends, and closes it when it is reaped.

use std::rc::Rc;

use hindsight_vmm::Pid;

use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::file::{FileOps, OpenFile};
use crate::kernel::Kernel;
use crate::task::Task;
use crate::world::{ErrnoResult, FileId, Location, Opened};

pub struct PidFd(pub Pid);

impl FileOps for PidFd {
    fn path(&self, _: &OpenFile) -> ErrnoResult<Vec<u8>> {
        Ok(b"anon_inode:[pidfd]".to_vec())
    }

    fn fdinfo(&self, task: &Task) -> String {
        format!(
            "Pid:\t{}\n",
            task.kernel.processes.any(self.0).map_or(-1, |_| task.local(self.0).0)
        )
    }

    fn check_readable(&self) -> ErrnoResult<()> {
        Err(Errno::EINVAL)
    }
}

/// A pidfd that is not of any process yet.
pub struct NewPidfd {
    reader: WorldFile,
    writer: WorldFile,
}

impl Task<'_> {
    /// Of `flags` only `O_NONBLOCK` matters.
    pub fn new_pidfd(&self, flags: i32) -> ErrnoResult<NewPidfd> {
        let world = &self.kernel.world;
        let ends = world.create_pipe(self.caller(), flags & libc::O_NONBLOCK)?;
        let stat = world.stat(self.caller(), Location::of(ends[0].handle));
        let id = stat.map(|stat| stat.id()).unwrap_or_default();
        let [reader, writer] = ends.map(|end| self.world_file(Opened { id, ..end }));
        Ok(NewPidfd { reader, writer })
    }

    /// The process that a descriptor stands for, which may be gone.
    pub fn process_of_descriptor(&self, fd: i32) -> ErrnoResult<Pid> {
        self.file(fd)?.downcast::<PidFd>().map(|it| it.0).ok_or(Errno::EBADF)
    }
}

impl Kernel {
    pub fn watch_process(
        &mut self,
        pid: Pid,
        NewPidfd { reader, writer }: NewPidfd,
    ) -> Rc<OpenFile> {
        if let Some(process) = self.processes.any_mut(pid) {
            process.watchers.add(&*self.world, writer);
            self.tell_watchers(pid);
        }
        OpenFile::new(reader, PidFd(pid))
    }

    /// Makes the pidfds of a zombie readable.
    pub fn tell_watchers(&self, pid: Pid) {
        self.processes.zombie(pid).inspect(|it| it.process.watchers.notify());
    }

    /// The process that a file which came over a socket is a pidfd of.
    pub fn watched_process(&self, id: FileId) -> Option<Pid> {
        let mut processes = self.processes.all().filter(|_| id != FileId::default());
        processes.find(|(_, it)| it.watchers.has_pipe(id)).map(|(pid, _)| pid)
    }
}
