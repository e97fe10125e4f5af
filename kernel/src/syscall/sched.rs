//! Scheduling. Priorities, policies and affinity are remembered, but decide nothing.

use std::ops::RangeInclusive;
use std::time::Duration;

use hindsight_vmm::{Pid, UserAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::{SysError, SysResult, tolerate};
use crate::process::thread::SchedAttr;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::world::Inherited;

syscalls! {
    sched_yield => sys_sched_yield;
    sched_getaffinity => sys_sched_getaffinity;
    sched_setaffinity => sys_sched_setaffinity, partial("guests only; decides nothing");
    sched_getscheduler => sys_sched_getscheduler;
    sched_setscheduler => sys_sched_setscheduler, partial("guests only; decides nothing");
    sched_getparam => sys_sched_getparam;
    sched_setparam => sys_sched_setparam, partial("guests only; decides nothing");
    sched_get_priority_min => sys_sched_get_priority_min;
    sched_get_priority_max => sys_sched_get_priority_max;
    sched_rr_get_interval => sys_sched_rr_get_interval;
    getpriority => sys_getpriority, partial("a group or a user means the caller");
    setpriority => sys_setpriority, partial("guests only; decides nothing");
    sched_getattr => sys_sched_getattr;
    sched_setattr => sys_sched_setattr, partial("guests only; decides nothing; no deadline policy or utilisation hints");
    getcpu => sys_getcpu, partial("always CPU 0");
}

const SCHED_EXT: i32 = 7;

/// A process that is no guest, or that has ended, reads as the recorder did when it started.
fn sched_attr(task: &mut Task, tid: Pid) -> Result<SchedAttr, Errno> {
    match hints_mut(task, tid) {
        Err(Errno::EPERM) => {
            let Inherited { nice, cpus, .. } = task.world().inherited();
            Ok(SchedAttr { nice: *nice, affinity: cpus.clone(), ..SchedAttr::default() })
        }
        result => result.cloned(),
    }
}

fn hints_mut<'t>(task: &'t mut Task, tid: Pid) -> Result<&'t mut SchedAttr, Errno> {
    if tid.0 < 0 {
        return Err(Errno::ESRCH);
    }
    let tid = task.global(tid);
    if task.named_thread(tid).is_ok() {
        return Ok(&mut task.named_thread(tid)?.sched_attr);
    }
    let exists = task.kernel.processes.any(tid).is_some()
        || super::kill::signal_outsider(task, tid, None) != Err(Errno::ESRCH);
    Err(if exists { Errno::EPERM } else { Errno::ESRCH })
}

/// The calls about policies refuse a negative id. To the others it is one that nobody has.
fn not_negative(tid: Pid) -> Result<Pid, Errno> {
    if tid.0 < 0 { Err(Errno::EINVAL) } else { Ok(tid) }
}

fn sys_sched_yield(task: &mut Task) -> SysResult {
    task.kernel.scheduler.request_yield(task.tid);
    Ok(0)
}

fn sys_sched_getaffinity(task: &mut Task, tid: Pid, size: u32, out: UserAddr) -> SysResult {
    // Linux's own mask may be far longer than the machine's CPUs need.
    let available = &task.world().inherited().cpus;
    let needed = available.iter().rposition(|&byte| byte != 0).map_or(1, |last| last + 1);
    if (size as usize) < needed || !size.is_multiple_of(8) {
        return Err(Errno::EINVAL.into());
    }
    let mut mask = sched_attr(task, tid)?.affinity;
    mask.truncate(size as usize);
    task.write_bytes(out, &mask)?;
    Ok(mask.len() as u64)
}

fn sys_sched_setaffinity(task: &mut Task, tid: Pid, size: u32, wanted: UserAddr) -> SysResult {
    let available = task.kernel.world.inherited().cpus.clone();
    let mut mask = task.read_bytes(wanted, available.len().min(size as usize))?;
    mask.resize(available.len(), 0);
    mask.iter_mut().zip(available).for_each(|(byte, available)| *byte &= available);
    let sched_attr = hints_mut(task, tid)?;
    if mask.iter().all(|&byte| byte == 0) {
        return Err(Errno::EINVAL.into());
    }
    sched_attr.affinity = mask;
    Ok(0)
}

