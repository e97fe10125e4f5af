//! The host's sockets.

use std::{mem, ptr};

use rustix::fs::{Mode, OFlags};

use super::descriptors::PRIVATE;
use super::raw::{self, answer, fd, syscall};
use super::table::Entry;
use super::{HostWorld, outputs};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Address, Caller, ErrnoResult, Handle, Incoming, Kind, Network, Opened, Outgoing,
    is_plain_option, unix_path,
};

/// The length of `struct sockaddr_storage`.
const ADDRESS_LEN: usize = 128;

/// Runs a call that fills in an address and its length.
fn with_address<T>(
    call: impl FnOnce(*mut u8, *mut u32) -> ErrnoResult<T>,
) -> ErrnoResult<(T, Vec<u8>)> {
    let mut address = [0; ADDRESS_LEN];
    let mut len = u32::try_from(ADDRESS_LEN).expect("it is small");
    let result = call(address.as_mut_ptr(), &raw mut len)?;
    Ok((result, address[..ADDRESS_LEN.min(len as usize)].to_vec()))
}

/// No socket call takes a directory, so the recorder visits the guest's for a relative path.
fn from_directory<T>(address: Address, call: impl FnOnce() -> ErrnoResult<T>) -> ErrnoResult<T> {
    if unix_path(address.bytes).is_none_or(|path| path.starts_with(b"/")) {
        return call();
    }
    let own = answer(rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()))?;
    answer(rustix::process::fchdir(fd(&address.directory)))?;
    let result = call();
    answer(rustix::process::fchdir(own))?;
    result
}

fn message_header(vector: &mut libc::iovec) -> libc::msghdr {
    // SAFETY: all zeros is a message with no parts.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = vector;
    header.msg_iovlen = 1;
    header
}

impl HostWorld {
    fn add_socket(&self, handle: Handle, flags: i32) -> Opened {
        self.table.add_new(handle, Kind::Socket, libc::O_RDWR | (flags & libc::O_NONBLOCK))
    }
}

impl Network for HostWorld {
    fn socket(&self, who: Caller, domain: i32, kind: i32, protocol: i32) -> ErrnoResult<Opened> {
        // SAFETY: the call takes no pointers.
        let call = || unsafe { syscall!(SYS_socket, domain, kind | PRIVATE, protocol) };
        Ok(self.add_socket(raw::handle(self.switcher.as_caller(who, call)?), kind))
    }

    fn socket_pair(
        &self,
        who: Caller,
        domain: i32,
        kind: i32,
        protocol: i32,
    ) -> ErrnoResult<[Opened; 2]> {
        let mut pair = [Handle(-1); 2];
        let ends = pair.as_mut_ptr();
        // SAFETY: the call writes two ints, and a handle is one.
        let call = || unsafe { syscall!(SYS_socketpair, domain, kind | PRIVATE, protocol, ends) };
        self.switcher.as_caller(who, call)?;
        Ok(pair.map(|handle| self.add_socket(handle, kind)))
    }

    fn bind(&self, who: Caller, socket: Handle, address: Address) -> ErrnoResult<()> {
        let bytes = address.bytes;
        // SAFETY: the pointer and the length describe one slice.
        let call = || unsafe { syscall!(SYS_bind, socket, bytes.as_ptr(), bytes.len()) };
        from_directory(address, || self.switcher.creating(who, call)).map(drop)
    }

    fn connect(&self, who: Caller, socket: Handle, address: Address) -> ErrnoResult<()> {
        let bytes = address.bytes;
        // SAFETY: the pointer and the length describe one slice.
        let call = || unsafe { syscall!(SYS_connect, socket, bytes.as_ptr(), bytes.len()) };
        let connect = || from_directory(address, || self.switcher.as_caller(who, call)).map(drop);
        if !self.table.get(socket).shared {
            return connect();
        }
        // Nothing else keeps `connect` from waiting. Until it is connected, the socket's other
        // holders have no call to make that the flag could disturb.
        let flags = raw::status_flags(socket)?;
        raw::set_status_flags(socket, flags | libc::O_NONBLOCK)?;
        let result = connect();
        raw::set_status_flags(socket, flags)?;
        result
    }

    fn listen(&self, who: Caller, socket: Handle, backlog: i32) -> ErrnoResult<()> {
        self.switcher.as_caller(who, || answer(rustix::net::listen(fd(&socket), backlog)))
    }

    fn accept(&self, socket: Handle, flags: i32) -> ErrnoResult<(Opened, Vec<u8>)> {
        if self.table.get(socket).shared
            && answer(rustix::net::sockopt::socket_acceptconn(fd(&socket)))?
            && !raw::is_ready(socket, libc::POLLIN)
        {
            return Err(Errno::EAGAIN);
        }
        // SAFETY: `with_address` passes a buffer and its length.
        let call = |address, len| unsafe { syscall!(SYS_accept4, socket, address, len, PRIVATE) };
        match with_address(call) {
            Ok((new, peer)) => Ok((self.add_socket(raw::handle(new), flags), peer)),
            Err(Errno::EINTR) => Err(Errno::EAGAIN),
            Err(error) => Err(error),
        }
    }

    fn shutdown(&self, socket: Handle, how: i32) -> ErrnoResult<()> {
        // SAFETY: the call takes no pointers.
        unsafe { syscall!(SYS_shutdown, socket, how) }.map(drop)
    }

    fn local_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>> {
        // SAFETY: `with_address` passes a buffer and its length.
        Ok(with_address(|name, len| unsafe { syscall!(SYS_getsockname, socket, name, len) })?.1)
    }

