//! The part of a world that works on open files.

use std::fs::File;

use hindsight_vmm::Stream;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Caller, Contents, ErrnoResult, FileId, Kind};

/// The world's name for an open file description. It is valid until [`Descriptors::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub i32);

/// A new handle, with the facts about it that never change.
#[derive(Clone, Copy, Debug)]
pub struct Opened {
    pub handle: Handle,
    pub kind: Kind,
    /// Zero for what has no name in the file system.
    pub id: FileId,
    /// The device that a device node stands for.
    pub special_device: u64,
    /// The flags of `open`, of which the access mode and `O_PATH` are lasting.
    pub flags: i32,
    /// Whether the file lies in `/proc`.
    pub in_proc: bool,
    /// The output of the recorder that writes reach.
    pub stream: Option<Stream>,
}

/// A file that has no name. Flags are those of the call that makes it.
#[derive(Clone, Copy, Debug)]
pub enum Anonymous<'a> {
    Event { count: u32, flags: i32 },
    Timer { clock: i32, flags: i32 },
    Memory { name: &'a [u8], flags: u32 },
    Inotify { flags: i32 },
    Epoll,
}

/// Linux's `struct flock`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RangeLock {
    pub kind: i16,
    pub whence: i16,
    padding: u32,
    pub start: i64,
    pub len: i64,
    pub pid: i32,
    tail_padding: u32,
}

impl RangeLock {
    pub const READ: i16 = 0;
    pub const WRITE: i16 = 1;
    pub const UNLOCK: i16 = 2;

    pub fn unlock_all() -> Self {
        Self { kind: Self::UNLOCK, ..FromZeros::new_zeroed() }
    }
}

/// Linux's `struct epoll_event`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct EpollEvent {
    pub events: u32,
    pub data: u64,
}

/// Linux's `struct itimerspec`: the interval and the value, as seconds and nanoseconds.
pub type TimerSetting = [[i64; 2]; 2];

/// One end of a transfer. Without an offset, the file's position is used and moved.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub handle: Handle,
    pub offset: Option<i64>,
    /// Its kind is known to be [one that never waits](Kind::is_always_ready), so the world need not look.
    pub is_always_ready: bool,
}

/// The calls that move bytes between files without passing through guest memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    SendFile,
    CopyRange,
    Splice,
    Tee,
}

/// What to make durable, or to say about future use.
#[derive(Clone, Copy, Debug)]
pub enum CacheOp {
    Sync,
    SyncData,
    SyncFileSystem,
    SyncRange { offset: i64, len: i64, flags: u32 },
    Advise { offset: i64, len: i64, advice: i32 },
    ReadAhead { offset: i64, len: u64 },
}

pub trait Descriptors {
    /// Hands over the descriptors that the first process starts with, by number.
    fn take_inherited(&self) -> Vec<(i32, Opened)>;

    /// For a description with no [`Opened::stream`]: the output of the recorder whose file it is.
    fn stream_reached(&self, _opened: &Opened) -> Option<Stream> {
        None
    }

    /// The reading and the writing end.
    fn create_pipe(&self, who: Caller, flags: i32) -> ErrnoResult<[Opened; 2]>;

    /// The handle is gone even if this fails, as it does when delayed writes could not be made.
    fn close(&self, handle: Handle) -> ErrnoResult<()>;

    /// What `/proc/self/fd` shows for the handle.
    fn path_of(&self, handle: Handle) -> ErrnoResult<Vec<u8>>;

    fn contents(&self, handle: Handle) -> ErrnoResult<Contents>;

    /// As [`Self::contents`], but stores and writes through either reach the other.
    fn shared_contents(&self, handle: Handle) -> ErrnoResult<Contents> {
        self.contents(handle)
    }

    /// The file of [`Self::shared_contents`], where its path is not needed.
    fn shared_file(&self, handle: Handle) -> ErrnoResult<File> {
        Ok(self.shared_contents(handle)?.file)
    }

    /// A handle on a file that is mapped or executed.
    fn open_contents(&self, contents: &Contents) -> ErrnoResult<Opened>;

