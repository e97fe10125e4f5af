//! Asking about files.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use hindsight_vmm::UserAddr;
use libc::{AT_EMPTY_PATH, AT_FDCWD};
use zerocopy::IntoBytes;

use super::{NO_FOLLOW, PATH_FLAGS, check_flags};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::path::{GuestPath, Target, resolve};
use crate::procfs::tree::{self, Extent, Node};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{Caller, Credentials, ErrnoResult, Kind, Location, Stat, Statx};

syscalls! {
    stat => sys_stat, host(of(&[PATH, Stat]));
    lstat => sys_lstat, host(of(&[LINK, Stat]));
    fstat => sys_fstat, host(of(&[Fd, Stat]));
    newfstatat => sys_newfstatat, host(of(&[Dir, Path(ByDefault(3)), Stat]));
    statx => sys_statx, host(of(&[Dir, Path(ByDefault(2)), Value, Value, Statx]));
    statfs => sys_statfs, host(of(&[PATH, Out(Fixed(120))]));
    fstatfs => sys_fstatfs, host(of(&[Fd, Out(Fixed(120))]));
    access => sys_access, host(of(&[PATH]));
    faccessat => sys_faccessat, host(of(&[Dir, PATH]));
    faccessat2 => sys_faccessat2, host(of(&[Dir, Path(ByDefault(3))]));
    readlink => sys_readlink, host(of(&[LINK, Out(Items(2, 1))]));
    readlinkat => sys_readlinkat, host(of(&[Dir, LINK, Out(Items(3, 1))]));
}

const STAT_FLAGS: i32 = PATH_FLAGS | libc::AT_NO_AUTOMOUNT | libc::AT_STATX_SYNC_TYPE;

/// What `struct stat` and `struct statx` have in common.
trait Status {
    fn is_link(&self) -> bool;
    fn inode(&mut self) -> &mut u64;
    fn owner(&mut self) -> (&mut u32, &mut u32);
    fn set_extent(&mut self, extent: Extent);
}

impl Status for Stat {
    fn is_link(&self) -> bool {
        self.kind() == Kind::Symlink
    }

    fn inode(&mut self) -> &mut u64 {
        &mut self.inode
    }

    fn owner(&mut self) -> (&mut u32, &mut u32) {
        (&mut self.uid, &mut self.gid)
    }

    fn set_extent(&mut self, Extent { links, len }: Extent) {
        (self.links, self.len) = (links.into(), len);
    }
}

impl Status for Statx {
    fn is_link(&self) -> bool {
        Kind::of_mode(self.mode.into()) == Kind::Symlink
    }

    fn inode(&mut self) -> &mut u64 {
        &mut self.inode
    }

    fn owner(&mut self) -> (&mut u32, &mut u32) {
        (&mut self.uid, &mut self.gid)
    }

    fn set_extent(&mut self, Extent { links, len }: Extent) {
        const LINKS: Range<usize> = 16..20;
        const LEN: Range<usize> = 40..48;
        self.as_mut_bytes()[LINKS].copy_from_slice(&links.to_ne_bytes());
        self.as_mut_bytes()[LEN].copy_from_slice(&len.to_ne_bytes());
    }
}

/// Entries of `/proc` that share a stand-in get inodes of their own, or `find` would see a cycle.
fn disguised<T: Status>(task: &Task, mut status: T, target: &Target) -> T {
    if let Some(path) = target.made_up_path() {
        *status.inode() = BuildHasherDefault::<DefaultHasher>::new().hash_one(path) >> 1;
        if let Some(ids) = tree::owner(task, path) {
            let (uid, gid) = status.owner();
            (*uid, *gid) = ids;
        }
        if let Ok(Some(Node::Directory(directory))) = tree::lookup(task, path) {
            status.set_extent(directory.extent(task));
        }
    }
    status
}

/// Asks the world once, unless the path ends in a symbolic link.
fn inquire<T: Status>(
    task: &mut Task,
    (dirfd, path, flags): (i32, UserAddr, i32),
    ask: impl Fn(&Task, Location) -> ErrnoResult<T>,
) -> SysResult<T> {
    check_flags(flags, STAT_FLAGS)?;
    // Linux 6.11 began to take a null path for an empty one.
    let path =
        if path.0 == 0 && flags & AT_EMPTY_PATH != 0 { Vec::new() } else { task.read_path(path)? };
    let path = GuestPath::new(task, dirfd, path, flags)?;
    if let Some(at) = path.shortcut() {
        let answer = ask(task, at)?;
        if !answer.is_link() || !path.follows() {
            return Ok(answer);
        }
    }
    let target = path.walk(task)?;
    Ok(disguised(task, ask(task, target.location())?, &target))
}

