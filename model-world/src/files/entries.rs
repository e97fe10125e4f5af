//! Opening, making, renaming and removing files.

use std::rc::Rc;

use super::inode::{Inode, READ, Right, SEARCH, WRITE};
use super::journal::Relink;
use super::resolve::{Route, Slot};
use super::{PROC, SYS, Tree, owner_for};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, ErrnoResult, Kind};

impl Slot {
    fn relink(&self, new: Option<&Rc<Inode>>) -> Relink {
        let (parent, name) = (Rc::clone(&self.parent), self.name.clone());
        Relink { parent, name, old: self.inode.clone(), new: new.cloned() }
    }

    /// Whether the caller may fill, empty or replace it.
    fn check_changeable(&self, who: Caller) -> ErrnoResult<()> {
        if self.parent.is_unlinked() {
            return Err(Errno::ENOENT);
        }
        if matches!(self.parent.id().device, PROC | SYS) {
            return Err(Errno::EACCES);
        }
        self.parent.check(who, WRITE | SEARCH)?;
        match &self.inode {
            Some(inode) if self.parent.status.borrow().mode & libc::S_ISVTX != 0 => {
                inode.check_owner(who).or_else(|_| self.parent.check_owner(who))
            }
            _ => Ok(()),
        }
    }
}

impl Tree {
    /// The file that `open` with these flags gives, made or emptied as they ask.
    pub fn open(
        &self,
        who: Caller,
        route: &Route,
        flags: i32,
        mode: u32,
    ) -> ErrnoResult<Rc<Inode>> {
        let has = |flag| flags & flag == flag;
        let route = Route { follow: route.follow && !has(libc::O_NOFOLLOW), ..route.clone() };
        let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let mode = libc::S_IFREG | mode & 0o7777;
        if has(libc::O_TMPFILE) {
            return if writes { self.unnamed_file(who, &route, mode) } else { Err(Errno::EINVAL) };
        }
        let inode = if has(libc::O_CREAT) {
            let slot = self.walk(who, &route, route.follow && !has(libc::O_EXCL))?;
            match &slot.inode {
                _ if has(libc::O_DIRECTORY) => return Err(Errno::EINVAL),
                _ if slot.wants_directory => return Err(Errno::EISDIR),
                None => return self.fill(who, &slot, self.child_of(who, &slot.parent, mode)),
                Some(_) if has(libc::O_EXCL) => return Err(Errno::EEXIST),
                Some(inode) => Rc::clone(inode),
            }
        } else {
            self.find(who, &route)?
        };
        if has(libc::O_DIRECTORY) {
            inode.directory()?;
        }
        if has(libc::O_PATH) {
            return Ok(inode);
        }
        let changes = writes || has(libc::O_TRUNC);
        match inode.kind() {
            Kind::Symlink => return Err(Errno::ELOOP),
            Kind::Directory if changes || has(libc::O_CREAT) => return Err(Errno::EISDIR),
            _ => {}
        }
        let reads = flags & libc::O_ACCMODE != libc::O_WRONLY;
        inode.check(who, u32::from(reads) * READ + u32::from(changes) * WRITE)?;
        if has(libc::O_TRUNC) && inode.kind() == Kind::Regular {
            self.resize(&inode, 0)?;
        }
        Ok(inode)
    }

    fn unnamed_file(&self, who: Caller, route: &Route, mode: u32) -> ErrnoResult<Rc<Inode>> {
        let parent = self.find(who, route)?;
        parent.directory()?;
        parent.check(who, WRITE | SEARCH)?;
        let inode = self.child_of(who, &parent, mode);
        inode.place.replace((Rc::downgrade(&parent), format!("#{}", inode.id().inode).into()));
        Ok(inode)
    }

    /// `inode(7)`: a directory with the set-group-id bit hands on its group.
    fn child_of(&self, who: Caller, parent: &Inode, mut mode: u32) -> Rc<Inode> {
        let (above, mut owner) = (parent.stat(), owner_for(who));
        if above.mode & libc::S_ISGID != 0 {
            owner.1 = above.gid;
            mode |= if Kind::of_mode(mode) == Kind::Directory { libc::S_ISGID } else { 0 };
        }
        self.new_inode(owner, above.device, mode & !(who.umask & 0o777))
    }

    fn vacancy(&self, who: Caller, route: &Route, for_directory: bool) -> ErrnoResult<Slot> {
        let slot = self.walk(who, route, false)?;
        match slot.inode {
            Some(_) => Err(Errno::EEXIST),
            None if slot.wants_directory && !for_directory => Err(Errno::ENOENT),
            None => Ok(slot),
        }
    }

    fn fill(&self, who: Caller, slot: &Slot, inode: Rc<Inode>) -> ErrnoResult<Rc<Inode>> {
        slot.check_changeable(who)?;
        self.change_entries(vec![slot.relink(Some(&inode))]);
        slot.parent.notify_entry(libc::IN_CREATE, 0, &slot.name, &inode);
        Ok(inode)
    }

