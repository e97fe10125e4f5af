//! Knowing a file again by what `statx` says of it.

#![allow(unsafe_code)] // the call, into the same structure that the runtime fills

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};

use hindsight_abi::fast_path::STATUS_MASK;
use rustix::fs::{Mode, OFlags};
use zerocopy::{FromBytes, FromZeros};

use super::ObjectFile;

/// Linux's `struct statx`. Each time is seconds and nanoseconds.
#[derive(FromBytes)]
#[repr(C)]
struct Statx {
    mask: u32,
    _attributes: [u32; 3],
    links: u32,
    _owners: [u32; 2],
    mode: u16,
    _spare: u16,
    inode: u64,
    len: u64,
    _blocks_to_birth: [u64; 6],
    changed: [i64; 2],
    modified: [i64; 2],
    _special_device: [u32; 2],
    device: [u32; 2],
    mount: u64,
    _rest: [u64; 13],
}

/// That of a regular file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileStatus {
    pub device: u64,
    pub inode: u64,
    pub len: u64,
    pub modified: [i64; 2],
    pub changed: [i64; 2],
    mount: u64,
    links: u32,
}

impl FileStatus {
    pub(crate) fn from_words(words: [u64; 32]) -> Option<Self> {
        Self::new(&zerocopy::transmute!(words))
    }

    fn new(statx: &Statx) -> Option<Self> {
        let &Statx { inode, len, modified, changed, device: [major, minor], mount, links, .. } =
            statx;
        let is_whole = statx.mask & STATUS_MASK == STATUS_MASK;
        let is_regular = u32::from(statx.mode) & libc::S_IFMT == libc::S_IFREG;
        let device = libc::makedev(major, minor);
        (is_whole && is_regular).then_some(Self {
            device,
            inode,
            len,
            modified,
            changed,
            mount,
            links,
        })
    }

    fn ask(directory: RawFd, path: &CStr, flags: i32) -> Option<Self> {
        let mut statx = Statx::new_zeroed();
        // SAFETY: the path is a C string, and `Statx` is as long as Linux's.
        let result = unsafe {
            libc::syscall(
                libc::SYS_statx,
                directory,
                path.as_ptr(),
                flags,
                STATUS_MASK,
                &raw mut statx,
            )
        };
        Self::new(&statx).filter(|_| result == 0)
    }

    /// Whether the file is unchanged, and `path` is its only name in its mount.
    pub fn is_at(self, path: &[u8]) -> bool {
        let found = |path: CString| Self::ask(libc::AT_FDCWD, &path, libc::AT_SYMLINK_NOFOLLOW);
        self.links == 1 && CString::new(path).ok().and_then(found) == Some(self)
    }

    /// Opens it for reading, on the same conditions.
    pub fn open_at(self, path: &[u8]) -> Option<ObjectFile> {
        let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let open = || rustix::fs::open(path, flags, Mode::empty()).ok();
        let file = File::from((self.links == 1).then(open)??);
        let found = Self::ask(file.as_raw_fd(), c"", libc::AT_EMPTY_PATH);
        (found == Some(self)).then(|| ObjectFile::own(file))
    }
}