    fn peer_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>> {
        // SAFETY: `with_address` passes a buffer and its length.
        Ok(with_address(|name, len| unsafe { syscall!(SYS_getpeername, socket, name, len) })?.1)
    }

    fn option(
        &self,
        socket: Handle,
        level: i32,
        name: i32,
        buf: &mut [u8],
    ) -> (ErrnoResult<()>, usize) {
        if !is_plain_option(level, name) {
            return (Err(Errno::ENOPROTOOPT), 0);
        }
        let mut len = u32::try_from(buf.len()).unwrap_or(u32::MAX);
        // SAFETY: a plain option is at most `len` bytes of data.
        let result = unsafe {
            syscall!(SYS_getsockopt, socket, level, name, buf.as_mut_ptr(), &raw mut len)
        };
        (result.map(drop), len as usize)
    }

    fn set_option(
        &self,
        who: Caller,
        socket: Handle,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> ErrnoResult<()> {
        if !is_plain_option(level, name) {
            return Err(Errno::ENOPROTOOPT);
        }
        let (start, len) = (value.as_ptr(), value.len());
        // SAFETY: a plain option is at most `len` bytes of data.
        let call = || unsafe { syscall!(SYS_setsockopt, socket, level, name, start, len) };
        // Servers set these two for every request, and they need no right.
        let common = level == libc::SOL_TCP && matches!(name, libc::TCP_NODELAY | libc::TCP_CORK);
        if common { call() } else { self.switcher.as_caller(who, call) }.map(drop)
    }

    fn attach_filter(&self, socket: Handle, name: i32, program: &[u8]) -> ErrnoResult<()> {
        if !matches!(name, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_REUSEPORT_CBPF) {
            return Err(Errno::ENOPROTOOPT);
        }
        let len = u16::try_from(program.len() / size_of::<libc::sock_filter>());
        let filter = program.as_ptr().cast_mut().cast();
        let program = libc::sock_fprog { len: len.map_err(|_| Errno::EINVAL)?, filter };
        let (value, len) = (&raw const program, size_of::<libc::sock_fprog>());
        // SAFETY: the structure points to as many instructions as it says, which are only read.
        unsafe { syscall!(SYS_setsockopt, socket, libc::SOL_SOCKET, name, value, len) }.map(drop)
    }

    fn send(
        &self,
        who: Caller,
        socket: Handle,
        message: Outgoing,
        flags: i32,
    ) -> ErrnoResult<usize> {
        let Outgoing { data, address, control } = message;
        let mut vector =
            libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
        let mut header = message_header(&mut vector);
        if let Some(Address { bytes, .. }) = address {
            header.msg_name = bytes.as_ptr().cast_mut().cast();
            header.msg_namelen = u32::try_from(bytes.len()).map_err(|_| Errno::EINVAL)?;
        }
        header.msg_control = control.as_ptr().cast_mut().cast();
        header.msg_controllen = control.len();
        let flags = (flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) & !libc::MSG_ZEROCOPY;
        // SAFETY: every part of the message is a live slice, and is only read during the call.
        let call = || unsafe { syscall!(SYS_sendmsg, socket, &raw const header, flags) };
        match address {
            Some(address) => from_directory(address, || self.switcher.as_caller(who, call)),
            None if !control.is_empty() => self.switcher.as_caller(who, call),
            None => call(),
        }
    }

    fn receive(
        &self,
        socket: Handle,
        buf: &mut [u8],
        control_len: usize,
        flags: i32,
    ) -> ErrnoResult<Incoming> {
        let mut vector = libc::iovec { iov_base: buf.as_mut_ptr().cast(), iov_len: buf.len() };
        let mut header = message_header(&mut vector);
        let mut control = vec![0u8; control_len];
        if control_len != 0 {
            header.msg_control = control.as_mut_ptr().cast();
            header.msg_controllen = control_len;
        }
        let host_flags = flags | libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        // SAFETY: every part of the message is a live buffer of the stated length.
        let (len, address) = with_address(|address, address_len| unsafe {
            header.msg_name = address.cast();
            header.msg_namelen = *address_len;
            let len = syscall!(SYS_recvmsg, socket, &raw mut header, host_flags);
            *address_len = header.msg_namelen;
            len
        })?;
        control.truncate(header.msg_controllen);
        let flags = header.msg_flags & (flags | !libc::MSG_CMSG_CLOEXEC);
        Ok(Incoming { len, address, control, flags })
    }

    fn interfaces(&self, socket: Handle, buf: Option<&mut [u8]>) -> ErrnoResult<usize> {
        let (len, start) = buf.map_or((0, ptr::null_mut()), |buf| (buf.len(), buf.as_mut_ptr()));
        let mut request = [len, start.expose_provenance()];
        // SAFETY: `struct ifconf` is a length, padded to a word, and a buffer that long or null.
        unsafe { syscall!(SYS_ioctl, socket, libc::SIOCGIFCONF, request.as_mut_ptr()) }?;
        Ok(request[0])
    }

    fn export(&self, handle: Handle) -> ErrnoResult<()> {
        let entry = self.table.get(handle);
        let flags = raw::status_flags(handle)?;
        if flags & entry.hidden_flags & libc::O_NONBLOCK != 0 {
            raw::set_status_flags(handle, flags & !libc::O_NONBLOCK)?;
        }
        let hidden_flags = entry.hidden_flags & !libc::O_NONBLOCK;
        self.table.set(handle, Entry { shared: true, hidden_flags, ..entry });
        Ok(())
    }

    fn import(&self, handle: Handle) -> ErrnoResult<Opened> {
        let stream = outputs::duplicated_by(handle);
        Ok(Opened { stream, ..self.table.add_shared(handle)? })
    }
}
