//! A thread that holds descriptors in a table of its own.
//!
//! `RLIMIT_NOFILE` bounds each table, so every keeper adds as much room again. Descriptors go to it and
//! come back over a socket, and stay the same open file descriptions.

#![allow(unsafe_code)] // gives a thread its own table of descriptors

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use hindsight_replay_log::spawn_with_signals_blocked;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

// A request is one of these and a descriptor's number in the keeper's table.
const PUT: i32 = 0;
const GET: i32 = 1;
const CLOSE: i32 = 2;
/// In place of a number in an answer.
const FAILED: i32 = -1;

/// Its thread ends when it is dropped.
pub struct Keeper {
    socket: OwnedFd,
    is_full: Cell<bool>,
}

impl Keeper {
    pub fn start() -> io::Result<Self> {
        let (socket, far_end) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (number, (report, started)) = (far_end.as_raw_fd(), std::sync::mpsc::channel());
        spawn_with_signals_blocked("keeper", move || match leave_table(number) {
            Ok(socket) => report.send(Ok(())).map_or((), |()| serve(&socket)),
            Err(error) => drop(report.send(Err(error))),
        })?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { socket, is_full: Cell::new(false) })
    }

    /// The number under which it keeps a copy, if it has room.
    pub fn put(&self, descriptor: BorrowedFd<'_>) -> Option<RawFd> {
        let answer = (!self.is_full.get()).then(|| self.ask([PUT, 0], Some(descriptor)))?;
        let number = answer.ok().map(|(number, _)| number).filter(|&number| number != FAILED);
        self.is_full.set(number.is_none());
        number
    }

    pub fn get(&self, number: RawFd) -> io::Result<OwnedFd> {
        self.ask([GET, number], None)?.1.ok_or(Errno::MFILE.into())
    }

    /// The descriptor is closed when this returns.
    pub fn close(&self, number: RawFd) {
        self.is_full.set(self.ask([CLOSE, number], None).is_err());
    }

    fn ask(
        &self,
        request: [i32; 2],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<(RawFd, Option<OwnedFd>)> {
        send(&self.socket, request, descriptor)?;
        receive(&self.socket).map(|([_, number], descriptor)| (number, descriptor))
    }
}

/// Gives this thread a table that holds nothing but its copy of the descriptor `kept`.
fn leave_table(kept: RawFd) -> io::Result<OwnedFd> {
    let close_range = |first: RawFd, last: RawFd| {
        // SAFETY: the flag detaches the table first, so no descriptor that anyone owns is closed.
        match unsafe {
            libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    close_range(kept + 1, RawFd::MAX)?;
    if kept > 0 {
        close_range(0, kept - 1)?;
    }
    // SAFETY: this table's copy has no other owner, and the thread uses no other descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(kept) })
}

fn serve(socket: &OwnedFd) {
    let mut held = BTreeMap::new();
    while let Ok(([request, mut number], descriptor)) = receive(socket) {
        match request {
            PUT => {
                number = descriptor.as_ref().map_or(FAILED, AsRawFd::as_raw_fd);
                held.extend(descriptor.map(|descriptor| (number, descriptor)));
            }
            CLOSE => drop(held.remove(&number)),
            _ => {}
        }
        let wanted = held.get(&number).filter(|_| request == GET).map(AsFd::as_fd);
        let answer = |descriptor| send(socket, [request, number], descriptor);
        if answer(wanted).or_else(|_| answer(None)).is_err() {
            return;
        }
    }
}

fn send(socket: &OwnedFd, words: [i32; 2], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let data = [IoSlice::new(zerocopy::IntoBytes::as_bytes(&words))];
    Ok(retry_on_intr(|| sendmsg(socket, &data, &mut ancillary, SendFlags::NOSIGNAL)).map(drop)?)
}

/// A descriptor for which the table has no room is left out.
fn receive(socket: &OwnedFd) -> io::Result<([i32; 2], Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut ancillary, mut words) = (RecvAncillaryBuffer::new(&mut space), [0; 2]);
    let mut data = [IoSliceMut::new(zerocopy::IntoBytes::as_mut_bytes(&mut words))];
    let got =
        retry_on_intr(|| recvmsg(socket, &mut data, &mut ancillary, RecvFlags::CMSG_CLOEXEC))?;
    let descriptor = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if got.bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok((words, descriptor)) }
}
