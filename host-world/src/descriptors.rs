//! The host's open files.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};

use hindsight_vmm::Stream;
use rustix::fs::FallocateFlags;
use rustix::io::FdFlags;
use rustix::pipe::PipeFlags;

use super::raw::{self, answer, fd, syscall};
use super::{HostWorld, file_system, outputs, startup, transfer};
use hindsight_kernel::Errno;
use hindsight_kernel::world::ioctl::{self, Shape};
use hindsight_kernel::world::{
    CacheOp, Caller, Contents, Descriptors, End, EpollEvent, ErrnoResult, Handle, Location, Opened,
    PLAIN_FILE_CONTROLS, Transfer,
};

impl Descriptors for HostWorld {
    fn take_inherited(&self) -> Vec<(i32, Opened)> {
        startup::raise_descriptor_limit();
        let adopt = |number| {
            let handle = Handle(number);
            let stream = outputs::duplicated_by(handle);
            if number > 2 {
                rustix::io::fcntl_setfd(fd(&handle), FdFlags::CLOEXEC).ok()?;
            }
            Some((number, Opened { stream, ..self.describe(handle).ok()? }))
        };
        self.inherited_descriptors.take().into_iter().filter_map(adopt).collect()
    }

    fn stream_reached(&self, opened: &Opened) -> Option<Stream> {
        self.outputs.reached_by(opened)
    }

    fn create_pipe(&self, _: Caller, flags: i32) -> ErrnoResult<[Opened; 2]> {
        let flags = PipeFlags::from_bits_retain(flags.cast_unsigned()) | PipeFlags::CLOEXEC;
        let (reader, writer) = answer(rustix::pipe::pipe_with(flags))?;
        Ok([
            self.describe(Handle(reader.into_raw_fd()))?,
            self.describe(Handle(writer.into_raw_fd()))?,
        ])
    }

    fn close(&self, handle: Handle) -> ErrnoResult<()> {
        // Closing any descriptor of a file would release the locks that the recorder has inherited on it.
        let is_locked = |&(_, id): &(Handle, _)| {
            file_system::stat(Location::of(handle)).is_ok_and(|it| it.id() == id)
        };
        if self.locked_files.iter().all(|it| it.0 != handle)
            && self.locked_files.iter().any(is_locked)
        {
            return Ok(());
        }
        if handle.0 > 2 {
            return raw::close(handle);
        }
        // The other end must see the close, but the number must not be given out again. The
        // recorder's own messages still go to 2.
        if handle.0 != 2
            && let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        {
            // SAFETY: the recorder keeps no handle on what the descriptor was.
            unsafe { libc::dup2(null.as_raw_fd(), handle.0) };
        }
        Ok(())
    }

    fn path_of(&self, handle: Handle) -> ErrnoResult<Vec<u8>> {
        Ok(answer(rustix::fs::readlink(raw::link_to(handle), Vec::new()))?.into_bytes())
    }

    fn contents(&self, handle: Handle) -> ErrnoResult<Contents> {
        let stat = file_system::stat(Location::of(handle))?;
        let file = self.shared_file(handle)?;
        Ok(Contents { file, path: self.path_of(handle)?, version: stat.version(), mode: stat.mode })
    }

    fn shared_file(&self, handle: Handle) -> ErrnoResult<File> {
        Ok(answer(rustix::io::fcntl_dupfd_cloexec(fd(&handle), 3))?.into())
    }

    fn open_contents(&self, contents: &Contents) -> ErrnoResult<Opened> {
        self.describe(Handle(contents.file.try_clone()?.into_raw_fd()))
    }

    fn status_flags(&self, handle: Handle) -> ErrnoResult<i32> {
        raw::status_flags(handle)
    }

    fn is_nonblocking(&self, handle: Handle) -> bool {
        raw::status_flags(handle).is_ok_and(|flags| flags & libc::O_NONBLOCK != 0)
    }

    fn read(&self, from: End, buf: &mut [u8], flags: u32) -> ErrnoResult<usize> {
        transfer::read(from, buf, flags)
    }

    fn write(&self, to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
        transfer::write(to, bytes, flags)
    }

