//! One file, of any kind, and who may use it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use super::data::Data;
use super::locks::Locks;
use super::notify::Watch;
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, ErrnoResult, FileId, Kind, Stat};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const SEARCH: u32 = 1;

/// The capabilities that the model checks.
#[derive(Clone, Copy)]
pub enum Right {
    Chown = 0,
    Override = 1,
    ReadSearch = 2,
    Owner = 3,
    LowPorts = 10,
    Mknod = 27,
}

impl Right {
    pub fn is_held_by(self, who: Caller) -> bool {
        who.credentials.capabilities.effective & (1 << self as u32) != 0
    }
}

pub fn is_in_group(who: Caller, gid: u32) -> bool {
    who.credentials.gid.fs == gid || who.credentials.groups.contains(&gid)
}

pub struct Inode {
    /// All but its length.
    pub status: RefCell<Stat>,
    pub body: Body,
    /// The directory in which it was last seen, and its name there. Without a directory, the name
    /// is what `/proc/self/fd` shows.
    pub place: RefCell<(Weak<Inode>, Vec<u8>)>,
    pub attributes: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// Set for a memfd.
    pub seals: Cell<Option<i32>>,
    pub locks: RefCell<Locks>,
    pub watches: RefCell<Vec<Watch>>,
    /// The pipe, socket or terminal that it stands for, while that is open.
    attached: RefCell<Option<Weak<dyn Any>>>,
}

pub enum Body {
    Regular(RefCell<Data>),
    Directory(RefCell<Directory>),
    Symlink(Vec<u8>),
    Special,
}

#[derive(Default)]
pub struct Directory {
    /// The host's directory, while some of its entries have not been looked at.
    pub host: Option<PathBuf>,
    /// `None` hides the host's entry of that name.
    pub entries: BTreeMap<Vec<u8>, Option<Rc<Inode>>>,
    /// What every other name stands for.
    pub wildcard: Option<Rc<Inode>>,
}

impl Inode {
    pub fn new(status: Stat, body: Body) -> Rc<Self> {
        Rc::new(Self {
            status: RefCell::new(status),
            body,
            place: RefCell::default(),
            attributes: RefCell::default(),
            seals: Cell::new(None),
            locks: RefCell::default(),
            watches: RefCell::default(),
            attached: RefCell::default(),
        })
    }

    pub fn id(&self) -> FileId {
        self.status.borrow().id()
    }

    pub fn kind(&self) -> Kind {
        self.status.borrow().kind()
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory(_))
    }

    pub fn is_unlinked(&self) -> bool {
        self.status.borrow().links == 0
    }

    pub fn stat(&self) -> Stat {
        let mut stat = *self.status.borrow();
        stat.len = match &self.body {
            Body::Regular(data) => data.borrow().len(),
            Body::Directory(_) => 4096,
            Body::Symlink(target) => target.len() as u64,
            Body::Special => 0,
        };
        (stat.block_size, stat.blocks) = (4096, stat.len.div_ceil(4096) * 8);
        stat
    }

    pub fn data(&self) -> ErrnoResult<&RefCell<Data>> {
        match &self.body {
            Body::Regular(data) => Ok(data),
            Body::Directory(_) => Err(Errno::EISDIR),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn directory(&self) -> ErrnoResult<&RefCell<Directory>> {
        match &self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Errno::ENOTDIR),
        }
    }

    pub fn parent(&self) -> Option<Rc<Self>> {
        self.place.borrow().0.upgrade()
    }

    /// Itself, and then the directories above it.
    pub fn lineage(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> {
        std::iter::successors(Some(Rc::clone(self)), |inode| inode.parent())
    }

    /// What `/proc/self/fd` shows.
    pub fn path(self: &Rc<Self>) -> Vec<u8> {
        let mut names: Vec<_> = self.lineage().map(|it| it.place.borrow().1.clone()).collect();
        names.reverse();
        let mut path = names.join(&b'/');
        if path.is_empty() {
            path.push(b'/');
        }
        if self.is_unlinked() {
            path.extend(b" (deleted)");
        }
        path
    }

    pub fn attach<T: Any>(&self, object: &Rc<T>) {
        let object: Weak<T> = Rc::downgrade(object);
        self.attached.replace(Some(object));
    }

    pub fn attached<T: Any>(&self) -> Option<Rc<T>> {
        self.attached.borrow().as_ref()?.upgrade()?.downcast().ok()
    }

    pub fn has_seal(&self, seals: i32) -> bool {
        self.seals.get().is_some_and(|own| own & seals != 0)
    }

    /// `path_resolution(7)`, for any of [`READ`], [`WRITE`] and [`SEARCH`].
    pub fn check(&self, who: Caller, wanted: u32) -> ErrnoResult<()> {
        let Stat { mode, uid, gid, .. } = *self.status.borrow();
        let mut allowed = match () {
            () if who.credentials.uid.fs == uid => mode >> 6,
            () if is_in_group(who, gid) => mode >> 3,
            () => mode,
        };
        if Right::Override.is_held_by(who) {
            allowed = READ | WRITE | u32::from(self.is_directory() || mode & 0o111 != 0);
        } else if Right::ReadSearch.is_held_by(who) {
            allowed |= READ | u32::from(self.is_directory());
        }
        if wanted & !allowed == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }

    pub fn check_owner(&self, who: Caller) -> ErrnoResult<()> {
        let owns = who.credentials.uid.fs == self.status.borrow().uid;
        if owns || Right::Owner.is_held_by(who) { Ok(()) } else { Err(Errno::EPERM) }
    }
}
