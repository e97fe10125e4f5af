//! `unshare`, `setns` and mounts, for a real process.

use hindsight_abi::call::{Shape, int};
use hindsight_vmm::{RawSyscall, UserAddr};
use libc::{CLONE_NEWIPC, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER};
use syscalls::Sysno;
use zerocopy::IntoBytes;

use super::words::*;
use super::{HostCall, forward};
use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::namespace::{IpcNamespace, PidNamespace};
use crate::procfs::file::ProcFile;
use crate::syscall::clone::{NAMESPACES, check_unshare};
use crate::task::Task;
use crate::world::Location;

fn argument(value: i32) -> u64 {
    value.cast_unsigned().into()
}

pub fn unshare(task: &mut Task, call: RawSyscall) -> SysResult {
    let flags = check_unshare(task, call.args[0])?;
    let pids = (flags & CLONE_NEWPID != 0).then(|| task.new_pid_namespace(flags)).transpose()?;
    let passed =
        NAMESPACES & !CLONE_NEWPID | libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_SYSVSEM;
    if flags & CLONE_NEWUSER != 0 {
        task.kernel.machine.leave_vm(task.id, task.space)?;
    }
    task.host()?.syscall(libc::SYS_unshare, &[argument(flags & passed)])??;
    if flags & libc::CLONE_FILES != 0 {
        task.host()?.note_unshared();
    }
    task.files_mut()
        .unshare(flags & libc::CLONE_FILES != 0, flags & (libc::CLONE_FS | CLONE_NEWUSER) != 0);
    pids.inspect(|&it| task.thread_mut().sandbox.childrens_pids = Some(it));
    task.note_new_namespaces(flags)?;
    Ok(0)
}

pub fn setns(task: &mut Task, RawSyscall { args: [fd, kinds, ..], .. }: RawSyscall) -> SysResult {
    let (file, mut kinds) = (task.file(int(fd))?, int(kinds));
    if kinds & libc::CLONE_NEWTIME != 0 {
        return Err(Errno::EINVAL.into());
    }
    if let Some(pids) = file.downcast().and_then(ProcFile::pid_namespace) {
        return if kinds & !CLONE_NEWPID == 0 {
            join_pids(task, pids)
        } else {
            Err(Errno::EINVAL.into())
        };
    }
    task.kernel.machine.leave_vm(task.id, task.space)?;
    let mut ipc = IpcNamespace::Joined;
    if let Ok(pid) = task.process_of_descriptor(int(fd)) {
        let leader = task.kernel.processes.first_thread(pid).ok_or(Errno::ESRCH)?;
        let (host, hosts) = (task.host()?, kinds & !CLONE_NEWPID);
        ipc = leader.sandbox.ipc;
        if hosts != 0 || kinds == 0 {
            let pidfd = host.syscall(
                libc::SYS_pidfd_open,
                &[argument(task.kernel.host.ids.for_host(pid).0)],
            )??;
            let joined = host.syscall(libc::SYS_setns, &[pidfd, argument(hosts)])?;
            host.syscall(libc::SYS_close, &[pidfd])?.and(joined)?;
        }
        note_joined(task, kinds, ipc)?;
        let pids = task.named_process(pid)?.pids;
        return if kinds & CLONE_NEWPID == 0 { Ok(0) } else { join_pids(task, pids) };
    }
    let kind = task
        .host()?
        .syscall(libc::SYS_ioctl, &[fd, libc::NS_GET_NSTYPE])?
        .or(Err(Errno::EINVAL))?;
    let is_recorders = |name: &[u8]| {
        task.world().stat(task.caller(), Location::new(name)).is_ok_and(|it| it.id() == file.id())
    };
    match int(kind) {
        kind if kinds != 0 && kinds != kind => return Err(Errno::EINVAL.into()),
        CLONE_NEWPID if is_recorders(b"/proc/self/ns/pid") => {
            return join_pids(task, PidNamespace::FIRST);
        }
        CLONE_NEWPID | libc::CLONE_NEWTIME => {
            task.notice(
                "guests cannot join an outsider's pid namespace, or any time namespace".into(),
            );
            return Err(Errno::EPERM.into());
        }
        CLONE_NEWIPC if is_recorders(b"/proc/self/ns/ipc") => {
            (kinds, ipc) = (CLONE_NEWIPC, IpcNamespace::Recorders)
        }
        kind => kinds = kind,
    }
    task.host()?.syscall(libc::SYS_setns, &[fd, argument(kinds)])??;
    note_joined(task, kinds, ipc).map(|()| 0)
}

fn note_joined(task: &mut Task, kinds: i32, ipc: IpcNamespace) -> SysResult<()> {
    if kinds & CLONE_NEWIPC != 0 {
        task.thread_mut().sandbox.ipc = ipc;
    }
    Ok(task.note_new_namespaces(kinds & (CLONE_NEWUSER | CLONE_NEWNS))?)
}

fn join_pids(task: &mut Task, pids: PidNamespace) -> SysResult {
    let own = task.process().pids;
    if !task.process().is_capable(Capability::SysAdmin) {
        return Err(Errno::EPERM.into());
    }
    if !task.kernel.namespaces.pids.lineage(pids).any(|it| it == own) {
        return Err(Errno::EINVAL.into());
    }
    task.thread_mut().sandbox.childrens_pids = Some(pids).filter(|&it| it != own);
    Ok(0)
}