    /// As `F_GETFL`.
    fn status_flags(&self, handle: Handle) -> ErrnoResult<i32>;

    /// Whether the status flags hold `O_NONBLOCK`.
    fn is_nonblocking(&self, handle: Handle) -> bool;

    /// `flags` are those of `preadv2`.
    fn read(&self, from: End, buf: &mut [u8], flags: u32) -> ErrnoResult<usize>;

    fn write(&self, to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize>;

    fn transfer(&self, how: Transfer, from: End, to: End, len: usize) -> ErrnoResult<usize>;

    fn seek(&self, handle: Handle, offset: i64, whence: i32) -> ErrnoResult<u64>;

    /// Fills `buf` with records of `struct linux_dirent64`.
    fn read_directory(&self, handle: Handle, buf: &mut [u8]) -> ErrnoResult<usize>;

    fn resize(&self, who: Caller, handle: Handle, len: u64) -> ErrnoResult<()>;

    fn allocate(&self, handle: Handle, mode: u32, offset: u64, len: u64) -> ErrnoResult<()>;

    fn cache_op(&self, handle: Handle, what: CacheOp) -> ErrnoResult<()>;

    /// One of the [`PLAIN_FILE_CONTROLS`].
    fn file_control(
        &self,
        who: Caller,
        handle: Handle,
        command: i32,
        value: i32,
    ) -> ErrnoResult<u64>;

    /// A request that [`super::ioctl::shape`] knows. It takes `value` or `buf`, as its shape says.
    fn device_control(
        &self,
        who: Caller,
        handle: Handle,
        request: u32,
        value: u64,
        buf: &mut [u8],
    ) -> ErrnoResult<u64>;

    /// Opens the other side of a pseudo-terminal's master.
    fn open_terminal_peer(&self, who: Caller, master: Handle, flags: i32) -> ErrnoResult<Opened>;

    /// Takes the events that are ready, which may be none.
    fn epoll_take(&self, epoll: Handle, events: &mut [EpollEvent]) -> ErrnoResult<usize>;
}

/// The calls on open files that a real process makes itself.
pub trait FileControls {
    fn create_anonymous(&self, who: Caller, what: Anonymous) -> ErrnoResult<Opened>;

    /// Another handle on the same description.
    fn duplicate(&self, handle: Handle) -> ErrnoResult<Handle>;

    /// A new description of the same file, to own locks. It is opened whatever the guest's rights.
    fn open_lock_owner(&self, handle: Handle) -> ErrnoResult<Handle>;

    fn set_status_flags(&self, who: Caller, handle: Handle, flags: i32) -> ErrnoResult<()>;

    /// Whether a FIFO that is open for reading has, or has had, a writer.
    fn has_met_writer(&self, handle: Handle) -> bool;

    /// As `flock`.
    fn lock_file(&self, handle: Handle, operation: i32) -> ErrnoResult<()>;

    /// As `F_OFD_SETLK`.
    fn lock_range(&self, handle: Handle, lock: RangeLock) -> ErrnoResult<()>;

    /// As `F_OFD_GETLK`.
    fn test_range(&self, handle: Handle, lock: RangeLock) -> ErrnoResult<RangeLock>;

    /// Gives the old setting of a timerfd, after replacing it if there is a new one.
    fn timer(&self, handle: Handle, new: Option<(i32, TimerSetting)>) -> ErrnoResult<TimerSetting>;

    fn epoll_control(
        &self,
        epoll: Handle,
        operation: i32,
        target: Handle,
        event: EpollEvent,
    ) -> ErrnoResult<()>;
}

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;

/// The commands of `fcntl` that take a plain integer and act on the open file description.
pub const PLAIN_FILE_CONTROLS: [i32; 11] = [
    libc::F_SETOWN,
    libc::F_GETOWN,
    F_SETSIG,
    F_GETSIG,
    libc::F_SETLEASE,
    libc::F_GETLEASE,
    libc::F_NOTIFY,
    libc::F_SETPIPE_SZ,
    libc::F_GETPIPE_SZ,
    libc::F_ADD_SEALS,
    libc::F_GET_SEALS,
];