/// The lowest and highest priority of a policy.
fn priorities(policy: i32) -> Result<(u8, u8), Errno> {
    match policy {
        libc::SCHED_FIFO | libc::SCHED_RR => Ok((1, 99)),
        libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE => Ok((0, 0)),
        libc::SCHED_DEADLINE | SCHED_EXT => Ok((0, 0)),
        _ => Err(Errno::EINVAL),
    }
}

fn sys_sched_get_priority_min(_: &mut Task, policy: i32) -> SysResult {
    Ok(priorities(policy)?.0.into())
}

fn sys_sched_get_priority_max(_: &mut Task, policy: i32) -> SysResult {
    Ok(priorities(policy)?.1.into())
}

fn sys_sched_getscheduler(task: &mut Task, tid: Pid) -> SysResult {
    Ok(sched_attr(task, not_negative(tid)?)?.policy.cast_unsigned().into())
}

fn sys_sched_setscheduler(
    task: &mut Task,
    tid: Pid,
    policy: i32,
    priority: UserPtr<i32>,
) -> SysResult {
    if policy < 0 {
        return Err(Errno::EINVAL.into());
    }
    let priority = read_priority(task, tid, priority)?;
    sched_attr(task, tid)?;
    set_policy(task, tid, policy, priority)
}

fn read_priority(task: &mut Task, tid: Pid, priority: UserPtr<i32>) -> SysResult<i32> {
    not_negative(tid)?;
    Ok(task.read_optional(priority)?.ok_or(Errno::EINVAL)?)
}

fn set_policy(task: &mut Task, tid: Pid, policy: i32, priority: i32) -> SysResult {
    let (lowest, highest) = match policy & !libc::SCHED_RESET_ON_FORK {
        libc::SCHED_DEADLINE | SCHED_EXT => return Err(Errno::EINVAL.into()),
        policy => priorities(policy)?,
    };
    let wanted = u8::try_from(priority).ok().filter(|it| (lowest..=highest).contains(it));
    let wanted = wanted.ok_or(Errno::EINVAL)?;
    let process = task.process();
    if u64::from(wanted) > process.limit(libc::RLIMIT_RTPRIO)
        && !process.is_capable(Capability::SysNice)
    {
        return Err(Errno::EPERM.into());
    }
    let sched_attr = hints_mut(task, tid)?;
    (sched_attr.policy, sched_attr.priority) = (policy, priority);
    Ok(0)
}

fn sys_sched_getparam(task: &mut Task, tid: Pid, out: UserPtr<i32>) -> SysResult {
    if out.is_null() {
        return Err(Errno::EINVAL.into());
    }
    let priority = sched_attr(task, not_negative(tid)?)?.priority;
    task.write(out, &priority)?;
    Ok(0)
}

fn sys_sched_setparam(task: &mut Task, tid: Pid, priority: UserPtr<i32>) -> SysResult {
    let priority = read_priority(task, tid, priority)?;
    let policy = sched_attr(task, tid)?.policy;
    set_policy(task, tid, policy, priority)
}

/// `struct sched_attr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Attributes {
    size: u32,
    policy: i32,
    flags: u64,
    nice: i32,
    priority: i32,
    deadline_times: [u64; 3],
    utilisation: [u32; 2],
}

/// The sizes that a program may give for it: from that of its first version to a page.
const ATTRIBUTES_SIZES: RangeInclusive<u32> = 48..=4096;
const ATTRIBUTES_SIZE: u32 = 56;

fn sys_sched_getattr(
    task: &mut Task,
    tid: Pid,
    out: UserPtr<Attributes>,
    size: u32,
    flags: u32,
) -> SysResult {
    if out.is_null() || !ATTRIBUTES_SIZES.contains(&size) || flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let SchedAttr { nice, policy, priority, .. } = sched_attr(task, not_negative(tid)?)?;
    let flags = u64::from(policy & libc::SCHED_RESET_ON_FORK != 0);
    let (size, policy) = (size.min(ATTRIBUTES_SIZE), policy & !libc::SCHED_RESET_ON_FORK);
    let attributes = Attributes { size, policy, flags, nice, priority, ..Attributes::default() };
    task.write_bytes(out.addr(), &attributes.as_bytes()[..size as usize])?;
    Ok(0)
}

