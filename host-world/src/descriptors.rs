//! The host's open files.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};

use hindsight_vmm::Stream;
use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::FdFlags;
use rustix::pipe::{PipeFlags, SpliceFlags};

use super::raw::{self, answer, c_string, fd, syscall};
use super::table::{self, Entry};
use super::{HostWorld, file_system, outputs, startup, transfer};
use hindsight_kernel::Errno;
use hindsight_kernel::world::ioctl::{self, Shape};
use hindsight_kernel::world::{
    Anonymous, CacheOp, Caller, Contents, Descriptors, End, EpollEvent, ErrnoResult, Handle, Kind,
    Location, Opened, PLAIN_FILE_CONTROLS, RangeLock, TimerSetting, Transfer,
};

/// Flags for every new description. Those of eventfd, timerfd, inotify and sockets are the same.
pub const PRIVATE: i32 = libc::O_CLOEXEC | libc::O_NONBLOCK;

impl Descriptors for HostWorld {
    fn take_inherited(&self) -> Vec<(i32, Opened)> {
        startup::raise_descriptor_limit();
        let adopt = |number| {
            let handle = Handle(number);
            let stream = outputs::duplicated_by(handle);
            if number > 2 {
                rustix::io::fcntl_setfd(fd(&handle), FdFlags::CLOEXEC).ok()?;
            }
            Some((number, Opened { stream, ..self.table.add_shared(handle).ok()? }))
        };
        self.inherited_descriptors.take().into_iter().filter_map(adopt).collect()
    }

    fn stream_reached(&self, opened: &Opened) -> Option<Stream> {
        self.outputs.reached_by(opened)
    }

    fn create_anonymous(&self, who: Caller, what: Anonymous) -> ErrnoResult<Opened> {
        let (result, flags) = match what {
            Anonymous::Memory { name, flags } => {
                let (name, flags) = (c_string(name)?, flags | libc::MFD_CLOEXEC);
                // SAFETY: the name is a C string.
                let call = || unsafe { syscall!(SYS_memfd_create, name.as_ptr(), flags) };
                let handle = raw::handle(self.switcher.as_caller(who, call)?);
                return self.table.add_opened(handle, libc::O_RDWR, 0);
            }
            Anonymous::Event { count, flags } => {
                // SAFETY: the call takes no pointers.
                let result = unsafe { syscall!(SYS_eventfd2, count, flags | PRIVATE) };
                (result, (flags & libc::O_NONBLOCK) | libc::O_RDWR)
            }
            Anonymous::Timer { clock, flags } => {
                // SAFETY: the call takes no pointers.
                let call = || unsafe { syscall!(SYS_timerfd_create, clock, flags | PRIVATE) };
                (self.switcher.as_caller(who, call), flags | libc::O_RDWR)
            }
            Anonymous::Inotify { flags } => {
                // SAFETY: the call takes no pointers.
                (unsafe { syscall!(SYS_inotify_init1, flags | PRIVATE) }, flags)
            }
            Anonymous::Epoll => {
                // SAFETY: the call takes no pointers.
                (unsafe { syscall!(SYS_epoll_create1, libc::O_CLOEXEC) }, libc::O_RDWR)
            }
        };
        Ok(self.table.add_new(raw::handle(result?), Kind::Anonymous, flags))
    }

    fn create_pipe(&self, who: Caller, flags: i32) -> ErrnoResult<[Opened; 2]> {
        let host_flags = PipeFlags::from_bits_retain((flags | PRIVATE).cast_unsigned());
        let (reader, writer) =
            self.switcher.as_caller(who, || answer(rustix::pipe::pipe_with(host_flags)))?;
        Ok([(reader, libc::O_RDONLY), (writer, libc::O_WRONLY)].map(|(end, mode)| {
            self.table.add_new(Handle(end.into_raw_fd()), Kind::Pipe, flags | mode)
        }))
    }

    fn duplicate(&self, handle: Handle) -> ErrnoResult<Handle> {
        let copy = Handle(answer(rustix::io::fcntl_dupfd_cloexec(fd(&handle), 3))?.into_raw_fd());
        self.table.set(copy, self.table.get(handle));
        Ok(copy)
    }

    fn open_lock_owner(&self, handle: Handle) -> ErrnoResult<Handle> {
        let reopen = |access| {
            let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK;
            rustix::fs::open(raw::link_to(handle), flags, Mode::empty())
        };
        if self.table.get(handle).kind != Kind::Regular {
            return self.duplicate(handle);
        }
        // A file that cannot be opened again, as when its mode has changed, lends its description.
        match reopen(OFlags::RDWR) {
            Ok(owner) => Ok(Handle(owner.into_raw_fd())),
            Err(_) if raw::status_flags(handle)? & libc::O_ACCMODE != libc::O_RDONLY => {
                self.duplicate(handle)
            }
            Err(_) => reopen(OFlags::RDONLY)
                .map(|owner| Handle(owner.into_raw_fd()))
                .or_else(|_| self.duplicate(handle)),
        }
    }

    fn close(&self, handle: Handle) -> ErrnoResult<()> {
        if handle.0 > 2 {
            return table::close(handle);
        }
        let flushed = self.flush(handle);
        // The other end must see the close, but the number must not be given out again. The
        // recorder's own messages still go to 2.
        if handle.0 != 2
            && let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        {
            // SAFETY: the recorder keeps no handle on what the descriptor was.
            unsafe { libc::dup2(null.as_raw_fd(), handle.0) };
        }
        flushed
    }

