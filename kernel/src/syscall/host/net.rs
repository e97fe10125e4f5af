//! What the kernel adds to a real process's sockets: the first process's id, and files that it models.

use std::rc::Rc;

use hindsight_abi::call::{Shape, int, is_plain_option};
use hindsight_vmm::{Pid, RawSyscall, UserAddr};
use syscalls::Sysno;
use zerocopy::IntoBytes;

use super::words::*;
use super::{HostCall, by_row, forward, identity, shape_of};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::socket::file::{Socket, netlink_port};
use crate::syscall::emulate;
use crate::syscall::net::control::{CREDENTIALS, RIGHTS, parse, received_file};
use crate::task::Task;

const MAKING: Shape = Shape::of(&[]).giving(Descriptor);

/// By their family.
pub const SOCKETS: &[(i32, Shape)] = &[
    (libc::AF_UNIX, MAKING),
    (libc::AF_INET, MAKING),
    (libc::AF_INET6, MAKING),
    (libc::AF_PACKET, MAKING),
];

/// Linux gives a netlink socket its process's id for a port. So the first process's is modelled until it has one.
pub fn socket(task: &mut Task, call: RawSyscall) -> SysResult {
    if int(call.args[0]) != libc::AF_NETLINK {
        return by_row(task, call);
    }
    let fd = forward(task, call, MAKING)?;
    if task.pid == task.kernel.first_pid() {
        let file = task.world_file(task.kernel.borrow(task.thread(), int(fd))?);
        let socket = Socket::new(&file, libc::AF_NETLINK);
        task.files_mut().table.replace(int(fd), OpenFile::new(file, socket), false);
    }
    Ok(fd)
}

/// A call that gives a netlink socket its port, if it has none.
pub fn binding(task: &mut Task, call: RawSyscall) -> SysResult {
    let (fd, binds) = (int(call.args[0]), call.number == Sysno::bind as u64);
    let file: Option<Rc<OpenFile>> = task.files().table.get(fd).ok();
    if let Some(port) = file.as_deref().and_then(netlink_port) {
        let len = usize::try_from(int(call.args[2])).unwrap_or(0).min(128);
        let asked = binds.then(|| task.read_bytes(UserAddr(call.args[1]), len)).transpose()?;
        let _ = task.files_mut().table.close(fd);
        if let Some(address) = port.address(task.pid, asked.as_deref()) {
            let host = task.host()?;
            let arguments =
                [call.args[0], host.put(address.as_bytes()), size_of_val(&address) as u64];
            if host.syscall(libc::SYS_bind, &arguments)?.is_ok() && binds {
                return Ok(0);
            }
        }
    }
    by_row(task, call)
}

/// `getsockopt` and `setsockopt`.
pub fn option(task: &mut Task, call: RawSyscall) -> SysResult {
    let (level, name) = (int(call.args[1]), int(call.args[2]));
    let gets = call.number == Sysno::getsockopt as u64;
    match (level, name) {
        (libc::SOL_SOCKET, libc::SO_PEERCRED) if gets => {
            by_row(task, call)?;
            let len: i32 = task.read(crate::user::UserPtr::new(UserAddr(call.args[4])))?;
            identity::translate_ids(task, UserAddr(call.args[3]), if len < 4 { &[] } else { &[0] })
                .map(|()| 0)
        }
        // The host only reads what these point to.
        (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_REUSEPORT_CBPF) if !gets => {
            HostCall::new(task, call, Shape::of(&[Fd, Value, Value, In(Fixed(16))])).make(task)
        }
        _ if is_plain_option(level, name) => by_row(task, call),
        _ => emulate(task, call),
    }
}

/// Makes control messages that are about to be sent fit for the host.
pub(super) fn translate_sent(task: &mut Task, control: &mut [u8]) -> SysResult<()> {
    for (kind, data) in parse(control)? {
        match (kind, control[data].as_chunks_mut().0) {
            (RIGHTS, fds) => {
                for fd in fds.iter().map(|&fd| i32::from_ne_bytes(fd)) {
                    let file = task.any_file(fd)?;
                    task.kernel.mapped_files().give_away(file.id())?;
                    task.kernel.passed_outputs.note_sent(&file, None);
                }
            }
            (CREDENTIALS, [pid, ..]) => {
                *pid = task.id_for_host(Pid(i32::from_ne_bytes(*pid))).0.to_ne_bytes()
            }
            _ => {}
        }
    }
    Ok(())
}

/// Makes control messages that have been received fit for the guest, and takes note of their descriptors.
pub(super) fn translate_received(
    task: &mut Task,
    call: RawSyscall,
    control: &mut [u8],
) -> SysResult<()> {
    let flags =
        shape_of(call).and_then(|it| it.position(MessageFlags)).map_or(0, |index| call.args[index]);
    // A message that is only peeked at arrives again.
    let mut copy = (int(flags) & libc::MSG_PEEK != 0).then(|| task.kernel.passed_outputs.clone());
    for (kind, data) in parse(control).unwrap_or_default() {
        match (kind, control[data].as_chunks_mut().0) {
            (RIGHTS, fds) => {
                let fds = Vec::from_iter(fds.iter().map(|&fd| i32::from_ne_bytes(fd)));
                let highest = fds
                    .iter()
                    .max()
                    .map_or(Ok(0), |&fd| u64::try_from(fd))
                    .or(Err(Errno::EBADF))?;
                task.host()?.make_room_for(highest)?;
                for fd in fds {
                    let opened = task.kernel.borrow(task.thread(), fd)?;
                    let outputs = copy.as_mut().unwrap_or(&mut task.kernel.passed_outputs);
                    let opened = outputs.recognise(opened, None);
                    let file = received_file(task, opened);
                    task.adopt(fd, file);
                }
            }
            (CREDENTIALS, [pid, ..]) => {
                *pid = task.id_for_guest(Pid(i32::from_ne_bytes(*pid))).0.to_ne_bytes()
            }
            _ => {}
        }
    }
    Ok(())
}
