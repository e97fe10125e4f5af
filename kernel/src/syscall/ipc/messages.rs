//! `msgget`, `msgsnd`, `msgrcv` and `msgctl`.

use hindsight_vmm::UserAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Subject, id_value, int};
use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::ipc::messages::{LastUse, Message, Queue};
use crate::ipc::{Entry, Permissions, READ, WRITE};
use crate::scheduler::Wake;
use crate::task::Task;
use crate::user::UserPtr;
use crate::wait;

syscalls! {
    msgget => sys_msgget, host(of(&[]));
    msgsnd => sys_msgsnd, host(of(&[Value, In(Message(2))]).waiting(Often));
    msgrcv => sys_msgrcv, host(of(&[Value, Out(Message(2))]).waiting(Often));
    msgctl => sys_msgctl, host(Host::always(ipc::msgctl));
}

/// `MSGMNI`, `MSGMAX` and `MSGMNB`.
const MOST_QUEUES: usize = 32_000;
const LONGEST_MESSAGE: usize = 8192;
const DEFAULT_CAPACITY: u64 = 16_384;

const MSG_STAT_ANY: i32 = 13;

/// `struct msqid64_ds`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    permissions: Permissions,
    /// Of the last send, receive and change.
    times: [u64; 3],
    bytes: u64,
    messages: u64,
    capacity: u64,
    sender: i32,
    receiver: i32,
    unused: [u64; 2],
}

fn sys_msgget(task: &mut Task, key: i32, flags: i32) -> SysResult {
    let who = task.ipc_access();
    let queues = &mut task.kernel.ipc.queues;
    match queues.find(key, flags, &who, |_| true)? {
        Some(id) => Ok(id_value(id)),
        None if queues.count() >= MOST_QUEUES => Err(Errno::ENOSPC.into()),
        None => {
            let queue = Queue { capacity: DEFAULT_CAPACITY, ..Queue::default() };
            Ok(id_value(queues.insert(key, flags, &who, queue)))
        }
    }
}

/// Blocks until the queue changes, and then goes on with `again`. These calls never restart.
fn await_change(
    task: &mut Task,
    id: i32,
    again: impl FnOnce(&mut Task) -> SysResult + 'static,
) -> SysResult {
    let sleeper = task.kernel.ipc.queues.get(id)?.object.sleepers.join(task.tid);
    wait::block(Vec::new(), None, move |task, wake| {
        drop(sleeper);
        task.kernel.ipc.queues.get(id).or(Err(Errno::EIDRM))?;
        if wake == Wake::Interrupted { Err(Errno::EINTR.into()) } else { again(task) }
    })
}

fn announce_change(task: &mut Task, id: i32) -> SysResult<()> {
    let sleepers = std::mem::take(&mut task.kernel.ipc.queues.get(id)?.object.sleepers);
    task.kernel.scheduler.wake_all(sleepers);
    Ok(())
}

/// A message in guest memory is its type, and then its text.
fn sys_msgsnd(task: &mut Task, id: i32, from: UserPtr<i64>, len: usize, flags: i32) -> SysResult {
    let kind = task.read(from)?;
    if len > LONGEST_MESSAGE || kind < 1 {
        return Err(Errno::EINVAL.into());
    }
    let text = task.read_bytes(from.at(1)?.addr(), len)?;
    send(task, id, Message { kind, text }, flags)
}

fn send(task: &mut Task, id: i32, message: Message, flags: i32) -> SysResult {
    let who = task.ipc_access();
    let queue = &mut task.kernel.ipc.queues.get_for(id, &who, WRITE)?.object;
    if queue.has_room(message.text.len()) {
        queue.messages.push_back(message);
        queue.sent = LastUse(who.time, who.pid);
        announce_change(task, id).map(|()| 0)
    } else if flags & libc::IPC_NOWAIT != 0 {
        Err(Errno::EAGAIN.into())
    } else {
        await_change(task, id, move |task| send(task, id, message, flags))
    }
}

