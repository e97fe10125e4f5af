//! Epoll. The sets themselves, with their edges and one-shots, are the world's.

use std::rc::Rc;

use hindsight_vmm::UserAddr;
use zerocopy::IntoBytes;

use super::{PollCall, Report, Timeout, Watched, wait_for};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::buffers::Buffers;
use crate::signal::SigSet;
use crate::syscall::io::read::fault::writable_len;
use crate::syscall::io::special::create;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::world::{Anonymous, EpollEvent};

syscalls! {
    epoll_create => sys_epoll_create, host(of(&[]).giving(Descriptor));
    epoll_create1 => sys_epoll_create1, host(of(&[]).giving(Descriptor));
    epoll_ctl => sys_epoll_ctl, host(of(&[Fd, Value, Fd, In(Fixed(12))]).or(polls::epoll_ctl));
    epoll_wait => sys_epoll_wait, class(Waits),
        host(of(&[Fd, Out(Items(2, 12)), Value, Millis]).waiting(Poll).or(polls::wait));
    epoll_pwait => sys_epoll_pwait, class(Waits),
        host(of(&[Fd, Out(Items(2, 12)), Value, Millis, Mask]).waiting(Poll).or(polls::wait));
    epoll_pwait2 => sys_epoll_pwait2,
        host(of(&[Fd, Out(Items(2, 12)), Value, Timeout, Mask]).waiting(Poll).or(polls::wait));
}

/// The most events that one call returns. The rest stay ready for the next.
const MAX_EVENTS: usize = 4096;
const EVENT_LEN: usize = size_of::<EpollEvent>();

fn sys_epoll_create(task: &mut Task, size: i32) -> SysResult {
    if size <= 0 { Err(Errno::EINVAL.into()) } else { sys_epoll_create1(task, 0) }
}

fn sys_epoll_create1(task: &mut Task, flags: i32) -> SysResult {
    if flags & !libc::EPOLL_CLOEXEC != 0 {
        return Err(Errno::EINVAL.into());
    }
    create(task, Anonymous::Epoll, flags)
}

fn sys_epoll_ctl(
    task: &mut Task,
    epoll: i32,
    operation: i32,
    fd: i32,
    event: UserPtr<EpollEvent>,
) -> SysResult {
    let event =
        if operation == libc::EPOLL_CTL_DEL { EpollEvent::default() } else { task.read(event)? };
    let (epoll, target) = (task.file(epoll)?, task.file(fd)?);
    task.model()?.epoll_control(epoll.handle(), operation, target.epoll_handle(fd)?, event)?;
    Ok(0)
}

struct EpollWait {
    epoll: Rc<OpenFile>,
    out: UserAddr,
    capacity: usize,
}

impl PollCall for EpollWait {
    const ALWAYS_INTERRUPTIBLE: bool = false;

    fn poll(&mut self, task: &mut Task) -> SysResult<Result<usize, Watched>> {
        // An edge that is taken and cannot be stored would be lost.
        let room = writable_len(task, self.out, self.capacity * EVENT_LEN)? / EVENT_LEN;
        if room != 0 {
            let mut events = vec![EpollEvent::default(); room];
            let count = task.world().epoll_take(self.epoll.handle(), &mut events)?;
            if count != 0 {
                task.write_bytes(self.out, events[..count].as_bytes())?;
                return Ok(Ok(count));
            }
        }
        let mut watched = Watched::default();
        watched.add(Rc::clone(&self.epoll), libc::POLLIN);
        if room == 0 {
            if self.epoll.path()? != b"anon_inode:[eventpoll]" {
                return Err(Errno::EINVAL.into());
            }
            watched.look(task);
            if watched.interests[0].ready != 0 {
                return Err(Errno::EFAULT.into());
            }
        }
        Ok(Err(watched))
    }
}

fn epoll_wait(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    capacity: i32,
    timeout: Timeout,
) -> SysResult {
    let epoll = task.file(fd)?;
    let allowed = 1..=i32::MAX as usize / EVENT_LEN;
    let capacity = usize::try_from(capacity).ok().filter(|capacity| allowed.contains(capacity));
    let capacity = capacity.ok_or(Errno::EINVAL)?;
    // Only an array outside user space is a fault before there is an event to store.
    Buffers::single(out, capacity * EVENT_LEN)?;
    let capacity = capacity.min(MAX_EVENTS);
    wait_for(task, EpollWait { epoll, out, capacity }, timeout, None)
}

fn sys_epoll_wait(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    capacity: i32,
    millis: i32,
) -> SysResult {
    epoll_wait(task, fd, out, capacity, Timeout::from_millis(task, millis))
}

fn sys_epoll_pwait(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    capacity: i32,
    millis: i32,
    mask: UserPtr<SigSet>,
    mask_len: usize,
) -> SysResult {
    task.mask_signals_during_call(mask, mask_len)?;
    sys_epoll_wait(task, fd, out, capacity, millis)
}

fn sys_epoll_pwait2(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    capacity: i32,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<SigSet>,
    mask_len: usize,
) -> SysResult {
    let timeout = Timeout { report: Report::Nowhere, ..Timeout::from_timespec(task, timeout)? };
    task.mask_signals_during_call(mask, mask_len)?;
    epoll_wait(task, fd, out, capacity, timeout)
}
