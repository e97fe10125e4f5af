//! The model's open files.

use std::rc::{Rc, Weak};

use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Anonymous, CacheOp, Caller, Contents, Descriptors, End, EpollEvent, ErrnoResult, FileControls,
    Handle, Kind, Opened, RangeLock, TimerSetting, Transfer,
};
use zerocopy::IntoBytes;

use super::ModelWorld;
use super::counters::{Event, Timer};
use super::description::{Description, Object};
use super::devices::MemoryDevice;
use super::epoll::Epoll;
use super::files::{Inotify, NAMELESS};
use super::net::Socket;
use super::pipe::{Pipe, PipeEnd};
use super::queue::Packet;
use super::terminal::TerminalSide;
use crate::convert::{fill, index, int};

/// The most that one step of a transfer moves.
const TRANSFER_CHUNK: usize = 1 << 18;
const COMMON_FLAGS: i32 = libc::O_CLOEXEC | libc::O_NONBLOCK;
const ALL_SEALS: i32 = 0x3f;

fn check_flags(flags: i32, known: i32) -> ErrnoResult<()> {
    if flags & !known == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

/// The object behind one end of a read or a write, unless the file is a regular one.
fn stream_of(file: &Description, end: End) -> ErrnoResult<Option<&Rc<dyn Object>>> {
    let has_no_position = file.object.is_some() && file.object::<MemoryDevice>().is_none();
    if has_no_position && end.offset.is_some() {
        Err(Errno::ESPIPE)
    } else {
        Ok(file.object.as_ref())
    }
}

impl ModelWorld {
    fn create_memory_file(&self, who: Caller, name: &[u8], flags: u32) -> ErrnoResult<Opened> {
        const SEALABLE: u32 = libc::MFD_ALLOW_SEALING | libc::MFD_NOEXEC_SEAL;
        check_flags(
            flags.cast_signed(),
            (SEALABLE | libc::MFD_CLOEXEC | libc::MFD_EXEC).cast_signed(),
        )?;
        let inode = self.tree.new_nameless(who, libc::S_IFREG | 0o777, "");
        inode.status.borrow_mut().links = 0;
        inode.place.borrow_mut().1 = [b"/memfd:", name].concat();
        inode.seals.set(Some(if flags & SEALABLE == 0 { libc::F_SEAL_SEAL } else { 0 }));
        self.open_inode(who, inode, libc::O_RDWR)
    }

    fn check_transfer(
        &self,
        how: Transfer,
        from: &Description,
        to: &Description,
    ) -> ErrnoResult<()> {
        let kinds = [from, to].map(|file| file.inode.kind());
        let are_one_pipe = kinds[0] == Kind::Pipe && Rc::ptr_eq(&from.inode, &to.inode);
        let fits = match how {
            Transfer::CopyRange if kinds.contains(&Kind::Directory) => return Err(Errno::EISDIR),
            Transfer::CopyRange if to.has_flag(libc::O_APPEND) => return Err(Errno::EBADF),
            Transfer::CopyRange => kinds == [Kind::Regular; 2],
            Transfer::SendFile => kinds[0] == Kind::Regular,
            Transfer::Splice => kinds.contains(&Kind::Pipe),
            Transfer::Tee => kinds == [Kind::Pipe; 2],
        };
        let appends = kinds[1] == Kind::Regular && to.has_flag(libc::O_APPEND);
        if fits && !are_one_pipe && !appends { Ok(()) } else { Err(Errno::EINVAL) }
    }
}

impl Descriptors for ModelWorld {
    /// Each node that starts gets descriptions of its own.
    fn take_inherited(&self) -> Vec<(i32, Opened)> {
        let modes = [libc::O_RDONLY, libc::O_WRONLY, libc::O_WRONLY].into_iter().enumerate();
        modes.map(|(number, mode)| (int(number), self.open_standard(number, mode))).collect()
    }

    fn create_pipe(&self, who: Caller, flags: i32) -> ErrnoResult<[Opened; 2]> {
        check_flags(flags, COMMON_FLAGS)?;
        let inode = self.tree.new_nameless(who, libc::S_IFIFO | 0o600, "pipe:[{}]");
        let pipe = Pipe::new(&self.clock);
        inode.attach(&pipe);
        let ends = [libc::O_RDONLY, libc::O_WRONLY].map(|mode| (pipe.open(mode), mode));
        let [reader, writer] = ends.map(|(end, mode)| {
            end.map(|end| self.table.open(Rc::clone(&inode), Some(end), flags | mode))
        });
        Ok([reader?, writer?])
    }

    fn close(&self, handle: Handle) -> ErrnoResult<()> {
        self.note_readiness_changed();
        self.table.close(handle);
        Ok(())
    }

    fn path_of(&self, handle: Handle) -> ErrnoResult<Vec<u8>> {
        Ok(self.table.get(handle)?.inode.path())
    }

    fn contents(&self, handle: Handle) -> ErrnoResult<Contents> {
        self.contents_of(&self.table.get(handle)?.inode, false)
    }

    fn shared_contents(&self, handle: Handle) -> ErrnoResult<Contents> {
        self.contents_of(&self.table.get(handle)?.inode, true)
    }

    fn open_contents(&self, contents: &Contents) -> ErrnoResult<Opened> {
        let inode = match self.mapped.borrow().get(&contents.version.id).and_then(Weak::upgrade) {
            Some(inode) => inode,
            // It has been removed, and lives on only as this descriptor.
            None => {
                let inode = self.tree.new_nameless(self.inherited.caller(), contents.mode, "");
                inode.place.borrow_mut().1.clone_from(&contents.path);
                inode.status.borrow_mut().links = 0;
                inode.data()?.borrow_mut().adopt(contents.file.try_clone()?, contents.version.len);
                inode
            }
        };
        Ok(self.table.open(inode, None, libc::O_RDONLY))
    }

    fn status_flags(&self, handle: Handle) -> ErrnoResult<i32> {
        Ok(self.table.get(handle)?.flags.get())
    }

    fn is_nonblocking(&self, handle: Handle) -> bool {
        self.table.get(handle).is_ok_and(|file| file.has_flag(libc::O_NONBLOCK))
    }

    fn read(&self, from: End, buf: &mut [u8], _flags: u32) -> ErrnoResult<usize> {
        let file = self.table.get(from.handle)?;
        match stream_of(&file, from)? {
            Some(object) => object.read(buf).inspect(|_| self.note_readiness_changed()),
            None => file.read_file(from.offset, buf),
        }
    }

    fn write(&self, to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
        let file = self.table.get(to.handle)?;
        let Some(object) = stream_of(&file, to)? else {
            return self.write_file(&file, to.offset, bytes, flags);
        };
        self.note_readiness_changed();
        let Some(socket) = file.object::<Socket>() else { return object.write(bytes) };
        socket.send(
            Packet { bytes: bytes.to_vec(), sender: socket.owner(), ..Packet::default() },
            None,
        )
    }

    fn transfer(&self, how: Transfer, from: End, to: End, len: usize) -> ErrnoResult<usize> {
        let source = self.table.get(from.handle)?;
        self.check_transfer(how, &source, &*self.table.get(to.handle)?)?;
        let mut bytes = vec![0; len.min(TRANSFER_CHUNK)];
        let len = match stream_of(&source, from)? {
            Some(object) => object.peek(&mut bytes)?,
            None => source.peek_file(from.offset, &mut bytes)?,
        };
        let moved = if len == 0 { 0 } else { self.write(to, &bytes[..len], 0)? };
        if how != Transfer::Tee && moved != 0 {
            self.read(from, &mut bytes[..moved], 0)?;
        }
        Ok(moved)
    }

    fn seek(&self, handle: Handle, offset: i64, whence: i32) -> ErrnoResult<u64> {
        let file = self.table.get(handle)?;
        match stream_of(&file, End { handle, offset: Some(offset), is_always_ready: false })? {
            Some(_) => Ok(0),
            None => file.seek(offset, whence),
        }
    }

    fn read_directory(&self, handle: Handle, buf: &mut [u8]) -> ErrnoResult<usize> {
        self.list(&*self.table.get(handle)?, buf)
    }

    fn resize(&self, _who: Caller, handle: Handle, len: u64) -> ErrnoResult<()> {
        let file = self.table.get(handle)?;
        let is_valid = file.writes() && i64::try_from(len).is_ok();
        if is_valid { self.tree.resize(&file.inode, len) } else { Err(Errno::EINVAL) }
    }

    fn allocate(&self, handle: Handle, mode: u32, offset: u64, len: u64) -> ErrnoResult<()> {
        let file = self.table.get(handle)?;
        match file.inode.kind() {
            _ if offset.cast_signed() < 0 || len.cast_signed() <= 0 => Err(Errno::EINVAL),
            _ if !file.writes() => Err(Errno::EBADF),
            Kind::Pipe => Err(Errno::ESPIPE),
            _ => self.allocate_in(&file, mode.cast_signed(), offset..offset + len),
        }
    }

    fn cache_op(&self, handle: Handle, what: CacheOp) -> ErrnoResult<()> {
        let file = self.table.get(handle)?;
        match what {
            CacheOp::SyncFileSystem => self.tree.sync_all(),
            CacheOp::Sync | CacheOp::SyncData if file.object.is_some() => {
                return Err(Errno::EINVAL);
            }
            CacheOp::Sync | CacheOp::SyncData => self.tree.sync(&file.inode),
            _ if file.inode.kind() == Kind::Pipe => return Err(Errno::ESPIPE),
            // `sync_file_range(2)` promises nothing after a crash.
            CacheOp::SyncRange { .. } | CacheOp::Advise { .. } | CacheOp::ReadAhead { .. } => {}
        }
        Ok(())
    }

    fn file_control(
        &self,
        _who: Caller,
        handle: Handle,
        command: i32,
        value: i32,
    ) -> ErrnoResult<u64> {
        let file = self.table.get(handle)?;
        let pipe = || file.object::<PipeEnd>().ok_or(Errno::EBADF);
        let seals = || file.inode.seals.get().ok_or(Errno::EINVAL);
        Ok(match command {
            libc::F_GETPIPE_SZ => pipe()?.capacity(None)? as u64,
            libc::F_SETPIPE_SZ => pipe()?.capacity(Some(value.cast_unsigned() as usize))? as u64,
            libc::F_GET_SEALS => seals()?.cast_unsigned().into(),
            libc::F_ADD_SEALS if seals()? & libc::F_SEAL_SEAL != 0 => return Err(Errno::EPERM),
            libc::F_ADD_SEALS => {
                check_flags(value, ALL_SEALS)?;
                file.inode.seals.set(Some(seals()? | value));
                0
            }
            libc::F_GETLEASE => libc::F_UNLCK.cast_unsigned().into(),
            libc::F_SETLEASE | libc::F_NOTIFY => return Err(Errno::EINVAL),
            // These say who gets `SIGIO`, which the model never sends.
            _ => 0,
        })
    }

    fn device_control(
        &self,
        _who: Caller,
        handle: Handle,
        request: u32,
        value: u64,
        buf: &mut [u8],
    ) -> ErrnoResult<u64> {
        let file = self.table.get(handle)?;
        let unread = match (&file.object, u64::from(request)) {
            (Some(object), libc::FIONREAD) => object.unread().ok_or(Errno::ENOTTY)?,
            (Some(object), request) => return object.control(request, value, buf).map(|()| 0),
            (None, libc::FIONREAD) => {
                index(file.inode.stat().len.saturating_sub(file.position.get()))
            }
            (None, _) => return Err(Errno::ENOTTY),
        };
        fill(buf, int(unread).as_bytes());
        Ok(0)
    }

    fn open_terminal_peer(&self, who: Caller, master: Handle, flags: i32) -> ErrnoResult<Opened> {
        let side = self.table.object::<TerminalSide>(master, Errno::ENOTTY)?;
        let slave = side.is_master.then(|| Rc::clone(&side.terminal.slave_inode));
        self.open_inode(who, slave.ok_or(Errno::EIO)?, flags)
    }

    fn epoll_take(&self, epoll: Handle, events: &mut [EpollEvent]) -> ErrnoResult<usize> {
        Ok(self.table.object::<Epoll>(epoll, Errno::EINVAL)?.take(events))
    }
}

impl FileControls for ModelWorld {
    fn create_anonymous(&self, who: Caller, what: Anonymous) -> ErrnoResult<Opened> {
        let (name, object, flags, known): (_, Rc<dyn Object>, _, _) = match what {
            Anonymous::Memory { name, flags } => return self.create_memory_file(who, name, flags),
            Anonymous::Event { count, flags } => {
                let event = Event::new(count, flags & libc::EFD_SEMAPHORE != 0);
                ("[eventfd]", Rc::new(event), flags, libc::EFD_SEMAPHORE)
            }
            Anonymous::Timer { clock, flags } => {
                ("[timerfd]", Rc::new(Timer::new(&self.clock, clock)?), flags, 0)
            }
            Anonymous::Inotify { flags } => ("inotify", Rc::new(Inotify::default()), flags, 0),
            Anonymous::Epoll => ("[eventpoll]", Rc::new(Epoll::default()), 0, 0),
        };
        check_flags(flags, COMMON_FLAGS | known)?;
        let inode = self.tree.new_nameless(who, 0o600, &format!("anon_inode:{name}"));
        Ok(self.table.open(inode, Some(object), libc::O_RDWR | flags & libc::O_NONBLOCK))
    }

    fn duplicate(&self, handle: Handle) -> ErrnoResult<Handle> {
        Ok(self.table.add(self.table.get(handle)?).handle)
    }

    fn open_lock_owner(&self, handle: Handle) -> ErrnoResult<Handle> {
        Ok(self.table.open(Rc::clone(&self.table.get(handle)?.inode), None, libc::O_PATH).handle)
    }

    fn set_status_flags(&self, _who: Caller, handle: Handle, flags: i32) -> ErrnoResult<()> {
        const SETTABLE: i32 =
            libc::O_APPEND | libc::O_NONBLOCK | libc::O_ASYNC | libc::O_DIRECT | libc::O_NOATIME;
        self.table.get(handle)?.flags.update(|old| old & !SETTABLE | flags & SETTABLE);
        Ok(())
    }

    /// A pipe without a name had a writer when it was made.
    fn has_met_writer(&self, handle: Handle) -> bool {
        let fifo = self.table.get(handle).ok().filter(|file| file.inode.id().device != NAMELESS);
        fifo.and_then(|file| file.object::<PipeEnd>()).is_none_or(|end| end.has_met_writer())
    }

    fn lock_file(&self, handle: Handle, operation: i32) -> ErrnoResult<()> {
        let exclusive = match operation & !libc::LOCK_NB {
            libc::LOCK_SH => Some(false),
            libc::LOCK_EX => Some(true),
            libc::LOCK_UN => None,
            _ => return Err(Errno::EINVAL),
        };
        let file = self.table.get(handle)?;
        file.inode.locks.borrow_mut().set_whole(file.number, exclusive)
    }

    fn lock_range(&self, handle: Handle, lock: RangeLock) -> ErrnoResult<()> {
        let file = self.table.get(handle)?;
        let (range, exclusive) = file.decode_lock(lock)?;
        file.inode.locks.borrow_mut().set_record(file.number, range, exclusive)
    }

    fn test_range(&self, handle: Handle, lock: RangeLock) -> ErrnoResult<RangeLock> {
        self.table.get(handle)?.test_lock(lock)
    }

    fn timer(&self, handle: Handle, new: Option<(i32, TimerSetting)>) -> ErrnoResult<TimerSetting> {
        let timer = self.table.object::<Timer>(handle, Errno::EINVAL)?;
        let old = timer.setting();
        new.map_or(Ok(()), |(flags, setting)| timer.set(flags, setting)).map(|()| old)
    }

    fn epoll_control(
        &self,
        epoll: Handle,
        operation: i32,
        target: Handle,
        event: EpollEvent,
    ) -> ErrnoResult<()> {
        let file = self.table.get(target)?;
        let is_device = file.inode.kind() == Kind::CharacterDevice;
        if file.object.is_none() || is_device && file.object::<MemoryDevice>().is_some() {
            return Err(Errno::EPERM);
        }
        self.note_readiness_changed();
        self.table.object::<Epoll>(epoll, Errno::EINVAL)?.change(operation, target, &file, event)
    }
}
