//! A file system in memory, over a read-only view of the host's.
//!
//! Every change to a directory goes through [`Tree::change_entries`], and every change to a file's
//! bytes through [`Tree::write`] or [`Tree::resize`], so the journal knows what is not synced.

mod data;
mod entries;
mod host_view;
mod inode;
mod journal;
mod leftovers;
mod locks;
mod metadata;
mod notify;
mod resolve;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use self::data::Data;
pub use self::data::{DISK_PAGES, LONGEST_FILE};
pub use self::host_view::HOST_FILE_TIME;
pub use self::inode::{Body, Inode, READ, Right, SEARCH, WRITE};
use self::journal::Journal;
pub use self::notify::Inotify;
pub use self::resolve::Route;
use super::clock::VirtualClock;
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, ErrnoResult, Kind, Stat};

// The device numbers of the file systems.
pub const DISK: u64 = 0x801;
pub const DEV: u64 = 5;
pub const NAMELESS: u64 = 13;
pub const SYS: u64 = 21;
pub const PROC: u64 = 22;

pub struct Tree {
    pub root: Rc<Inode>,
    clock: Rc<VirtualClock>,
    /// Paths of the host that guests do not see.
    hidden: Vec<PathBuf>,
    usage: data::Usage,
    last_inode: Cell<u64>,
    journal: RefCell<Journal>,
}

impl Tree {
    /// `root` is the host's directory that guests see as `/`.
    pub fn new(root: PathBuf, hidden: Vec<PathBuf>, clock: &Rc<VirtualClock>) -> ErrnoResult<Self> {
        let usage = data::Usage::default();
        Ok(Self {
            root: host_view::load(root, &usage)?.ok_or(Errno::ENOENT)?,
            clock: Rc::clone(clock),
            hidden,
            usage,
            last_inode: Cell::new(1),
            journal: RefCell::default(),
        })
    }

    pub fn used_pages(&self) -> u64 {
        self.usage.get()
    }

    /// An empty file of the kind that `mode` says, which is in no directory yet.
    pub fn new_inode(&self, owner: (u32, u32), device: u64, mode: u32) -> Rc<Inode> {
        let body = match Kind::of_mode(mode) {
            Kind::Regular => Body::Regular(RefCell::new(Data::empty(&self.usage))),
            Kind::Directory => Body::Directory(RefCell::default()),
            _ => Body::Special,
        };
        Inode::new(self.new_status(owner, device, mode), body)
    }

    pub fn new_symlink(&self, owner: (u32, u32), device: u64, target: &[u8]) -> Rc<Inode> {
        let status = self.new_status(owner, device, libc::S_IFLNK | 0o777);
        Inode::new(status, Body::Symlink(target.to_vec()))
    }

    /// A file that is never in a directory. `label` is what `/proc/self/fd` shows, in which `{}`
    /// stands for the inode number.
    pub fn new_nameless(&self, who: Caller, mode: u32, label: &str) -> Rc<Inode> {
        let inode = self.new_inode(owner_for(who), NAMELESS, mode);
        inode.status.borrow_mut().links = 1;
        inode.place.borrow_mut().1 = label.replace("{}", &inode.id().inode.to_string()).into();
        inode
    }

    fn new_status(&self, (uid, gid): (u32, u32), device: u64, mode: u32) -> Stat {
        let (mut status, now) = (Stat::default(), self.clock.file_time());
        self.last_inode.update(|last| last + 1);
        (status.device, status.inode) = (device, self.last_inode.get());
        (status.mode, status.uid, status.gid) = (mode, uid, gid);
        (status.accessed, status.modified, status.changed) = (now, now, now);
        status
    }

    pub fn write(&self, inode: &Rc<Inode>, offset: u64, bytes: &[u8]) -> ErrnoResult<()> {
        let data = inode.data()?;
        let grows = offset.saturating_add(bytes.len() as u64) > data.borrow().len();
        if inode.has_seal(libc::F_SEAL_WRITE | libc::F_SEAL_FUTURE_WRITE)
            || grows && inode.has_seal(libc::F_SEAL_GROW)
        {
            return Err(Errno::EPERM);
        }
        self.journalled(inode, journal::Edit::Write(offset, bytes.into()))
    }

    pub fn resize(&self, inode: &Rc<Inode>, len: u64) -> ErrnoResult<()> {
        let old = inode.data()?.borrow().len();
        if len > old && inode.has_seal(libc::F_SEAL_GROW)
            || len < old && inode.has_seal(libc::F_SEAL_SHRINK)
        {
            return Err(Errno::EPERM);
        }
        self.journalled(inode, journal::Edit::Resize(len))
    }

    fn touch(&self, inode: &Inode) {
        let (mut status, now) = (inode.status.borrow_mut(), self.clock.file_time());
        (status.modified, status.changed) = (now, now);
    }
}

pub fn owner_for(who: Caller) -> (u32, u32) {
    (who.credentials.uid.fs, who.credentials.gid.fs)
}

impl Drop for Tree {
    /// Without recursion, because guests decide how deep the tree is.
    fn drop(&mut self) {
        let mut left = vec![Rc::clone(&self.root)];
        while let Some(inode) = left.pop() {
            if let Ok(directory) = inode.directory() {
                left.extend(directory.take().entries.into_values().flatten());
            }
        }
    }
}
