//! `wait4` and `waitid`.

use hindsight_vmm::{Pid, UserAddr};
use libc::{__WALL, __WCLONE, __WNOTHREAD, WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WSTOPPED};

use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::process::{Change, Process, Rusage, Usage};
use crate::scheduler::Wake;
use crate::signal::Signal;
use crate::task::Task;
use crate::trace::Tracer;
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

impl Choice {
    fn includes(self, id: Pid, group: Pid) -> bool {
        match self {
            Self::Any => true,
            Self::Process(wanted) => id == wanted,
            Self::Group(wanted) => group == wanted,
        }
    }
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
        1.. => Choice::Process(task.global(pid)),
        0 => Choice::Group(task.process().group),
        -1 => Choice::Any,
        negated => Choice::Group(task.global(Pid(negated.checked_neg().ok_or(Errno::ESRCH)?))),
    };
    wait_for(task, choice, options | WEXITED, move |task, report| {
        let Some(report) = report else { return Ok(0) };
        task.write_optional(status, &report.change.wait_status())?;
        task.write_optional(usage, &report.usage.into())?;
        Ok(task.id_value(report.pid))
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
        (libc::P_PID, 1..) => Choice::Process(task.global(id)),
        (libc::P_PGID, 0) => Choice::Group(task.process().group),
        (libc::P_PGID, 1..) => Choice::Group(task.global(id)),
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
                fields = [libc::SIGCHLD, 0, code, 0, task.local(pid).0, uid.cast_signed(), status];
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

/// The first end or stop of a tracee that has not been waited for, and whether any is chosen.
fn take_tracees_report(task: &mut Task, choice: Choice, options: i32) -> (Option<Report>, bool) {
    let is_own = |tracer: Tracer| options & __WNOTHREAD == 0 || tracer.tid == task.tid;
    let exits =
        task.kernel.exits_for(task.pid).filter(|it| options & WEXITED != 0 && is_own(it.tracer));
    let exits = exits.map(|it| (it.tid, it.group, it.uid, Some(Change::Ended(it.status))));
    let stops = task.kernel.tracees_of(task.pid).filter(|it| is_own(it.1.tracer)).filter_map(
        |(thread, _)| {
            let (process, stop) = (
                task.kernel.processes.get(thread.pid)?,
                thread.trace.stop.filter(|it| !it.is_reported),
            );
            Some((
                thread.tid,
                process.group,
                process.credentials.uid.real,
                stop.map(|it| Change::Trapped(it.code)),
            ))
        },
    );
    let mut chosen = exits.chain(stops).filter(|it| choice.includes(it.0, it.1)).peekable();
    let has_tracees = chosen.peek().is_some();
    let report = chosen.find_map(|(pid, _, uid, change)| {
        Some(Report { pid, uid, change: change?, usage: Usage::default() })
    });
    drop(chosen);
    match report.as_ref().filter(|_| options & WNOWAIT == 0) {
        Some(&Report { pid, change: Change::Ended(_), .. }) => task.kernel.forget_exit(pid),
        Some(&Report { pid, .. }) => {
            let stop = task.kernel.processes.thread_mut(pid).and_then(|it| it.trace.stop.as_mut());
            stop.into_iter().for_each(|it| it.is_reported = true);
            task.thread_mut().trace.habits.latest = Some(pid);
        }
        None => {}
    }
    (report, has_tracees)
}

/// The first change that the options ask for, or `ECHILD` if none can ever come.
fn take_report(task: &mut Task, choice: Choice, options: i32) -> Result<Option<Report>, Errno> {
    let has = |option| options & option != 0;
    let (report, has_tracees) = take_tracees_report(task, choice, options);
    if report.is_some() {
        return Ok(report);
    }
    let is_traced = |pid| task.kernel.tracees_of(task.pid).any(|it| it.0.tid == pid);
    let is_chosen = |&(pid, child): &(Pid, &Process)| {
        let is_clone = child.family.exit_signal != Some(Signal::SIGCHLD);
        choice.includes(pid, child.group)
            && (has(__WALL)
                || is_clone == has(__WCLONE)
                || child.family.tracer.is_some_and(|it| it.pid == task.pid))
            && (!has(__WNOTHREAD) || child.family.parent_thread == task.tid)
            && (has(WEXITED) || task.kernel.processes.zombie(pid).is_none())
    };
    let children = task.process().family.children.iter();
    let children = children.filter_map(|&pid| Some((pid, task.kernel.processes.any(pid)?)));
    let mut chosen = children.filter(is_chosen).peekable();
    (has_tracees || chosen.peek().is_some()).then_some(()).ok_or(Errno::ECHILD)?;
    let report = chosen.find_map(|(pid, child)| {
        let change = child.family.unreported.filter(|change| match change {
            Change::Ended(_) => true,
            Change::Stopped(_) | Change::Trapped(_) => has(WSTOPPED) && !is_traced(pid),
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
