//! `prctl` and `personality`.

use hindsight_vmm::UserAddr;
use zerocopy::IntoBytes;

use super::sandbox::sys_seccomp;
use crate::credentials::Capability;
use crate::entry::UserDispatch;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::process::DEFAULT_TIMER_SLACK_NANOS;
use crate::process::thread::NAME_MAX;
use crate::signal::Signal;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::ALL_CAPABILITIES;

syscalls! {
    prctl => sys_prctl,
        host(Host::always(identity::prctl)),
        partial("no PR_SET_MM, PR_SET_VMA or fault on rdtsc; in a simulation, of the securebits only SECBIT_KEEP_CAPS");
    personality => sys_personality, partial("decides nothing");
}

const SECBIT_KEEP_CAPS: u64 = 16;
const ALL_SECURE_BITS: u64 = 0xff;
const LOCKING_SECURE_BITS: u64 = 0xaa;
const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
const PR_GET_AUXV: i32 = 0x4155_5856;

fn sys_prctl(
    task: &mut Task,
    option: i32,
    value: u64,
    second: u64,
    third: u64,
    fourth: u64,
) -> SysResult {
    let addr = UserAddr(value);
    let flag = || if value <= 1 { Ok(value == 1) } else { Err(Errno::EINVAL) };
    let may_drop = task.process().is_capable(Capability::SetPcap);
    let known_bits = if task.is_real() { ALL_SECURE_BITS } else { SECBIT_KEEP_CAPS };
    let attributes = &mut task.process_mut().attributes;
    match option {
        libc::PR_GET_DUMPABLE => return Ok(attributes.dumpable.into()),
        libc::PR_SET_DUMPABLE => attributes.dumpable = flag()?,
        libc::PR_GET_KEEPCAPS => return Ok(attributes.keep_capabilities.into()),
        libc::PR_SET_KEEPCAPS => attributes.keep_capabilities = flag()?,
        libc::PR_GET_SECUREBITS => {
            return Ok((u64::from(attributes.keep_capabilities) * SECBIT_KEEP_CAPS)
                | attributes.secure_bits);
        }
        libc::PR_SET_SECUREBITS => {
            let (old, locks) = (
                attributes.secure_bits
                    | (u64::from(attributes.keep_capabilities) * SECBIT_KEEP_CAPS),
                attributes.secure_bits & LOCKING_SECURE_BITS,
            );
            if !may_drop || value & !known_bits != 0 || (old ^ value) & (locks | locks >> 1) != 0 {
                return Err(Errno::EPERM.into());
            }
            (attributes.keep_capabilities, attributes.secure_bits) =
                (value & SECBIT_KEEP_CAPS != 0, value & !SECBIT_KEEP_CAPS);
        }
        libc::PR_CAP_AMBIENT => return change_ambient(task, value, second),
        libc::PR_GET_NO_NEW_PRIVS => return Ok(attributes.no_new_privileges.into()),
        libc::PR_SET_NO_NEW_PRIVS if value == 1 => attributes.no_new_privileges = true,
        libc::PR_GET_THP_DISABLE => return Ok(attributes.no_huge_pages.into()),
        libc::PR_SET_THP_DISABLE => attributes.no_huge_pages = value != 0,
        libc::PR_GET_TIMERSLACK => return Ok(attributes.timer_slack_nanos),
        libc::PR_SET_TIMERSLACK if value == 0 => {
            attributes.timer_slack_nanos = DEFAULT_TIMER_SLACK_NANOS
        }
        libc::PR_SET_TIMERSLACK => attributes.timer_slack_nanos = value,
        libc::PR_CAPBSET_READ => {
            return Ok((attributes.bounding_set & capability(value)? != 0).into());
        }
        libc::PR_CAPBSET_DROP if may_drop => attributes.bounding_set &= !capability(value)?,
        libc::PR_CAPBSET_DROP => return Err(Errno::EPERM.into()),
        libc::PR_SET_CHILD_SUBREAPER => attributes.subreaper = value != 0,
        libc::PR_GET_CHILD_SUBREAPER => {
            let subreaper = i32::from(attributes.subreaper);
            task.write(UserPtr::new(addr), &subreaper)?;
        }
        libc::PR_SET_PDEATHSIG => {
            let signal = Signal::optional(i32::try_from(value).map_err(|_| Errno::EINVAL)?)?;
            attributes.parent_death_signal = signal.map_or(0, Signal::number);
        }
        libc::PR_GET_PDEATHSIG => {
            let signal = i32::from(attributes.parent_death_signal);
            task.write(UserPtr::new(addr), &signal)?;
        }
        libc::PR_SET_NAME => {
            let name = task.read_string(addr, NAME_MAX)?;
            task.set_name(&name)?;
        }
        libc::PR_GET_NAME => {
            let mut name = task.thread().name.clone();
            name.resize(NAME_MAX + 1, 0);
            task.write_bytes(addr, &name)?;
        }
        libc::PR_GET_TID_ADDRESS => {
            task.write(UserPtr::new(addr), &{ task.thread().clear_tid.0 })?
        }
        libc::PR_GET_MDWE => return Ok(attributes.write_execute),
        libc::PR_SET_MDWE if ![0, 1, 3].contains(&value) => return Err(Errno::EINVAL.into()),
        libc::PR_SET_MDWE if ![0, value].contains(&attributes.write_execute) => {
            return Err(Errno::EPERM.into());
        }
        libc::PR_SET_MDWE => attributes.write_execute = value,
        libc::PR_MCE_KILL_GET => return Ok(attributes.machine_check_policy),
        libc::PR_MCE_KILL if (value, second) == (0, 0) => {
            attributes.machine_check_policy = libc::PR_MCE_KILL_DEFAULT as u64
        }
        libc::PR_MCE_KILL if value == 1 && second <= libc::PR_MCE_KILL_DEFAULT as u64 => {
            attributes.machine_check_policy = second
        }
        PR_GET_AUXV => return copy_auxv(task, addr, second),
        libc::PR_GET_TSC => task.write(UserPtr::new(addr), &libc::PR_TSC_ENABLE)?,
        libc::PR_SET_TSC if value == libc::PR_TSC_ENABLE as u64 => {}
        libc::PR_GET_SECCOMP => return Ok(task.thread().sandbox.seccomp.mode().into()),
        libc::PR_SET_SECCOMP if value == u64::from(libc::SECCOMP_MODE_STRICT) => {
            return sys_seccomp(task, libc::SECCOMP_SET_MODE_STRICT, 0, UserAddr(0));
        }
        libc::PR_SET_SECCOMP if value == u64::from(libc::SECCOMP_MODE_FILTER) => {
            return sys_seccomp(task, libc::SECCOMP_SET_MODE_FILTER, 0, UserAddr(second));
        }
        PR_SET_SYSCALL_USER_DISPATCH => {
            task.thread_mut().dispatch = user_dispatch(value, second, third, fourth)?
        }
        // The virtual CPU does not speculate, and has no counters.
        libc::PR_SET_SPECULATION_CTRL => return Err(Errno::ENXIO.into()),
        libc::PR_GET_SPECULATION_CTRL
        | libc::PR_TASK_PERF_EVENTS_ENABLE
        | libc::PR_TASK_PERF_EVENTS_DISABLE => {}
        libc::PR_SET_TIMING if value == 0 => {}
        libc::PR_GET_TIMING | libc::PR_SET_PTRACER => {}
        // Linux can be built without the last, so programs expect it to fail.
        libc::PR_SET_NO_NEW_PRIVS
        | libc::PR_MCE_KILL
        | libc::PR_SET_SECCOMP
        | libc::PR_SET_TIMING
        | libc::PR_SET_VMA => {
            return Err(Errno::EINVAL.into());
        }
        _ => {
            task.notice(format!("prctl option {option} is not supported, and fails with EINVAL"));
            return Err(Errno::EINVAL.into());
        }
    }
    Ok(0)
}

