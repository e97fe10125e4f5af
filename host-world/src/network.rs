//! The host's sockets, as far as the recorder uses them: one may be its output, or be spliced to that.

use std::{mem, ptr};

use rustix::fs::{Mode, OFlags};

use super::raw::{answer, fd, syscall};
use super::{HostWorld, outputs};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Address, Caller, ErrnoResult, Handle, Incoming, Network, Opened, Outgoing, is_plain_option,
    unix_path,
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

impl Network for HostWorld {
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

    fn import(&self, handle: Handle) -> ErrnoResult<Opened> {
        let opened = self.describe(handle)?;
        let stream = self.outputs.may_be(&opened).then(|| outputs::duplicated_by(handle)).flatten();
        Ok(Opened { stream, ..opened })
    }
}
