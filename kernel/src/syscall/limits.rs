//! Resource limits, and I/O priorities.

use hindsight_vmm::Pid;

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::Limit;

syscalls! {
    getrlimit => sys_getrlimit;
    setrlimit => sys_setrlimit, partial("only guests count against RLIMIT_NPROC");
    prlimit64 => sys_prlimit64, partial("only guests count against RLIMIT_NPROC");
    ioprio_get => sys_ioprio_get, partial("a group or a user means the caller");
    ioprio_set => sys_ioprio_set, partial("decides nothing");
}

/// The default of `fs.nr_open`.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// A soft limit, and then a hard one.
type Rlimit = UserPtr<[u64; 2]>;

fn sys_getrlimit(task: &mut Task, resource: u32, out: Rlimit) -> SysResult {
    let previous = exchange(task, Pid(0), resource, None)?;
    task.write(out, &previous)?;
    Ok(0)
}

fn sys_setrlimit(task: &mut Task, resource: u32, new: Rlimit) -> SysResult {
    let new = task.read(new)?;
    exchange(task, Pid(0), resource, Some(new))?;
    Ok(0)
}

fn sys_prlimit64(task: &mut Task, pid: Pid, resource: u32, new: Rlimit, old: Rlimit) -> SysResult {
    let new = task.read_optional(new)?;
    let previous = exchange(task, task.global(pid), resource, new)?;
    task.write_optional(old, &previous)?;
    Ok(0)
}

fn exchange(
    task: &mut Task,
    pid: Pid,
    resource: u32,
    new: Option<[u64; 2]>,
) -> SysResult<[u64; 2]> {
    let privileged = task.process().is_capable(Capability::SysResource);
    let own = task.process().credentials.clone();
    let is_own = pid.0 == 0 || task.kernel.processes.process_of(pid) == Ok(task.pid);
    if !is_own && !own.owns(&task.named_process(pid)?.credentials) && !privileged {
        return Err(Errno::EPERM.into());
    }
    let limit = task.named_process(pid)?.limits.get_mut(resource as usize).ok_or(Errno::EINVAL)?;
    let previous = [limit.soft, limit.hard];
    if let Some([soft, hard]) = new {
        if soft > hard {
            return Err(Errno::EINVAL.into());
        }
        let possible = resource != libc::RLIMIT_NOFILE || hard <= MOST_DESCRIPTORS;
        if hard > limit.hard && !(privileged && possible) {
            return Err(Errno::EPERM.into());
        }
        *limit = Limit { soft, hard };
        let pid = task.kernel.processes.process_of(pid).unwrap_or(pid);
        let tid = if is_own {
            Some(task.tid)
        } else {
            task.kernel.processes.first_thread(pid).map(|it| it.tid)
        };
        if let Some(mut owner) = tid.and_then(|tid| task.kernel.task(tid)) {
            owner.mirror_limit(resource)?;
            if resource == libc::RLIMIT_STACK {
                owner.grow_stack()?;
            }
        }
    }
    Ok(previous)
}

fn io_priority_of<'t>(task: &'t mut Task, which: i32, who: Pid) -> Result<&'t mut u16, Errno> {
    const PROCESS: i32 = 1;
    const GROUP: i32 = 2;
    const USER: i32 = 3;
    let tid = match which {
        PROCESS => task.global(who),
        GROUP | USER => task.tid,
        _ => return Err(Errno::EINVAL),
    };
    Ok(&mut task.named_thread(tid)?.sched_attr.io_priority)
}

fn sys_ioprio_get(task: &mut Task, which: i32, who: Pid) -> SysResult {
    Ok((*io_priority_of(task, which, who)?).into())
}

fn sys_ioprio_set(task: &mut Task, which: i32, who: Pid, priority: i32) -> SysResult {
    const CLASS_SHIFT: u32 = 13;
    const REALTIME: u16 = 1;
    const IDLE: u16 = 3;
    let priority = u16::try_from(priority).ok().filter(|it| it >> CLASS_SHIFT <= IDLE);
    let priority = priority.ok_or(Errno::EINVAL)?;
    if priority >> CLASS_SHIFT == REALTIME && !task.process().is_capable(Capability::SysNice) {
        return Err(Errno::EPERM.into());
    }
    *io_priority_of(task, which, who)? = priority;
    Ok(0)
}
