//! The calls that change who a real process is, and ids in what the host tells it.

use hindsight_abi::call::Shape;
use hindsight_vmm::{Pid, RawSyscall, UserAddr};
use syscalls::Sysno;
use zerocopy::IntoBytes;

use super::HostCall;
use super::words::{Bytes, Fixed, In, InOut, Items, Name, Value};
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
        let known = task.id_for_guest(id);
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
    let (header, id) = (call.args[0], task.id_for_host(Pid(id)));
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

/// `adjtimex` and `clock_adjtime`.
pub fn adjust_clock(task: &mut Task, call: RawSyscall) -> SysResult {
    let (index, mut shape) =
        (usize::from(call.number == Sysno::clock_adjtime as u64), Shape::of(&[]));
    crate::syscall::time::check_only_reads(task, UserPtr::new(UserAddr(call.args[index])))?;
    shape.args[index] = InOut(Fixed(208));
    HostCall::new(task, call, shape).make(task)
}

pub fn keyctl(task: &mut Task, call: RawSyscall) -> SysResult {
    use libc::*;
    // A read says how long the whole is, and may have written less.
    let args: &[_] = match hindsight_abi::call::int(call.args[0]).cast_unsigned() {
        KEYCTL_JOIN_SESSION_KEYRING => &[Value, Name],
        KEYCTL_UPDATE => &[Value, Value, In(Bytes(3))],
        KEYCTL_DESCRIBE | KEYCTL_READ | KEYCTL_GET_SECURITY => &[Value, Value, InOut(Bytes(3))],
        KEYCTL_SEARCH => &[Value, Value, Name, Name],
        KEYCTL_GET_KEYRING_ID
        | KEYCTL_REVOKE
        | KEYCTL_CHOWN
        | KEYCTL_SETPERM
        | KEYCTL_CLEAR
        | KEYCTL_LINK
        | KEYCTL_UNLINK
        | KEYCTL_SET_REQKEY_KEYRING
        | KEYCTL_SET_TIMEOUT
        | KEYCTL_INVALIDATE
        | KEYCTL_GET_PERSISTENT => &[],
        _ => return Err(Errno::EOPNOTSUPP.into()),
    };
    HostCall::new(task, call, Shape::of(args)).make(task)
}