    fn transfer(&self, how: Transfer, from: End, to: End, len: usize) -> ErrnoResult<usize> {
        transfer::transfer(how, from, to, len)
    }

    fn seek(&self, handle: Handle, offset: i64, whence: i32) -> ErrnoResult<u64> {
        // SAFETY: the call takes no pointers.
        Ok(unsafe { syscall!(SYS_lseek, handle, offset, whence) }? as u64)
    }

    fn read_directory(&self, handle: Handle, buf: &mut [u8]) -> ErrnoResult<usize> {
        // SAFETY: the pointer and the length describe one slice.
        unsafe { syscall!(SYS_getdents64, handle, buf.as_mut_ptr(), buf.len()) }
    }

    fn resize(&self, who: Caller, handle: Handle, len: u64) -> ErrnoResult<()> {
        self.switcher.as_caller(who, || answer(rustix::fs::ftruncate(fd(&handle), len)))
    }

    fn allocate(&self, handle: Handle, mode: u32, offset: u64, len: u64) -> ErrnoResult<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        answer(rustix::io::retry_on_intr(|| rustix::fs::fallocate(fd(&handle), mode, offset, len)))
    }

    fn cache_op(&self, handle: Handle, what: CacheOp) -> ErrnoResult<()> {
        // SAFETY: none of these calls takes a pointer.
        let result = unsafe {
            match what {
                CacheOp::Sync => syscall!(SYS_fsync, handle),
                CacheOp::SyncData => syscall!(SYS_fdatasync, handle),
                CacheOp::SyncFileSystem => syscall!(SYS_syncfs, handle),
                CacheOp::SyncRange { offset, len, flags } => {
                    syscall!(SYS_sync_file_range, handle, offset, len, flags)
                }
                CacheOp::Advise { offset, len, advice } => {
                    syscall!(SYS_fadvise64, handle, offset, len, advice)
                }
                CacheOp::ReadAhead { offset, len } => syscall!(SYS_readahead, handle, offset, len),
            }
        };
        result.map(drop)
    }

    fn file_control(
        &self,
        who: Caller,
        handle: Handle,
        command: i32,
        value: i32,
    ) -> ErrnoResult<u64> {
        if !PLAIN_FILE_CONTROLS.contains(&command) {
            return Err(Errno::EINVAL);
        }
        // SAFETY: these commands take no pointers. libc tells a group's negative id from an error.
        self.switcher.as_caller(who, || match unsafe { libc::fcntl(handle.0, command, value) } {
            -1 => Err(raw::last_errno()),
            result => Ok(i64::from(result).cast_unsigned()),
        })
    }

    fn device_control(
        &self,
        who: Caller,
        handle: Handle,
        request: u32,
        value: u64,
        buf: &mut [u8],
    ) -> ErrnoResult<u64> {
        // Room to spare, in case some driver gives the request's number another meaning.
        let mut room = [0u8; 4096];
        let argument = match ioctl::shape(request).ok_or(Errno::ENOTTY)? {
            Shape::Value => value.min(u64::from(u16::MAX)),
            _ => room.as_mut_ptr().expose_provenance() as u64,
        };
        room[..buf.len()].copy_from_slice(buf);
        // SAFETY: the argument is too small to be an address, or is a buffer longer than its shape.
        let call = || unsafe { syscall!(SYS_ioctl, handle, request, argument) };
        let result = self.switcher.as_caller(who, call)?;
        buf.copy_from_slice(&room[..buf.len()]);
        Ok(result as u64)
    }

    fn open_terminal_peer(&self, who: Caller, master: Handle, flags: i32) -> ErrnoResult<Opened> {
        let host_flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;
        // SAFETY: the request takes flags, not a pointer.
        let call = || unsafe { syscall!(SYS_ioctl, master, libc::TIOCGPTPEER, host_flags) };
        self.describe_opened(raw::handle(self.switcher.as_caller(who, call)?), flags)
    }

    fn epoll_take(&self, epoll: Handle, events: &mut [EpollEvent]) -> ErrnoResult<usize> {
        // SAFETY: the pointer and the length describe one slice of `struct epoll_event`.
        unsafe { syscall!(SYS_epoll_wait, epoll, events.as_mut_ptr(), events.len(), 0) }
    }
}
