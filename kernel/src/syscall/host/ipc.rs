//! The host's System V objects, and futexes in memory that outsiders can map.

use hindsight_abi::call::{Arg, Shape, int};
use hindsight_vmm::{AddrRange, PAGE_SIZE, Pid, RawSyscall, UserAddr};
use zerocopy::{FromZeros, IntoBytes};

use super::words::*;
use super::{HostCall, forward, identity};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::namespace::IpcNamespace;
use crate::syscall::emulate;
use crate::syscall::ipc::segments::{self, SHM_INFO, SHM_STAT, SHM_STAT_ANY};
use crate::task::Task;
use crate::user::UserPtr;

const MSG_STAT_ANY: i32 = 13;

/// Makes a `ctl` call whose last argument is at `index`.
fn control(task: &mut Task, call: RawSyscall, index: usize, last: Arg) -> SysResult {
    let mut shape = Shape::of(&[]);
    shape.args[index] = last;
    forward(task, call, shape)
}

pub fn msgctl(task: &mut Task, call: RawSyscall) -> SysResult {
    const STATUS: u16 = 120;
    const LAST_USERS: [usize; 2] = [96, 100];
    match int(call.args[1]) {
        libc::IPC_STAT | libc::MSG_STAT | MSG_STAT_ANY => {
            let result = control(task, call, 2, Out(Fixed(STATUS)))?;
            identity::translate_ids(task, UserAddr(call.args[2]), &LAST_USERS).map(|()| result)
        }
        libc::IPC_INFO | libc::MSG_INFO => control(task, call, 2, Out(Fixed(32))),
        libc::IPC_SET => control(task, call, 2, In(Fixed(STATUS))),
        libc::IPC_RMID => control(task, call, 2, Value),
        _ => Err(Errno::EINVAL.into()),
    }
}

pub fn semctl(task: &mut Task, call: RawSyscall) -> SysResult {
    const STATUS: u16 = 104;
    const COUNT: usize = 10;
    let last = match int(call.args[2]) {
        libc::IPC_STAT | libc::SEM_STAT | libc::SEM_STAT_ANY => Out(Fixed(STATUS)),
        libc::IPC_INFO | libc::SEM_INFO => Out(Fixed(40)),
        libc::IPC_SET => In(Fixed(STATUS)),
        libc::SETALL => In(Fixed(u16::MAX)),
        libc::GETALL => {
            let mut status = [0u64; STATUS as usize / 8];
            task.host()?.ask(
                libc::SYS_semctl,
                |at| [call.args[0], 0, libc::IPC_STAT as u64, at],
                status.as_mut_bytes(),
            )??;
            Out(Fixed((2 * status[COUNT]).try_into().or(Err(Errno::ENOMEM))?))
        }
        libc::GETPID => {
            let pid = Pid(int(control(task, call, 3, Value)?));
            return Ok(task.id_for_guest(pid).0.cast_unsigned().into());
        }
        libc::IPC_RMID | libc::GETVAL | libc::GETNCNT | libc::GETZCNT | libc::SETVAL => Value,
        _ => return Err(Errno::EINVAL.into()),
    };
    control(task, call, 3, last)
}

/// How the segment is known, if it lies in a namespace that a guest has made.
fn made_segment(task: &Task, id: u64) -> Option<(u64, i32)> {
    if let IpcNamespace::Made(namespace) = task.thread().sandbox.ipc {
        Some((namespace, int(id)))
    } else {
        None
    }
}

pub fn shmctl(task: &mut Task, call: RawSyscall) -> SysResult {
    const STATUS: u16 = 112;
    match int(call.args[1]) {
        command @ (libc::IPC_STAT | SHM_STAT | SHM_STAT_ANY) => {
            let result = control(task, call, 2, Out(Fixed(STATUS)))?;
            let (out, id) = (
                UserPtr::<segments::Status>::new(UserAddr(call.args[2])),
                if command == libc::IPC_STAT { call.args[0] } else { result },
            );
            let mut status = task.read(out)?;
            [status.creator, status.last_user] =
                [status.creator, status.last_user].map(|it| task.id_for_guest(Pid(it)).0);
            // The host counts the recorder and the aliases, and not the guests' own mappings.
            if let Some(&object) =
                made_segment(task, id).and_then(|it| task.kernel.namespaces.segments.get(&it))
            {
                status.attachments = task.kernel.spaces.attachments(&task.kernel.machine, object);
            } else if let (IpcNamespace::Recorders, Some(object)) =
                (task.thread().sandbox.ipc, task.kernel.objects.segment(int(id)))
            {
                let ours = 1 + task.kernel.machine.alias_count(object);
                status.attachments = status.attachments.saturating_sub(ours)
                    + task.kernel.spaces.attachments(&task.kernel.machine, object);
            }
            task.write(out, &status).map(|()| result)
        }
        libc::IPC_INFO => control(task, call, 2, Out(Fixed(72))),
        SHM_INFO => control(task, call, 2, Out(Fixed(48))),
        libc::IPC_SET => control(task, call, 2, In(Fixed(STATUS))),
        libc::IPC_RMID => {
            control(task, call, 2, Value)?;
            let object = made_segment(task, call.args[0])
                .and_then(|it| task.kernel.namespaces.segments.remove(&it));
            Ok(object.map_or(Ok(()), |it| task.kernel.machine.release_object(it)).map(|()| 0)?)
        }
        libc::SHM_LOCK | libc::SHM_UNLOCK => control(task, call, 2, Value),
        _ => Err(Errno::EINVAL.into()),
    }
}

