//! Changing a file's mode, owner, times and length.

use hindsight_vmm::UserAddr;
use libc::AT_FDCWD;

use super::{NO_FOLLOW, PATH_FLAGS, check_flags};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::path::{Target, resolve};
use crate::file::sink;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{Change, Kind};

syscalls! {
    chmod => sys_chmod, host(of(&[PATH]));
    fchmod => sys_fchmod, host(of(&[Fd]));
    fchmodat => sys_fchmodat, host(of(&[Dir, PATH]));
    fchmodat2 => sys_fchmodat2, host(of(&[Dir, Path(ByDefault(3))]));
    chown => sys_chown, host(of(&[PATH]));
    lchown => sys_lchown, host(of(&[LINK]));
    fchown => sys_fchown, host(of(&[Fd]));
    fchownat => sys_fchownat, host(of(&[Dir, Path(ByDefault(4))]));
    utime => sys_utime, host(of(&[PATH, In(Fixed(16))]));
    utimes => sys_utimes, host(of(&[PATH, In(Fixed(32))]));
    futimesat => sys_futimesat, host(of(&[Dir, PATH, In(Fixed(32))]));
    utimensat => sys_utimensat, host(of(&[Dir, Path(ByDefault(3)), In(Fixed(32))]));
    truncate => sys_truncate, host(Host::always(paths::truncate));
    ftruncate => sys_ftruncate, class(Truncates), host(of(&[Sink]));
    fallocate => sys_fallocate, class(AllocatesDisk),
        host(of(&[Sink])),
        partial("cannot insert or collapse a range of a file that is mapped");
    umask => sys_umask, host(Host::always(identity::in_both));
}

/// The times of access and of modification, each as seconds and a fraction.
type Times = [[i64; 2]; 2];

pub fn change(task: &Task, target: &Target, change: Change) -> SysResult {
    if target.made_up_path().is_some() {
        return Err(Errno::EPERM.into());
    }
    task.model()?.change(task.caller(), target.location(), change)?;
    Ok(0)
}

fn change_at(task: &mut Task, dirfd: i32, path: UserAddr, flags: i32, what: Change) -> SysResult {
    check_flags(flags, PATH_FLAGS)?;
    let target = resolve(task, dirfd, path, flags)?;
    change(task, &target, what)
}

fn sys_chmod(task: &mut Task, path: UserAddr, mode: u32) -> SysResult {
    sys_fchmodat2(task, AT_FDCWD, path, mode, 0)
}

fn sys_fchmod(task: &mut Task, fd: i32, mode: u32) -> SysResult {
    change(task, &Target::of(task.file(fd)?), Change::Mode(mode))
}

fn sys_fchmodat(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32) -> SysResult {
    sys_fchmodat2(task, dirfd, path, mode, 0)
}

fn sys_fchmodat2(task: &mut Task, dirfd: i32, path: UserAddr, mode: u32, flags: i32) -> SysResult {
    change_at(task, dirfd, path, flags, Change::Mode(mode))
}

fn sys_chown(task: &mut Task, path: UserAddr, uid: u32, gid: u32) -> SysResult {
    sys_fchownat(task, AT_FDCWD, path, uid, gid, 0)
}

fn sys_lchown(task: &mut Task, path: UserAddr, uid: u32, gid: u32) -> SysResult {
    sys_fchownat(task, AT_FDCWD, path, uid, gid, NO_FOLLOW)
}

fn sys_fchown(task: &mut Task, fd: i32, uid: u32, gid: u32) -> SysResult {
    change(task, &Target::of(task.file(fd)?), Change::Owner { uid, gid })
}

fn sys_fchownat(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    uid: u32,
    gid: u32,
    flags: i32,
) -> SysResult {
    change_at(task, dirfd, path, flags, Change::Owner { uid, gid })
}

fn sys_utime(task: &mut Task, path: UserAddr, times: UserPtr<[i64; 2]>) -> SysResult {
    let times = task.read_optional(times)?.map(|times| times.map(|seconds| [seconds, 0]));
    set_times(task, AT_FDCWD, path, times, 0)
}

