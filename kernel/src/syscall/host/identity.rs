//! The calls that change who a real process is, and ids in what the host tells it.

use hindsight_abi::call::Shape;
use hindsight_vmm::{Pid, RawSyscall, UserAddr};
use syscalls::Sysno;
use zerocopy::IntoBytes;

use super::HostCall;
use super::words::{In, Items, Value};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::syscall::emulate;
use crate::task::Task;
use crate::user::UserPtr;

/// The options of `prctl` that bear on what the host allows.
const HOSTS_OPTIONS: [i32; 6] = [
    libc::PR_SET_DUMPABLE,
    libc::PR_SET_KEEPCAPS,
    libc::PR_SET_SECUREBITS,
    libc::PR_CAP_AMBIENT,
    libc::PR_CAPBSET_DROP,
    libc::PR_SET_NO_NEW_PRIVS,
];

/// Puts right the ids that the host has stored at these offsets of a structure.
pub(super) fn translate_ids(task: &mut Task, start: UserAddr, offsets: &[usize]) -> SysResult<()> {
    for &offset in offsets {
        let field = UserPtr::<i32>::new(start.checked_add(offset as u64).ok_or(Errno::EFAULT)?);
        let id = Pid(task.read(field)?);
        let known = task.kernel.host.ids.for_guests(id);
        if known != id {
            task.write(field, &known.0)?;
        }
    }
    Ok(())
}

/// `setuid` and its kin.
pub fn change_credentials(task: &mut Task, call: RawSyscall) -> SysResult {
    let list = if call.number == Sysno::setgroups as u64 { In(Items(0, 4)) } else { Value };
    let result = HostCall::new(task, call, Shape::of(&[Value, list])).make(task)?;
    task.learn_credentials().map(|()| result)
}

pub fn capset(task: &mut Task, call: RawSyscall) -> SysResult {
    let [version, id] = task.read(UserPtr::<[i32; 2]>::new(UserAddr(call.args[0])))?;
    let (header, id) = (call.args[0], task.kernel.host.ids.for_host(Pid(id)));
    let (_, count) =
        crate::syscall::credentials::read_header(task, UserPtr::new(UserAddr(header)))?;
    let sets = task.read_bytes(UserAddr(call.args[1]), 12 * count)?;
    let host = task.host()?;
    let at = host.put(&[[version, id.0].as_bytes(), &sets].concat());
    host.syscall(libc::SYS_capset, &[at, at + 8])??;
    task.learn_credentials().map(|()| 0)
}

pub fn prctl(task: &mut Task, call: RawSyscall) -> SysResult {
    let result = emulate(task, call)?;
    if HOSTS_OPTIONS.contains(&hindsight_abi::call::int(call.args[0])) {
        task.mirror(libc::SYS_prctl, &call.args)?;
    }
    Ok(result)
}

/// A call whose effect both the kernel and the host must know of, and that writes no memory.
pub fn in_both(task: &mut Task, call: RawSyscall) -> SysResult {
    let result = emulate(task, call)?;
    task.mirror(call.number.cast_signed(), &call.args)?;
    Ok(result)
}

pub fn set_robust_list(task: &mut Task, call: RawSyscall) -> SysResult {
    match task.kernel.machine.note_robust_list(task.id, UserAddr(call.args[0])) {
        true => in_both(task, call),
        false => emulate(task, call),
    }
}
