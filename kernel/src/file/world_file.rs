//! An open file of the world's, which is closed when it is dropped.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::Stream;

use super::buffers::{CHUNK, MAX_DATAGRAM};
use crate::errno::Errno;
use crate::world::{Contents, End, FileId, Handle, Interest, Kind, Opened, RangeLock, World};

/// The device number of `/dev/tty`.
pub const OWN_TERMINAL: u64 = libc::makedev(5, 0);

pub struct WorldFile {
    world: Rc<dyn World>,
    opened: Opened,
    /// The handle that stands for each descriptor under which epoll has been told of the file.
    epoll_handles: RefCell<Vec<(i32, Handle)>>,
    /// The output of the recorder that the file is, if the description is not known as one.
    reached_stream: Cell<Option<Stream>>,
    is_closed: Cell<bool>,
}

impl WorldFile {
    pub fn new(world: &Rc<dyn World>, opened: Opened) -> Self {
        Self {
            world: Rc::clone(world),
            opened,
            epoll_handles: RefCell::default(),
            reached_stream: Cell::new(world.stream_reached(&opened)),
            is_closed: Cell::new(false),
        }
    }

    pub fn handle(&self) -> Handle {
        self.opened.handle
    }

    pub fn end(&self, offset: Option<i64>) -> End {
        End { handle: self.handle(), offset, is_always_ready: self.kind().is_always_ready() }
    }

    pub fn interest(&self, events: i16) -> Interest {
        Interest::new(self.handle(), events)
    }

    pub fn kind(&self) -> Kind {
        self.opened.kind
    }

    pub fn id(&self) -> FileId {
        self.opened.id
    }

    pub fn stream(&self) -> Option<Stream> {
        self.opened.stream.or(self.reached_stream.get())
    }

    /// Standard output and error may be one file. A program that opens it again to take the place of
    /// either, as libuv does with a terminal, means that one.
    pub(super) fn take_place_of(&self, old: &Self) {
        if self.reached_stream.get().is_some() && self.id() == old.id() {
            self.reached_stream.set(old.stream());
        }
    }

    /// Whether it lies in the world's `/proc`.
    pub fn in_world_proc(&self) -> bool {
        self.opened.in_proc
    }

    /// Whether it was opened with `O_PATH`, and so only names a file.
    pub fn is_path_only(&self) -> bool {
        self.opened.flags & libc::O_PATH != 0
    }

    pub fn readable(&self) -> bool {
        !self.is_path_only()
            && matches!(self.opened.flags & libc::O_ACCMODE, libc::O_RDONLY | libc::O_RDWR)
    }

    pub fn writable(&self) -> bool {
        !self.is_path_only()
            && matches!(self.opened.flags & libc::O_ACCMODE, libc::O_WRONLY | libc::O_RDWR)
    }

    pub fn is_nonblocking(&self) -> bool {
        self.world.is_nonblocking(self.handle())
    }

    pub fn is_zero_device(&self) -> bool {
        self.kind() == Kind::CharacterDevice && self.opened.special_device == libc::makedev(1, 5)
    }

    /// Whether it is one of the devices like `/dev/null` and `/dev/urandom`, which never wait.
    pub fn is_memory_device(&self) -> bool {
        self.kind() == Kind::CharacterDevice
            && libc::major(self.opened.special_device) == 1
            && matches!(libc::minor(self.opened.special_device), 3 | 5 | 7..=9)
    }

    pub fn may_be_terminal(&self) -> bool {
        self.kind() == Kind::CharacterDevice && !self.is_memory_device()
    }

    /// An integer option of a socket, from the level `SOL_SOCKET`.
    pub fn socket_property(&self, name: i32) -> Option<i32> {
        let mut value = [0; 4];
        self.world.option(self.handle(), libc::SOL_SOCKET, name, &mut value).0.ok()?;
        Some(i32::from_ne_bytes(value))
    }

