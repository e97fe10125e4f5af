//! What the host world remembers about each handle, which is mostly how to keep it from blocking.
//!
//! A description that only guests hold is always non-blocking on the host, and the guest's own
//! `O_NONBLOCK` is kept here. One that the outside holds too carries the guest's flag for real, so
//! it is polled before each call instead.

use std::cell::RefCell;
use std::io;

use super::raw::{self, answer, syscall};
use hindsight_kernel::world::{ErrnoResult, FileId, Handle, Kind, Opened};

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub kind: Kind,
    pub shared: bool,
    /// Status flags that the host's description has and the guest did not ask for.
    pub hidden_flags: i32,
}

pub struct Table {
    entries: RefCell<Vec<Entry>>,
    proc_device: u64,
}

const UNKNOWN: Entry = Entry { kind: Kind::Anonymous, shared: true, hidden_flags: 0 };

impl Table {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            entries: RefCell::default(),
            proc_device: rustix::fs::stat("/proc/self")?.st_dev,
        })
    }

    pub fn get(&self, handle: Handle) -> Entry {
        let index = usize::try_from(handle.0).ok();
        index.and_then(|index| self.entries.borrow().get(index).copied()).unwrap_or(UNKNOWN)
    }

    pub fn set(&self, handle: Handle, entry: Entry) {
        let index = usize::try_from(handle.0).expect("open descriptors are not negative");
        let mut entries = self.entries.borrow_mut();
        if entries.len() <= index {
            entries.resize(index + 1, UNKNOWN);
        }
        entries[index] = entry;
    }

    /// Enters a nameless file that was made with `O_NONBLOCK`, whether or not `flags` has it.
    pub fn add_new(&self, handle: Handle, kind: Kind, flags: i32) -> Opened {
        self.set(handle, Entry { kind, shared: false, hidden_flags: !flags & libc::O_NONBLOCK });
        let id = FileId::default();
        Opened { handle, kind, id, special_device: 0, flags, in_proc: false, stream: None }
    }

    /// Enters a file of any kind. The guest asked for `flags`, and the host was given `added` too.
    pub fn add_opened(&self, handle: Handle, flags: i32, added: i32) -> ErrnoResult<Opened> {
        let opened = self.describe(handle, flags)?;
        self.set(handle, Entry { kind: opened.kind, shared: false, hidden_flags: added & !flags });
        Ok(opened)
    }

    /// Enters a file that came from outside.
    pub fn add_shared(&self, handle: Handle) -> ErrnoResult<Opened> {
        let opened = self.describe(handle, raw::status_flags(handle)?)?;
        self.set(handle, Entry { kind: opened.kind, shared: true, hidden_flags: 0 });
        Ok(opened)
    }

    /// Closes the handle if it cannot be described.
    fn describe(&self, handle: Handle, flags: i32) -> ErrnoResult<Opened> {
        let stat =
            answer(rustix::fs::fstat(raw::fd(&handle))).inspect_err(|_| _ = close(handle))?;
        Ok(Opened {
            handle,
            kind: Kind::of_mode(stat.st_mode),
            id: FileId { device: stat.st_dev, inode: stat.st_ino },
            special_device: stat.st_rdev,
            flags,
            in_proc: stat.st_dev == self.proc_device,
            stream: None,
        })
    }
}

pub fn close(handle: Handle) -> ErrnoResult<()> {
    // SAFETY: the handle's owner is giving it up.
    unsafe { syscall!(SYS_close, handle) }.map(drop)
}
