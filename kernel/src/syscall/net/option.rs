//! Socket options.

use crate::socket::file::Socket;
use crate::socket::file::unix_end;
use hindsight_vmm::UserAddr;

use super::socket_of;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::is_plain_option;

syscalls! {
    getsockopt => sys_getsockopt,
        host(of(&[Fd, Value, OptionName, Sized]).or(net::option)),
        partial("no option that gives a descriptor or maps memory");
    setsockopt => sys_setsockopt,
        host(of(&[Fd, Value, OptionName, In(Items(4, 1))]).or(net::option)),
        partial("no eBPF, zero-copy, packet rings or firewall tables");
}

/// No known option is longer.
const MAX_VALUE: usize = 1 << 16;
const SO_RCVTIMEO_NEW: i32 = 66;
const SO_SNDTIMEO_NEW: i32 = 67;

fn check_known(task: &mut Task, level: i32, name: i32) -> Result<(), Errno> {
    if is_plain_option(level, name) {
        return Ok(());
    }
    task.notice(format!(
        "socket option {name} of level {level} is not supported, and fails with ENOPROTOOPT"
    ));
    Err(Errno::ENOPROTOOPT)
}

fn sys_getsockopt(
    task: &mut Task,
    fd: i32,
    level: i32,
    name: i32,
    out: UserAddr,
    len: UserPtr<i32>,
) -> SysResult {
    let socket = socket_of(task, fd)?;
    check_known(task, level, name)?;
    let room = usize::try_from(task.read(len)?).or(Err(Errno::EINVAL))?;
    // Some options, such as `IP_MSFILTER`, read a question from the buffer first.
    let mut value = vec![0; room.min(MAX_VALUE)];
    task.kernel.machine.read(task.space, out, &mut value)?;
    let (result, value_len) = task.world().option(socket.handle(), level, name, &mut value);
    if result.is_ok() {
        value.truncate(value_len);
        if (level, name) == (libc::SOL_SOCKET, libc::SO_PEERCRED)
            && let Some(peer) = unix_end(&socket).and_then(|end| end.peer_pid())
            && let Some(pid) = value.first_chunk_mut()
        {
            *pid = peer.0.to_ne_bytes();
        }
        task.write_bytes(out, &value)?;
    }
    // With `ERANGE` this is the length that is needed.
    if result.is_ok() || result == Err(Errno::ERANGE) {
        task.write(len, &i32::try_from(value_len).unwrap_or(i32::MAX))?;
    }
    Ok(result.map(|()| 0)?)
}

fn sys_setsockopt(
    task: &mut Task,
    fd: i32,
    level: i32,
    name: i32,
    value: UserAddr,
    len: i32,
) -> SysResult {
    use libc::{SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF, SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET};
    let socket = socket_of(task, fd)?;
    let len = usize::try_from(len).or(Err(Errno::EINVAL))?;
    match (level, name) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF) => {
            return attach_filter(task, &socket, name, value, len);
        }
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO | SO_RCVTIMEO_NEW | SO_SNDTIMEO_NEW) => {
            socket.downcast::<Socket>().inspect(|it| it.note_timeout_set());
        }
        _ => check_known(task, level, name)?,
    }
    let value = task.read_bytes(value, len.min(MAX_VALUE))?;
    task.model()?.set_option(task.caller(), socket.handle(), level, name, &value)?;
    Ok(0)
}

/// `struct sock_fprog` is a 16-bit count of instructions and a pointer to them.
fn attach_filter(
    task: &mut Task,
    socket: &OpenFile,
    name: i32,
    value: UserAddr,
    len: usize,
) -> SysResult {
    if len != size_of::<libc::sock_fprog>() {
        return Err(Errno::EINVAL.into());
    }
    let [count, start]: [u64; 2] = task.read(UserPtr::new(value))?;
    let len = usize::from(u16::decode(count)) * size_of::<libc::sock_filter>();
    let program = task.read_bytes(UserAddr(start), len)?;
    task.model()?.attach_filter(socket.handle(), name, &program)?;
    Ok(0)
}
