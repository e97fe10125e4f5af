//! Making, naming and connecting sockets.

use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::address::{self, SocketAddress};
use super::socket_of;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::socket::file::{Socket, autobind, unix_end};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::Opened;

syscalls! {
    socket => sys_socket,
        host(Host::by(0, net::SOCKETS).or(net::socket)),
        partial("Unix, IPv4, IPv6, netlink and packet sockets");
    socketpair => sys_socketpair, host(of(&[Value, Value, Value, Out(Fixed(8))]).giving(Pair));
    bind => sys_bind, host(of(&[Fd, In(Items(2, 1))]).or(net::binding));
    connect => sys_connect, class(Connects),
        host(of(&[Fd, In(Items(2, 1))]).waiting(Rarely).or(net::binding));
    listen => sys_listen, host(of(&[Fd]));
    accept => sys_accept, class(Waits), host(of(&[Fd, Sized]).waiting(Input).giving(Descriptor));
    accept4 => sys_accept4, class(Waits), host(of(&[Fd, Sized]).waiting(Input).giving(Descriptor));
    shutdown => sys_shutdown, host(of(&[Fd]));
    getsockname => sys_getsockname, host(of(&[Fd, Sized]));
    getpeername => sys_getpeername, host(of(&[Fd, Sized]));
}

/// Other families have messages and options that hold pointers.
fn check_domain(task: &mut Task, domain: i32) -> Result<(), Errno> {
    use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_PACKET, AF_UNIX};
    if matches!(domain, AF_UNIX | AF_INET | AF_INET6 | AF_NETLINK | AF_PACKET) {
        return Ok(());
    }
    task.notice(format!("socket family {domain} is not supported, and fails with EAFNOSUPPORT"));
    Err(Errno::EAFNOSUPPORT)
}

fn own_socket(task: &Task, opened: Opened, domain: i32) -> Rc<OpenFile> {
    let file = task.world_file(opened);
    let socket = Socket::new(&file, domain);
    OpenFile::new(file, socket)
}

fn sys_socket(task: &mut Task, domain: i32, kind: i32, protocol: i32) -> SysResult {
    check_domain(task, domain)?;
    let socket = task.model()?.socket(task.caller(), domain, kind, protocol)?;
    task.install(own_socket(task, socket, domain), kind)
}

fn sys_socketpair(
    task: &mut Task,
    domain: i32,
    kind: i32,
    protocol: i32,
    out: UserAddr,
) -> SysResult {
    check_domain(task, domain)?;
    let pair = task.model()?.socket_pair(task.caller(), domain, kind, protocol)?;
    let pair = pair.map(|opened| own_socket(task, opened, domain));
    if let [Some(first), Some(second)] = pair.each_ref().map(|socket| unix_end(socket)) {
        first.link(second, Some(task.pid));
        second.link(first, Some(task.pid));
    }
    task.install_pair(pair, kind, out)
}

fn sys_bind(task: &mut Task, fd: i32, addr: UserAddr, len: i32) -> SysResult {
    let socket = socket_of(task, fd)?;
    let address = SocketAddress::read(task, addr, len)?;
    if !autobind(task, &socket, Some(address.get().bytes)) {
        task.model()?.bind(task.caller(), socket.handle(), address.get())?;
    }
    task.note_bound(&socket, address.get());
    Ok(0)
}

fn sys_connect(task: &mut Task, fd: i32, addr: UserAddr, len: i32) -> SysResult {
    let socket = socket_of(task, fd)?;
    let address = SocketAddress::read(task, addr, len)?;
    let blocking = if address.is_unix() { Blocking::AsFile } else { Blocking::Connecting };
    autobind(task, &socket, None);
    let mut has_waited = false;
    // Asking again gives the outcome of the connection that is under way.
    retry_blocking(task, blocking, move |task| {
        match task.model()?.connect(task.caller(), socket.handle(), address.get()) {
            Ok(()) => {
                task.note_connected(&socket, address.get());
                return Ok(Attempt::Done(0));
            }
            Err(Errno::EISCONN) if has_waited => return Ok(Attempt::Done(0)),
            Err(Errno::EINPROGRESS | Errno::EALREADY) if !socket.is_nonblocking() => {}
            Err(Errno::EAGAIN) if address.is_unix() => {}
            Err(errno) => return Err(errno.into()),
        }
        has_waited = true;
        Ok(Attempt::unready(&socket, libc::POLLOUT, 0))
    })
}

fn sys_listen(task: &mut Task, fd: i32, backlog: i32) -> SysResult {
    let socket = socket_of(task, fd)?;
    task.model()?.listen(task.caller(), socket.handle(), backlog)?;
    unix_end(&socket).inspect(|end| end.note_listener(task.pid));
    Ok(0)
}

fn sys_accept(task: &mut Task, fd: i32, out: UserAddr, len: UserPtr<i32>) -> SysResult {
    sys_accept4(task, fd, out, len, 0)
}

fn sys_accept4(
    task: &mut Task,
    fd: i32,
    out: UserAddr,
    len: UserPtr<i32>,
    flags: i32,
) -> SysResult {
    let listener = socket_of(task, fd)?;
    if flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != 0 {
        return Err(Errno::EINVAL.into());
    }
    retry_blocking(task, Blocking::AsFile, move |task| {
        task.free_descriptor(0)?;
        let (opened, peer) = match task.model()?.accept(listener.handle(), flags) {
            Err(Errno::EAGAIN) => return Ok(Attempt::unready(&listener, libc::POLLIN, 0)),
            result => result?,
        };
        let file = task.world_file(opened);
        let socket = Socket::accepted(&listener, task.accepted_end(&listener, &file));
        let connection = OpenFile::new(file, socket);
        if out.0 != 0 {
            address::write(task, &peer, out, len)?;
        }
        task.install(connection, flags).map(Attempt::Done)
    })
}

fn sys_shutdown(task: &mut Task, fd: i32, how: i32) -> SysResult {
    task.model()?.shutdown(socket_of(task, fd)?.handle(), how)?;
    Ok(0)
}

fn sys_getsockname(task: &mut Task, fd: i32, out: UserAddr, len: UserPtr<i32>) -> SysResult {
    let name = task.model()?.local_address(socket_of(task, fd)?.handle())?;
    address::write(task, &name, out, len)?;
    Ok(0)
}

fn sys_getpeername(task: &mut Task, fd: i32, out: UserAddr, len: UserPtr<i32>) -> SysResult {
    let name = task.model()?.peer_address(socket_of(task, fd)?.handle())?;
    address::write(task, &name, out, len)?;
    Ok(0)
}