    /// As `mknod`, but `mode` may also ask for a directory.
    pub fn make(
        &self,
        who: Caller,
        route: &Route,
        mode: u32,
        device: u64,
    ) -> ErrnoResult<Rc<Inode>> {
        let kind = Kind::of_mode(mode);
        let slot = self.vacancy(who, route, kind == Kind::Directory)?;
        let inode = self.child_of(who, &slot.parent, mode);
        if matches!(kind, Kind::CharacterDevice | Kind::BlockDevice) {
            if !Right::Mknod.is_held_by(who) {
                return Err(Errno::EPERM);
            }
            inode.status.borrow_mut().special_device = device;
        }
        self.fill(who, &slot, inode)
    }

    pub fn symlink(&self, who: Caller, route: &Route, target: &[u8]) -> ErrnoResult<()> {
        if target.is_empty() {
            return Err(Errno::ENOENT);
        }
        let slot = self.vacancy(who, route, false)?;
        let inode = self.new_symlink(owner_for(who), slot.parent.id().device, target);
        self.fill(who, &slot, inode).map(drop)
    }

    pub fn link(&self, who: Caller, route: &Route, inode: Rc<Inode>) -> ErrnoResult<()> {
        let slot = self.vacancy(who, route, false)?;
        if inode.id().device != slot.parent.id().device {
            return Err(Errno::EXDEV);
        }
        if inode.is_directory() {
            Err(Errno::EPERM)
        } else {
            self.fill(who, &slot, inode).map(drop)
        }
    }

    pub fn remove(&self, who: Caller, route: &Route, directory: bool) -> ErrnoResult<()> {
        let slot = self.walk(who, route, false)?;
        let inode = slot.existing()?;
        match &slot.name[..] {
            b"" if directory => return Err(Errno::EBUSY),
            b"." if directory => return Err(Errno::EINVAL),
            b".." if directory => return Err(Errno::ENOTEMPTY),
            _ if !slot.is_entry() => return Err(Errno::EISDIR),
            _ => slot.check_changeable(who)?,
        }
        self.check_removable(&slot, &inode, directory)?;
        self.change_entries(vec![slot.relink(None)]);
        inode.notify_unlinked();
        slot.parent.notify_entry(libc::IN_DELETE, 0, &slot.name, &inode);
        Ok(())
    }

    fn check_removable(
        &self,
        slot: &Slot,
        inode: &Rc<Inode>,
        as_directory: bool,
    ) -> ErrnoResult<()> {
        match (as_directory, inode.is_directory()) {
            (false, true) => Err(Errno::EISDIR),
            (true, false) => Err(Errno::ENOTDIR),
            _ if inode.id().device != slot.parent.id().device => Err(Errno::EBUSY),
            (true, true) if !self.entries(inode)?.is_empty() => Err(Errno::ENOTEMPTY),
            _ => Ok(()),
        }
    }

    pub fn rename(&self, who: Caller, from: &Route, to: &Route, flags: u32) -> ErrnoResult<()> {
        if !matches!(flags, 0 | libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) {
            return Err(Errno::EINVAL);
        }
        let (from, to) = (self.walk(who, from, false)?, self.walk(who, to, false)?);
        if from.parent.id().device != to.parent.id().device {
            return Err(Errno::EXDEV);
        }
        let moved = from.existing()?;
        if flags == libc::RENAME_NOREPLACE && to.inode.is_some() {
            return Err(Errno::EEXIST);
        }
        if !from.is_entry() || !to.is_entry() || moved.id().device != from.parent.id().device {
            return Err(Errno::EBUSY);
        }
        let swapped = if flags == libc::RENAME_EXCHANGE { Some(to.existing()?) } else { None };
        let lies_in = |slot: &Slot, inode| slot.parent.lineage().any(|it| Rc::ptr_eq(&it, inode));
        if lies_in(&to, &moved) || swapped.as_ref().is_some_and(|it| lies_in(&from, it)) {
            return Err(Errno::EINVAL);
        }
        if to.wants_directory && swapped.is_none() {
            moved.directory()?;
        }
        if to.inode.as_ref().is_some_and(|inode| Rc::ptr_eq(inode, &moved)) {
            return Ok(());
        }
        from.check_changeable(who)?;
        to.check_changeable(who)?;
        let replaced = to.inode.as_ref().filter(|_| swapped.is_none());
        if let Some(replaced) = replaced {
            self.check_removable(&to, replaced, moved.is_directory())?;
        }
        self.change_entries(vec![to.relink(Some(&moved)), from.relink(swapped.as_ref())]);
        let cookie = u32::try_from(moved.id().inode % (1 << 31)).unwrap_or(0) + 1;
        from.parent.notify_entry(libc::IN_MOVED_FROM, cookie, &from.name, &moved);
        to.parent.notify_entry(libc::IN_MOVED_TO, cookie, &to.name, &moved);
        moved.notify_self(libc::IN_MOVE_SELF);
        replaced.inspect(|replaced| replaced.notify_unlinked());
        Ok(())
    }
}
