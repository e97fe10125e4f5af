//! Files that pass between a real process and the kernel.

use std::ffi::CStr;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::rc::Rc;

use hindsight_vmm::VmmError;

use crate::errno::Errno;
use crate::file::kinds::open_file;
use crate::file::world_file::WorldFile;
use crate::file::{OpenFile, PlainFile};
use crate::kernel::Kernel;
use crate::process::thread::Thread;
use crate::socket::file::Socket;
use crate::task::Task;
use crate::world::{ErrnoResult, Handle, Opened};

impl Kernel {
    fn import(&self, descriptor: OwnedFd) -> ErrnoResult<Opened> {
        self.world.import(Handle(descriptor.into_raw_fd()))
    }

    /// A handle on the description that a real thread has as `fd`. The process's locks do not depend on it.
    pub fn borrow(&self, thread: &Thread, fd: i32) -> ErrnoResult<Opened> {
        self.import(self.machine.host(thread.id)?.borrow(fd.try_into().or(Err(Errno::EBADF))?)?)
    }

    /// The file of any descriptor of the thread's, those opened with `O_PATH` included.
    pub fn file_of(&self, thread: &Thread, fd: i32) -> ErrnoResult<Rc<OpenFile>> {
        match thread.files.table.get_any(fd) {
            Err(_) if self.is_real() => {
                Ok(open_file(WorldFile::new(&self.world, self.borrow(thread, fd)?)))
            }
            file => file,
        }
    }

    pub fn descriptors_of(&self, thread: &Thread) -> Vec<i32> {
        if !self.is_real() {
            return thread.files.table.descriptors();
        }
        let listed = self.machine.host(thread.id).and_then(|host| host.descriptors());
        listed.into_iter().flatten().map(u32::cast_signed).collect()
    }

    pub fn closes_on_exec(&self, thread: &Thread, fd: i32) -> ErrnoResult<bool> {
        if !self.is_real() {
            return thread.files.table.closes_on_exec(fd);
        }
        let arguments = [fd.cast_unsigned().into(), libc::F_GETFD as u64];
        Ok(self.machine.host(thread.id)?.syscall(libc::SYS_fcntl, &arguments)?? != 0)
    }
}

/// Whether the kernel must see some of the calls on the file.
fn is_modelled(file: &OpenFile) -> bool {
    let is_plain = file.downcast::<PlainFile>().is_some() || file.downcast::<Socket>().is_some();
    !is_plain || file.stream().is_some() || file.in_proc()
}

impl Task<'_> {
    /// Takes note of a descriptor that the real process has got.
    pub fn adopt(&mut self, fd: i32, file: Rc<OpenFile>) {
        if is_modelled(&file) {
            self.files_mut().table.replace(fd, file, false);
        }
    }

    /// Gives the real process a descriptor of a file of the kernel's.
    pub fn give(&mut self, file: Rc<OpenFile>, closes_on_exec: bool) -> ErrnoResult<i32> {
        let copy = self.world().descriptor(file.handle())?;
        let fd = self.host()?.give(copy, closes_on_exec)?.try_into().or(Err(Errno::EMFILE))?;
        self.adopt(fd, file);
        Ok(fd)
    }

    /// Gives the first process all that its table holds, and leaves there only what is modelled.
    pub(super) fn give_inherited(&mut self) -> Result<(), VmmError> {
        for fd in self.files().table.descriptors() {
            let file = self.files().table.get_any(fd)?;
            let copy = self.world().descriptor(file.handle())?;
            self.host()?.give_as(copy, fd.cast_unsigned().into())?;
            // The recorder's closing it would release the locks that it has inherited.
            if !is_modelled(&file) && !self.world().has_inherited_locks(file.id()) {
                let _ = self.files_mut().table.close(fd);
            }
        }
        Ok(())
    }

    /// What the path is to the real process, which must be a directory that it may search.
    pub fn borrow_directory(&self, path: &CStr) -> ErrnoResult<WorldFile> {
        Ok(self.world_file(self.kernel.import(self.host()?.open_directory(path)?)?))
    }

    /// Marks the modelled descriptors that the real process is going to lose when it executes a program.
    pub fn learn_close_on_exec(&mut self) -> ErrnoResult<()> {
        for fd in self.files().table.descriptors() {
            let closes = self.kernel.closes_on_exec(self.thread(), fd)?;
            self.files_mut().table.set_close_on_exec(fd..=fd, closes);
        }
        Ok(())
    }
}
