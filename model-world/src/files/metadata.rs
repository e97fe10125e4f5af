//! Changing a file's mode, owner, times and extended attributes.

use std::rc::Rc;

use super::Tree;
use super::inode::{Inode, READ, Right, WRITE, is_in_group};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, Change, ErrnoResult, Kind};

const UNCHANGED: u32 = u32::MAX;

impl Tree {
    pub fn change(&self, who: Caller, inode: &Rc<Inode>, change: Change) -> ErrnoResult<()> {
        match change {
            Change::Mode(_) if inode.kind() == Kind::Symlink => return Err(Errno::EOPNOTSUPP),
            Change::Mode(mode) => {
                inode.check_owner(who)?;
                let mut status = inode.status.borrow_mut();
                status.mode = status.mode & libc::S_IFMT | mode & 0o7777;
            }
            Change::Owner { uid, gid } => set_owner(who, inode, uid, gid)?,
            Change::Times(times) => self.set_times(who, inode, times)?,
            Change::Length(len) => {
                i64::try_from(len).or(Err(Errno::EINVAL))?;
                inode.data()?;
                inode.check(who, WRITE)?;
                return self.resize(inode, len);
            }
            Change::SetAttribute { name, value, flags } => {
                check_attribute(who, inode, name, WRITE)?;
                let mut attributes = inode.attributes.borrow_mut();
                match (flags.cast_signed(), attributes.contains_key(name)) {
                    (libc::XATTR_CREATE, true) => return Err(Errno::EEXIST),
                    (libc::XATTR_REPLACE, false) => return Err(Errno::ENODATA),
                    (0..=2, _) => attributes.insert(name.to_vec(), value.to_vec()),
                    _ => return Err(Errno::EINVAL),
                };
            }
            Change::RemoveAttribute { name } => {
                check_attribute(who, inode, name, WRITE)?;
                inode.attributes.borrow_mut().remove(name).ok_or(Errno::ENODATA)?;
            }
        }
        inode.status.borrow_mut().changed = self.clock.file_time();
        inode.notify(libc::IN_ATTRIB);
        Ok(())
    }

    fn set_times(&self, who: Caller, inode: &Inode, times: [[i64; 2]; 2]) -> ErrnoResult<()> {
        let (old, now) = (inode.stat(), self.clock.file_time());
        let choose = |time: [i64; 2], old| match time[1] {
            libc::UTIME_NOW => Ok(now),
            libc::UTIME_OMIT => Ok(old),
            0..1_000_000_000 => Ok(time),
            _ => Err(Errno::EINVAL),
        };
        let new = (choose(times[0], old.accessed)?, choose(times[1], old.modified)?);
        match times.map(|[_, nanos]| nanos) {
            [libc::UTIME_OMIT, libc::UTIME_OMIT] => {}
            [libc::UTIME_NOW, libc::UTIME_NOW] => {
                inode.check_owner(who).or_else(|_| inode.check(who, WRITE))?;
            }
            _ => inode.check_owner(who)?,
        }
        let mut status = inode.status.borrow_mut();
        (status.accessed, status.modified) = new;
        Ok(())
    }
}

fn set_owner(who: Caller, inode: &Inode, uid: u32, gid: u32) -> ErrnoResult<()> {
    let mut status = inode.status.borrow_mut();
    let owns = who.credentials.uid.fs == status.uid;
    let allowed = (uid == UNCHANGED || owns && uid == status.uid)
        && (gid == UNCHANGED || owns && (gid == status.gid || is_in_group(who, gid)));
    if !allowed && !Right::Chown.is_held_by(who) {
        return Err(Errno::EPERM);
    }
    status.uid = if uid == UNCHANGED { status.uid } else { uid };
    status.gid = if gid == UNCHANGED { status.gid } else { gid };
    if status.kind() != Kind::Directory {
        let runs_as_group = status.mode & libc::S_IXGRP != 0;
        status.mode &= !(libc::S_ISUID | if runs_as_group { libc::S_ISGID } else { 0 });
    }
    Ok(())
}

fn check_attribute(who: Caller, inode: &Inode, name: &[u8], wanted: u32) -> ErrnoResult<()> {
    match inode.kind() {
        _ if name.is_empty() => Err(Errno::ERANGE),
        _ if !name.starts_with(b"user.") => Err(Errno::EOPNOTSUPP),
        Kind::Regular | Kind::Directory => inode.check(who, wanted),
        _ => Err(if wanted == WRITE { Errno::EPERM } else { Errno::ENODATA }),
    }
}

impl Inode {
    /// The value of an extended attribute, or without a name the list of them.
    pub fn attribute(&self, who: Caller, name: Option<&[u8]>) -> ErrnoResult<Vec<u8>> {
        let attributes = self.attributes.borrow();
        let Some(name) = name else {
            return Ok(attributes
                .keys()
                .flat_map(|name| name.iter().chain(&[0]))
                .copied()
                .collect());
        };
        check_attribute(who, self, name, READ)?;
        attributes.get(name).cloned().ok_or(Errno::ENODATA)
    }
}
