//! Ending threads and processes, and a thread's own registrations.

use hindsight_vmm::{ExitStatus, Pid, USER_RANGE, UserAddr};

use super::identity::id_value;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    exit => sys_exit;
    exit_group => sys_exit_group, class(EndsProcess);
    set_tid_address => sys_set_tid_address;
    set_robust_list => sys_set_robust_list, host(Host::always(identity::set_robust_list));
    get_robust_list => sys_get_robust_list;
    arch_prctl => sys_arch_prctl, partial("segment bases only");
    rseq => sys_rseq, partial("fails with ENOSYS, and the C library falls back");
}

const ROBUST_HEAD_SIZE: u64 = 24;

fn sys_exit(task: &mut Task, status: u8) -> SysResult {
    if task.process().threads.len() == 1 {
        return sys_exit_group(task, status);
    }
    let (pid, tid) = (task.pid, task.tid);
    let departure = task.is_real().then(|| task.kernel.machine.departure(task.id)).transpose()?;
    task.kernel.end_thread(tid)?;
    departure.map_or(Ok(()), |departure| task.kernel.machine.dismiss(departure))?;
    let heir = task.kernel.processes.tids(pid).first().copied().unwrap_or(pid);
    let children = task.kernel.processes.move_children(pid, |maker| maker == tid, heir);
    task.kernel.send_parent_death_signals(pid, &children);
    Err(SysError::Diverted)
}

fn sys_exit_group(task: &mut Task, status: u8) -> SysResult {
    task.kernel.end_process(task.pid, ExitStatus::Exited(status))?;
    Err(SysError::Diverted)
}

fn sys_set_tid_address(task: &mut Task, word: UserAddr) -> SysResult {
    task.thread_mut().clear_tid = word;
    Ok(id_value(task.tid))
}

fn sys_set_robust_list(task: &mut Task, head: UserAddr, size: u64) -> SysResult {
    if size != ROBUST_HEAD_SIZE {
        return Err(Errno::EINVAL.into());
    }
    task.thread_mut().robust_list = head;
    Ok(0)
}

fn sys_get_robust_list(
    task: &mut Task,
    tid: Pid,
    head: UserPtr<u64>,
    size: UserPtr<u64>,
) -> SysResult {
    let list = task.named_thread(tid)?.robust_list;
    task.write(size, &ROBUST_HEAD_SIZE)?;
    task.write(head, &list.0)?;
    Ok(0)
}

pub fn segment_base(value: u64) -> Result<u64, Errno> {
    if value < USER_RANGE.end.0 { Ok(value) } else { Err(Errno::EPERM) }
}

fn sys_arch_prctl(task: &mut Task, code: i32, value: u64) -> SysResult {
    const ARCH_SET_GS: i32 = 0x1001;
    const ARCH_SET_FS: i32 = 0x1002;
    const ARCH_GET_FS: i32 = 0x1003;
    const ARCH_GET_GS: i32 = 0x1004;
    const ARCH_GET_CPUID: i32 = 0x1011;
    let mut registers = task.registers()?;
    let out = UserPtr::new(UserAddr(value));
    match code {
        ARCH_SET_GS => registers.gs_base = segment_base(value)?,
        ARCH_SET_FS => registers.fs_base = segment_base(value)?,
        ARCH_GET_FS => task.write(out, &registers.fs_base)?,
        ARCH_GET_GS => task.write(out, &registers.gs_base)?,
        ARCH_GET_CPUID => return Ok(1),
        _ => return Err(Errno::EINVAL.into()),
    }
    task.kernel.machine.set_registers(task.id, &registers)?;
    Ok(0)
}

fn sys_rseq(_: &mut Task, _area: UserAddr, _len: u32, _flags: i32, _signature: u32) -> SysResult {
    Err(Errno::ENOSYS.into())
}
