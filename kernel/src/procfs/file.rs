//! Reading and writing what is opened in the made-up part of `/proc`.

use std::cell::{Cell, RefCell};

use hindsight_vmm::{Pid, UserAddr, VmmError};

use super::tree::{File, Node, lookup, named_namespace, root_entries};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::buffers::PIPE_CHUNK;
use crate::file::{FileOps, OpenFile};
use crate::namespace::PidNamespace;
use crate::task::Task;
use crate::world::{ErrnoResult, Kind, directory_record};

/// An open file or directory that is made up. As on Linux, each read from the start sees it afresh.
pub struct ProcFile {
    path: Vec<u8>,
    /// In bytes for a file, in entries for a directory.
    position: Cell<usize>,
    text: RefCell<Option<Vec<u8>>>,
    entries: RefCell<Option<Vec<(String, Kind)>>>,
}

impl ProcFile {
    pub fn new(path: Vec<u8>) -> Self {
        Self { path, position: Cell::new(0), text: RefCell::default(), entries: RefCell::default() }
    }

    pub fn pid_namespace(&self) -> Option<PidNamespace> {
        named_namespace(self.path.strip_prefix(b"/proc/")?)
    }

    /// Reads or writes `mem`, where an offset is an address. `None` if it is another file.
    fn access_memory(
        &self,
        task: &mut Task,
        offset: Option<i64>,
        access: impl FnOnce(&mut Task, UserAddr) -> Result<usize, VmmError>,
    ) -> Option<ErrnoResult<usize>> {
        self.path.ends_with(b"/mem").then_some(())?;
        let Ok(Some(Node::File(File::Memory(pid)))) = lookup(task, &self.path) else {
            return Some(Ok(0));
        };
        let tid = task.kernel.processes.first_thread(pid).map(|it| it.tid);
        let Some(mut owner) = tid.and_then(|it| task.kernel.task(it)) else { return Some(Ok(0)) };
        let len = access(
            &mut owner,
            UserAddr(offset.map_or(self.position.get() as u64, i64::cast_unsigned)),
        )
        .unwrap_or(0);
        self.position.update(|it| it + if offset.is_none() { len } else { 0 });
        Some(if len == 0 { Err(Errno::EIO) } else { Ok(len) })
    }

    /// The process whose directory this is, if it is one.
    pub fn process(&self) -> Option<Pid> {
        str::from_utf8(self.path.strip_prefix(b"/proc/")?).ok()?.parse().ok().map(Pid)
    }
}

impl FileOps for ProcFile {
    fn path(&self, _: &OpenFile) -> ErrnoResult<Vec<u8>> {
        Ok(self.path.clone())
    }

    fn proc_path(&self) -> Option<&[u8]> {
        Some(&self.path)
    }

    fn begin_write(&self, _: &Task, _: &OpenFile, _len: usize) -> ErrnoResult<usize> {
        Ok(PIPE_CHUNK)
    }

    fn seek(&self, _: &Task, _: &OpenFile, offset: i64, whence: i32) -> ErrnoResult<u64> {
        let base = match whence {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => self.position.get(),
            _ => return Err(Errno::EINVAL),
        };
        let position =
            isize::try_from(offset).ok().and_then(|offset| base.checked_add_signed(offset));
        let position = position.filter(|&to| isize::try_from(to).is_ok()).ok_or(Errno::EINVAL)?;
        self.position.set(position);
        Ok(position as u64)
    }

    fn read(
        &self,
        task: &mut Task,
        _: &OpenFile,
        offset: Option<i64>,
        buf: &mut [u8],
        _flags: u32,
    ) -> ErrnoResult<usize> {
        if let Some(result) = self.access_memory(task, offset, |owner, at| owner.peek(at, buf)) {
            return result;
        }
        let start =
            offset.map_or(Ok(self.position.get()), usize::try_from).or(Err(Errno::EINVAL))?;
        if start == 0 || self.text.borrow().is_none() {
            self.text.replace(Some(match lookup(task, &self.path) {
                Ok(Some(Node::File(file))) => file.text(task)?,
                Ok(Some(Node::Directory(_))) => return Err(Errno::EISDIR),
                Ok(None) if self.path == b"/proc" => return Err(Errno::EISDIR),
                _ => return Err(Errno::ESRCH),
            }));
        }
        let text = self.text.borrow();
        let rest = text.as_ref().and_then(|text| text.get(start..)).unwrap_or_default();
        let len = rest.len().min(buf.len());
        buf[..len].copy_from_slice(&rest[..len]);
        if offset.is_none() {
            self.position.set(start + len);
        }
        Ok(len)
    }

    /// Unless it is `mem`, it renames a thread, which is how `pthread_setname_np` names any but the calling one.
    fn write(
        &self,
        task: &mut Task,
        _: &OpenFile,
        offset: Option<i64>,
        bytes: &[u8],
        _flags: u32,
    ) -> SysResult<usize> {
        if let Some(result) = self.access_memory(task, offset, |owner, at| owner.poke(at, bytes)) {
            return Ok(result?);
        }
        let Ok(Some(Node::File(File::Text { pid, tid, .. }))) = lookup(task, &self.path) else {
            return Err(Errno::ESRCH.into());
        };
        if pid != task.pid {
            return Err(Errno::EINVAL.into());
        }
        let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        task.kernel.task(tid.unwrap_or(pid)).ok_or(Errno::ESRCH)?.set_name(name)?;
        Ok(bytes.len())
    }

    fn read_directory(&self, task: &Task, _: &OpenFile, buf: &mut [u8]) -> ErrnoResult<usize> {
        if self.position.get() == 0 || self.entries.borrow().is_none() {
            self.entries.replace(Some(match lookup(task, &self.path)? {
                None if self.path == b"/proc" => root_entries(task)?,
                Some(Node::Directory(directory)) => directory.entries(task),
                Some(_) => return Err(Errno::ENOTDIR),
                None => return Err(Errno::ENOENT),
            }));
        }
        let mut len = 0;
        for (name, kind) in self.entries.borrow().iter().flatten().skip(self.position.get()) {
            let record = record_of(self.position.get() + 1, name, *kind);
            match buf.get_mut(len..len + record.len()) {
                Some(room) => room.copy_from_slice(&record),
                None if len == 0 => return Err(Errno::EINVAL),
                None => break,
            }
            len += record.len();
            self.position.set(self.position.get() + 1);
        }
        Ok(len)
    }
}

/// The position after the entry doubles as its inode number, which only has to be non-zero.
fn record_of(next: usize, name: &str, kind: Kind) -> Vec<u8> {
    let kind = match kind {
        Kind::Directory => libc::DT_DIR,
        Kind::Symlink => libc::DT_LNK,
        _ => libc::DT_REG,
    };
    directory_record(next as u64, next as u64, kind, name.as_bytes())
}
