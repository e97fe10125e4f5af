//! User ids, group ids and capabilities.
//!
//! Linux keeps these for each thread, and the C library repeats a change in every thread. In a
//! simulation they belong to the process, so a change that is only such a repeat succeeds and does nothing.

use hindsight_vmm::Pid;
use zerocopy::IntoBytes;

use crate::credentials::{Capability, IdChange};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{ALL_CAPABILITIES, Capabilities, Ids};

syscalls! {
    getuid => sys_getuid, host(of(&[]));
    geteuid => sys_geteuid, host(of(&[]));
    getgid => sys_getgid, host(of(&[]));
    getegid => sys_getegid, host(of(&[]));
    getresuid => sys_getresuid, host(of(&[Out(Fixed(4)); 3]));
    getresgid => sys_getresgid, host(of(&[Out(Fixed(4)); 3]));
    getgroups => sys_getgroups, host(of(&[Value, Out(Items(0, 4))]));
    setuid => sys_setuid, host(Host::always(identity::change_credentials));
    setgid => sys_setgid, host(Host::always(identity::change_credentials));
    setreuid => sys_setreuid,
        host(Host::always(identity::change_credentials));
    setregid => sys_setregid,
        host(Host::always(identity::change_credentials));
    setresuid => sys_setresuid,
        host(Host::always(identity::change_credentials));
    setresgid => sys_setresgid,
        host(Host::always(identity::change_credentials));
    setfsuid => sys_setfsuid,
        host(Host::always(identity::change_credentials));
    setfsgid => sys_setfsgid,
        host(Host::always(identity::change_credentials));
    setgroups => sys_setgroups,
        host(Host::always(identity::change_credentials));
    capget => sys_capget;
    capset => sys_capset, host(Host::always(identity::capset));
}

const NGROUPS_MAX: usize = 65536;

fn sys_getuid(task: &mut Task) -> SysResult {
    Ok(task.process().credentials.uid.real.into())
}

fn sys_geteuid(task: &mut Task) -> SysResult {
    Ok(task.process().credentials.uid.effective.into())
}

fn sys_getgid(task: &mut Task) -> SysResult {
    Ok(task.process().credentials.gid.real.into())
}

fn sys_getegid(task: &mut Task) -> SysResult {
    Ok(task.process().credentials.gid.effective.into())
}

type Out = UserPtr<u32>;

fn sys_getresuid(task: &mut Task, real: Out, effective: Out, saved: Out) -> SysResult {
    write_ids(task, task.process().credentials.uid, [real, effective, saved])
}

fn sys_getresgid(task: &mut Task, real: Out, effective: Out, saved: Out) -> SysResult {
    write_ids(task, task.process().credentials.gid, [real, effective, saved])
}

fn write_ids(task: &mut Task, ids: Ids, outs: [Out; 3]) -> SysResult {
    for (out, id) in outs.into_iter().zip([ids.real, ids.effective, ids.saved]) {
        task.write(out, &id)?;
    }
    Ok(0)
}

/// An id of -1 means no change.
fn given(id: u32) -> Option<u32> {
    Some(id).filter(|&id| id != u32::MAX)
}

fn change_uids(task: &mut Task, change: IdChange) -> SysResult {
    let tid = task.tid;
    let process = task.process_mut();
    if process.last_uid_change.is_some_and(|(author, last)| author != tid && last == change) {
        return Ok(0);
    }
    let ids = change.apply(process.credentials.uid, process.is_capable(Capability::SetUid))?;
    process.attributes.note_change(process.credentials.uid, ids);
    if process.credentials.uid.has_root() && !ids.has_root() {
        process.attributes.ambient_set = 0;
    }
    process.credentials.set_uids(ids, process.attributes.keep_capabilities);
    process.last_uid_change = Some((tid, change));
    Ok(0)
}

fn change_gids(task: &mut Task, change: IdChange) -> SysResult {
    let process = task.process_mut();
    let privileged = process.is_capable(Capability::SetGid);
    let ids = change.apply(process.credentials.gid, privileged)?;
    process.attributes.note_change(process.credentials.gid, ids);
    process.credentials.gid = ids;
    Ok(0)
}

fn sys_setuid(task: &mut Task, id: u32) -> SysResult {
    change_uids(task, IdChange::All(given(id).ok_or(Errno::EINVAL)?))
}

fn sys_setgid(task: &mut Task, id: u32) -> SysResult {
    change_gids(task, IdChange::All(given(id).ok_or(Errno::EINVAL)?))
}

fn sys_setreuid(task: &mut Task, real: u32, effective: u32) -> SysResult {
    change_uids(task, IdChange::RealAndEffective(given(real), given(effective)))
}

