//! The model's files, by name.

use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Caller, Change, Contents, ErrnoResult, FileChanges, FileSystem, Handle, Kind, Location,
    NewEntry, Node, Opened, Stat, Statx,
};
use hindsight_vmm::Stream;
use zerocopy::IntoBytes;

use super::description::Object;
use super::devices::{MemoryDevice, Output};
use super::files::{Body, DEV, Inode, Inotify, READ, Route, SEARCH, owner_for};
use super::pipe::Pipe;
use super::terminal::{SLAVE_MAJOR, Terminal};
use super::{ModelWorld, machine};
use crate::convert::fill;

/// Linux sets it on every file that is opened by name, though the C library calls it 0.
const LARGE_FILE: i32 = 0o100_000;
const MOST_TERMINALS: u32 = 4096;

impl ModelWorld {
    pub(super) fn route<'a>(&self, at: Location<'a>) -> ErrnoResult<Route<'a>> {
        let start = match at.directory {
            _ if at.path.starts_with(b"/") => Rc::clone(&self.tree.root),
            Some(handle) => Rc::clone(&self.table.get(handle)?.inode),
            None => self.find_absolute(&self.directory)?,
        };
        Ok(Route { start, path: at.path, follow: at.follow })
    }

    pub(super) fn find(&self, who: Caller, at: Location) -> ErrnoResult<Rc<Inode>> {
        self.tree.find(who, &self.route(at)?)
    }

    /// Opens a file whose permissions have been checked.
    pub(super) fn open_inode(
        &self,
        who: Caller,
        inode: Rc<Inode>,
        flags: i32,
    ) -> ErrnoResult<Opened> {
        if flags & libc::O_PATH != 0 {
            return Ok(self.table.open(inode, None, flags));
        }
        if let Some(number) = self.standard.iter().position(|it| Rc::ptr_eq(it, &inode)) {
            return Ok(self.open_standard(number, flags));
        }
        let object: Option<Rc<dyn Object>> = match inode.kind() {
            Kind::Regular => {
                let mut data = inode.data()?.borrow_mut();
                data.check_readable()?;
                if let Some(generator) = self.generated.get(&inode.id()) {
                    data.resize(0)?;
                    data.write(0, generator(self).as_bytes())?;
                }
                None
            }
            Kind::Directory => None,
            Kind::Pipe => {
                let pipe = inode.attached().unwrap_or_else(|| Pipe::new(&self.clock));
                inode.attach(&pipe);
                self.note_readiness_changed();
                Some(pipe.open(flags)?)
            }
            Kind::CharacterDevice => Some(self.open_device(who, &inode)?),
            _ => return Err(Errno::ENXIO),
        };
        inode.notify(libc::IN_OPEN);
        Ok(self.table.open(inode, object, flags | LARGE_FILE))
    }

    /// Standard input, output or error. Only the checker has the real input.
    pub(super) fn open_standard(&self, number: usize, flags: i32) -> Opened {
        let stream = [None, Some(Stream::Stdout), Some(Stream::Stderr)][number];
        let object: Rc<dyn Object> = match stream {
            Some(stream) => Rc::new(Output { streams: Rc::clone(&self.streams), stream }),
            None if self.clock.node.get() == Node::CHECKER => self.input.clone(),
            None => Rc::new(MemoryDevice::Null),
        };
        let inode = Rc::clone(&self.standard[number]);
        let mut description = self.table.describe(inode, Some(object), flags);
        description.stream = stream;
        self.table.add(Rc::new(description))
    }

    fn open_device(&self, who: Caller, inode: &Inode) -> ErrnoResult<Rc<dyn Object>> {
        let device = inode.stat().special_device;
        if let Some(terminal) = inode.attached::<Terminal>() {
            return Ok(Rc::new(terminal.open_slave()?));
        }
        if device != libc::makedev(5, 2) {
            return Ok(Rc::new(MemoryDevice::numbered(device, &self.entropy).ok_or(Errno::ENXIO)?));
        }
        let directory = self.find_absolute(b"/dev/pts")?;
        let is_free =
            |it: &u32| matches!(self.tree.entry(&directory, it.to_string().as_bytes()), Ok(None));
        let number = (0..MOST_TERMINALS).find(is_free).ok_or(Errno::ENOSPC)?;
        let slave = self.tree.new_inode(owner_for(who), DEV, libc::S_IFCHR | 0o620);
        slave.status.borrow_mut().special_device = libc::makedev(SLAVE_MAJOR, number);
        directory.plant(number.to_string().as_bytes(), &slave);
        Ok(Rc::new(Terminal::open_master(&self.clock, number, slave)))
    }

    pub(super) fn contents_of(&self, inode: &Rc<Inode>, shared: bool) -> ErrnoResult<Contents> {
        let file = inode.data()?.borrow_mut().descriptor(shared)?;
        self.mapped.borrow_mut().insert(inode.id(), Rc::downgrade(inode));
        let stat = inode.stat();
        Ok(Contents { file, path: inode.path(), version: stat.version(), mode: stat.mode })
    }
}

