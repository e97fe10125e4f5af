//! The `mq_` calls.

use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::UserAddr;
use libc::{O_ACCMODE, O_CREAT, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY};

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::ipc::named_queues::{NamedQueue, Notification, Opening, SharedQueue};
use crate::ipc::{Permissions, READ, WRITE};
use crate::scheduler::Wake;
use crate::signal::{Signal, Target};
use crate::syscall::timer::SigEvent;
use crate::task::Task;
use crate::time::{GuestClock, Timespec};
use crate::user::UserPtr;
use crate::wait;
use crate::world::{Anonymous, Clock, Opened};

syscalls! {
    mq_open => sys_mq_open,
        host(of(&[Name, Value, Value, In(Fixed(64))]).giving(Descriptor));
    mq_unlink => sys_mq_unlink, host(of(&[Name]));
    mq_timedsend => sys_mq_timedsend,
        host(of(&[Fd, In(Bytes(2)), Value, Value, In(Fixed(16))]).waiting(Often));
    mq_timedreceive => sys_mq_timedreceive,
        host(of(&[Fd, Out(Bytes(2)), Value, Out(Fixed(4)), In(Fixed(16))]).waiting(Often));
    mq_notify => sys_mq_notify, host(of(&[Fd, In(Fixed(64))]));
    mq_getsetattr => sys_mq_getsetattr, host(of(&[Fd, In(Fixed(64)), Out(Fixed(64))]));
}

/// A number of messages and their length: Linux's default and ordinary limit, and its ceiling.
const USUAL_SIZE: [usize; 2] = [10, 8192];
const LARGEST_SIZE: [usize; 2] = [1 << 16, 16 << 20];
const PRIORITIES: u32 = 1 << 15;

/// `struct mq_attr`: flags, the most messages, their length, their present number, and padding.
type Attributes = UserPtr<[usize; 8]>;

fn read_name(task: &mut Task, name: UserAddr) -> SysResult<Vec<u8>> {
    const NAME_MAX: usize = 255;
    match task.read_path(name)? {
        name if name.is_empty() => Err(Errno::ENOENT.into()),
        name if name.contains(&b'/') || name == b"." || name == b".." => Err(Errno::EACCES.into()),
        name if name.len() > NAME_MAX => Err(Errno::ENAMETOOLONG.into()),
        name => Ok(name),
    }
}

fn sys_mq_open(
    task: &mut Task,
    name: UserAddr,
    flags: i32,
    mode: u32,
    size: Attributes,
) -> SysResult {
    let size = task.read_optional(size)?.map_or(USUAL_SIZE, |[_, most, len, ..]| [most, len]);
    let (name, access_mode) = (read_name(task, name)?, flags & O_ACCMODE);
    task.free_descriptor(0)?;
    let queue = match task.kernel.ipc.named_queues.names.get(&name) {
        None if flags & O_CREAT == 0 => return Err(Errno::ENOENT.into()),
        None => new_queue(task, mode, size)?,
        Some(_) if flags & O_CREAT != 0 && flags & libc::O_EXCL != 0 => {
            return Err(Errno::EEXIST.into());
        }
        Some(queue) => {
            let wanted = match access_mode {
                O_RDONLY => READ,
                O_WRONLY => WRITE,
                O_RDWR => READ | WRITE,
                _ => return Err(Errno::EINVAL.into()),
            };
            queue.borrow().permissions.check(&task.ipc_access(), wanted)?;
            Rc::clone(queue)
        }
    };
    let stand_in = Anonymous::Event { count: 0, flags: flags & O_NONBLOCK };
    let opened = task.model()?.create_anonymous(task.caller(), stand_in)?;
    // That access mode lets the guest neither read nor write the eventfd.
    let file = task.own(Opened { flags: O_ACCMODE, ..opened });
    let queues = &mut task.kernel.ipc.named_queues;
    queues.add(Opening { file: file.downgrade(), queue: Rc::clone(&queue), access_mode });
    queues.refresh(&*task.kernel.world, &queue);
    queues.names.insert(name, queue);
    task.install(file, libc::O_CLOEXEC)
}

fn new_queue(task: &Task, mode: u32, [capacity, len]: [usize; 2]) -> Result<SharedQueue, Errno> {
    let is_privileged = task.process().is_capable(Capability::SysResource);
    let [most, longest] = if is_privileged { LARGEST_SIZE } else { USUAL_SIZE };
    if !(1..=most).contains(&capacity) || !(1..=longest).contains(&len) {
        return Err(Errno::EINVAL);
    }
    if (capacity * len) as u64 > task.process().limit(libc::RLIMIT_MSGQUEUE) {
        return Err(Errno::EMFILE);
    }
    let permissions = Permissions::new(&task.ipc_access(), mode & !task.files().umask());
    Ok(Rc::new(NamedQueue::new(permissions, capacity, len).into()))
}

fn sys_mq_unlink(task: &mut Task, name: UserAddr) -> SysResult {
    let (name, who) = (read_name(task, name)?, task.ipc_access());
    let names = &mut task.kernel.ipc.named_queues.names;
    if !names.get(&name).ok_or(Errno::ENOENT)?.borrow().permissions.may_control(&who) {
        return Err(Errno::EPERM.into());
    }
    names.remove(&name);
    Ok(0)
}

/// A send or a receive, which may have to wait.
struct Call {
    file: Rc<OpenFile>,
    queue: SharedQueue,
    deadline: Option<Duration>,
    sends: bool,
}