fn sys_stat(task: &mut Task, path: UserAddr, out: UserPtr<Stat>) -> SysResult {
    sys_newfstatat(task, AT_FDCWD, path, out, 0)
}

fn sys_lstat(task: &mut Task, path: UserAddr, out: UserPtr<Stat>) -> SysResult {
    sys_newfstatat(task, AT_FDCWD, path, out, NO_FOLLOW)
}

fn sys_fstat(task: &mut Task, fd: i32, out: UserPtr<Stat>) -> SysResult {
    let target = Target::of(task.any_file(fd)?);
    let stat = task.world().stat(task.caller(), target.location())?;
    task.write(out, &disguised(task, stat, &target))?;
    Ok(0)
}

fn sys_newfstatat(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    out: UserPtr<Stat>,
    flags: i32,
) -> SysResult {
    let ask = |task: &Task, at: Location| task.world().stat(task.caller(), at);
    let stat = inquire(task, (dirfd, path, flags), ask)?;
    task.write(out, &stat)?;
    Ok(0)
}

fn sys_statx(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    flags: i32,
    mask: u32,
    out: UserPtr<Statx>,
) -> SysResult {
    let ask = |task: &Task, at: Location| {
        task.world().statx(task.caller(), at, flags & !PATH_FLAGS, mask)
    };
    let statx = inquire(task, (dirfd, path, flags), ask)?;
    task.write(out, &statx)?;
    Ok(0)
}

fn sys_statfs(task: &mut Task, path: UserAddr, out: UserAddr) -> SysResult {
    let target = resolve(task, AT_FDCWD, path, 0)?;
    statfs(task, target.location(), out)
}

fn sys_fstatfs(task: &mut Task, fd: i32, out: UserAddr) -> SysResult {
    let file = task.any_file(fd)?;
    statfs(task, Location::of(file.handle()), out)
}

fn statfs(task: &mut Task, at: Location, out: UserAddr) -> SysResult {
    let statfs = task.world().statfs(task.caller(), at)?;
    task.write_bytes(out, &statfs)?;
    Ok(0)
}

fn sys_access(task: &mut Task, path: UserAddr, mode: u32) -> SysResult {
    sys_faccessat2(task, AT_FDCWD, path, mode, 0)
}

fn sys_faccessat(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32) -> SysResult {
    sys_faccessat2(task, dirfd, path, mode, 0)
}

fn sys_faccessat2(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32, flags: i32) -> SysResult {
    check_flags(mode.cast_signed(), libc::R_OK | libc::W_OK | libc::X_OK)?;
    check_flags(flags, PATH_FLAGS | libc::AT_EACCESS)?;
    let target = resolve(task, dirfd, path, flags)?;
    let who = task.caller();
    let real = (flags & libc::AT_EACCESS == 0).then(|| as_real_user(who.credentials));
    let who = Caller { credentials: real.as_ref().unwrap_or(who.credentials), ..who };
    task.world().access(who, target.location(), mode)?;
    Ok(0)
}

/// The credentials that `access(2)` checks with.
fn as_real_user(credentials: &Credentials) -> Credentials {
    let mut real = credentials.clone();
    real.uid.fs = real.uid.real;
    real.gid.fs = real.gid.real;
    real.capabilities.effective = if real.uid.real == 0 { real.capabilities.permitted } else { 0 };
    real
}

fn sys_readlink(task: &mut Task, path: UserAddr, buf: UserAddr, len: i32) -> SysResult {
    sys_readlinkat(task, AT_FDCWD, path, buf, len)
}

fn sys_readlinkat(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    buf: UserAddr,
    len: i32,
) -> SysResult {
    let len = usize::try_from(len).ok().filter(|&len| len != 0).ok_or(Errno::EINVAL)?;
    let target = resolve(task, dirfd, path, PATH_FLAGS)?;
    let mut link = match &target.made_up {
        Some(made_up) => made_up.link.clone().ok_or(Errno::EINVAL)?,
        None => task.world().read_link(task.caller(), target.location())?,
    };
    link.truncate(len);
    task.write_bytes(buf, &link)?;
    Ok(link.len() as u64)
}
