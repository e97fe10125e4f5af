//! `prctl` and `personality`.

use hindsight_vmm::UserAddr;

use crate::credentials::Capability;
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
        partial("no seccomp, and of the securebits only SECBIT_KEEP_CAPS");
    personality => sys_personality, partial("decides nothing");
}

fn sys_prctl(task: &mut Task, option: i32, value: u64, second: u64, _: u64, _: u64) -> SysResult {
    const SECBIT_KEEP_CAPS: u64 = 16;
    let addr = UserAddr(value);
    let flag = || if value <= 1 { Ok(value == 1) } else { Err(Errno::EINVAL) };
    let may_drop = task.process().is_capable(Capability::SetPcap);
    let attributes = &mut task.process_mut().attributes;
    match option {
        libc::PR_GET_DUMPABLE => return Ok(attributes.dumpable.into()),
        libc::PR_SET_DUMPABLE => attributes.dumpable = flag()?,
        libc::PR_GET_KEEPCAPS => return Ok(attributes.keep_capabilities.into()),
        libc::PR_SET_KEEPCAPS => attributes.keep_capabilities = flag()?,
        libc::PR_GET_SECUREBITS => {
            return Ok(u64::from(attributes.keep_capabilities) * SECBIT_KEEP_CAPS);
        }
        libc::PR_SET_SECUREBITS if may_drop && value & !SECBIT_KEEP_CAPS == 0 => {
            attributes.keep_capabilities = value != 0;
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
        libc::PR_CAPBSET_DROP | libc::PR_SET_SECUREBITS if !may_drop => {
            return Err(Errno::EPERM.into());
        }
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
        libc::PR_GET_SECCOMP | libc::PR_SET_PTRACER => {}
        // Linux can be built without the last, so programs expect it to fail.
        libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_VMA => {
            return Err(Errno::EINVAL.into());
        }
        _ => {
            task.notice(format!("prctl option {option} is not supported, and fails with EINVAL"));
            return Err(Errno::EINVAL.into());
        }
    }
    Ok(0)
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