fn sys_msgrcv(
    task: &mut Task,
    id: i32,
    out: UserPtr<i64>,
    room: i64,
    wanted: i64,
    flags: i32,
) -> SysResult {
    let has = |flag| flags & flag != 0;
    let most = usize::try_from(room).or(Err(Errno::EINVAL))?;
    if has(libc::MSG_COPY) {
        return Err(Errno::ENOSYS.into());
    }
    let who = task.ipc_access();
    let queue = &mut task.kernel.ipc.queues.get_for(id, &who, READ)?.object;
    let place = match queue.choose(wanted, has(libc::MSG_EXCEPT)) {
        Some(place) => place,
        None if has(libc::IPC_NOWAIT) => return Err(Errno::ENOMSG.into()),
        None => {
            let again = move |task: &mut Task| sys_msgrcv(task, id, out, room, wanted, flags);
            return await_change(task, id, again);
        }
    };
    let fits = has(libc::MSG_NOERROR) || queue.messages[place].text.len() <= most;
    let message = fits.then(|| queue.messages.remove(place)).flatten();
    let Message { kind, mut text } = message.ok_or(Errno::E2BIG)?;
    queue.received = LastUse(who.time, who.pid);
    announce_change(task, id)?;
    text.truncate(most);
    task.write_bytes(out.addr(), &[kind.as_bytes(), &text].concat())?;
    Ok(text.len() as u64)
}

fn sys_msgctl(task: &mut Task, id: i32, command: i32, buf: UserPtr<Status>) -> SysResult {
    let who = task.ipc_access();
    match command {
        libc::IPC_STAT => describe(task, Subject::Id, id, buf),
        libc::MSG_STAT => describe(task, Subject::Index, id, buf),
        MSG_STAT_ANY => describe(task, Subject::AnyIndex, id, buf),
        libc::IPC_INFO | libc::MSG_INFO => summarise(task, command, buf.addr()),
        libc::IPC_SET => {
            let new = task.read(buf)?;
            let may_enlarge = task.process().is_capable(Capability::SysResource);
            let entry = task.kernel.ipc.queues.get_owned(id, &who)?;
            if new.capacity > DEFAULT_CAPACITY && !may_enlarge {
                return Err(Errno::EPERM.into());
            }
            entry.set_permissions(&new.permissions, &who)?;
            entry.object.capacity = new.capacity;
            announce_change(task, id).map(|()| 0)
        }
        libc::IPC_RMID => {
            task.kernel.ipc.queues.get_owned(id, &who)?;
            announce_change(task, id)?;
            task.kernel.ipc.queues.remove(id);
            Ok(0)
        }
        _ => Err(Errno::EINVAL.into()),
    }
}

fn describe(task: &mut Task, subject: Subject, name: i32, out: UserPtr<Status>) -> SysResult {
    let who = task.ipc_access();
    let (id, result) = subject.find(&mut task.kernel.ipc.queues, name, &who)?;
    let Entry { permissions, changed, object: queue } = task.kernel.ipc.queues.get(id)?;
    let status = Status {
        permissions: *permissions,
        times: [queue.sent.0, queue.received.0, *changed],
        bytes: queue.bytes(),
        messages: queue.messages.len() as u64,
        capacity: queue.capacity,
        sender: queue.sent.1.0,
        receiver: queue.received.1.0,
        unused: [0; 2],
    };
    task.write(out, &status).map(|()| result)
}

/// Writes a `struct msginfo`, in which `MSG_INFO` puts the use in place of three unused limits.
fn summarise(task: &mut Task, command: i32, out: UserAddr) -> SysResult {
    let table = &task.kernel.ipc.queues;
    let queues = || table.iter().map(|(_, entry)| &entry.object);
    let [count, messages, bytes] = match command {
        libc::MSG_INFO => [
            int(table.count()),
            int(queues().map(|queue| queue.messages.len()).sum::<usize>()),
            int(queues().map(Queue::bytes).sum::<u64>()),
        ],
        _ => [0; 3],
    };
    let info = [
        count,
        messages,
        int(LONGEST_MESSAGE),
        int(DEFAULT_CAPACITY),
        int(MOST_QUEUES),
        0,
        bytes,
        0,
    ];
    let highest = table.highest_index();
    task.write_bytes(out, info.as_bytes()).map(|()| highest)
}
