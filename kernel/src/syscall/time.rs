//! Reading clocks, sleeping, and the time that the guest has used.

use std::time::Duration;

use crate::errno::Errno;
use crate::error::SysResult;
use crate::process::{Rusage, Usage};
use crate::scheduler::Wake;
use crate::task::Task;
use crate::time::{GuestClock, Timespec, Timeval, clock_ticks};
use crate::user::UserPtr;
use crate::wait;
use crate::world::Clock;

syscalls! {
    clock_gettime => sys_clock_gettime, class(ReadsClock);
    clock_getres => sys_clock_getres;
    gettimeofday => sys_gettimeofday, class(ReadsWallClock);
    time => sys_time, class(ReadsWallClock);
    clock_settime => sys_clock_settime, partial("fails with EPERM");
    settimeofday => sys_settimeofday, partial("fails with EPERM");
    restart_syscall => sys_restart_syscall;
    adjtimex => sys_adjtimex, host(Host::always(identity::adjust_clock)), partial("only reads");
    clock_adjtime => sys_clock_adjtime, host(Host::always(identity::adjust_clock)), partial("only reads");
    nanosleep => sys_nanosleep, class(Waits);
    clock_nanosleep => sys_clock_nanosleep, class(Waits);
    times => sys_times, partial("all CPU time counts as user time");
    getrusage => sys_getrusage, partial("only user time and an estimate of memory");
}

/// The shortest nap of a thread that waits for a CPU-time clock, which may be standing still.
const CPU_CLOCK_POLL: Duration = Duration::from_millis(1);

fn sys_clock_gettime(task: &mut Task, id: i32, out: UserPtr<Timespec>) -> SysResult {
    let time = task.kernel.read_clock(task.clock(id)?);
    task.write(out, &time.into())?;
    Ok(0)
}

fn sys_clock_getres(task: &mut Task, id: i32, out: UserPtr<Timespec>) -> SysResult {
    let clock =
        if let GuestClock::World(clock) = task.clock(id)? { clock } else { Clock::Monotonic };
    task.write_optional(out, &task.kernel.world.resolution(clock).into())?;
    Ok(0)
}