pub fn mount(task: &mut Task, call: RawSyscall) -> SysResult {
    const CHANGES: u64 = libc::MS_REMOUNT
        | libc::MS_SHARED
        | libc::MS_PRIVATE
        | libc::MS_SLAVE
        | libc::MS_UNBINDABLE;
    let [_, _, kind, flags, ..] = call.args;
    let moves = flags & (libc::MS_BIND | libc::MS_MOVE) != 0 && flags & libc::MS_REMOUNT == 0;
    let is_proc = !moves
        && flags & CHANGES == 0
        && kind != 0
        && task.read_string(UserAddr(kind), 8)? == b"proc";
    if let Some(copy) = is_proc.then(|| copy_proc(task, flags)).transpose()?.flatten() {
        let flags = (libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_SYMLINKS).into();
        let args = [copy, 0, argument(libc::AT_FDCWD), call.args[1], flags, 0];
        let moving = HostCall::new(
            task,
            RawSyscall { number: Sysno::move_mount as u64, args },
            Shape::of(&[Fd, Name, Dir, PATH]),
        );
        let result = moving.with_bytes(1, Vec::new()).make(task);
        return task.mirror(libc::SYS_close, &[copy]).map_err(Into::into).and(result);
    }
    let shape = Shape::of(&[if moves { PATH } else { Name }, PATH, Name, Value, Name]);
    HostCall::new(task, call, shape).past_the_model().make(task)
}

/// Where the task sees the whole of the recorder's `/proc`.
fn mounted_proc(task: &Task) -> Option<Vec<u8>> {
    let device = task.world().stat(task.caller(), Location::new(b"/proc/self")).ok()?.device;
    let (device, mounts) = (
        format!("{}:{}", libc::major(device), libc::minor(device)),
        task.read_hosts_entry("mountinfo")?,
    );
    let fields = mounts
        .split(|&byte| byte == b'\n')
        .map(|line| Vec::from_iter(line.split(|&byte| byte == b' ')));
    // A name with a backslash has been escaped.
    let mut whole = fields.filter(|it| {
        it.len() > 4 && it[2] == device.as_bytes() && it[3] == b"/" && !it[4].contains(&b'\\')
    });
    whole.next().map(|it| it[4].to_vec())
}

/// A descriptor of a private copy of that mount, with the attributes among these flags of `mount`.
///
/// The host would refuse a new `/proc` in a user namespace, as that owns no pid namespace of the host's. The kernel shows each
/// guest its own pids in the recorder's, so that serves.
fn copy_proc(task: &Task, flags: u64) -> SysResult<Option<u64>> {
    const OPEN_TREE_CLONE: u64 = 1;
    /// These have the same values as attributes.
    const KEPT: u64 = libc::MS_RDONLY | libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    let Some(source) = mounted_proc(task) else { return Ok(None) };
    let (host, recursive) = (task.host()?, argument(libc::AT_RECURSIVE));
    let open = |more| {
        host.syscall(
            libc::SYS_open_tree,
            &[argument(libc::AT_FDCWD), host.put_path(&source)?, OPEN_TREE_CLONE | more],
        )
    };
    // What is mounted under it comes along only where the host insists.
    let Some(copy) =
        open(0)?.ok().map_or_else(|| open(recursive).map(Result::ok), |it| Ok(Some(it)))?
    else {
        return Ok(None);
    };
    let attributes = [flags & KEPT, 0, libc::MS_PRIVATE, 0];
    let arguments = [
        copy,
        host.put_path(b"")?,
        argument(libc::AT_EMPTY_PATH) | recursive,
        host.put(attributes.as_bytes()),
        32,
    ];
    if host.syscall(libc::SYS_mount_setattr, &arguments)?.is_err() {
        return Ok(task.mirror(libc::SYS_close, &[copy]).map(|()| None)?);
    }
    Ok(Some(copy))
}

pub fn unmount(task: &mut Task, call: RawSyscall) -> SysResult {
    let follows = int(call.args[1]) & libc::UMOUNT_NOFOLLOW == 0;
    HostCall::new(task, call, Shape::of(&[if follows { PATH } else { LINK }]))
        .past_the_model()
        .make(task)
}

pub fn pivot_root(task: &mut Task, call: RawSyscall) -> SysResult {
    forward(task, call, Shape::of(&[PATH, PATH]))?;
    task.kernel.learn_all_roots();
    task.learn_directories().map(|()| 0)
}

/// Its value is a string, some bytes or a path, as its command says.
pub fn fsconfig(task: &mut Task, call: RawSyscall) -> SysResult {
    const SET_BINARY: i32 = 2;
    let value = if int(call.args[1]) == SET_BINARY { In(Items(4, 1)) } else { Name };
    forward(task, call, Shape::of(&[Fd, Value, Name, value]))
}

/// A call with a shape, whose paths may lead to a guest's part of `/proc`.
pub fn on_real_proc(task: &mut Task, call: RawSyscall) -> SysResult {
    HostCall::new(task, call, super::shape_of(call).ok_or(Errno::ENOSYS)?)
        .past_the_model()
        .make(task)
}
