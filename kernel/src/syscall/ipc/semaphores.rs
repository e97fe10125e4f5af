//! `semget`, `semop` and `semctl`.

use std::cell::Cell;
use std::rc::Rc;

use hindsight_vmm::UserAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Subject, id_value, int};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::ipc::semaphores::{LARGEST_VALUE, Operation, Request, Set};
use crate::ipc::{Permissions, READ, WRITE};
use crate::scheduler::Wake;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::wait;

syscalls! {
    semget => sys_semget, host(of(&[]));
    semop => sys_semop, host(of(&[Value, In(Items(2, 6))]).waiting(Often));
    semtimedop => sys_semtimedop, host(of(&[Value, In(Items(2, 6)), Value, Timeout]).waiting(Often));
    semctl => sys_semctl, host(Host::always(ipc::semctl));
}

/// `SEMMNI`, `SEMMSL` and `SEMOPM`.
const MOST_SETS: usize = 32_000;
const LARGEST_SET: usize = 32_000;
const MOST_OPERATIONS: u32 = 500;
/// `SEMMNS`. Linux's would let a guest fill the recorder's memory.
const MOST_SEMAPHORES: usize = 1 << 24;

/// `struct semid64_ds`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    permissions: Permissions,
    operated: [u64; 2],
    changed: [u64; 2],
    count: u64,
    unused: [u64; 2],
}

fn total(task: &Task) -> usize {
    task.kernel.ipc.semaphores.iter().map(|(_, set)| set.object.semaphores.len()).sum()
}

fn sys_semget(task: &mut Task, key: i32, count: i32, flags: i32) -> SysResult {
    let count = usize::try_from(count).ok().filter(|&it| it <= LARGEST_SET).ok_or(Errno::EINVAL)?;
    let (who, total) = (task.ipc_access(), total(task));
    let sets = &mut task.kernel.ipc.semaphores;
    match sets.find(key, flags, &who, |set| count <= set.semaphores.len())? {
        Some(id) => Ok(id_value(id)),
        None if count == 0 => Err(Errno::EINVAL.into()),
        None if sets.count() >= MOST_SETS || total + count > MOST_SEMAPHORES => {
            Err(Errno::ENOSPC.into())
        }
        None => Ok(id_value(sets.insert(key, flags, &who, Set::new(count)))),
    }
}

fn sys_semop(task: &mut Task, id: i32, operations: UserPtr<Operation>, count: u32) -> SysResult {
    sys_semtimedop(task, id, operations, count, UserPtr::new(UserAddr(0)))
}

fn sys_semtimedop(
    task: &mut Task,
    id: i32,
    operations: UserPtr<Operation>,
    count: u32,
    timeout: UserPtr<Timespec>,
) -> SysResult {
    let timeout = task.read_optional(timeout)?;
    let operations = match count {
        0 => return Err(Errno::EINVAL.into()),
        1..=MOST_OPERATIONS => task.read_array(operations, count as usize)?,
        _ => return Err(Errno::E2BIG.into()),
    };
    let timeout = timeout.map(Timespec::to_duration).transpose()?;
    let who = task.ipc_access();
    let entry = task.kernel.ipc.semaphores.get(id)?;
    if operations.iter().any(|it| usize::from(it.number) >= entry.object.semaphores.len()) {
        return Err(Errno::EFBIG.into());
    }
    let alters = operations.iter().any(|operation| operation.change != 0);
    entry.permissions.check(&who, if alters { WRITE } else { READ })?;

    let request =
        Rc::new(Request { pid: who.pid, tid: task.tid, operations, outcome: Cell::new(None) });
    if let Some(outcome) = entry.object.attempt(&request, who.time) {
        outcome?;
        task.kernel.ipc.semaphores.serve_waiters(&mut task.kernel.scheduler, id, who.time);
        return Ok(0);
    }
    entry.object.add_waiter(&request);
    wait::block(Vec::new(), timeout.map(|timeout| task.kernel.now() + timeout), move |_, wake| {
        let missed = if wake == Wake::TimedOut { Errno::EAGAIN } else { Errno::EINTR };
        Ok(request.outcome.get().unwrap_or(Err(missed)).map(|()| 0)?)
    })
}

