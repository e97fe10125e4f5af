//! Actions, masks, and waiting for signals.

use crate::errno::Errno;
use crate::error::{SysError, SysResult, tolerate};
use crate::scheduler::Wake;
use crate::signal::file::SignalFd;
use crate::signal::{Action, AltStack, SigInfo, SigSet, Signal};
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::wait;
use hindsight_abi::fast_path::ACTION_FLAGS;

syscalls! {
    rt_sigaction => sys_rt_sigaction;
    rt_sigprocmask => sys_rt_sigprocmask;
    rt_sigpending => sys_rt_sigpending;
    rt_sigreturn => sys_rt_sigreturn;
    rt_sigsuspend => sys_rt_sigsuspend, class(Waits);
    rt_sigtimedwait => sys_rt_sigtimedwait;
    sigaltstack => sys_sigaltstack;
    pause => sys_pause, class(Waits);
    signalfd => sys_signalfd, partial("fstat shows a pipe; cannot be passed over a socket");
    signalfd4 => sys_signalfd4, partial("fstat shows a pipe; cannot be passed over a socket");
}

fn sys_rt_sigaction(
    task: &mut Task,
    number: i32,
    new: UserPtr<Action>,
    old: UserPtr<Action>,
    size: usize,
) -> SysResult {
    SigSet::check_size(size)?;
    let new = task.read_optional(new)?;
    let signal = Signal::new(number)?;
    let previous = task.process().signals.action(signal);
    task.thread_mut().signals.sets_actions = true;
    if let Some(new) = new {
        if !SigSet::ALL.blockable().contains(signal) {
            return Err(Errno::EINVAL.into());
        }
        let signals = &mut task.process_mut().signals;
        *signals.action_mut(signal) =
            Action { flags: new.flags & ACTION_FLAGS, mask: new.mask.blockable(), ..new };
        if signals.ignores(signal) {
            task.kernel.discard_signals(task.pid, signal.into());
        }
        if task.is_real() && signal == Signal::SIGCHLD && new.is_handler() != previous.is_handler()
        {
            task.host()?.catch_child_signals(new.is_handler())?;
        }
    }
    task.write_optional(old, &previous)?;
    Ok(0)
}

fn sys_rt_sigprocmask(
    task: &mut Task,
    how: i32,
    set: UserPtr<SigSet>,
    old: UserPtr<SigSet>,
    size: usize,
) -> SysResult {
    SigSet::check_size(size)?;
    let mask = task.thread().signals.mask;
    if let Some(set) = task.read_optional(set)? {
        task.set_mask(match how {
            libc::SIG_BLOCK => mask | set,
            libc::SIG_UNBLOCK => mask & !set,
            libc::SIG_SETMASK => set,
            _ => return Err(Errno::EINVAL.into()),
        });
    }
    task.write_optional(old, &mask)?;
    Ok(0)
}

fn sys_rt_sigpending(task: &mut Task, out: UserPtr<SigSet>, size: usize) -> SysResult {
    let own = &task.thread().signals;
    let pending = (own.pending.set() | task.process().signals.pending.set()) & own.mask;
    task.write_bytes(out.addr(), pending.0.to_le_bytes().get(..size).ok_or(Errno::EINVAL)?)?;
    Ok(0)
}

fn sys_rt_sigreturn(task: &mut Task) -> SysResult {
    if tolerate(task.pop_frame())?.is_none() && !task.kernel.machine.is_lost(task.space)? {
        task.force(SigInfo::from_kernel(Signal::SIGSEGV));
    }
    Err(SysError::Diverted)
}

fn sys_rt_sigsuspend(task: &mut Task, mask: UserPtr<SigSet>, size: usize) -> SysResult {
    if mask.is_null() {
        return Err(Errno::EFAULT.into());
    }
    task.mask_signals_during_call(mask, size)?;
    sys_pause(task)
}

fn sys_pause(_: &mut Task) -> SysResult {
    wait::block(Vec::new(), None, |_, _| Err(Errno::EINTR.into()))
}

fn sys_rt_sigtimedwait(
    task: &mut Task,
    set: UserPtr<SigSet>,
    out: UserPtr<SigInfo>,
    timeout: UserPtr<Timespec>,
    size: usize,
) -> SysResult {
    SigSet::check_size(size)?;
    let set = task.read(set)?.blockable();
    let timeout = task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?;
    task.thread_mut().signals.awaited = set;
    let finish = move |task: &mut Task, wake| {
        task.thread_mut().signals.awaited = SigSet::EMPTY;
        // Other threads may now take what this one had first claim to.
        task.kernel.wake_for_signal(task.pid);
        let missed = if wake == Wake::TimedOut { Errno::EAGAIN } else { Errno::EINTR };
        let info = task.dequeue_signal(set).ok_or(missed)?;
        task.write_optional(out, &info)?;
        Ok(info.signal()?.number().into())
    };
    if task.has_awaited_signal() || timeout.is_some_and(|timeout| timeout.is_zero()) {
        return finish(task, Wake::TimedOut);
    }
    wait::block(Vec::new(), timeout.map(|timeout| task.kernel.now() + timeout), finish)
}

fn sys_signalfd(task: &mut Task, fd: i32, mask: UserPtr<SigSet>, size: usize) -> SysResult {
    sys_signalfd4(task, fd, mask, size, 0)
}

fn sys_signalfd4(
    task: &mut Task,
    fd: i32,
    mask: UserPtr<SigSet>,
    size: usize,
    flags: i32,
) -> SysResult {
    SigSet::check_size(size)?;
    let mask = task.read(mask)?.blockable();
    if flags & !(libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) != 0 {
        return Err(Errno::EINVAL.into());
    }
    if fd == -1 {
        let file = task.new_signal_file(mask, flags)?;
        return task.install(file, flags);
    }
    task.file(fd)?.downcast::<SignalFd>().ok_or(Errno::EINVAL)?.set_mask(mask);
    task.kernel.wake_pollers(task.pid);
    Ok(fd.cast_unsigned().into())
}

fn sys_sigaltstack(task: &mut Task, new: UserPtr<AltStack>, old: UserPtr<AltStack>) -> SysResult {
    let (new, rsp) = (task.read_optional(new)?, task.registers()?.rsp);
    let stack = &mut task.thread_mut().signals.stack;
    let previous = stack.seen_from(rsp);
    new.map_or(Ok(()), |new| stack.replace(new, rsp))?;
    task.write_optional(old, &previous)?;
    Ok(0)
}
