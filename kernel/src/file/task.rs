//! A thread's access to its descriptors.

use std::rc::Rc;

use hindsight_vmm::UserAddr;
use zerocopy::IntoBytes;

use super::{Files, OpenFile};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::world::{Kind, Location, Stat};

impl Task<'_> {
    pub fn files(&self) -> &Files {
        &self.thread().files
    }

    pub fn files_mut(&mut self) -> &mut Files {
        &mut self.thread_mut().files
    }

    pub fn file(&self, fd: i32) -> Result<Rc<OpenFile>, Errno> {
        Some(self.any_file(fd)?).filter(|file| !file.is_path_only()).ok_or(Errno::EBADF)
    }

    /// The same for any descriptor, those opened with `O_PATH` included.
    pub fn any_file(&self, fd: i32) -> Result<Rc<OpenFile>, Errno> {
        self.kernel.file_of(self.thread(), fd)
    }

    /// Linux lets nobody write to a program that is running. The host does not know that a guest's is.
    pub fn check_not_running(&self, file: &Stat, at: Location) -> Result<(), Errno> {
        let mut programs = self.kernel.processes.values().filter_map(|it| it.executable.as_ref());
        if file.kind() == Kind::Regular && programs.any(|it| it.version.id == file.id()) {
            self.world().access(self.caller(), at, libc::W_OK.cast_unsigned())?;
            return Err(Errno::ETXTBSY);
        }
        Ok(())
    }

    /// Every new descriptor is below this.
    pub fn descriptor_limit(&self) -> u64 {
        self.process().limit(libc::RLIMIT_NOFILE)
    }

    /// The lowest unused descriptor from `from` on.
    pub fn free_descriptor(&mut self, from: i32) -> Result<i32, Errno> {
        if self.is_real() && from == 0 {
            return self.host()?.lowest_free()?.try_into().or(Err(Errno::EMFILE));
        }
        let limit = self.descriptor_limit();
        self.files_mut().table.lowest_free(from, limit)
    }

    /// Gives the file the lowest unused descriptor. Of `flags` only `O_CLOEXEC` matters.
    pub fn add_descriptor(&mut self, file: Rc<OpenFile>, flags: i32) -> Result<i32, Errno> {
        if self.is_real() {
            return self.give(file, flags & libc::O_CLOEXEC != 0);
        }
        let fd = self.free_descriptor(0)?;
        self.files_mut().table.replace(fd, file, flags & libc::O_CLOEXEC != 0);
        Ok(fd)
    }

    /// As [`Self::add_descriptor`], for a call that returns the descriptor.
    pub fn install(&mut self, file: Rc<OpenFile>, flags: i32) -> SysResult {
        Ok(self.add_descriptor(file, flags)?.cast_unsigned().into())
    }

    /// Installs both files and stores their descriptors at `out`, or does neither.
    pub fn install_pair(
        &mut self,
        pair: [Rc<OpenFile>; 2],
        flags: i32,
        out: UserAddr,
    ) -> SysResult {
        let fds = pair.map(|file| self.add_descriptor(file, flags));
        let result = match fds {
            [Ok(first), Ok(second)] => self.write_bytes(out, [first, second].as_bytes()),
            _ => Err(Errno::EMFILE.into()),
        };
        if result.is_err() {
            fds.into_iter().flatten().try_for_each(|fd| self.files_mut().table.close(fd))?;
        }
        result.map(|()| 0)
    }
}
