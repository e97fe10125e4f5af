//! `fork`, `vfork`, `clone`, `clone3` and `unshare`.

use hindsight_vmm::{PAGE_SIZE, UserAddr};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::thread::segment_base;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::process::clone::{CLONE_CLEAR_SIGHAND, CloneRequest};
use crate::signal::Signal;
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    fork => sys_fork;
    vfork => sys_vfork;
    clone => sys_clone, partial("no time namespace or pidfd of a thread; no namespace in a simulation");
    clone3 => sys_clone3, partial("as clone; no cgroups or chosen ids");
    unshare => sys_unshare, host(Host::always(namespaces::unshare)), partial("no time namespace; no namespace in a simulation");
    setns => sys_setns, host(Host::always(namespaces::setns)), partial("no time namespace or outsider's pid namespace; not in a simulation");
}

const CLONE_INTO_CGROUP: u64 = 1 << 33;
pub const NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWTIME;

/// `struct clone_args`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

impl CloneArgs {
    /// Whether it has any of `flags`.
    fn has(&self, flags: i32) -> bool {
        self.flags & u64::from(flags.cast_unsigned()) != 0
    }
}

fn sys_fork(task: &mut Task) -> SysResult {
    sys_clone(task, libc::SIGCHLD, 0, 0, 0, 0)
}

fn sys_vfork(task: &mut Task) -> SysResult {
    sys_clone(task, libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD, 0, 0, 0, 0)
}

fn sys_clone(
    task: &mut Task,
    flags: i32,
    stack: u64,
    parent_tid: u64,
    child_tid: u64,
    tls: u64,
) -> SysResult {
    let flags = u64::from(flags.cast_unsigned());
    let (exit_signal, flags, pidfd) = (flags & 0xff, flags & !0xff, parent_tid);
    let rest = CloneArgs::new_zeroed();
    clone(task, &CloneArgs { flags, pidfd, child_tid, parent_tid, exit_signal, stack, tls, ..rest })
}

fn sys_clone3(task: &mut Task, from: UserAddr, size: usize) -> SysResult {
    const FIRST_VERSION_SIZE: usize = 64;
    const KNOWN_FLAGS: u64 = 0xffff_ff80 | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP;
    if size as u64 > PAGE_SIZE {
        return Err(Errno::E2BIG.into());
    }
    if size < FIRST_VERSION_SIZE {
        return Err(Errno::EINVAL.into());
    }
    let bytes = task.read_bytes(from, size)?;
    let (known, unknown) = bytes.split_at(size.min(size_of::<CloneArgs>()));
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(Errno::E2BIG.into());
    }
    let mut args = CloneArgs::new_zeroed();
    args.as_mut_bytes()[..known.len()].copy_from_slice(known);
    if (args.stack == 0) != (args.stack_size == 0)
        || (args.set_tid == 0) != (args.set_tid_size == 0)
        || args.flags & !KNOWN_FLAGS != 0
        || args.has(libc::CLONE_DETACHED)
        || args.has(libc::CLONE_SIGHAND) && args.flags & CLONE_CLEAR_SIGHAND != 0
        || args.has(libc::CLONE_THREAD | libc::CLONE_PARENT) && args.exit_signal != 0
        || args.exit_signal > 64
    {
        return Err(Errno::EINVAL.into());
    }
    if args.set_tid_size != 0 || args.flags & CLONE_INTO_CGROUP != 0 {
        return Err(Errno::EPERM.into());
    }
    clone(task, &args)
}

fn clone(task: &mut Task, args: &CloneArgs) -> SysResult {
    use libc::{CLONE_FS, CLONE_PIDFD, CLONE_SIGHAND, CLONE_THREAD};
    if args.has(CLONE_THREAD) && !args.has(CLONE_SIGHAND)
        || args.has(CLONE_SIGHAND) && !args.has(libc::CLONE_VM)
        || args.has(CLONE_FS) && args.has(libc::CLONE_NEWNS | libc::CLONE_NEWUSER)
        || args.has(CLONE_THREAD) && args.has(libc::CLONE_NEWUSER | libc::CLONE_NEWPID)
        || args.has(CLONE_PIDFD) && args.has(CLONE_THREAD | libc::CLONE_DETACHED)
        || args.has(CLONE_PIDFD)
            && args.has(libc::CLONE_PARENT_SETTID)
            && args.pidfd == args.parent_tid
    {
        return Err(Errno::EINVAL.into());
    }
    check_namespaces(task, hindsight_abi::call::int(args.flags))?;
    let mut registers = task.registers()?;
    registers.rax = 0;
    if args.stack != 0 {
        registers.rsp = args.stack.checked_add(args.stack_size).ok_or(Errno::EINVAL)?;
    }
    if args.has(libc::CLONE_SETTLS) {
        registers.fs_base = segment_base(args.tls)?;
    }
    let [pidfd, parent_tid, child_tid] =
        [args.pidfd, args.parent_tid, args.child_tid].map(|addr| UserPtr::new(UserAddr(addr)));
    let exit_signal = i32::try_from(args.exit_signal).ok().and_then(|it| Signal::new(it).ok());
    let flags = args.flags;
    task.clone_thread(&CloneRequest { flags, exit_signal, registers, pidfd, parent_tid, child_tid })
}

fn check_namespaces(task: &mut Task, flags: i32) -> Result<(), Errno> {
    if flags & NAMESPACES != 0 && !task.is_real() {
        task.notice("a simulation has no namespaces, and they fail with EPERM".into());
        return Err(Errno::EPERM);
    }
    if flags & libc::CLONE_NEWTIME == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

pub fn check_unshare(task: &mut Task, flags: u64) -> Result<i32, Errno> {
    const IF_ALONE: i32 = libc::CLONE_THREAD | libc::CLONE_SIGHAND | libc::CLONE_VM;
    const KNOWN: i32 =
        IF_ALONE | NAMESPACES | libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_SYSVSEM;
    let flags = i32::try_from(flags).ok().filter(|it| it & !KNOWN == 0).ok_or(Errno::EINVAL)?;
    if flags & (IF_ALONE | libc::CLONE_NEWUSER) != 0 && task.process().threads.len() > 1
        || flags & libc::CLONE_VM != 0 && task.shares_space()
    {
        return Err(Errno::EINVAL);
    }
    check_namespaces(task, flags).map(|()| flags)
}

fn sys_unshare(task: &mut Task, flags: u64) -> SysResult {
    let flags = check_unshare(task, flags)?;
    task.files_mut().unshare(flags & libc::CLONE_FILES != 0, flags & libc::CLONE_FS != 0);
    Ok(0)
}

fn sys_setns(task: &mut Task, fd: i32, _kind: i32) -> SysResult {
    task.file(fd)?;
    Ok(check_namespaces(task, NAMESPACES).map(|()| 0)?)
}