    fn flush(&self, handle: Handle) -> ErrnoResult<()> {
        if self.table.get(handle).kind != Kind::Regular {
            return Ok(());
        }
        // Closing any descriptor of a file would release the POSIX locks that the recorder has on it.
        let is_locked = !self.locked_files.is_empty()
            && self.locked_files.contains(&file_system::stat(Location::of(handle))?.id());
        if !is_locked && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(fd(&handle), 3) {
            return table::close(Handle(copy.into_raw_fd()));
        }
        // Syncing meets the same errors, where the file can be synced at all.
        match self.cache_op(handle, CacheOp::SyncData) {
            Err(Errno::EINVAL | Errno::EROFS | Errno::EBADF) => Ok(()),
            synced => synced,
        }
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
        self.table.add_shared(Handle(contents.file.try_clone()?.into_raw_fd()))
    }

    fn status_flags(&self, handle: Handle) -> ErrnoResult<i32> {
        Ok(raw::status_flags(handle)? & !self.table.get(handle).hidden_flags)
    }

    fn set_status_flags(&self, who: Caller, handle: Handle, flags: i32) -> ErrnoResult<()> {
        let entry = self.table.get(handle);
        let added = if entry.shared { 0 } else { libc::O_NONBLOCK };
        let call = || raw::set_status_flags(handle, flags | added);
        // Only this flag needs a right.
        if flags & libc::O_NOATIME == 0 { call() } else { self.switcher.as_caller(who, call) }?;
        let hidden_flags = (entry.hidden_flags & !libc::O_NONBLOCK) | (added & !flags);
        self.table.set(handle, Entry { hidden_flags, ..entry });
        Ok(())
    }

    fn is_nonblocking(&self, handle: Handle) -> bool {
        match self.table.get(handle) {
            Entry { shared: false, hidden_flags, .. } => hidden_flags & libc::O_NONBLOCK == 0,
            _ => raw::status_flags(handle).is_ok_and(|flags| flags & libc::O_NONBLOCK != 0),
        }
    }

    fn has_met_writer(&self, handle: Handle) -> bool {
        // `tee` consumes nothing, and finds the end of an empty FIFO only if it has no writer.
        let Ok((_reader, writer)) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC) else {
            return true;
        };
        rustix::pipe::tee(fd(&handle), writer, 1, SpliceFlags::NONBLOCK) != Ok(0)
            || raw::is_ready(handle, libc::POLLIN)
    }

    fn read(&self, from: End, buf: &mut [u8], flags: u32) -> ErrnoResult<usize> {
        transfer::read(&self.table, from, buf, flags)
    }

    fn write(&self, to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
        transfer::write(&self.table, to, bytes, flags)
    }

    fn transfer(&self, how: Transfer, from: End, to: End, len: usize) -> ErrnoResult<usize> {
        transfer::transfer(&self.table, how, from, to, len)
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

    fn lock_file(&self, handle: Handle, operation: i32) -> ErrnoResult<()> {
        // SAFETY: the call takes no pointers.
        unsafe { syscall!(SYS_flock, handle, operation | libc::LOCK_NB) }.map(drop)
    }

    fn lock_range(&self, handle: Handle, lock: RangeLock) -> ErrnoResult<()> {
        // SAFETY: `RangeLock` is `struct flock`.
        unsafe { syscall!(SYS_fcntl, handle, libc::F_OFD_SETLK, &raw const lock) }.map(drop)
    }

    fn test_range(&self, handle: Handle, mut lock: RangeLock) -> ErrnoResult<RangeLock> {
        // SAFETY: `RangeLock` is `struct flock`.
        unsafe { syscall!(SYS_fcntl, handle, libc::F_OFD_GETLK, &raw mut lock) }?;
        Ok(lock)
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
        let host_flags = flags | PRIVATE | libc::O_NOCTTY;
        // SAFETY: the request takes flags, not a pointer.
        let call = || unsafe { syscall!(SYS_ioctl, master, libc::TIOCGPTPEER, host_flags) };
        self.table.add_opened(
            raw::handle(self.switcher.as_caller(who, call)?),
            flags,
            libc::O_NONBLOCK,
        )
    }

    fn timer(&self, handle: Handle, new: Option<(i32, TimerSetting)>) -> ErrnoResult<TimerSetting> {
        let mut old = TimerSetting::default();
        // SAFETY: `TimerSetting` is `struct itimerspec`.
        unsafe {
            match new {
                Some((flags, new)) => {
                    syscall!(SYS_timerfd_settime, handle, flags, &raw const new, &raw mut old)
                }
                None => syscall!(SYS_timerfd_gettime, handle, &raw mut old),
            }
        }?;
        Ok(old)
    }

    fn epoll_control(
        &self,
        epoll: Handle,
        operation: i32,
        target: Handle,
        event: EpollEvent,
    ) -> ErrnoResult<()> {
        // SAFETY: `EpollEvent` is `struct epoll_event`.
        unsafe { syscall!(SYS_epoll_ctl, epoll, operation, target, &raw const event) }.map(drop)
    }

    fn epoll_take(&self, epoll: Handle, events: &mut [EpollEvent]) -> ErrnoResult<usize> {
        // SAFETY: the pointer and the length describe one slice of `struct epoll_event`.
        unsafe { syscall!(SYS_epoll_wait, epoll, events.as_mut_ptr(), events.len(), 0) }
    }
}