fn statx(stat: &Stat) -> Statx {
    let small = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
    let head = [libc::STATX_BASIC_STATS, small(stat.block_size), 0, 0, small(stat.links)];
    let devices = [stat.special_device, stat.device].map(|it| [libc::major(it), libc::minor(it)]);
    let fields = [
        head.as_bytes(),
        [stat.uid, stat.gid, stat.mode].as_bytes(),
        [stat.inode, stat.len, stat.blocks, 0].as_bytes(),
        [stat.accessed, [0; 2], stat.changed, stat.modified].as_bytes(),
        devices.as_bytes(),
    ]
    .concat();
    let mut bytes = [0; size_of::<Statx>()];
    fill(&mut bytes, &fields);
    zerocopy::transmute!(bytes)
}

impl FileSystem for ModelWorld {
    fn open(&self, who: Caller, at: Location, flags: i32, mode: u32) -> ErrnoResult<Opened> {
        self.open_inode(who, self.tree.open(who, &self.route(at)?, flags, mode)?, flags)
    }

    fn open_executable(&self, who: Caller, at: Location) -> ErrnoResult<Contents> {
        let inode = self.find(who, at)?;
        match inode.kind() {
            Kind::Regular => inode.check(who, SEARCH)?,
            Kind::Symlink => return Err(Errno::ELOOP),
            _ => return Err(Errno::EACCES),
        }
        self.contents_of(&inode, false)
    }

    fn stat(&self, who: Caller, at: Location) -> ErrnoResult<Stat> {
        Ok(self.find(who, at)?.stat())
    }

    fn statx(&self, who: Caller, at: Location, _flags: i32, _mask: u32) -> ErrnoResult<Statx> {
        Ok(statx(&self.stat(who, at)?))
    }

    fn statfs(&self, who: Caller, at: Location) -> ErrnoResult<[u8; 120]> {
        Ok(machine::statfs(self.find(who, at)?.id().device, self.tree.used_pages()))
    }

    fn access(&self, who: Caller, at: Location, mode: u32) -> ErrnoResult<()> {
        self.find(who, at)?.check(who, mode)
    }

    fn read_link(&self, who: Caller, at: Location) -> ErrnoResult<Vec<u8>> {
        match &self.find(who, Location { follow: false, ..at })?.body {
            Body::Symlink(target) => Ok(target.clone()),
            _ if at.path.is_empty() => Err(Errno::ENOENT),
            _ => Err(Errno::EINVAL),
        }
    }
}

impl FileChanges for ModelWorld {
    fn create(&self, who: Caller, at: Location, entry: NewEntry) -> ErrnoResult<()> {
        let route = self.route(at)?;
        let (mode, device) = match entry {
            NewEntry::Symlink { target } => return self.tree.symlink(who, &route, target),
            NewEntry::Link { to } => return self.tree.link(who, &route, self.find(who, to)?),
            NewEntry::Directory { mode } => (libc::S_IFDIR | mode & 0o1777, 0),
            NewEntry::Node { mode, device } => match Kind::of_mode(mode) {
                _ if mode & libc::S_IFMT == 0 => (libc::S_IFREG | mode & 0o7777, 0),
                Kind::Directory => return Err(Errno::EPERM),
                Kind::Symlink | Kind::Anonymous => return Err(Errno::EINVAL),
                _ => (mode & 0xffff, device.into()),
            },
        };
        self.tree.make(who, &route, mode, device).map(drop)
    }

    fn rename(&self, who: Caller, from: Location, to: Location, flags: u32) -> ErrnoResult<()> {
        self.tree.rename(who, &self.route(from)?, &self.route(to)?, flags)
    }

    fn remove(&self, who: Caller, at: Location, directory: bool) -> ErrnoResult<()> {
        self.tree.remove(who, &self.route(at)?, directory)
    }

    fn change(&self, who: Caller, at: Location, change: Change) -> ErrnoResult<()> {
        self.tree.change(who, &self.find(who, at)?, change)
    }

    fn attribute(
        &self,
        who: Caller,
        at: Location,
        name: Option<&[u8]>,
        buf: &mut [u8],
    ) -> ErrnoResult<usize> {
        let value = self.find(who, at)?.attribute(who, name)?;
        if !buf.is_empty() && buf.len() < value.len() {
            return Err(Errno::ERANGE);
        }
        fill(buf, &value);
        Ok(value.len())
    }

    fn add_watch(&self, who: Caller, inotify: Handle, at: Location, mask: u32) -> ErrnoResult<i32> {
        let inotify = self.table.object::<Inotify>(inotify, Errno::EINVAL)?;
        let inode = self.find(who, at)?;
        inode.check(who, READ)?;
        inotify.add_watch(&inode, mask)
    }

    fn remove_watch(&self, inotify: Handle, watch: i32) -> ErrnoResult<()> {
        self.table.object::<Inotify>(inotify, Errno::EINVAL)?.remove_watch(watch)
    }

    fn sync_all(&self) {
        self.tree.sync_all();
    }
}
