//! The kernel's asynchronous I/O, as libaio uses it. Each request is carried out as it is submitted.

use std::time::Duration;

use hindsight_vmm::{AddrRange, Backing, PAGE_SIZE, Protection, RawSyscall, UserAddr};
use syscalls::Sysno;
use zerocopy::{FromBytes, IntoBytes};

use crate::aio::IoContext;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::memory::{self, Zone};
use crate::scheduler::Wake;
use crate::syscall::emulate;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::wait;
use crate::world::Kind;

syscalls! {
    io_setup => sys_io_setup;
    io_destroy => sys_io_destroy;
    io_submit => sys_io_submit, partial("finishes each request before it returns; only reads, writes and syncs of files");
    io_cancel => sys_io_cancel;
    io_getevents => sys_io_getevents;
    io_pgetevents => sys_io_pgetevents;
}

/// The default of `fs.aio-max-nr`.
const MOST_REQUESTS: usize = 1 << 16;
/// Linux gives a context more room than was asked for, and some programs count on it.
const LEAST_CAPACITY: usize = 128;
const IOCB_FLAG_RESFD: u32 = 1;

/// `struct iocb`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    data: u64,
    key: u32,
    transfer_flags: u32,
    command: u16,
    priority: u16,
    fd: i32,
    buffer: u64,
    len: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    event_fd: i32,
}

fn context<'t>(task: &'t mut Task, id: UserAddr) -> Result<&'t mut IoContext, Errno> {
    task.kernel.io_contexts.get_mut(task.space, id).ok_or(Errno::EINVAL)
}

/// A context's id is the address of its ring. This one is blank, so libaio makes the system calls.
fn sys_io_setup(task: &mut Task, capacity: u32, out: UserPtr<u64>) -> SysResult {
    if task.read(out)? != 0 || capacity == 0 {
        return Err(Errno::EINVAL.into());
    }
    if capacity as usize > MOST_REQUESTS {
        return Err(Errno::EAGAIN.into());
    }
    let ring =
        memory::place(task.regions()?, Zone::Data, PAGE_SIZE, PAGE_SIZE).ok_or(Errno::ENOMEM)?;
    task.write(out, &ring.start.0)?;
    task.map(ring, Protection::READ_WRITE, Backing::Anonymous)?;
    let capacity = LEAST_CAPACITY.max(2 * capacity as usize);
    task.kernel.io_contexts.create(task.space, ring.start, capacity);
    Ok(0)
}

fn sys_io_destroy(task: &mut Task, id: UserAddr) -> SysResult {
    let context = task.kernel.io_contexts.remove(task.space, id).ok_or(Errno::EINVAL)?;
    task.kernel.scheduler.wake_all(context.sleepers);
    task.unmap(AddrRange::new(id.0, id.0 + PAGE_SIZE))?;
    Ok(0)
}

fn sys_io_submit(task: &mut Task, id: UserAddr, count: i64, requests: UserPtr<u64>) -> SysResult {
    let count = usize::try_from(count).or(Err(Errno::EINVAL))?;
    context(task, id)?;
    for index in 0..count {
        match submit(task, id, requests, index) {
            Err(SysError::Guest(_)) if index != 0 => return Ok(index as u64),
            result => result?,
        }
    }
    Ok(count as u64)
}

fn submit(task: &mut Task, id: UserAddr, requests: UserPtr<u64>, index: usize) -> SysResult<()> {
    let address = task.read(requests.at(index)?)?;
    let request: Request = task.read(UserPtr::new(UserAddr(address)))?;
    if context(task, id).is_ok_and(|it| it.completions.len() == it.capacity) {
        return Err(Errno::EAGAIN.into());
    }
    let event = (request.flags & IOCB_FLAG_RESFD != 0).then(|| task.file(request.event_fd));
    let event = event.transpose()?;
    if event.as_ref().is_some_and(|file| file.kind() != Kind::Anonymous) {
        return Err(Errno::EINVAL.into());
    }
    let result = match emulate(task, equivalent_call(task, &request)?) {
        Err(SysError::Guest(errno)) => errno.as_result(),
        // Those files never wait, though the world may say that one would.
        Err(SysError::Block(_)) => Errno::EAGAIN.as_result(),
        result => result?,
    };
    let context = context(task, id)?;
    context.completions.push_back([request.data, address, result, 0]);
    let sleepers = std::mem::take(&mut context.sleepers);
    task.kernel.scheduler.wake_all(sleepers);
    if let Some(event) = event {
        // It fails only if the count is at its highest, which is as good.
        let _ = task.world().write(event.end(None), &1_u64.to_ne_bytes(), 0);
    }
    Ok(())
}

