//! Passing descriptors between the VMM and a helper, over the socket that all helpers share.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hindsight_abi::layout::{REPLY, SCRATCH};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use zerocopy::IntoBytes;

use super::batch::Call;
use super::real::Own;
use super::{Helper, arg};
use crate::error::{Doing, VmmError};

const ACTION: &str = "pass a file to or from a helper process";
// A msghdr, its iovec, the byte, and a cmsghdr with its descriptor.
const VECTOR: u64 = 64;
const BYTE: u64 = 80;
const CONTROL: u64 = 96;
const WORDS: usize = 15;
/// Where a descriptor that a helper receives gets its number.
const RECEIVED: u64 = REPLY.start + CONTROL + 16;

/// The words of a message at `start` that carries one descriptor.
fn message(start: u64, descriptor: u32) -> [u64; WORDS] {
    let rights = arg(libc::SOL_SOCKET) | arg(libc::SCM_RIGHTS) << 32;
    let (vector, byte, control) = (start + VECTOR, start + BYTE, start + CONTROL);
    [0, 0, vector, 1, control, 24, 0, 0, byte, 1, 0, 0, 20, rights, descriptor.into()]
}

pub(super) fn send(socket: impl AsFd, descriptor: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut ancillary, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor]);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)
        .map(drop)
}

/// Does not wait.
pub(super) fn receive(socket: impl AsFd) -> Result<OwnedFd, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut ancillary, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut byte)], &mut ancillary, flags)?;
    let received = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    received.ok_or(Errno::MFILE)
}

impl Helper {
    /// Has the helper receive the file, and then make `calls`. Gives the number that it got, unless the
    /// helper had none free, and the result of the calls.
    fn receive_then(
        &self,
        file: BorrowedFd<'_>,
        flags: i32,
        calls: &[Call],
    ) -> Result<(Option<u64>, io::Result<u64>), VmmError> {
        let arguments = [self.own(Own::Socket)?, REPLY.start, arg(flags | libc::MSG_DONTWAIT)];
        let calls = [&[Call::new(libc::SYS_recvmsg, &arguments)], calls].concat();
        send(&self.pool.socket, file).doing(ACTION)?;
        let mut reply = [0u64; WORDS];
        let result = self.with_reply(reply.as_mut_bytes(), || {
            self.shared().write_words(REPLY.start, &message(REPLY.start, u32::MAX));
            self.batch(&calls)
        });
        let number = u32::try_from(reply[WORDS - 1]).ok().filter(|&number| number != u32::MAX);
        // If it has died, the next helper must not find the file in place of its own.
        if number.is_none() && receive(&self.pool.far_end).is_ok() {
            return Ok((Some(0), result?));
        }
        Ok((number.map(u64::from), result?))
    }

    /// The same, past the guest's limit on descriptors if need be.
    fn receive_anyway(
        &self,
        file: BorrowedFd<'_>,
        calls: &[Call],
    ) -> Result<(u64, io::Result<u64>), VmmError> {
        let mut received = self.receive_then(file, 0, calls)?;
        if received.0.is_none() && self.is_real() {
            received = self.without_descriptor_limit(|| self.receive_then(file, 0, calls))?;
        }
        Ok((received.0.ok_or(Errno::MFILE).doing(ACTION)?, received.1))
    }

    /// Gives the helper a copy of a descriptor, and says what number it has there.
    pub fn lend(&self, file: BorrowedFd<'_>) -> Result<u64, VmmError> {
        self.receive_anyway(file, &[]).map(|(number, _)| number)
    }

    /// Gives a real process's guest a copy of a descriptor, as a call that makes one would.
    pub fn give(&self, file: BorrowedFd<'_>, closes_on_exec: bool) -> Result<u64, VmmError> {
        let flags = if closes_on_exec { libc::MSG_CMSG_CLOEXEC } else { 0 };
        self.receive_then(file, flags, &[])?.0.ok_or_else(|| VmmError::Refused(Errno::MFILE.into()))
    }

    /// Makes calls of `mmap` that map the file, whatever they give as their descriptor. The helper keeps none.
    pub fn map_file(
        &self,
        file: BorrowedFd<'_>,
        mappings: &[[u64; 6]],
    ) -> Result<io::Result<u64>, VmmError> {
        let map = |args: &[u64; 6]| Call::new(libc::SYS_mmap, args).loading(4, RECEIVED);
        let close = Call::new(libc::SYS_close, &[]).loading(0, RECEIVED);
        let calls = Vec::from_iter(mappings.iter().map(map).chain([close]));
        self.receive_anyway(file, &calls).map(|(_, result)| result)
    }

    /// A copy of one of the helper's descriptors. The inner error is the helper's.
    pub fn borrow(&self, descriptor: u32) -> Result<io::Result<OwnedFd>, VmmError> {
        if let Some(file) = self.is_real().then(|| self.copy_descriptor(descriptor)).flatten() {
            return Ok(Ok(file));
        }
        let arguments = [self.own(Own::Socket)?, SCRATCH.start, arg(libc::MSG_NOSIGNAL)];
        self.shared().write_words(SCRATCH.start, &message(SCRATCH.start, descriptor));
        let sent = self.plain_syscall(libc::SYS_sendmsg, &arguments)?;
        Ok(sent.and_then(|_| Ok(receive(&self.pool.socket)?)))
    }

    pub fn close(&self, descriptor: u64) -> Result<(), VmmError> {
        self.require("close a helper's descriptor", libc::SYS_close, &[descriptor]).map(drop)
    }
}
