//! Reaching into another process: pidfds, and its memory.

use std::cmp::Ordering;

use hindsight_abi::call::int;
use hindsight_vmm::{Pid, UserAddr};

use super::identity::group_and_session;
use super::kill::{read_info, send};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::buffers::CHUNK;
use crate::procfs::file::ProcFile;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    pidfd_open => sys_pidfd_open, partial("guest processes only; fstat shows a pipe");
    pidfd_send_signal => sys_pidfd_send_signal, class(SignalsPidfd), partial("no flags");
    pidfd_getfd => sys_pidfd_getfd;
    kcmp => sys_kcmp, partial("guests only; says that things differ, and orders only files");
    process_vm_readv => sys_process_vm_readv, partial("guests only");
    process_vm_writev => sys_process_vm_writev, partial("guests only");
}

fn sys_pidfd_open(task: &mut Task, pid: Pid, flags: i32) -> SysResult {
    if pid.0 <= 0 || flags & !libc::O_NONBLOCK != 0 {
        return Err(Errno::EINVAL.into());
    }
    let pid = task.global(pid);
    if task.kernel.processes.any(pid).is_none() {
        if task.kernel.processes.has_thread(pid) {
            return Err(Errno::ENOENT.into());
        }
        // `ESRCH` would say that a stranger has ended. At this answer, programs use its pid.
        group_and_session(task, pid)?;
        return Err(Errno::ENOSYS.into());
    }
    let pidfd = task.new_pidfd(flags)?;
    let file = task.kernel.watch_process(pid, pidfd);
    task.install(file, libc::O_CLOEXEC)
}

fn sys_pidfd_send_signal(
    task: &mut Task,
    fd: i32,
    number: i32,
    info: UserPtr<SigInfo>,
    flags: u32,
) -> SysResult {
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let directory = task.file(fd)?.downcast().and_then(ProcFile::process);
    let pid = directory.map_or_else(|| task.process_of_descriptor(fd), Ok)?;
    let signal = Signal::optional(number)?;
    let info = match task.read_optional(info)? {
        None => signal.map(|signal| task.signal_from_self(signal, libc::SI_USER)),
        Some(given) if given.signal().ok() != signal => return Err(Errno::EINVAL.into()),
        Some(_) => read_info(task, pid, number, info)?,
    };
    Ok(send(task, Target::Process(pid), info)?)
}

fn sys_pidfd_getfd(task: &mut Task, pidfd: i32, fd: i32, flags: u32) -> SysResult {
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let pid = task.process_of_descriptor(pidfd)?;
    let thread = task.kernel.processes.first_thread(pid).ok_or(Errno::ESRCH)?;
    if !task.may_inspect(pid) {
        return Err(Errno::EPERM.into());
    }
    let file = task.kernel.file_of(thread, fd)?;
    task.install(file, libc::O_CLOEXEC)
}

fn sys_kcmp(task: &mut Task, first: Pid, second: Pid, kind: i32, fd: u64, other: u64) -> SysResult {
    const UNORDERED: u64 = 3;
    let [first, second] = [first, second].map(|id| {
        let thread = task.kernel.processes.thread(task.global(id)).ok_or(Errno::ESRCH)?;
        let process =
            task.kernel.processes.get(thread.pid).filter(|_| task.may_inspect(thread.pid));
        process.map(|process| (thread, process)).ok_or(Errno::EPERM)
    });
    let ((thread, process), (other_thread, other_process)) = (first?, second?);
    // The kinds are `KCMP_FILE`, `VM`, `FILES`, `FS`, `SIGHAND`, `IO` and `SYSVSEM`.
    let is_same = match kind {
        0 | 5 | 6 if task.is_real() => {
            let [first, second] = [thread, other_thread]
                .map(|it| task.kernel.host.ids.for_host(it.tid).0.cast_unsigned().into());
            let arguments = [first, second, kind.cast_unsigned().into(), fd, other];
            return Ok(task.host()?.syscall(libc::SYS_kcmp, &arguments)??);
        }
        0 => {
            let [first, second] = [(thread, fd), (other_thread, other)]
                .map(|(it, fd)| it.files.table.get_any(int(fd)));
            return Ok(match first?.handle().0.cmp(&second?.handle().0) {
                Ordering::Equal => 0,
                Ordering::Less => 1,
                Ordering::Greater => 2,
            });
        }
        1 => process.space == other_process.space,
        2 => thread.files.table.is_same(&other_thread.files.table),
        3 => thread.files.shares_context(&other_thread.files),
        4 => process.signals.shares_actions(&other_process.signals),
        5 | 6 => thread.pid == other_thread.pid,
        _ => return Err(Errno::EINVAL.into()),
    };
    Ok(if is_same { 0 } else { UNORDERED })
}

