//! Ending threads and processes, and a thread's own registrations.

use hindsight_vmm::{ExitStatus, Pid, USER_RANGE, UserAddr};

use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::exit::Scope;
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    exit => sys_exit;
    exit_group => sys_exit_group, class(EndsProcess);
    set_tid_address => sys_set_tid_address;
    set_robust_list => sys_set_robust_list, host(Host::always(identity::set_robust_list));
    get_robust_list => sys_get_robust_list;
    arch_prctl => sys_arch_prctl, partial("segment bases only");
    modify_ldt => sys_modify_ldt, partial("the table stays empty");
    rseq => sys_rseq, partial("fails with ENOSYS, and the C library falls back");
}

const ROBUST_HEAD_SIZE: u64 = 24;

fn sys_exit(task: &mut Task, status: u8) -> SysResult {
    task.exit(Scope::Thread, ExitStatus::Exited(status))?;
    Err(SysError::Diverted)
}

fn sys_exit_group(task: &mut Task, status: u8) -> SysResult {
    task.exit(Scope::Process, ExitStatus::Exited(status))?;
    Err(SysError::Diverted)
}

fn sys_set_tid_address(task: &mut Task, word: UserAddr) -> SysResult {
    task.thread_mut().clear_tid = word;
    Ok(task.id_value(task.tid))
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
    let list = task.named_thread(task.global(tid))?.robust_list;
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

fn sys_modify_ldt(task: &mut Task, function: i32, out: UserAddr, len: usize) -> SysResult {
    const DEFAULT_TABLE: [u8; 128] = [0; 128];
    let table = &DEFAULT_TABLE[..len.min(DEFAULT_TABLE.len())];
    match function {
        0 => Ok(0),
        2 => task.write_bytes(out, table).map(|()| table.len() as u64),
        // A `struct user_desc` with no base and no limit clears its entry.
        1 | 0x11
            if len == 16
                && matches!(task.read::<[u32; 4]>(UserPtr::new(out))?, [..8192, 0, 0, _]) =>
        {
            Ok(0)
        }
        _ => Err(Errno::ENOSYS.into()),
    }
}

fn sys_rseq(_: &mut Task, _area: UserAddr, _len: u32, _flags: i32, _signature: u32) -> SysResult {
    Err(Errno::ENOSYS.into())
}
