//! An open file description, which any number of descriptors may share.
//!
//! Each has a [`WorldFile`] behind it, if only so that it can be polled, and a [`FileOps`] that says how
//! its kind differs from that. To add a kind of file, implement [`FileOps`] and call [`OpenFile::new`].

use std::any::Any;
use std::ops::{ControlFlow, Deref};
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::buffers::{Buffers, MAX_TRANSFER, PIPE_CHUNK};
use crate::error::SysResult;
use crate::file::world_file::WorldFile;
use crate::task::Task;
use crate::world::{ErrnoResult, Kind};

/// What one kind of file does. The defaults leave everything to the world.
///
/// Reads and writes never sleep: they fail with `EAGAIN`, and the caller waits for the file to poll ready.
pub trait FileOps: Any {
    /// What `/proc/self/fd` shows for it.
    fn path(&self, file: &OpenFile) -> ErrnoResult<Vec<u8>> {
        file.world_path()
    }

    /// The path of an entry of `/proc` that the kernel makes up, if it is one.
    fn proc_path(&self) -> Option<&[u8]> {
        None
    }

    /// The lines that it adds to its entry in `/proc/self/fdinfo`.
    fn fdinfo(&self, _task: &Task) -> String {
        String::new()
    }

    /// Fails if the kind cannot be read, whatever its access mode.
    fn check_readable(&self) -> ErrnoResult<()> {
        Ok(())
    }

    /// Lets a kind that does not hold bytes answer a whole call that reads at the file's position.
    /// If it gives the buffers back, they are filled from [`Self::read`].
    fn read_records(
        &self,
        _task: &mut Task,
        _file: &Rc<OpenFile>,
        buffers: Buffers,
    ) -> ControlFlow<SysResult, Buffers> {
        ControlFlow::Continue(buffers)
    }

    /// Reads at `offset`, or else at the file's position. `flags` are those of `preadv2`.
    fn read(
        &self,
        task: &mut Task,
        file: &OpenFile,
        offset: Option<i64>,
        buf: &mut [u8],
        flags: u32,
    ) -> ErrnoResult<usize> {
        task.world().read(file.end(offset), buf, flags)
    }

    /// Called once for a write of `len` bytes. Gives the most that one [`Self::write`] should be handed.
    fn begin_write(&self, _task: &Task, file: &OpenFile, _len: usize) -> ErrnoResult<usize> {
        Ok(if file.kind() == Kind::Pipe || file.is_memory_device() {
            PIPE_CHUNK
        } else {
            MAX_TRANSFER
        })
    }

    /// Writes at `offset`, or else at the file's position. `flags` are those of `pwritev2`.
    fn write(
        &self,
        _task: &mut Task,
        file: &OpenFile,
        offset: Option<i64>,
        bytes: &[u8],
        flags: u32,
    ) -> SysResult<usize> {
        Ok(file.write_to_world(offset, bytes, flags)?)
    }

    fn seek(&self, task: &Task, file: &OpenFile, offset: i64, whence: i32) -> ErrnoResult<u64> {
        task.world().seek(file.handle(), offset, whence)
    }

    /// Fills `buf` with records of `struct linux_dirent64`.
    fn read_directory(&self, task: &Task, file: &OpenFile, buf: &mut [u8]) -> ErrnoResult<usize> {
        task.world().read_directory(file.handle(), buf)
    }

    /// The time limit that the file itself puts on a wait for `events`, and the call's result after it.
    fn wait_limit(
        &self,
        _task: &Task,
        _file: &OpenFile,
        _events: i16,
    ) -> Option<(Duration, ErrnoResult<u64>)> {
        None
    }
}

/// A file that is just what the world has: a regular file, a directory, a pipe, an eventfd and so on.
pub struct PlainFile;

impl FileOps for PlainFile {}

/// The world's file is closed when the last descriptor, and the last blocked call, lets go.
pub struct OpenFile {
    backing: Rc<WorldFile>,
    ops: Box<dyn FileOps>,
}

impl OpenFile {
    pub fn new(backing: WorldFile, ops: impl FileOps) -> Rc<Self> {
        Rc::new(Self { backing: Rc::new(backing), ops: Box::new(ops) })
    }

    pub fn ops(&self) -> &dyn FileOps {
        &*self.ops
    }

    /// For the calls that work on only one kind of file.
    pub fn downcast<T: FileOps>(&self) -> Option<&T> {
        (self.ops() as &dyn Any).downcast_ref()
    }

    /// Lets a subsystem refer to the description without keeping it open.
    pub fn downgrade(&self) -> Weak<WorldFile> {
        Rc::downgrade(&self.backing)
    }

    /// What `/proc/self/fd` shows for it.
    pub fn path(&self) -> ErrnoResult<Vec<u8>> {
        self.ops.path(self)
    }

    pub fn proc_path(&self) -> Option<&[u8]> {
        self.ops.proc_path()
    }

    pub fn in_proc(&self) -> bool {
        self.in_world_proc() || self.proc_path().is_some()
    }

    /// Gives up one descriptor's hold on the file, with the error that Linux reports for that.
    pub(super) fn close(self: Rc<Self>) -> ErrnoResult<()> {
        if Rc::strong_count(&self) == 1 { self.close_handles() } else { Ok(()) }
    }
}

impl Deref for OpenFile {
    type Target = WorldFile;

    fn deref(&self) -> &WorldFile {
        &self.backing
    }
}
