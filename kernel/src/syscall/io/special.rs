//! Files that have no name: pipes, eventfd, timerfd, memfd and inotify.

use hindsight_vmm::UserAddr;

use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::path::resolve;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{Anonymous, TimerSetting};

syscalls! {
    pipe => sys_pipe, host(of(&[Out(Fixed(8))]).giving(Pair));
    pipe2 => sys_pipe2, host(of(&[Out(Fixed(8))]).giving(Pair));
    eventfd => sys_eventfd, host(of(&[]).giving(Descriptor));
    eventfd2 => sys_eventfd2, host(of(&[]).giving(Descriptor));
    timerfd_create => sys_timerfd_create, host(of(&[]).giving(Descriptor));
    timerfd_settime => sys_timerfd_settime, host(of(&[Fd, Value, In(Fixed(32)), Out(Fixed(32))]));
    timerfd_gettime => sys_timerfd_gettime, host(of(&[Fd, Out(Fixed(32))]));
    memfd_create => sys_memfd_create, host(Host::always(descriptors::memfd_create));
    inotify_init => sys_inotify_init, host(of(&[]).giving(Descriptor));
    inotify_init1 => sys_inotify_init1, host(of(&[]).giving(Descriptor));
    inotify_add_watch => sys_inotify_add_watch, host(Host::always(paths::add_watch));
    inotify_rm_watch => sys_inotify_rm_watch, host(of(&[Fd]));
}

const MAX_MEMFD_NAME: usize = 249;

/// Of `flags` only `O_CLOEXEC` matters.
pub fn create(task: &mut Task, what: Anonymous, flags: i32) -> SysResult {
    let opened = task.model()?.create_anonymous(task.caller(), what)?;
    task.install(task.own(opened), flags)
}

fn sys_pipe(task: &mut Task, out: UserAddr) -> SysResult {
    sys_pipe2(task, out, 0)
}

fn sys_pipe2(task: &mut Task, out: UserAddr, flags: i32) -> SysResult {
    let ends = task.world().create_pipe(task.caller(), flags)?;
    task.install_pair(ends.map(|end| task.own(end)), flags, out)
}

fn sys_eventfd(task: &mut Task, count: u32) -> SysResult {
    sys_eventfd2(task, count, 0)
}

fn sys_eventfd2(task: &mut Task, count: u32, flags: i32) -> SysResult {
    create(task, Anonymous::Event { count, flags }, flags)
}

fn sys_timerfd_create(task: &mut Task, clock: i32, flags: i32) -> SysResult {
    create(task, Anonymous::Timer { clock, flags }, flags)
}

fn sys_timerfd_settime(
    task: &mut Task,
    fd: i32,
    flags: i32,
    new: UserPtr<TimerSetting>,
    old: UserPtr<TimerSetting>,
) -> SysResult {
    let new = task.read(new)?;
    let previous = task.model()?.timer(task.file(fd)?.handle(), Some((flags, new)))?;
    task.write_optional(old, &previous)?;
    Ok(0)
}

fn sys_timerfd_gettime(task: &mut Task, fd: i32, out: UserPtr<TimerSetting>) -> SysResult {
    let setting = task.model()?.timer(task.file(fd)?.handle(), None)?;
    task.write(out, &setting)?;
    Ok(0)
}

fn sys_memfd_create(task: &mut Task, name_addr: UserAddr, flags: u32) -> SysResult {
    let name = task.read_string(name_addr, MAX_MEMFD_NAME + 1)?;
    if name.len() > MAX_MEMFD_NAME {
        return Err(Errno::EINVAL.into());
    }
    task.kernel.machine.note_text(name_addr, &name)?;
    let close_on_exec = if flags & libc::MFD_CLOEXEC == 0 { 0 } else { libc::O_CLOEXEC };
    create(task, Anonymous::Memory { name: &name, flags }, close_on_exec)
}

fn sys_inotify_init(task: &mut Task) -> SysResult {
    sys_inotify_init1(task, 0)
}

fn sys_inotify_init1(task: &mut Task, flags: i32) -> SysResult {
    create(task, Anonymous::Inotify { flags }, flags)
}

fn sys_inotify_add_watch(task: &mut Task, fd: i32, path: UserAddr, mask: u32) -> SysResult {
    let inotify = task.file(fd)?;
    let flags = if mask & libc::IN_DONT_FOLLOW == 0 { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
    let target = resolve(task, libc::AT_FDCWD, path, flags)?;
    let watch =
        task.model()?.add_watch(task.caller(), inotify.handle(), target.location(), mask)?;
    Ok(watch.cast_unsigned().into())
}

fn sys_inotify_rm_watch(task: &mut Task, fd: i32, watch: i32) -> SysResult {
    task.model()?.remove_watch(task.file(fd)?.handle(), watch)?;
    Ok(0)
}