fn sys_gettimeofday(task: &mut Task, out: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult {
    task.write_optional(out, &task.kernel.world.now(Clock::Realtime).into())?;
    task.write_optional(zone, &[0, 0])?;
    Ok(0)
}

fn sys_time(task: &mut Task, out: UserPtr<u64>) -> SysResult {
    let seconds = task.kernel.world.now(Clock::Realtime).as_secs();
    task.write_optional(out, &seconds)?;
    Ok(seconds)
}

/// As on Linux, the arguments are checked before the right to set a clock.
fn sys_clock_settime(task: &mut Task, id: i32, time: UserPtr<Timespec>) -> SysResult {
    // A negative id names the CPU time of a process or a thread.
    if id > libc::CLOCK_REALTIME {
        return Err(Errno::EINVAL.into());
    }
    let time = task.read(time)?;
    if let GuestClock::World(_) = task.clock(id)? {
        time.to_duration()?;
    }
    Err(Errno::EPERM.into())
}

fn sys_settimeofday(task: &mut Task, time: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult {
    let time = task.read_optional(time)?;
    task.read_optional(zone)?;
    time.map(Timeval::to_duration).transpose()?;
    Err(Errno::EPERM.into())
}

fn sys_restart_syscall(task: &mut Task) -> SysResult {
    task.restart_call()
}

/// `struct timex`, which starts with its modes.
pub type Timex = [u64; 26];

pub fn check_only_reads(task: &mut Task, state: UserPtr<Timex>) -> SysResult<()> {
    let modes = task.read(UserPtr::<u32>::new(state.addr()))?;
    Ok([0, libc::ADJ_OFFSET_SS_READ].contains(&modes).then_some(()).ok_or(Errno::EPERM)?)
}

fn sys_adjtimex(task: &mut Task, state: UserPtr<Timex>) -> SysResult {
    sys_clock_adjtime(task, libc::CLOCK_REALTIME, state)
}

/// The clock is synchronised, and needs no correction.
fn sys_clock_adjtime(task: &mut Task, id: i32, state: UserPtr<Timex>) -> SysResult {
    const TOLERANCE: u64 = 500 << 16;
    const TICK_MICROS: u64 = 10_000;
    check_only_reads(task, state)?;
    if task.clock(id).map(|_| id)? != libc::CLOCK_REALTIME {
        return Err(Errno::EOPNOTSUPP.into());
    }
    let (now, mut answer) = (task.kernel.world.now(Clock::Realtime), Timex::default());
    answer[6..12].copy_from_slice(&[
        2,
        1,
        TOLERANCE,
        now.as_secs(),
        now.subsec_micros().into(),
        TICK_MICROS,
    ]);
    task.write(state, &answer).map(|()| 0)
}

/// A clock that can time a sleep or a timer. Some can only be read.
pub fn timing_clock(task: &Task, id: i32) -> Result<GuestClock, Errno> {
    match id {
        libc::CLOCK_MONOTONIC_RAW | libc::CLOCK_MONOTONIC_COARSE | libc::CLOCK_REALTIME_COARSE => {
            Err(Errno::EOPNOTSUPP)
        }
        _ => task.clock(id),
    }
}

fn sys_nanosleep(task: &mut Task, time: UserPtr<Timespec>, left: UserPtr<Timespec>) -> SysResult {
    sys_clock_nanosleep(task, libc::CLOCK_MONOTONIC, 0, time, left)
}

fn sys_clock_nanosleep(
    task: &mut Task,
    id: i32,
    flags: i32,
    time: UserPtr<Timespec>,
    left: UserPtr<Timespec>,
) -> SysResult {
    let clock = match timing_clock(task, id)? {
        _ if id == libc::CLOCK_THREAD_CPUTIME_ID => return Err(Errno::EOPNOTSUPP.into()),
        GuestClock::Thread(tid) if tid == task.tid => return Err(Errno::EINVAL.into()),
        clock => clock,
    };
    let time = task.read(time)?.to_duration()?;
    if flags & libc::TIMER_ABSTIME != 0 {
        return sleep_until(task, clock, time, None);
    }
    let clock = clock.for_durations();
    sleep_until(task, clock, task.kernel.read_clock(clock) + time, Some(left))
}

/// One that has been interrupted.
#[derive(Clone, Copy)]
pub struct Sleep {
    clock: GuestClock,
    end: Duration,
    left: Option<UserPtr<Timespec>>,
}

pub fn finish_sleep(task: &mut Task) -> SysResult {
    let Sleep { clock, end, left } = task.thread_mut().sleep.take().ok_or(Errno::EINTR)?;
    sleep_until(task, clock, end, left)
}

fn sleep_until(
    task: &mut Task,
    clock: GuestClock,
    end: Duration,
    left: Option<UserPtr<Timespec>>,
) -> SysResult {
    let mut deadline = task.kernel.deadline(clock, end);
    if !matches!(clock, GuestClock::World(_)) {
        deadline += CPU_CLOCK_POLL;
    }
    wait::block(Vec::new(), Some(deadline), move |task, wake| {
        let remaining = end.saturating_sub(task.kernel.read_clock(clock));
        if remaining.is_zero() {
            return Ok(0);
        }
        if wake != Wake::Interrupted {
            return sleep_until(task, clock, end, left);
        }
        task.thread_mut().sleep = Some(Sleep { clock, end, left });
        left.map_or(Ok(()), |left| task.write_optional(left, &remaining.into()))?;
        Err(Errno::EINTR.into())
    })
}

fn sys_times(task: &mut Task, out: UserPtr<[u64; 4]>) -> SysResult {
    let (own, children) = (task.process().cpu_time, task.process().family.reaped_usage.cpu_time);
    task.write_optional(out, &[clock_ticks(own), 0, clock_ticks(children), 0])?;
    Ok(clock_ticks(task.kernel.now()))
}

fn sys_getrusage(task: &mut Task, who: i32, out: UserPtr<Rusage>) -> SysResult {
    let own = task.kernel.usage(task.process());
    let usage = match who {
        libc::RUSAGE_SELF => own,
        libc::RUSAGE_THREAD => Usage { cpu_time: task.thread().cpu_time, ..own },
        libc::RUSAGE_CHILDREN => task.process().family.reaped_usage,
        _ => return Err(Errno::EINVAL.into()),
    };
    task.write(out, &usage.into())?;
    Ok(0)
}
