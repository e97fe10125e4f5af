//! The calls that send signals.

use hindsight_vmm::Pid;

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    kill => sys_kill, class(SignalsPid { signal: 1 }), partial("a signal to a group, or to all, reaches only guests");
    tkill => sys_tkill;
    tgkill => sys_tgkill, class(SignalsPid { signal: 2 });
    rt_sigqueueinfo => sys_rt_sigqueueinfo, class(SignalsPid { signal: 1 }), partial("guests only");
    rt_tgsigqueueinfo => sys_rt_tgsigqueueinfo;
}

/// The most signals that one queue holds, however high `RLIMIT_SIGPENDING` is.
const LONGEST_QUEUE: u64 = 1 << 20;

fn sys_kill(task: &mut Task, pid: Pid, number: i32) -> SysResult {
    let signal = Signal::optional(number)?;
    let info = signal.map(|signal| task.signal_from_self(signal, libc::SI_USER));
    let group = match pid.0 {
        1.. => return kill_one(task, task.global(pid), signal, info),
        0 => Some(task.process().group),
        -1 => None,
        negated => Some(task.global(Pid(negated.wrapping_neg()))),
    };
    let chosen = task.kernel.processes.all().filter_map(|(pid, process)| {
        group
            .map_or(pid != task.pid && task.local(pid).0 > 1, |group| process.group == group)
            .then_some(pid)
    });
    let mut result = Err(Errno::ESRCH);
    for pid in chosen.collect::<Vec<_>>() {
        result = result.or(send(task, Target::Process(pid), info));
    }
    // Linux does not count it a failure that some of all processes are out of reach.
    Ok(if group.is_none() && result == Err(Errno::EPERM) { 0 } else { result? })
}

fn kill_one(task: &mut Task, pid: Pid, signal: Option<Signal>, info: Option<SigInfo>) -> SysResult {
    let pid = task.kernel.processes.process_of(pid).unwrap_or(pid);
    if task.kernel.processes.any(pid).is_some() {
        return Ok(send(task, Target::Process(pid), info)?);
    }
    Ok(signal_outsider(task, pid, signal)?)
}

/// In a simulation the only ones are `init` and the first process's parent, which ignore all signals.
pub fn signal_outsider(task: &Task, pid: Pid, signal: Option<Signal>) -> Result<u64, Errno> {
    if !task.is_real() {
        return [Pid(1), task.world().inherited().parent]
            .contains(&pid)
            .then_some(0)
            .ok_or(Errno::ESRCH);
    }
    if pid.0 <= 0 || task.is_in_pid_namespace() || task.world().is_recorders_own(pid) {
        return Err(Errno::ESRCH);
    }
    let arguments = [pid.0.cast_unsigned().into(), signal.map_or(0, Signal::number).into()];
    Ok(task.host()?.syscall(libc::SYS_kill, &arguments)??)
}

fn sys_tkill(task: &mut Task, tid: Pid, number: i32) -> SysResult {
    let target = thread_target(task, None, tid)?;
    let info =
        Signal::optional(number)?.map(|signal| task.signal_from_self(signal, libc::SI_TKILL));
    Ok(send(task, target, info)?)
}

fn sys_tgkill(task: &mut Task, pid: Pid, tid: Pid, number: i32) -> SysResult {
    thread_target(task, Some(pid), tid)?;
    sys_tkill(task, tid, number)
}

fn sys_rt_sigqueueinfo(
    task: &mut Task,
    pid: Pid,
    number: i32,
    info: UserPtr<SigInfo>,
) -> SysResult {
    let pid = task.global(pid);
    let info = read_info(task, pid, number, info)?;
    let target = Target::Process(task.kernel.processes.process_of(pid).unwrap_or(pid));
    Ok(send(task, target, info)?)
}

fn sys_rt_tgsigqueueinfo(
    task: &mut Task,
    pid: Pid,
    tid: Pid,
    number: i32,
    info: UserPtr<SigInfo>,
) -> SysResult {
    let info = read_info(task, task.global(tid), number, info)?;
    let target = thread_target(task, Some(pid), tid)?;
    Ok(send(task, target, info)?)
}

pub fn read_info(
    task: &mut Task,
    to: Pid,
    number: i32,
    info: UserPtr<SigInfo>,
) -> SysResult<Option<SigInfo>> {
    let info = task.read(info)?;
    // Only to itself may a thread pose as the kernel, or as `kill`.
    if (info.code >= 0 || info.code == libc::SI_TKILL) && to != task.tid {
        return Err(Errno::EPERM.into());
    }
    Ok(Signal::optional(number)?.map(|signal| info.for_signal(signal)))
}

fn thread_target(task: &Task, pid: Option<Pid>, tid: Pid) -> Result<Target, Errno> {
    if tid.0 <= 0 || pid.is_some_and(|pid| pid.0 <= 0) {
        return Err(Errno::EINVAL);
    }
    let (pid, tid) = (pid.map(|it| task.global(it)), task.global(tid));
    let owner = task.kernel.processes.process_of(tid).unwrap_or(tid);
    if pid.is_none_or(|pid| pid == owner) { Ok(Target::Thread(tid)) } else { Err(Errno::ESRCH) }
}

/// Checks that the task may signal the target, and does so if there is a signal.
pub fn send(task: &mut Task, target: Target, info: Option<SigInfo>) -> Result<u64, Errno> {
    let signal = info.map(|info| info.signal()).transpose()?;
    let pid = task.kernel.processes.process_of(target.id()).unwrap_or(target.id());
    let (sender, receiver) = (task.process(), task.kernel.processes.any(pid).ok_or(Errno::ESRCH)?);
    let (from, to) = (sender.credentials.uid, receiver.credentials.uid);
    let is_entitled = || match task.is_judged_by_host(pid) {
        true => task.may_signal_on_host(pid),
        false => {
            [from.real, from.effective].iter().any(|id| [to.real, to.saved].contains(id))
                || sender.is_capable(Capability::Kill)
        }
    };
    let permitted = pid == task.pid
        || is_entitled()
        || signal == Some(Signal::SIGCONT) && sender.session == receiver.session;
    if !permitted {
        return Err(Errno::EPERM);
    }
    let Some((signal, info)) = signal.zip(info) else { return Ok(0) };
    // Only from outside its namespace can an init be killed.
    if signal == Signal::SIGKILL && task.kernel.namespaces.pids.init(sender.pids) == Some(pid) {
        return Ok(0);
    }
    let handled = receiver.signals.action(signal).is_handler();
    let limit = receiver.limit(libc::RLIMIT_SIGPENDING).min(LONGEST_QUEUE);
    if let Some(pending) = task.kernel.pending_mut(target)
        && signal.is_realtime()
        && pending.count() as u64 >= limit
    {
        // `kill` cannot fail for want of room, but its signal need not queue.
        match info.code {
            libc::SI_USER if pending.set().contains(signal) => return Ok(0),
            libc::SI_USER => {}
            _ => return Err(Errno::EAGAIN),
        }
    }
    task.kernel.send_signal(target, info);
    // A signal that kills or stops does so before its sender runs on, whichever thread takes it.
    if !handled {
        task.kernel.scheduler.request_yield(task.tid);
    }
    Ok(0)
}
