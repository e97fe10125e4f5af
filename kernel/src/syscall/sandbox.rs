//! `seccomp`, and Landlock, whose rules the host enforces.

use hindsight_vmm::UserAddr;

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::seccomp::{Instruction, Program};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    seccomp => sys_seccomp, partial("no user notification");
    landlock_create_ruleset => sys_landlock, host(Host::always(landlock::create_ruleset)), partial("not in a simulation");
    landlock_add_rule => sys_landlock, host(Host::always(landlock::add_rule)), partial("not in a simulation");
    landlock_restrict_self => sys_landlock, host(Host::always(landlock::restrict_self)), partial("not in a simulation");
}

/// `BPF_MAXINSNS`.
const LONGEST_FILTER: usize = 4096;

fn sys_landlock(_: &mut Task, _: u64, _: u64, _: u64, _: u64) -> SysResult {
    Err(Errno::EOPNOTSUPP.into())
}

pub fn sys_seccomp(task: &mut Task, operation: u32, flags: u32, argument: UserAddr) -> SysResult {
    use libc::*;
    match (operation, flags) {
        (SECCOMP_SET_MODE_STRICT, 0) if argument.0 == 0 => {
            task.thread_mut().sandbox.seccomp.make_strict()?
        }
        (SECCOMP_SET_MODE_FILTER, _) => return add_filter(task, flags.into(), argument),
        (SECCOMP_GET_ACTION_AVAIL, 0) => {
            let known = [
                SECCOMP_RET_KILL_PROCESS,
                SECCOMP_RET_KILL_THREAD,
                SECCOMP_RET_TRAP,
                SECCOMP_RET_ERRNO,
                SECCOMP_RET_TRACE,
                SECCOMP_RET_LOG,
                SECCOMP_RET_ALLOW,
            ];
            known
                .contains(&task.read(UserPtr::new(argument))?)
                .then_some(())
                .ok_or(Errno::EOPNOTSUPP)?;
        }
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(0)
}

fn add_filter(task: &mut Task, flags: u64, program: UserAddr) -> SysResult {
    use libc::{SECCOMP_FILTER_FLAG_LOG as LOG, SECCOMP_FILTER_FLAG_SPEC_ALLOW as SPEC_ALLOW};
    use libc::{
        SECCOMP_FILTER_FLAG_TSYNC as TSYNC, SECCOMP_FILTER_FLAG_TSYNC_ESRCH as TSYNC_ESRCH,
    };
    if flags & !(LOG | SPEC_ALLOW | TSYNC | TSYNC_ESRCH) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let [len, instructions]: [u64; 2] = task.read(UserPtr::new(program))?;
    let (len, process) = ((len & 0xffff) as usize, task.process());
    if !(1..=LONGEST_FILTER).contains(&len) {
        return Err(Errno::EINVAL.into());
    }
    if !process.attributes.no_new_privileges && !process.is_capable(Capability::SysAdmin) {
        return Err(Errno::EACCES.into());
    }
    let instructions = UserPtr::<Instruction>::new(UserAddr(instructions));
    if instructions.is_null() {
        return Err(Errno::EINVAL.into());
    }
    let program = Program::new(task.read_array(instructions, len)?).ok_or(Errno::EINVAL)?;
    let mut seccomp = task.thread().sandbox.seccomp.clone();
    let tids =
        if flags & TSYNC == 0 { vec![task.tid] } else { task.kernel.processes.tids(task.pid) };
    let mut threads = tids.iter().filter_map(|&tid| task.kernel.processes.thread(tid));
    if let Some(apart) = threads.find(|it| !it.sandbox.seccomp.leads_to(&seccomp)) {
        return if flags & TSYNC_ESRCH == 0 {
            Ok(task.id_value(apart.tid))
        } else {
            Err(Errno::ESRCH.into())
        };
    }
    seccomp.add(program)?;
    for tid in tids {
        task.named_thread(tid)?.sandbox.seccomp = seccomp.clone();
    }
    Ok(0)
}