fn sys_setregid(task: &mut Task, real: u32, effective: u32) -> SysResult {
    change_gids(task, IdChange::RealAndEffective(given(real), given(effective)))
}

fn sys_setresuid(task: &mut Task, real: u32, effective: u32, saved: u32) -> SysResult {
    change_uids(task, IdChange::Each(given(real), given(effective), given(saved)))
}

fn sys_setresgid(task: &mut Task, real: u32, effective: u32, saved: u32) -> SysResult {
    change_gids(task, IdChange::Each(given(real), given(effective), given(saved)))
}

/// Gives the previous id, whether or not the change is allowed.
fn sys_setfsuid(task: &mut Task, id: u32) -> SysResult {
    let previous = task.process().credentials.uid.fs;
    let _ = given(id).map(|id| change_uids(task, IdChange::FileSystem(id)));
    Ok(previous.into())
}

fn sys_setfsgid(task: &mut Task, id: u32) -> SysResult {
    let previous = task.process().credentials.gid.fs;
    let _ = given(id).map(|id| change_gids(task, IdChange::FileSystem(id)));
    Ok(previous.into())
}

fn sys_getgroups(task: &mut Task, room: i32, out: UserPtr<u32>) -> SysResult {
    let groups = task.process().credentials.groups.clone();
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => task.write_bytes(out.addr(), groups.as_bytes())?,
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(groups.len() as u64)
}

fn sys_setgroups(task: &mut Task, count: u32, list: UserPtr<u32>) -> SysResult {
    if !task.process().is_capable(Capability::SetGid) {
        return Err(Errno::EPERM.into());
    }
    if count as usize > NGROUPS_MAX {
        return Err(Errno::EINVAL.into());
    }
    let mut groups = task.read_array(list, count as usize)?;
    if groups.contains(&u32::MAX) {
        return Err(Errno::EINVAL.into());
    }
    groups.sort_unstable();
    task.process_mut().credentials.groups = groups;
    Ok(0)
}

/// 32 bits each of the effective, permitted and inheritable sets.
type CapabilityWords = [u32; 3];

/// Gives the process that the header names, and how many [`CapabilityWords`] its version has.
pub(super) fn read_header(task: &mut Task, header: UserPtr<u32>) -> SysResult<(Pid, usize)> {
    const VERSION_1: u32 = 0x1998_0330;
    const VERSION_2: u32 = 0x2007_1026;
    const VERSION_3: u32 = 0x2008_0522;
    let count = match task.read(header)? {
        VERSION_1 => 1,
        VERSION_2 | VERSION_3 => 2,
        _ => return task.write(header, &VERSION_3).and(Err(Errno::EINVAL.into())),
    };
    Ok((Pid(task.read(header.at(1)?)?.cast_signed()), count))
}

fn sys_capget(task: &mut Task, header: UserPtr<u32>, out: UserPtr<CapabilityWords>) -> SysResult {
    let (pid, count) = match read_header(task, header) {
        // Without data, the call only asks for the version.
        Ok(_) | Err(SysError::Guest(Errno::EINVAL)) if out.is_null() => return Ok(0),
        header => header?,
    };
    let sets = match task.named_process(task.global(pid)).map(|it| it.credentials.capabilities) {
        Err(Errno::ESRCH) if task.is_real() => task.hosts_capabilities(task.id_for_host(pid))?,
        sets => sets?,
    };
    let halves: [[u32; 2]; 3] =
        zerocopy::transmute!([sets.effective, sets.permitted, sets.inheritable]);
    for index in 0..count {
        task.write(out.at(index)?, &halves.map(|set| set[index]))?;
    }
    Ok(0)
}

fn sys_capset(task: &mut Task, header: UserPtr<u32>, data: UserPtr<CapabilityWords>) -> SysResult {
    let (pid, count) = read_header(task, header)?;
    let words = task.read_array(data, count)?;
    let [effective, permitted, inheritable] = [0, 1, 2].map(|set| {
        words.iter().rev().fold(0, |bits, half| bits << 32 | u64::from(half[set]))
            & ALL_CAPABILITIES
    });
    let named_self = pid.0 == 0 || pid == task.tid;
    let process = task.process_mut();
    let old = process.credentials.capabilities;
    let source = if process.is_capable(Capability::SetPcap) { u64::MAX } else { old.permitted };
    let may_inherit = old.inheritable | source & process.attributes.bounding_set;
    let gained = permitted & !old.permitted | effective & !permitted | inheritable & !may_inherit;
    if !named_self || gained != 0 {
        return Err(Errno::EPERM.into());
    }
    process.credentials.capabilities = Capabilities { effective, permitted, inheritable };
    process.attributes.ambient_set = process.ambient_capabilities();
    Ok(0)
}