fn sys_utimes(task: &mut Task, path: UserAddr, times: UserPtr<Times>) -> SysResult {
    sys_futimesat(task, AT_FDCWD, path, times)
}

fn sys_futimesat(task: &mut Task, dirfd: i32, path: UserAddr, times: UserPtr<Times>) -> SysResult {
    let mut times = task.read_optional(times)?;
    for [_, fraction] in times.iter_mut().flatten() {
        if !(0..1_000_000).contains(fraction) {
            return Err(Errno::EINVAL.into());
        }
        *fraction *= 1000;
    }
    set_times(task, dirfd, path, times, 0)
}

fn sys_utimensat(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    times: UserPtr<Times>,
    flags: i32,
) -> SysResult {
    let times = task.read_optional(times)?;
    set_times(task, dirfd, path, times, flags)
}

fn set_times(
    task: &mut Task,
    dirfd: i32,
    path: UserAddr,
    times: Option<Times>,
    flags: i32,
) -> SysResult {
    let what = Change::Times(times.unwrap_or([[0, libc::UTIME_NOW]; 2]));
    if path.0 == 0 && dirfd != AT_FDCWD {
        check_flags(flags, 0)?;
        return change(task, &Target::of(task.file(dirfd)?), what);
    }
    change_at(task, dirfd, path, flags, what)
}

fn sys_truncate(task: &mut Task, path: UserAddr, len: i64) -> SysResult {
    let len = u64::try_from(len).or(Err(Errno::EINVAL))?;
    let target = resolve(task, AT_FDCWD, path, 0)?;
    let before = task.world().stat(task.caller(), target.location())?;
    task.check_not_running(&before, target.location())?;
    if before.kind() == Kind::Regular && len > before.len {
        sink::check_size(task, len)?;
    }
    task.kernel.mapped_files().file_will_change(before.id(), len..u64::MAX)?;
    change(task, &target, Change::Length(len))?;
    if task.kernel.objects.is_shared(before.id()) {
        task.kernel.mapped_files().file_resized(before.id(), len)?;
    }
    Ok(0)
}

fn sys_ftruncate(task: &mut Task, fd: i32, len: i64) -> SysResult {
    let len = u64::try_from(len).or(Err(Errno::EINVAL))?;
    let file = task.file(fd)?;
    sink::check_growth(task, &file, len)?;
    task.kernel.mapped_files().file_will_change(file.id(), len..u64::MAX)?;
    task.world().resize(task.caller(), file.handle(), len)?;
    sink::reshaped(task, &file, 0..0)?;
    Ok(0)
}

fn sys_fallocate(task: &mut Task, fd: i32, mode: i32, offset: i64, len: i64) -> SysResult {
    const ZEROING: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
    const KEEPING: i32 = libc::FALLOC_FL_KEEP_SIZE | libc::FALLOC_FL_UNSHARE_RANGE;
    let file = task.file(fd)?;
    let (Ok(offset), Ok(len @ 1..)) = (u64::try_from(offset), u64::try_from(len)) else {
        return Err(Errno::EINVAL.into());
    };
    if mode & !(ZEROING | KEEPING) != 0 && sink::is_mapped(task, &file) {
        return Err(Errno::EOPNOTSUPP.into());
    }
    if mode & libc::FALLOC_FL_KEEP_SIZE == 0 {
        sink::check_growth(task, &file, offset + len)?;
    }
    let first_changed = if mode & ZEROING != 0 { offset } else { offset + len };
    task.kernel.mapped_files().file_will_change(file.id(), first_changed..offset + len)?;
    // A failure can leave the file longer than it was.
    let result = task.world().allocate(file.handle(), mode.cast_unsigned(), offset, len);
    let zeroed = if result.is_ok() && mode & ZEROING != 0 { offset..offset + len } else { 0..0 };
    sink::reshaped(task, &file, zeroed)?;
    Ok(result.map(|()| 0)?)
}

fn sys_umask(task: &mut Task, mask: u32) -> SysResult {
    Ok(task.files_mut().set_umask(mask & 0o777).into())
}