fn sys_semctl(task: &mut Task, id: i32, number: i32, command: i32, argument: u64) -> SysResult {
    let (who, buf) = (task.ipc_access(), UserAddr(argument));
    match command {
        libc::IPC_STAT => describe(task, Subject::Id, id, buf),
        libc::SEM_STAT => describe(task, Subject::Index, id, buf),
        libc::SEM_STAT_ANY => describe(task, Subject::AnyIndex, id, buf),
        libc::IPC_INFO | libc::SEM_INFO => summarise(task, command, buf),
        libc::IPC_SET => {
            let new = task.read(UserPtr::<Status>::new(buf))?.permissions;
            task.kernel.ipc.semaphores.get_owned(id, &who)?.set_permissions(&new, &who)?;
            Ok(0)
        }
        libc::IPC_RMID => {
            task.kernel.ipc.semaphores.get_owned(id, &who)?;
            task.kernel.ipc.semaphores.remove_set(&mut task.kernel.scheduler, id);
            Ok(0)
        }
        libc::GETVAL | libc::GETPID | libc::GETNCNT | libc::GETZCNT => {
            let set = &task.kernel.ipc.semaphores.get_for(id, &who, READ)?.object;
            let number = checked_number(set, number)?;
            let semaphore = set.semaphores[usize::from(number)];
            Ok(match command {
                libc::GETVAL => semaphore.value.into(),
                libc::GETPID => id_value(semaphore.last_user.0),
                _ => set.count_waiters(number, command == libc::GETZCNT),
            })
        }
        libc::GETALL => {
            let set = &task.kernel.ipc.semaphores.get_for(id, &who, READ)?.object;
            let values: Vec<_> = set.semaphores.iter().map(|semaphore| semaphore.value).collect();
            task.write_bytes(buf, values.as_bytes()).map(|()| 0)
        }
        libc::SETVAL => {
            let value = u16::try_from(i32::decode(argument)).or(Err(Errno::ERANGE))?;
            let number = checked_number(&task.kernel.ipc.semaphores.get(id)?.object, number)?;
            assign(task, id, number.into(), &[value])
        }
        libc::SETALL => {
            let count = task.kernel.ipc.semaphores.get(id)?.object.semaphores.len();
            let values = task.read_array(UserPtr::new(buf), count)?;
            assign(task, id, 0, &values)
        }
        _ => Err(Errno::EINVAL.into()),
    }
}

fn checked_number(set: &Set, number: i32) -> Result<u16, Errno> {
    let number = u16::try_from(number).ok();
    number.filter(|&number| usize::from(number) < set.semaphores.len()).ok_or(Errno::EINVAL)
}

fn assign(task: &mut Task, id: i32, first: usize, values: &[u16]) -> SysResult {
    let who = task.ipc_access();
    let entry = task.kernel.ipc.semaphores.get_for(id, &who, WRITE)?;
    if values.iter().any(|&value| value > LARGEST_VALUE) {
        return Err(Errno::ERANGE.into());
    }
    entry.object.assign(first, values, who.pid);
    entry.changed = who.time;
    task.kernel.ipc.semaphores.serve_waiters(&mut task.kernel.scheduler, id, who.time);
    Ok(0)
}

fn describe(task: &mut Task, subject: Subject, name: i32, out: UserAddr) -> SysResult {
    let who = task.ipc_access();
    let (id, result) = subject.find(&mut task.kernel.ipc.semaphores, name, &who)?;
    let entry = task.kernel.ipc.semaphores.get(id)?;
    let status = Status {
        permissions: entry.permissions,
        operated: [entry.object.operated, 0],
        changed: [entry.changed, 0],
        count: entry.object.semaphores.len() as u64,
        ..Status::default()
    };
    task.write(UserPtr::new(out), &status).map(|()| result)
}

/// Writes a `struct seminfo`, in which `SEM_INFO` puts the use in place of two limits.
fn summarise(task: &mut Task, command: i32, out: UserAddr) -> SysResult {
    const UNDO_SIZE: i32 = 20;
    let sets = &task.kernel.ipc.semaphores;
    let (all, operations, largest) =
        (int(MOST_SEMAPHORES), int(MOST_OPERATIONS), int(LARGEST_VALUE));
    let (used_sets, used) = match command {
        libc::SEM_INFO => (int(sets.count()), int(total(task))),
        _ => (UNDO_SIZE, largest),
    };
    let limits = [all, int(MOST_SETS), all, all, int(LARGEST_SET), operations, operations];
    let (info, highest) =
        ([&limits[..], &[used_sets, largest, used]].concat(), sets.highest_index());
    task.write_bytes(out, info.as_bytes()).map(|()| highest)
}
