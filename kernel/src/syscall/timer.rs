//! `alarm`, interval timers and POSIX timers.

use std::time::Duration;

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, IntoBytes};

use super::time::timing_clock;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::signal::{Signal, Target};
use crate::task::Task;
use crate::time::{GuestClock, Timespec, Timeval};
use crate::timer::{Timer, TimerId};
use crate::user::UserPtr;
use crate::world::Clock;

syscalls! {
    alarm => sys_alarm;
    getitimer => sys_getitimer;
    setitimer => sys_setitimer;
    timer_create => sys_timer_create;
    timer_settime => sys_timer_settime;
    timer_gettime => sys_timer_gettime;
    timer_getoverrun => sys_timer_getoverrun;
    timer_delete => sys_timer_delete;
}

/// The most POSIX timers of one process, however high `RLIMIT_SIGPENDING` is.
const MOST_TIMERS: i32 = 1 << 16;

/// An interval, and then the time to the next expiry.
type Setting<T> = [T; 2];

/// `struct sigevent`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct SigEvent {
    pub value: u64,
    pub signal: i32,
    pub notify: i32,
    tid: i32,
    padding: [i32; 11],
}

fn setting<T: From<Duration>>(task: &Task, id: TimerId) -> Option<Setting<T>> {
    let (left, interval) = task.kernel.timer_setting(task.kernel.timers.get(task.pid, id)?);
    Some([interval.into(), left.into()])
}

/// A disarmed interval timer.
fn interval_timer(task: &Task, which: i32) -> Result<Timer, Errno> {
    let (clock, signal) = match which {
        libc::ITIMER_REAL => (GuestClock::World(Clock::Monotonic), Signal::SIGALRM),
        libc::ITIMER_VIRTUAL => (GuestClock::Process(task.pid), Signal::SIGVTALRM),
        libc::ITIMER_PROF => (GuestClock::Process(task.pid), Signal::SIGPROF),
        _ => return Err(Errno::EINVAL),
    };
    Ok(Timer::new(clock, Some((Target::Process(task.pid), signal)), 0))
}

/// Gives the timer's previous setting.
fn set_interval_timer(
    task: &mut Task,
    which: i32,
    [interval, delay]: Setting<Duration>,
) -> Result<Setting<Duration>, Errno> {
    let mut timer = interval_timer(task, which)?;
    if !delay.is_zero() {
        (timer.expiry, timer.interval) =
            (Some(task.kernel.read_clock(timer.clock) + delay), interval);
    }
    let previous = setting(task, TimerId::Interval(which)).unwrap_or_default();
    task.kernel.timers.insert(task.pid, TimerId::Interval(which), timer);
    Ok(previous)
}

fn sys_alarm(task: &mut Task, seconds: u32) -> SysResult {
    let delay = Duration::from_secs(seconds.into());
    let [_, left] = set_interval_timer(task, libc::ITIMER_REAL, [Duration::ZERO, delay])?;
    // Rounded to the nearest second, but never to "no alarm was set".
    Ok((left + Duration::from_millis(500)).as_secs().max(u64::from(!left.is_zero())))
}

fn sys_getitimer(task: &mut Task, which: i32, out: UserPtr<Setting<Timeval>>) -> SysResult {
    interval_timer(task, which)?;
    task.write(out, &setting(task, TimerId::Interval(which)).unwrap_or_default())?;
    Ok(0)
}

fn sys_setitimer(
    task: &mut Task,
    which: i32,
    new: UserPtr<Setting<Timeval>>,
    old: UserPtr<Setting<Timeval>>,
) -> SysResult {
    let [interval, delay] = task.read_optional(new)?.unwrap_or_default().map(Timeval::to_duration);
    let previous = set_interval_timer(task, which, [interval?, delay?])?;
    task.write_optional(old, &previous.map(Timeval::from))?;
    Ok(0)
}

fn sys_timer_create(
    task: &mut Task,
    clock: i32,
    event: UserPtr<SigEvent>,
    out: UserPtr<i32>,
) -> SysResult {
    let clock = timing_clock(task, clock)?;
    let limit = task.process().limit(libc::RLIMIT_SIGPENDING);
    let id = (0..i32::try_from(limit).unwrap_or(i32::MAX).min(MOST_TIMERS))
        .find(|&id| task.kernel.timers.get(task.pid, TimerId::Posix(id)).is_none())
        .ok_or(Errno::EAGAIN)?;
    let process = Target::Process(task.pid);
    let timer = match task.read_optional(event)? {
        None => Timer::new(clock, Some((process, Signal::SIGALRM)), id.cast_unsigned().into()),
        Some(SigEvent { value, signal, notify, tid, .. }) => {
            let notify = match notify {
                libc::SIGEV_NONE => None,
                libc::SIGEV_SIGNAL | libc::SIGEV_THREAD => Some((process, Signal::new(signal)?)),
                libc::SIGEV_THREAD_ID
                    if task.process().threads.contains(&task.global(Pid(tid))) =>
                {
                    Some((Target::Thread(task.global(Pid(tid))), Signal::new(signal)?))
                }
                _ => return Err(Errno::EINVAL.into()),
            };
            Timer::new(clock, notify, value)
        }
    };
    task.write(out, &id)?;
    task.kernel.timers.insert(task.pid, TimerId::Posix(id), timer);
    Ok(0)
}

/// Takes a POSIX timer out of the table, and its signal out of the queue.
fn withdraw(task: &mut Task, id: i32) -> Result<Timer, Errno> {
    let timer = task.kernel.timers.remove(task.pid, TimerId::Posix(id)).ok_or(Errno::EINVAL)?;
    if let Some(pending) = timer.notify.and_then(|(target, _)| task.kernel.pending_mut(target)) {
        pending.remove_timer(id);
    }
    Ok(timer)
}

fn sys_timer_settime(
    task: &mut Task,
    id: i32,
    flags: i32,
    new: UserPtr<Setting<Timespec>>,
    old: UserPtr<Setting<Timespec>>,
) -> SysResult {
    let [interval, time] =
        task.read_optional(new)?.ok_or(Errno::EINVAL)?.map(Timespec::to_duration);
    let (interval, time) = (interval?, time?);
    let previous = setting(task, TimerId::Posix(id)).ok_or(Errno::EINVAL)?;
    let Timer { clock, notify, value, .. } = withdraw(task, id)?;
    let mut timer = Timer::new(clock, notify, value);
    if !time.is_zero() {
        let absolute = flags & libc::TIMER_ABSTIME != 0;
        let origin = if absolute { Duration::ZERO } else { task.kernel.read_clock(clock) };
        (timer.expiry, timer.interval) = (Some(origin + time), interval);
    }
    task.kernel.timers.insert(task.pid, TimerId::Posix(id), timer);
    task.write_optional(old, &previous)?;
    Ok(0)
}

fn sys_timer_gettime(task: &mut Task, id: i32, out: UserPtr<Setting<Timespec>>) -> SysResult {
    task.write(out, &setting(task, TimerId::Posix(id)).ok_or(Errno::EINVAL)?)?;
    Ok(0)
}

fn sys_timer_getoverrun(task: &mut Task, id: i32) -> SysResult {
    let timer = task.kernel.timers.get(task.pid, TimerId::Posix(id)).ok_or(Errno::EINVAL)?;
    Ok(timer.overrun.cast_unsigned().into())
}

fn sys_timer_delete(task: &mut Task, id: i32) -> SysResult {
    withdraw(task, id)?;
    Ok(0)
}
