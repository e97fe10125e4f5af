//! A socket as an open file.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::netlink::Port;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::buffers::MAX_DATAGRAM;
use crate::file::world_file::WorldFile;
use crate::file::{FileOps, OpenFile};
use crate::socket::unix::UnixEnd;
use crate::task::Task;
use crate::time::Timeval;
use crate::world::{Address, ErrnoResult};

pub struct Socket {
    family: Family,
    /// False only if it is known to have neither `SO_RCVTIMEO` nor `SO_SNDTIMEO`.
    may_time_out: Cell<bool>,
}

enum Family {
    /// A Unix socket that a guest made.
    Unix(Rc<UnixEnd>),
    /// A netlink socket that a guest made.
    Netlink(Port),
    Other,
}

impl Socket {
    /// One that a guest has just made.
    pub fn new(file: &WorldFile, domain: i32) -> Self {
        let family = match domain {
            libc::AF_UNIX => Family::Unix(UnixEnd::new(file.is_stream_socket())),
            libc::AF_NETLINK => Family::Netlink(Port::default()),
            _ => Family::Other,
        };
        Self { family, may_time_out: Cell::new(false) }
    }

    /// One that was inherited or received, and so may have any options.
    pub fn foreign(end: Option<Rc<UnixEnd>>) -> Self {
        Self { family: end.map_or(Family::Other, Family::Unix), may_time_out: Cell::new(true) }
    }

    /// A connection has the timeouts of its listener.
    pub fn accepted(listener: &OpenFile, end: Option<Rc<UnixEnd>>) -> Self {
        let socket = Self::foreign(end);
        socket.may_time_out.set(listener.downcast::<Self>().is_none_or(|it| it.may_time_out.get()));
        socket
    }

    pub fn note_timeout_set(&self) {
        self.may_time_out.set(true);
    }
}

/// The kernel's record of a Unix socket that a guest made.
pub fn unix_end(file: &OpenFile) -> Option<&Rc<UnixEnd>> {
    match &file.downcast::<Socket>()?.family {
        Family::Unix(end) => Some(end),
        _ => None,
    }
}

/// Call before a socket is used, with the address that the guest binds it to if it does. Says whether
/// this has bound the socket.
pub fn autobind(task: &Task, file: &OpenFile, asked: Option<&[u8]>) -> bool {
    netlink_port(file).and_then(|port| port.address(task.pid, asked)).is_some_and(|name| {
        let address = Address { bytes: name.as_bytes(), directory: task.files().cwd().handle() };
        task.model().and_then(|model| model.bind(task.caller(), file.handle(), address)).is_ok()
    })
}

pub fn netlink_port(file: &OpenFile) -> Option<&Port> {
    match &file.downcast::<Socket>()?.family {
        Family::Netlink(port) => Some(port),
        _ => None,
    }
}

impl FileOps for Socket {
    fn begin_write(&self, task: &Task, file: &OpenFile, len: usize) -> ErrnoResult<usize> {
        autobind(task, file, None);
        chunk_len(file, len)
    }

    fn write(
        &self,
        task: &mut Task,
        file: &OpenFile,
        offset: Option<i64>,
        bytes: &[u8],
        flags: u32,
    ) -> SysResult<usize> {
        let len = file.write_to_world(offset, bytes, flags)?;
        task.note_sent(file, None, None, &bytes[..len]);
        Ok(len)
    }

    fn wait_limit(
        &self,
        task: &Task,
        file: &OpenFile,
        events: i16,
    ) -> Option<(Duration, ErrnoResult<u64>)> {
        if self.may_time_out.get() {
            Some((socket_timeout(task, file, events)?, Err(Errno::EAGAIN)))
        } else {
            None
        }
    }
}

const STREAM_CHUNK: usize = 256 << 10;

/// How many of `len` bytes to hand to the socket at a time. A datagram cannot be divided.
fn chunk_len(socket: &OpenFile, len: usize) -> ErrnoResult<usize> {
    if len <= STREAM_CHUNK || socket.is_stream_socket() {
        Ok(STREAM_CHUNK)
    } else if len <= MAX_DATAGRAM {
        Ok(len)
    } else {
        Err(Errno::EMSGSIZE)
    }
}

fn socket_timeout(task: &Task, socket: &OpenFile, events: i16) -> Option<Duration> {
    let name = if events == libc::POLLOUT { libc::SO_SNDTIMEO } else { libc::SO_RCVTIMEO };
    let mut limit = Timeval::new_zeroed();
    task.world().option(socket.handle(), libc::SOL_SOCKET, name, limit.as_mut_bytes()).0.ok()?;
    limit.to_duration().ok().filter(|limit| !limit.is_zero())
}