pub fn shmat(
    task: &mut Task,
    RawSyscall { args: [id, addr, flags, ..], .. }: RawSyscall,
) -> SysResult {
    let (protection, mut status) =
        (segments::protection(int(flags)), segments::Status::new_zeroed());
    let start = segments::start_of_attachment(UserAddr(addr), int(flags))?;
    task.host()?.ask(
        libc::SYS_shmctl,
        |at| [id, libc::IPC_STAT as u64, at],
        status.as_mut_bytes(),
    )??;
    let range =
        segments::choose_range(task, start, status.len.next_multiple_of(PAGE_SIZE), int(flags))?;
    let object = match (task.thread().sandbox.ipc, made_segment(task, id)) {
        (_, Some(name)) if let Some(&known) = task.kernel.namespaces.segments.get(&name) => known,
        (_, Some(name)) => {
            let path = format!("/SYSV{:08x} (deleted)", status.permissions.key);
            let object = task.kernel.machine.create_object(path.as_bytes(), range.len())?;
            *task.kernel.namespaces.segments.entry(name).or_insert(object)
        }
        (IpcNamespace::Joined, _) => {
            task.notice(
                "shmat fails with EPERM in an IPC namespace that a guest has joined by its file"
                    .into(),
            );
            return Err(Errno::EPERM.into());
        }
        _ => {
            let credentials = task.caller().credentials.clone();
            task.kernel.mapped_files().segment_object(
                int(id),
                status.permissions.key,
                &credentials,
            )?
        }
    };
    let attached = segments::attach(task, range, protection, object);
    task.kernel.mapped_files().release_unmapped_files()?;
    attached
}

pub fn shmdt(task: &mut Task, call: RawSyscall) -> SysResult {
    segments::detach(task, UserAddr(call.args[0]), |task, object| {
        task.kernel.machine.object(object).is_ok_and(|it| it.name.starts_with(b"/SYSV"))
    })
    .map(|_| 0)
}

/// A word in a file or a segment has its waiters on the host. Priority-inheriting locks stay the kernel's, as
/// the host would change their words while other threads run.
pub fn futex(task: &mut Task, call: RawSyscall) -> SysResult {
    let [word, operation, _, _, other, _] = call.args;
    let is_hosts = |addr| {
        int(operation) & libc::FUTEX_PRIVATE_FLAG == 0 && task.is_hosts_futex(UserAddr(addr))
    };
    let waiting = |timeout| Shape::of(&[Value, Value, Value, timeout]).waiting(Often);
    let command = int(operation) & libc::FUTEX_CMD_MASK;
    let shape = match command {
        _ if !is_hosts(word) => return emulate(task, call),
        libc::FUTEX_WAIT => waiting(Timeout),
        libc::FUTEX_WAIT_BITSET => waiting(In(Fixed(16))),
        libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE | libc::FUTEX_WAKE_OP if is_hosts(other) => {
            Shape::of(&[])
        }
        _ => return emulate(task, call),
    };
    if shape.wait == Often {
        return HostCall::new(task, call, shape).make(task);
    }
    let mut hosts = call;
    hosts.args[4] = task.hosts_futex(other)?;
    // A load will find what the host has written behind a shadow.
    if command != libc::FUTEX_WAKE_OP || hosts.args[4] != other {
        return forward(task, hosts, shape);
    }
    let written = AddrRange::new(other, other.saturating_add(4));
    task.kernel.machine.expose(task.space, written, hindsight_vmm::Access::Write)?;
    let woken = forward(task, hosts, shape)?;
    task.kernel.machine.note_written(task.space, written)?;
    Ok(woken)
}
