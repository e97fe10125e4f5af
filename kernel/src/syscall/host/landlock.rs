//! Landlock for a real process. The host enforces it, and is asked about what the kernel does in the guest's place.

use hindsight_abi::call::{Shape, int};
use hindsight_vmm::RawSyscall;

use super::HostCall;
use super::words::*;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

pub fn create_ruleset(task: &mut Task, call: RawSyscall) -> SysResult {
    let asks_only = int(call.args[2]) != 0;
    let shape =
        if asks_only { Shape::of(&[]) } else { Shape::of(&[In(Bytes(1))]).giving(Descriptor) };
    HostCall::new(task, call, shape).make(task)
}

pub fn add_rule(task: &mut Task, call: RawSyscall) -> SysResult {
    const PATH_BENEATH: i32 = 1;
    let len = if int(call.args[1]) == PATH_BENEATH { 12 } else { 16 };
    HostCall::new(task, call, Shape::of(&[Fd, Value, In(Fixed(len))])).make(task)
}

pub fn restrict_self(task: &mut Task, call: RawSyscall) -> SysResult {
    const ALL_THREADS: i32 = 1 << 3;
    HostCall::new(task, call, Shape::of(&[Fd])).make(task)?;
    let tids = if int(call.args[1]) & ALL_THREADS == 0 {
        vec![task.tid]
    } else {
        task.kernel.processes.tids(task.pid)
    };
    for tid in tids {
        task.named_thread(tid)?.sandbox.is_landlocked = true;
    }
    Ok(0)
}

/// Fails if the rules keep the task from opening the file so.
pub fn check_open(task: &Task, directory: u64, path: &[u8], flags: i32) -> SysResult<()> {
    if !task.thread().sandbox.is_landlocked {
        return Ok(());
    }
    let (host, flags) = (task.host()?, (flags | libc::O_NONBLOCK).cast_unsigned().into());
    match host.syscall(libc::SYS_openat, &[directory, host.put_path(path)?, flags])? {
        Ok(opened) => task.mirror(libc::SYS_close, &[opened]).map_err(Into::into),
        Err(error) => refusal(error.into()),
    }
}

/// The same for executing it. Since Linux 6.8 `execve` checks that before it finds its arguments to be bad.
pub fn check_execute(task: &Task, directory: i32, path: &[u8], flags: i32) -> SysResult<()> {
    const BAD_LIST: u64 = 1;
    if !task.thread().sandbox.is_landlocked {
        return Ok(());
    }
    let (host, [directory, flags]) =
        (task.host()?, [directory, flags].map(|it| it.cast_unsigned().into()));
    let result =
        host.syscall(libc::SYS_execveat, &[directory, host.put_path(path)?, BAD_LIST, 0, flags])?;
    result.map_or_else(|error| refusal(error.into()), |_| Ok(()))
}

fn refusal(errno: Errno) -> SysResult<()> {
    if errno == Errno::EACCES { Err(errno.into()) } else { Ok(()) }
}