fn copy_auxv(task: &mut Task, out: UserAddr, room: u64) -> SysResult {
    let words =
        Vec::from_iter(task.address_space().auxv.iter().flat_map(|&(key, value)| [key, value]));
    let bytes = words.as_bytes();
    task.write_bytes(out, &bytes[..bytes.len().min(room.try_into().unwrap_or(usize::MAX))])
        .map(|()| bytes.len() as u64)
}

fn user_dispatch(
    mode: u64,
    start: u64,
    len: u64,
    selector: u64,
) -> Result<Option<UserDispatch>, Errno> {
    let (is_inclusive, has_range) =
        (mode == 2, start.checked_add(len).is_some_and(|end| end > start));
    match mode {
        0 if start | len | selector == 0 => Ok(None),
        1 | 2 if has_range || mode == 1 && start == 0 => Ok(Some(UserDispatch {
            start,
            len,
            is_inclusive,
            selector: UserPtr::new(UserAddr(selector)),
        })),
        _ => Err(Errno::EINVAL),
    }
}

/// The bit that stands for a capability.
fn capability(number: u64) -> Result<u64, Errno> {
    let bit = u32::try_from(number).ok().and_then(|number| 1_u64.checked_shl(number));
    bit.filter(|bit| bit & ALL_CAPABILITIES != 0).ok_or(Errno::EINVAL)
}

fn change_ambient(task: &mut Task, operation: u64, number: u64) -> SysResult {
    let (process, bit) = (task.process_mut(), capability(number)?);
    let (ambient, sets) = (process.ambient_capabilities(), process.credentials.capabilities);
    process.attributes.ambient_set = match i32::try_from(operation) {
        Ok(libc::PR_CAP_AMBIENT_IS_SET) => return Ok((ambient & bit != 0).into()),
        Ok(libc::PR_CAP_AMBIENT_RAISE) if sets.permitted & sets.inheritable & bit == 0 => {
            return Err(Errno::EPERM.into());
        }
        Ok(libc::PR_CAP_AMBIENT_RAISE) => ambient | bit,
        Ok(libc::PR_CAP_AMBIENT_LOWER) => ambient & !bit,
        Ok(libc::PR_CAP_AMBIENT_CLEAR_ALL) if number == 0 => 0,
        _ => return Err(Errno::EINVAL.into()),
    };
    Ok(0)
}

fn sys_personality(task: &mut Task, new: u32) -> SysResult {
    let personality = &mut task.process_mut().attributes.personality;
    let previous = if new == u32::MAX { *personality } else { std::mem::replace(personality, new) };
    Ok(previous.into())
}
