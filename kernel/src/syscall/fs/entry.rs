//! Making, renaming and removing directory entries.

use hindsight_vmm::UserAddr;
use libc::{AT_FDCWD, AT_REMOVEDIR};

use super::{NO_FOLLOW, check_flags};
use crate::error::SysResult;
use crate::file::path::resolve;
use crate::task::Task;
use crate::world::NewEntry;

syscalls! {
    mkdir => sys_mkdir, class(MakesDirectory), host(of(&[LINK]));
    mkdirat => sys_mkdirat, class(MakesDirectory), host(of(&[Dir, LINK]));
    mknod => sys_mknod, host(of(&[LINK]));
    mknodat => sys_mknodat, host(of(&[Dir, LINK]));
    symlink => sys_symlink, host(of(&[Name, LINK]));
    symlinkat => sys_symlinkat, host(of(&[Name, Dir, LINK]));
    link => sys_link, class(ChangesName), host(of(&[LINK, LINK]));
    linkat => sys_linkat, class(ChangesName), host(of(&[Dir, Path(OnRequest(4)), Dir, LINK]));
    rename => sys_rename, class(ChangesName), host(of(&[LINK, LINK]));
    renameat => sys_renameat, class(ChangesName), host(of(&[Dir, LINK, Dir, LINK]));
    renameat2 => sys_renameat2, class(ChangesName), host(of(&[Dir, LINK, Dir, LINK]));
    unlink => sys_unlink, class(ChangesName), host(of(&[LINK]));
    rmdir => sys_rmdir, host(of(&[LINK]));
    unlinkat => sys_unlinkat, class(ChangesName), host(of(&[Dir, LINK]));
}

fn create(task: &mut Task, dirfd: i32, path: UserAddr, entry: NewEntry) -> SysResult {
    let target = resolve(task, dirfd, path, NO_FOLLOW)?;
    task.model()?.create(task.caller(), target.location(), entry)?;
    Ok(0)
}

fn sys_mkdir(task: &mut Task, path: UserAddr, mode: u32) -> SysResult {
    sys_mkdirat(task, AT_FDCWD, path, mode)
}

fn sys_mkdirat(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32) -> SysResult {
    create(task, dirfd, path, NewEntry::Directory { mode })
}

fn sys_mknod(task: &mut Task, path: UserAddr, mode: u32, device: u32) -> SysResult {
    sys_mknodat(task, AT_FDCWD, path, mode, device)
}

fn sys_mknodat(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32, device: u32) -> SysResult {
    create(task, dirfd, path, NewEntry::Node { mode, device })
}

fn sys_symlink(task: &mut Task, target: UserAddr, path: UserAddr) -> SysResult {
    sys_symlinkat(task, target, AT_FDCWD, path)
}

fn sys_symlinkat(task: &mut Task, target: UserAddr, dirfd: i32, path: UserAddr) -> SysResult {
    let target = task.read_path(target)?;
    create(task, dirfd, path, NewEntry::Symlink { target: &target })
}

fn sys_link(task: &mut Task, old: UserAddr, new: UserAddr) -> SysResult {
    sys_linkat(task, AT_FDCWD, old, AT_FDCWD, new, 0)
}

fn sys_linkat(
    task: &mut Task,
    old_dirfd: i32,
    old: UserAddr,
    new_dirfd: i32,
    new: UserAddr,
    flags: i32,
) -> SysResult {
    check_flags(flags, libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH)?;
    let follow = if flags & libc::AT_SYMLINK_FOLLOW == 0 { NO_FOLLOW } else { 0 };
    let old = resolve(task, old_dirfd, old, flags | follow)?;
    create(task, new_dirfd, new, NewEntry::Link { to: old.location() })
}

fn sys_rename(task: &mut Task, old: UserAddr, new: UserAddr) -> SysResult {
    sys_renameat2(task, AT_FDCWD, old, AT_FDCWD, new, 0)
}

fn sys_renameat(
    task: &mut Task,
    old_dirfd: i32,
    old: UserAddr,
    new_dirfd: i32,
    new: UserAddr,
) -> SysResult {
    sys_renameat2(task, old_dirfd, old, new_dirfd, new, 0)
}

fn sys_renameat2(
    task: &mut Task,
    old_dirfd: i32,
    old: UserAddr,
    new_dirfd: i32,
    new: UserAddr,
    flags: u32,
) -> SysResult {
    let old = resolve(task, old_dirfd, old, NO_FOLLOW)?;
    let new = resolve(task, new_dirfd, new, NO_FOLLOW)?;
    task.model()?.rename(task.caller(), old.location(), new.location(), flags)?;
    Ok(0)
}

fn sys_unlink(task: &mut Task, path: UserAddr) -> SysResult {
    sys_unlinkat(task, AT_FDCWD, path, 0)
}

fn sys_rmdir(task: &mut Task, path: UserAddr) -> SysResult {
    sys_unlinkat(task, AT_FDCWD, path, AT_REMOVEDIR)
}

fn sys_unlinkat(task: &mut Task, dirfd: i32, path: UserAddr, flags: i32) -> SysResult {
    check_flags(flags, AT_REMOVEDIR)?;
    let target = resolve(task, dirfd, path, NO_FOLLOW)?;
    task.model()?.remove(task.caller(), target.location(), flags == AT_REMOVEDIR)?;
    Ok(0)
}
