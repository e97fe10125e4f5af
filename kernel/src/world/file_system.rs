//! The part of a world that names files.

use std::fs::File;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Caller, ErrnoResult, Handle, Opened};

/// A file, named by a path that starts at an open directory.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    /// `None` is the directory in which the recorder was started.
    pub directory: Option<Handle>,
    /// An empty path names `directory` itself, which can then be any open file.
    pub path: &'a [u8],
    /// Whether a symbolic link at the end of the path stands for its target.
    pub follow: bool,
}

impl<'a> Location<'a> {
    pub fn new(path: &'a [u8]) -> Self {
        Self { directory: None, path, follow: true }
    }

    pub fn of(handle: Handle) -> Self {
        Self { directory: Some(handle), path: b"", follow: true }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// Differs whenever the content of a file may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileVersion {
    pub id: FileId,
    pub len: u64,
    pub modified: [i64; 2],
    pub changed: [i64; 2],
}

/// A file that is to be mapped or executed.
#[derive(Debug)]
pub struct Contents {
    pub file: File,
    /// Absolute, and free of symbolic links.
    pub path: Vec<u8>,
    pub version: FileVersion,
    pub mode: u32,
}

/// Linux's `struct stat`. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Stat {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    padding: u32,
    pub special_device: u64,
    pub len: u64,
    pub block_size: u64,
    pub blocks: u64,
    pub accessed: [i64; 2],
    pub modified: [i64; 2],
    pub changed: [i64; 2],
    unused: [u64; 3],
}

impl Stat {
    pub fn id(&self) -> FileId {
        FileId { device: self.device, inode: self.inode }
    }

    pub fn kind(&self) -> Kind {
        Kind::of_mode(self.mode)
    }

    pub fn version(&self) -> FileVersion {
        FileVersion { id: self.id(), len: self.len, modified: self.modified, changed: self.changed }
    }
}

/// Linux's `struct statx`, with the fields that the kernel looks at.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Statx {
    head: [u32; 5],
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
    padding: u16,
    pub inode: u64,
    rest: [u64; 27],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Regular,
    Directory,
    Symlink,
    Pipe,
    Socket,
    CharacterDevice,
    BlockDevice,
    /// An eventfd, timerfd, epoll or inotify descriptor.
    Anonymous,
}

impl Kind {
    pub fn of_mode(mode: u32) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFREG => Self::Regular,
            libc::S_IFDIR => Self::Directory,
            libc::S_IFLNK => Self::Symlink,
            libc::S_IFIFO => Self::Pipe,
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFCHR => Self::CharacterDevice,
            libc::S_IFBLK => Self::BlockDevice,
            _ => Self::Anonymous,
        }
    }

    /// Whether reads and writes never wait for another party.
    pub fn is_always_ready(self) -> bool {
        matches!(self, Self::Regular | Self::Directory | Self::Symlink | Self::BlockDevice)
    }
}

/// A new directory entry.
#[derive(Clone, Copy, Debug)]
pub enum NewEntry<'a> {
    Directory { mode: u32 },
    Node { mode: u32, device: u32 },
    Symlink { target: &'a [u8] },
    Link { to: Location<'a> },
}

/// A change to a file's metadata.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Mode(u32),
    /// `u32::MAX` leaves an id as it is.
    Owner {
        uid: u32,
        gid: u32,
    },
    /// The times of access and modification, as `utimensat` takes them.
    Times([[i64; 2]; 2]),
    Length(u64),
    SetAttribute {
        name: &'a [u8],
        value: &'a [u8],
        flags: u32,
    },
    RemoveAttribute {
        name: &'a [u8],
    },
}

pub trait FileSystem {
    /// Opening a FIFO for writing gives `ENXIO` while it has no reader.
    fn open(&self, who: Caller, at: Location, flags: i32, mode: u32) -> ErrnoResult<Opened>;

    /// Makes the checks of `execve`: a regular file, execute permission, no `noexec` mount.
    fn open_executable(&self, who: Caller, at: Location) -> ErrnoResult<Contents>;

    fn stat(&self, who: Caller, at: Location) -> ErrnoResult<Stat>;

    fn statx(&self, who: Caller, at: Location, flags: i32, mask: u32) -> ErrnoResult<Statx>;

    /// A `struct statfs`.
    fn statfs(&self, who: Caller, at: Location) -> ErrnoResult<[u8; 120]>;

    /// Checks the `R_OK`, `W_OK` and `X_OK` of `mode` against the caller's file system ids.
    fn access(&self, who: Caller, at: Location, mode: u32) -> ErrnoResult<()>;

    fn read_link(&self, who: Caller, at: Location) -> ErrnoResult<Vec<u8>>;
}

/// The calls on paths that a real process makes itself.
pub trait FileChanges {
    fn create(&self, who: Caller, at: Location, entry: NewEntry) -> ErrnoResult<()>;

    fn rename(&self, who: Caller, from: Location, to: Location, flags: u32) -> ErrnoResult<()>;

    fn remove(&self, who: Caller, at: Location, directory: bool) -> ErrnoResult<()>;

    fn change(&self, who: Caller, at: Location, change: Change) -> ErrnoResult<()>;

    /// Reads an extended attribute, or without a name the list of them. Gives the length alone if
    /// `buf` is empty.
    fn attribute(
        &self,
        who: Caller,
        at: Location,
        name: Option<&[u8]>,
        buf: &mut [u8],
    ) -> ErrnoResult<usize>;

    fn add_watch(&self, who: Caller, inotify: Handle, at: Location, mask: u32) -> ErrnoResult<i32>;

    fn remove_watch(&self, inotify: Handle, watch: i32) -> ErrnoResult<()>;

    fn sync_all(&self);
}

/// A `struct linux_dirent64`. `next` is the position after it.
pub fn directory_record(inode: u64, next: u64, kind: u8, name: &[u8]) -> Vec<u8> {
    const HEADER_LEN: usize = 19;
    let len = (HEADER_LEN + name.len() + 1).next_multiple_of(8);
    let mut record = [[inode, next].as_bytes(), &len.to_le_bytes()[..2], &[kind], name].concat();
    record.resize(len, 0);
    record
}