/// A longer structure is from a later Linux, and is taken if what it adds is zero: sched_setattr(2).
fn read_attributes(task: &mut Task, from: UserAddr) -> SysResult<Attributes> {
    let size_field = UserPtr::<u32>::new(from);
    let size = Some(task.read(size_field)?).filter(|&size| size != 0);
    let size = size.unwrap_or(*ATTRIBUTES_SIZES.start());
    if ATTRIBUTES_SIZES.contains(&size) {
        let mut bytes = task.read_bytes(from, size as usize)?;
        bytes.resize(size.max(ATTRIBUTES_SIZE) as usize, 0);
        if let Ok((attributes, added)) = Attributes::read_from_prefix(&bytes)
            && added.iter().all(|&byte| byte == 0)
        {
            return Ok(attributes);
        }
    }
    tolerate(task.write(size_field, &ATTRIBUTES_SIZE))?;
    Err(Errno::E2BIG.into())
}

fn sys_sched_setattr(task: &mut Task, tid: Pid, new: UserPtr<Attributes>, flags: u32) -> SysResult {
    if new.is_null() || tid.0 < 0 || flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let Attributes { policy, flags, nice, priority, .. } = read_attributes(task, new.addr())?;
    sched_attr(task, tid)?;
    if flags > 1 {
        return Err(Errno::EINVAL.into());
    }
    if [libc::SCHED_OTHER, libc::SCHED_BATCH].contains(&policy) && priority == 0 {
        sys_setpriority(task, libc::PRIO_PROCESS, tid, nice).map_err(|error| match error {
            SysError::Guest(Errno::EACCES) => Errno::EPERM.into(),
            error => error,
        })?;
    }
    set_policy(task, tid, policy | (libc::SCHED_RESET_ON_FORK * i32::from(flags == 1)), priority)
}

fn sys_sched_rr_get_interval(task: &mut Task, tid: Pid, out: UserPtr<Timespec>) -> SysResult {
    sched_attr(task, not_negative(tid)?)?;
    task.write(out, &Duration::from_millis(1).into())?;
    Ok(0)
}

fn subject(task: &Task, which: u32, who: Pid) -> Result<Pid, Errno> {
    match which {
        libc::PRIO_PROCESS => Ok(who),
        libc::PRIO_PGRP
            if who.0 != 0 && task.kernel.session_of_group(task.global(who)).is_none() =>
        {
            Err(Errno::ESRCH)
        }
        libc::PRIO_PGRP | libc::PRIO_USER => Ok(Pid(0)),
        _ => Err(Errno::EINVAL),
    }
}

/// A nice value as `getpriority` and `RLIMIT_NICE` give it: from 1 to 40, and higher is sooner.
fn rank(nice: i32) -> u64 {
    (20 - nice).unsigned_abs().into()
}

fn sys_getpriority(task: &mut Task, which: u32, who: Pid) -> SysResult {
    Ok(rank(sched_attr(task, subject(task, which, who)?)?.nice))
}

fn sys_setpriority(task: &mut Task, which: u32, who: Pid, wanted: i32) -> SysResult {
    let (process, wanted) = (task.process(), wanted.clamp(-20, 19));
    let may_raise =
        process.is_capable(Capability::SysNice) || rank(wanted) <= process.limit(libc::RLIMIT_NICE);
    let nice = &mut hints_mut(task, subject(task, which, who)?)?.nice;
    if wanted < *nice && !may_raise {
        return Err(Errno::EACCES.into());
    }
    *nice = wanted;
    Ok(0)
}

fn sys_getcpu(task: &mut Task, cpu: UserPtr<u32>, node: UserPtr<u32>) -> SysResult {
    task.write_optional(cpu, &0)?;
    task.write_optional(node, &0)?;
    Ok(0)
}