    pub fn is_stream_socket(&self) -> bool {
        self.socket_property(libc::SO_TYPE) == Some(libc::SOCK_STREAM)
    }

    /// How many of `len` bytes to ask of the file at a time. What a socket or a device does not
    /// give of a message at once is lost.
    pub fn read_chunk_len(&self, len: usize) -> usize {
        match self.kind() {
            _ if len <= CHUNK => CHUNK,
            Kind::Socket if !self.is_stream_socket() => MAX_DATAGRAM,
            Kind::CharacterDevice if !self.is_memory_device() => MAX_DATAGRAM,
            _ => CHUNK,
        }
    }

    /// Whether it was opened as `/dev/ptmx`.
    pub fn is_terminal_master(&self) -> bool {
        self.kind() == Kind::CharacterDevice && self.opened.special_device == libc::makedev(5, 2)
    }

    /// Whether it was opened as `/dev/tty`.
    pub fn is_own_terminal(&self) -> bool {
        self.kind() == Kind::CharacterDevice && self.opened.special_device == OWN_TERMINAL
    }

    /// Whether it was opened as `/dev/tty0` or `/dev/console`.
    pub fn is_console(&self) -> bool {
        [libc::makedev(4, 0), libc::makedev(5, 1)].contains(&self.opened.special_device)
    }

    /// What the world calls it.
    pub fn world_path(&self) -> Result<Vec<u8>, Errno> {
        self.world.path_of(self.handle())
    }

    /// Whether any of the events of `poll` holds now.
    pub fn has_events(&self, events: i16) -> bool {
        let mut interest = [self.interest(events)];
        self.world.wait(&mut interest, Some(Duration::ZERO));
        interest[0].ready != 0
    }

    pub fn write_to_world(
        &self,
        offset: Option<i64>,
        bytes: &[u8],
        flags: u32,
    ) -> Result<usize, Errno> {
        Ok(self.world.write(self.end(offset), bytes, flags)?.min(bytes.len()))
    }

    pub fn contents(&self) -> Result<Contents, Errno> {
        self.world.contents(self.handle())
    }

    /// The handle by which epoll knows the file as descriptor `fd`.
    ///
    /// Epoll tells duplicates apart by number, so each number needs a handle of its own.
    pub fn epoll_handle(&self, fd: i32) -> Result<Handle, Errno> {
        let mut handles = self.epoll_handles.borrow_mut();
        if let Some(&(_, handle)) = handles.iter().find(|&&(known, _)| known == fd) {
            return Ok(handle);
        }
        let handle = if handles.is_empty() {
            self.handle()
        } else {
            self.world.model()?.duplicate(self.handle())?
        };
        handles.push((fd, handle));
        Ok(handle)
    }

    /// A description of the same file that can own locks apart from this one.
    pub(super) fn open_lock_owner(&self) -> Result<Self, Errno> {
        let handle = self.world.model()?.open_lock_owner(self.handle())?;
        Ok(Self::new(&self.world, Opened { handle, stream: None, ..self.opened }))
    }

    /// Closes it ahead of its drop, to learn of an error.
    pub(super) fn close_handles(&self) -> Result<(), Errno> {
        if self.is_closed.replace(true) {
            return Ok(());
        }
        let duplicates = self.epoll_handles.take().into_iter().skip(1).map(|(_, handle)| handle);
        let handles = duplicates.chain([self.opened.handle]);
        handles.map(|handle| self.world.close(handle)).fold(Ok(()), Result::and)
    }

    /// Releases the record locks that the description owns.
    pub(super) fn unlock(&self) {
        // Unlocking everything cannot fail on a file that could be locked.
        let _ = self
            .world
            .model()
            .map(|model| model.lock_range(self.handle(), RangeLock::unlock_all()));
    }
}

impl Drop for WorldFile {
    fn drop(&mut self) {
        let _ = self.close_handles();
    }
}
