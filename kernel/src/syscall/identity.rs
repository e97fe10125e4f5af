//! Process ids, groups and sessions.

use hindsight_vmm::Pid;

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::world::Location;

syscalls! {
    getpid => sys_getpid;
    gettid => sys_gettid;
    getppid => sys_getppid;
    getpgrp => sys_getpgrp;
    getpgid => sys_getpgid;
    setpgid => sys_setpgid;
    getsid => sys_getsid;
    setsid => sys_setsid;
}

fn sys_getpid(task: &mut Task) -> SysResult {
    Ok(task.id_value(task.pid))
}

fn sys_gettid(task: &mut Task) -> SysResult {
    Ok(task.id_value(task.tid))
}

fn sys_getppid(task: &mut Task) -> SysResult {
    Ok(task.id_value(task.process().parent))
}

fn sys_getpgrp(task: &mut Task) -> SysResult {
    Ok(task.id_value(task.process().group))
}

fn sys_getpgid(task: &mut Task, pid: Pid) -> SysResult {
    let (group, _) = group_and_session(task, task.global(pid))?;
    Ok(task.id_value(group))
}

fn sys_getsid(task: &mut Task, pid: Pid) -> SysResult {
    let (_, session) = group_and_session(task, task.global(pid))?;
    Ok(task.id_value(session))
}

/// Of any process, guest or not.
pub fn group_and_session(task: &mut Task, pid: Pid) -> Result<(Pid, Pid), Errno> {
    let guest = task.named_process(pid).map(|process| (process.group, process.session));
    guest.or_else(|errno| of_stranger(task, pid).ok_or(errno))
}

fn of_stranger(task: &Task, pid: Pid) -> Option<(Pid, Pid)> {
    let (world, path, mut text) = (task.world(), format!("/proc/{pid}/stat"), [0; 256]);
    if task.is_in_pid_namespace() || world.is_recorders_own(pid) {
        return None;
    }
    let file = task.own(world.open(task.caller(), Location::new(path.as_bytes()), 0, 0).ok()?);
    let len = world.read(file.end(None), &mut text, 0).ok()?;
    // After the name come the state and the parent.
    let fields = str::from_utf8(text[..len].rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut ids = fields.split_whitespace().skip(2).map_while(|id| id.parse().ok().map(Pid));
    ids.next().zip(ids.next())
}

fn sys_setpgid(task: &mut Task, pid: Pid, group: Pid) -> SysResult {
    if group.0 < 0 {
        return Err(Errno::EINVAL.into());
    }
    let pid = if pid.0 == 0 { task.pid } else { task.global(pid) };
    let group = if group.0 == 0 { pid } else { task.global(group) };
    let Some(target) = task.kernel.processes.any(pid) else {
        let is_thread = task.kernel.processes.has_thread(pid);
        return Err(if is_thread { Errno::EINVAL } else { Errno::ESRCH }.into());
    };
    let session = task.process().session;
    if pid != task.pid && target.parent != task.pid {
        return Err(Errno::ESRCH.into());
    }
    if target.session != session {
        return Err(Errno::EPERM.into());
    }
    if pid != task.pid && target.family.has_execed {
        return Err(Errno::EACCES.into());
    }
    if session == pid || group != pid && task.kernel.session_of_group(group) != Some(session) {
        return Err(Errno::EPERM.into());
    }
    task.mirror_group(pid, group, false)?;
    task.named_process(pid)?.group = group;
    Ok(0)
}

fn sys_setsid(task: &mut Task) -> SysResult {
    let pid = task.pid;
    if task.kernel.processes.all().any(|(_, process)| process.group == pid) {
        return Err(Errno::EPERM.into());
    }
    task.mirror_group(pid, pid, true)?;
    let process = task.process_mut();
    (process.group, process.session, process.terminal) = (pid, pid, None);
    Ok(task.id_value(pid))
}
