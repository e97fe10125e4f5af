//! `ioctl`. Most requests are rows of [`crate::world::ioctl`]; the few here need the kernel.

use hindsight_vmm::UserAddr;

use super::terminal;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::buffers::CHUNK;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::terminal::access::TerminalUse;
use crate::user::UserPtr;
use crate::world::Kind;
use crate::world::ioctl::{self, Shape};

syscalls! {
    ioctl => sys_ioctl,
        host(Host::by(1, descriptors::DEVICE_CONTROLS).or(descriptors::ioctl)),
        partial("terminals, sockets, interface queries and file flags");
}

const FS_IOC_FIEMAP: u64 = 0xc020_660b;

fn sys_ioctl(task: &mut Task, fd: i32, request: u32, argument: u64) -> SysResult {
    let file = task.file(fd)?;
    match u64::from(request) {
        known @ (libc::FIOCLEX | libc::FIONCLEX) => {
            task.files_mut().table.set_close_on_exec(fd..=fd, known == libc::FIOCLEX);
            Ok(0)
        }
        libc::FIONBIO => set_nonblocking(task, &file, UserPtr::decode(argument)),
        libc::TIOCGPTPEER => open_peer(task, &file, i32::decode(argument)),
        libc::SIOCGIFCONF if file.kind() == Kind::Socket => {
            list_interfaces(task, &file, UserAddr(argument))
        }
        // Many file systems lack these too, so programs that copy files are ready for this answer.
        libc::FICLONE | libc::FICLONERANGE | FS_IOC_FIEMAP => Err(Errno::EOPNOTSUPP.into()),
        _ => match ioctl::shape(request) {
            Some(shape) => terminal::control(task, &file, request, argument, |task| {
                by_shape(task, &file, request, shape, argument)
            }),
            None => {
                task.notice(format!("ioctl {request:#x} is not supported, and fails with ENOTTY"));
                Err(Errno::ENOTTY.into())
            }
        },
    }
}

fn by_shape(
    task: &mut Task,
    file: &OpenFile,
    request: u32,
    shape: Shape,
    argument: u64,
) -> SysResult {
    let mut buf = match shape {
        Shape::Value => Vec::new(),
        Shape::Out(len) => vec![0; len],
        Shape::In(len) | Shape::InOut(len) => task.read_bytes(UserAddr(argument), len)?,
    };
    if terminal::changes_terminal(request) {
        task.check_terminal_access(file, TerminalUse::Change)?;
    }
    let result =
        task.world().device_control(task.caller(), file.handle(), request, argument, &mut buf);
    // A signal for the guest cut the call short. It is made again when the guest has taken that.
    let result =
        result.map_err(|errno| if errno == Errno::EINTR { Errno::ERESTARTSYS } else { errno })?;
    if let Shape::Out(_) | Shape::InOut(_) = shape {
        task.write_bytes(UserAddr(argument), &buf)?;
    }
    Ok(result)
}

fn set_nonblocking(task: &mut Task, file: &OpenFile, on: UserPtr<i32>) -> SysResult {
    let wanted = if task.read(on)? == 0 { 0 } else { libc::O_NONBLOCK };
    let flags = task.world().status_flags(file.handle())? & !libc::O_NONBLOCK;
    task.model()?.set_status_flags(task.caller(), file.handle(), flags | wanted)?;
    Ok(0)
}

fn open_peer(task: &mut Task, master: &OpenFile, flags: i32) -> SysResult {
    let peer = task.world().open_terminal_peer(task.caller(), master.handle(), flags)?;
    let peer = task.own(peer);
    task.note_opened(&peer, flags);
    task.install(peer, flags)
}

/// `struct ifconf` is an int and a pointer. A null pointer asks for the length alone.
fn list_interfaces(task: &mut Task, socket: &OpenFile, request: UserAddr) -> SysResult {
    let [room, out]: [u64; 2] = task.read(UserPtr::new(request))?;
    let mut buf = vec![0; usize::try_from(i32::decode(room)).unwrap_or(0).min(CHUNK)];
    let len = task.world().interfaces(socket.handle(), (out != 0).then_some(&mut buf))?;
    if out != 0 {
        task.write_bytes(UserAddr(out), &buf[..len])?;
    }
    task.write(UserPtr::new(request), &u32::try_from(len).or(Err(Errno::EOVERFLOW))?)?;
    Ok(0)
}
