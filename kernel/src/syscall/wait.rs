//! `wait4` and `waitid`.

use hindsight_vmm::{Pid, UserAddr};
use libc::{__WALL, __WCLONE, __WNOTHREAD, WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WSTOPPED};

use super::identity::id_value;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::process::{Change, Process, Rusage, Usage};
use crate::scheduler::Wake;
use crate::signal::Signal;
use crate::task::Task;
use crate::user::UserPtr;
use crate::wait;

syscalls! {
    wait4 => sys_wait4, class(Waits), partial("usage is only user time and an estimate of memory");
    waitid => sys_waitid, partial("usage is only user time and an estimate of memory");
}

const COMMON_OPTIONS: i32 = WNOHANG | WSTOPPED | WCONTINUED | __WALL | __WCLONE | __WNOTHREAD;

#[derive(Clone, Copy)]
enum Choice {
    Any,
    Process(Pid),
    Group(Pid),
}

struct Report {
    pid: Pid,
    uid: u32,
    change: Change,
    usage: Usage,
}

fn sys_wait4(
    task: &mut Task,
    pid: Pid,
    status: UserPtr<i32>,
    options: i32,
    usage: UserPtr<Rusage>,
) -> SysResult {
    if options & !COMMON_OPTIONS != 0 {
        return Err(Errno::EINVAL.into());
    }
    let choice = match pid.0 {
        1.. => Choice::Process(pid),
        0 => Choice::Group(task.process().group),
        -1 => Choice::Any,
        negated => Choice::Group(Pid(negated.checked_neg().ok_or(Errno::ESRCH)?)),
    };
    wait_for(task, choice, options | WEXITED, move |task, report| {
        let Some(report) = report else { return Ok(0) };
        task.write_optional(status, &report.change.wait_status())?;
        task.write_optional(usage, &report.usage.into())?;
        Ok(id_value(report.pid))
    })
}

fn sys_waitid(
    task: &mut Task,
    kind: u32,
    id: Pid,
    info: UserAddr,
    options: i32,
    usage: UserPtr<Rusage>,
) -> SysResult {
    if options & !(COMMON_OPTIONS | WEXITED | WNOWAIT) != 0
        || options & (WEXITED | WSTOPPED | WCONTINUED) == 0
    {
        return Err(Errno::EINVAL.into());
    }
    let choice = match (kind, id.0) {
        (libc::P_ALL, _) => Choice::Any,
        (libc::P_PID, 1..) => Choice::Process(id),
        (libc::P_PGID, 0) => Choice::Group(task.process().group),
        (libc::P_PGID, 1..) => Choice::Group(id),
        (libc::P_PIDFD, fd @ 0..) => Choice::Process(task.process_of_descriptor(fd)?),
        _ => return Err(Errno::EINVAL.into()),
    };
    let impatient =
        kind == libc::P_PIDFD && options & WNOHANG == 0 && task.file(id.0)?.is_nonblocking();
    let options = if impatient { options | WNOHANG } else { options };
    wait_for(task, choice, options, move |task, report| {
        // The start of a `siginfo_t`. Linux leaves the rest alone.
        let mut fields = [0; 7];
        match report {
            Some(Report { pid, uid, change, usage: used }) => {
                task.write_optional(usage, &used.into())?;
                let (code, status) = change.code_and_status();
                fields = [libc::SIGCHLD, 0, code, 0, pid.0, uid.cast_signed(), status.into()];
            }
            None if impatient => return Err(Errno::EAGAIN.into()),
            None => {}
        }
        task.write_optional(UserPtr::new(info), &fields)?;
        Ok(0)
    })
}

fn wait_for(
    task: &mut Task,
    choice: Choice,
    options: i32,
    finish: impl FnOnce(&mut Task, Option<Report>) -> SysResult + 'static,
) -> SysResult {
    let report = take_report(task, choice, options)?;
    if report.is_some() || options & WNOHANG != 0 {
        return finish(task, report);
    }
    task.thread_mut().awaits_children = true;
    wait::block(Vec::new(), None, move |task, wake| {
        task.thread_mut().awaits_children = false;
        match wake {
            Wake::Interrupted => Err(SysError::Guest(Errno::ERESTARTSYS)),
            _ => wait_for(task, choice, options, finish),
        }
    })
}

/// The first change that the options ask for, or `ECHILD` if none can ever come.
fn take_report(task: &mut Task, choice: Choice, options: i32) -> Result<Option<Report>, Errno> {
    let has = |option| options & option != 0;
    if let Choice::Process(tid) = choice
        && let Some(pid) = task.kernel.take_trace_stop(task.pid, tid, has(WNOWAIT))
    {
        let uid = task.named_process(pid)?.credentials.uid.real;
        let change = Change::Stopped(Signal::SIGSTOP);
        return Ok(Some(Report { pid: tid, uid, change, usage: Usage::default() }));
    }
    let is_chosen = |&(pid, child): &(Pid, &Process)| {
        let is_clone = child.family.exit_signal != Some(Signal::SIGCHLD);
        let named = match choice {
            Choice::Any => true,
            Choice::Process(wanted) => pid == wanted,
            Choice::Group(group) => child.group == group,
        };
        named
            && (has(__WALL) || is_clone == has(__WCLONE))
            && (!has(__WNOTHREAD) || child.family.parent_thread == task.tid)
            && (has(WEXITED) || task.kernel.processes.zombie(pid).is_none())
    };
    let children = task.process().family.children.iter();
    let children = children.filter_map(|&pid| Some((pid, task.kernel.processes.any(pid)?)));
    let mut chosen = children.filter(is_chosen).peekable();
    chosen.peek().ok_or(Errno::ECHILD)?;
    let report = chosen.find_map(|(pid, child)| {
        let change = child.family.unreported.filter(|change| match change {
            Change::Ended(_) => true,
            Change::Stopped(_) => has(WSTOPPED),
            Change::Continued => has(WCONTINUED),
        })?;
        let usage = task.kernel.usage(child).plus(child.family.reaped_usage);
        Some(Report { pid, uid: child.credentials.uid.real, change, usage })
    });
    if let Some(Report { pid, usage, .. }) = report.as_ref().filter(|_| !has(WNOWAIT)) {
        if let Some(child) = task.kernel.processes.get_mut(*pid) {
            child.family.unreported = None;
        } else {
            task.kernel.processes.reap(*pid);
            let reaped = &mut task.process_mut().family.reaped_usage;
            *reaped = reaped.plus(*usage);
        }
    }
    Ok(report)
}