/// An array of `struct iovec`: addresses and lengths.
type Vector = UserPtr<[u64; 2]>;

fn sys_process_vm_readv(
    task: &mut Task,
    pid: Pid,
    local: Vector,
    local_count: usize,
    remote: Vector,
    remote_count: usize,
    flags: u64,
) -> SysResult {
    copy(task, pid, [(local, local_count), (remote, remote_count)], flags, false)
}

fn sys_process_vm_writev(
    task: &mut Task,
    pid: Pid,
    local: Vector,
    local_count: usize,
    remote: Vector,
    remote_count: usize,
    flags: u64,
) -> SysResult {
    copy(task, pid, [(local, local_count), (remote, remote_count)], flags, true)
}

/// The parts that are not empty, last first.
fn read_vector(task: &mut Task, (vector, count): (Vector, usize)) -> SysResult<Vec<[u64; 2]>> {
    const MOST_PARTS: usize = 1024;
    if count > MOST_PARTS {
        return Err(Errno::EINVAL.into());
    }
    let parts = task.read_array(vector, count)?;
    if parts.iter().any(|[_, len]| len.cast_signed() < 0) {
        return Err(Errno::EINVAL.into());
    }
    Ok(parts.into_iter().rev().filter(|&[_, len]| len != 0).collect())
}

fn copy(
    task: &mut Task,
    pid: Pid,
    [local, remote]: [(Vector, usize); 2],
    flags: u64,
    outward: bool,
) -> SysResult {
    /// Linux's `MAX_RW_COUNT`.
    const MOST_BYTES: u64 = 0x7fff_f000;
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let (local, remote) = (read_vector(task, local)?, read_vector(task, remote)?);
    if local.is_empty() || remote.is_empty() {
        return Ok(0);
    }
    let pid = task.kernel.processes.process_of(task.global(pid))?;
    if !task.may_inspect(pid) {
        return Err(Errno::EPERM.into());
    }
    let (local, remote) =
        ((task.space, local), (task.kernel.processes.get(pid).ok_or(Errno::ESRCH)?.space, remote));
    let ((source, mut from), (sink, mut to)) =
        if outward { (local, remote) } else { (remote, local) };
    let mut done = 0;
    while let (Some([from_addr, from_len]), Some([to_addr, to_len])) =
        (from.last_mut(), to.last_mut())
        && done < MOST_BYTES
    {
        let len = (*from_len).min(*to_len).min(MOST_BYTES - done);
        let mut bytes = vec![0; usize::try_from(len).map_or(CHUNK, |len| len.min(CHUNK))];
        let got = task.kernel.machine.read(source, UserAddr(*from_addr), &mut bytes)?;
        let put = task.kernel.machine.write(sink, UserAddr(*to_addr), &bytes[..got])?;
        done += put as u64;
        if put < bytes.len() {
            return if done == 0 { Err(Errno::EFAULT.into()) } else { Ok(done) };
        }
        for (addr, len) in [(from_addr, from_len), (to_addr, to_len)] {
            (*addr, *len) = (*addr + put as u64, *len - put as u64);
        }
        from.pop_if(|[_, len]| *len == 0);
        to.pop_if(|[_, len]| *len == 0);
    }
    Ok(done)
}