fn equivalent_call(task: &Task, request: &Request) -> Result<RawSyscall, Errno> {
    let file = task.file(request.fd)?;
    let (call, is_allowed) = match request.command {
        0 => (Sysno::pread64, file.readable()),
        1 => (Sysno::pwrite64, file.writable()),
        2 => (Sysno::fsync, true),
        3 => (Sysno::fdatasync, true),
        7 => (Sysno::preadv2, file.readable()),
        8 => (Sysno::pwritev2, file.writable()),
        _ => return Err(Errno::EINVAL),
    };
    if !is_allowed {
        return Err(Errno::EBADF);
    }
    if request.reserved != 0 || !file.kind().is_always_ready() && !file.is_memory_device() {
        return Err(Errno::EINVAL);
    }
    let offset = u64::try_from(request.offset).or(Err(Errno::EINVAL))?;
    let (fd, flags) = (request.fd.cast_unsigned().into(), request.transfer_flags.into());
    Ok(RawSyscall {
        number: call as u64,
        args: [fd, request.buffer, request.len, offset, 0, flags],
    })
}

/// No request is ever in progress.
fn sys_io_cancel(_: &mut Task, _id: UserAddr, _request: UserAddr, _out: UserAddr) -> SysResult {
    Err(Errno::EINVAL.into())
}

fn sys_io_getevents(
    task: &mut Task,
    id: UserAddr,
    least: usize,
    most: usize,
    out: UserAddr,
    timeout: UserPtr<Timespec>,
) -> SysResult {
    let timeout = task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?;
    if least > most || most.cast_signed() < 0 {
        return Err(Errno::EINVAL.into());
    }
    let deadline = timeout.map(|timeout| task.kernel.now() + timeout);
    let wake = if timeout == Some(Duration::ZERO) { Wake::TimedOut } else { Wake::Ready };
    Collection { id, least, most, out, deadline }.go_on(task, wake)
}

/// The last argument points to the address and the length of a signal mask.
fn sys_io_pgetevents(
    task: &mut Task,
    id: UserAddr,
    least: usize,
    most: usize,
    out: UserAddr,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<[usize; 2]>,
) -> SysResult {
    let [mask, mask_len] = task.read_optional(mask)?.unwrap_or_default();
    task.mask_signals_during_call(UserPtr::new(UserAddr(mask as u64)), mask_len)?;
    sys_io_getevents(task, id, least, most, out, timeout)
}

struct Collection {
    id: UserAddr,
    least: usize,
    most: usize,
    out: UserAddr,
    deadline: Option<Duration>,
}

impl Collection {
    fn go_on(self, task: &mut Task, wake: Wake) -> SysResult {
        let tid = task.tid;
        let IoContext { completions, sleepers, .. } = context(task, self.id)?;
        if completions.len() < self.least && wake == Wake::Ready {
            let sleeper = sleepers.join(tid);
            return wait::block(Vec::new(), self.deadline, move |task, wake| {
                drop(sleeper);
                self.go_on(task, wake)
            });
        }
        let taken: Vec<_> = completions.iter().take(self.most).copied().collect();
        if taken.is_empty() && wake == Wake::Interrupted {
            return Err(Errno::EINTR.into());
        }
        task.write_bytes(self.out, taken.as_bytes())?;
        context(task, self.id)?.completions.drain(..taken.len());
        Ok(taken.len() as u64)
    }
}