impl Call {
    fn new(task: &mut Task, fd: i32, until: UserPtr<Timespec>, sends: bool) -> SysResult<Self> {
        let until = task.read_optional(until)?.map(Timespec::to_duration).transpose()?;
        let deadline = until.map(|it| task.kernel.deadline(GuestClock::World(Clock::Realtime), it));
        let file = task.file(fd)?;
        let Opening { queue, access_mode, .. } = task.kernel.ipc.named_queues.opening(&file)?;
        if access_mode == if sends { O_RDONLY } else { O_WRONLY } {
            return Err(Errno::EBADF.into());
        }
        Ok(Self { file, queue, deadline, sends })
    }

    /// Calls `act` once the queue has room or a message, and then wakes the other side.
    fn when_ready(
        self,
        task: &mut Task,
        wake: Wake,
        act: impl FnOnce(&mut Task, &mut NamedQueue) -> SysResult + 'static,
    ) -> SysResult {
        let mut queue = self.queue.borrow_mut();
        if queue.count() != if self.sends { queue.capacity } else { 0 } {
            let result = act(task, &mut queue);
            let others = if self.sends { &mut queue.receivers } else { &mut queue.senders };
            task.kernel.scheduler.wake_all(std::mem::take(others));
            drop(queue);
            task.kernel.ipc.named_queues.refresh(task.world(), &self.queue);
            return result;
        }
        match wake {
            Wake::TimedOut => return Err(Errno::ETIMEDOUT.into()),
            Wake::Interrupted => return Err(Errno::ERESTARTSYS.into()),
            Wake::Ready if self.file.is_nonblocking() => return Err(Errno::EAGAIN.into()),
            Wake::Ready => {}
        }
        let sleeper =
            if self.sends { &mut queue.senders } else { &mut queue.receivers }.join(task.tid);
        drop(queue);
        wait::block(Vec::new(), self.deadline, move |task, wake| {
            drop(sleeper);
            self.when_ready(task, wake, act)
        })
    }
}

fn sys_mq_timedsend(
    task: &mut Task,
    fd: i32,
    text: UserAddr,
    len: usize,
    priority: u32,
    until: UserPtr<Timespec>,
) -> SysResult {
    if priority >= PRIORITIES {
        return Err(Errno::EINVAL.into());
    }
    let call = Call::new(task, fd, until, true)?;
    if len > call.queue.borrow().longest_message {
        return Err(Errno::EMSGSIZE.into());
    }
    let text = task.read_bytes(text, len)?;
    call.when_ready(task, Wake::Ready, move |task, queue| {
        queue.push(priority, text);
        let is_news = queue.count() == 1 && queue.receivers.is_empty();
        if let Some(Notification { pid, through, signal: Some((signal, value)) }) =
            queue.notification.take_if(|_| is_news)
            && through.strong_count() != 0
        {
            let info = task.signal_from_self(signal, libc::SI_MESGQ).with_value(value);
            task.kernel.send_signal(Target::Process(pid), info);
        }
        Ok(0)
    })
}

fn sys_mq_timedreceive(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    room: usize,
    priority_out: UserPtr<u32>,
    until: UserPtr<Timespec>,
) -> SysResult {
    let call = Call::new(task, fd, until, false)?;
    if room < call.queue.borrow().longest_message {
        return Err(Errno::EMSGSIZE.into());
    }
    call.when_ready(task, Wake::Ready, move |task, queue| {
        let (priority, text) = queue.pop().ok_or(Errno::EAGAIN)?;
        task.write_optional(priority_out, &priority)?;
        task.write_bytes(out, &text).map(|()| text.len() as u64)
    })
}

fn sys_mq_notify(task: &mut Task, fd: i32, event: UserPtr<SigEvent>) -> SysResult {
    let (event, file) = (task.read_optional(event)?, task.file(fd)?);
    let queue = task.kernel.ipc.named_queues.opening(&file)?.queue;
    let notification = &mut queue.borrow_mut().notification;
    notification
        .take_if(|it| it.through.strong_count() == 0 || !task.kernel.processes.contains(it.pid));
    let Some(SigEvent { notify, signal, value, .. }) = event else {
        notification.take_if(|it| it.pid == task.pid);
        return Ok(0);
    };
    let signal = match notify {
        libc::SIGEV_NONE => None,
        libc::SIGEV_SIGNAL => Signal::optional(signal)?.map(|signal| (signal, value)),
        libc::SIGEV_THREAD => {
            task.notice(
                "mq_notify with SIGEV_THREAD is not supported, and fails with ENOSYS".into(),
            );
            return Err(Errno::ENOSYS.into());
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    if notification.is_some() {
        return Err(Errno::EBUSY.into());
    }
    *notification = Some(Notification { pid: task.pid, through: file.downgrade(), signal });
    Ok(0)
}

fn sys_mq_getsetattr(task: &mut Task, fd: i32, new: Attributes, old: Attributes) -> SysResult {
    const NONBLOCKING: usize = O_NONBLOCK as usize;
    let new = match task.read_optional(new)? {
        None => None,
        Some([0, ..]) => Some(0),
        Some([NONBLOCKING, ..]) => Some(O_NONBLOCK),
        Some(_) => return Err(Errno::EINVAL.into()),
    };
    let file = task.file(fd)?;
    let queue = task.kernel.ipc.named_queues.opening(&file)?.queue;
    let (queue, flags) = (queue.borrow(), NONBLOCKING * usize::from(file.is_nonblocking()));
    if let Some(new) = new {
        task.model()?.set_status_flags(task.caller(), file.handle(), new)?;
    }
    let attributes = [flags, queue.capacity, queue.longest_message, queue.count(), 0, 0, 0, 0];
    task.write_optional(old, &attributes).map(|()| 0)
}
