//! Receiving from sockets.

use std::mem::offset_of;
use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::{BatchEntry, Header, address, control, field, socket_of};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::{Buffers, CHUNK, MAX_VECTORS, Scratch};
use crate::syscall::io::read::fault::{Room, socket_read_len};
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::world::Incoming;

syscalls! {
    recvfrom => sys_recvfrom, class(Receives(Buffer)),
        host(of(&[Fd, Received, Value, MessageFlags, Sized]).waiting(Input));
    recvmsg => sys_recvmsg, class(Receives(Message)),
        host(of(&[Fd, ReceivedMessage, MessageFlags]).waiting(Input));
    recvmmsg => sys_recvmmsg, class(Receives(Messages)),
        host(of(&[Fd, ReceivedMessages, Value, MessageFlags, InOut(Fixed(16))]).waiting(Input));
}

/// Where the parts of a message go, and how much of it has come.
struct Receiving {
    socket: Rc<OpenFile>,
    buffers: Buffers,
    flags: i32,
    /// The buffer for the sender's address, and its length.
    address: Option<(UserAddr, UserPtr<i32>)>,
    header: Option<(UserAddr, Header)>,
}

/// Urgent data and the error queue are never waited for.
fn blocking(flags: i32) -> Blocking {
    Blocking::unless(flags & (libc::MSG_DONTWAIT | libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0)
}

impl Receiving {
    fn from_header(
        task: &mut Task,
        socket: &Rc<OpenFile>,
        at: UserAddr,
        flags: i32,
    ) -> SysResult<Self> {
        let header: Header = task.read(UserPtr::new(at))?;
        let address_len = field(at, offset_of!(Header, address_len))?;
        if header.address != 0 && header.address_len < 0 {
            return Err(Errno::EINVAL.into());
        }
        Ok(Self {
            socket: Rc::clone(socket),
            buffers: header.buffers(task)?,
            flags,
            address: (header.address != 0).then_some((UserAddr(header.address), address_len)),
            header: Some((at, header)),
        })
    }

    fn run(mut self, task: &mut Task) -> SysResult {
        retry_blocking(task, blocking(self.flags), move |task| self.attempt(task))
    }

    fn attempt(&mut self, task: &mut Task) -> SysResult<Attempt> {
        let peeks = self.flags & libc::MSG_PEEK != 0;
        let waits_for_all = self.flags & libc::MSG_WAITALL != 0 && self.socket.is_stream_socket();
        if peeks {
            self.buffers.rewind();
        }
        loop {
            let before = self.buffers.done();
            match self.receive_chunk(task) {
                Ok(Incoming { len, control, .. })
                    if !waits_for_all
                        || len == 0
                        || !control.is_empty()
                        || self.buffers.remaining() == 0 =>
                {
                    return Ok(Attempt::Done((before + len) as u64));
                }
                Ok(_) if !peeks => {}
                Ok(Incoming { len, .. }) if len == CHUNK || self.has_ended() => {
                    return Ok(Attempt::Done(len as u64));
                }
                Ok(_) | Err(SysError::Guest(Errno::EAGAIN)) => {
                    return Ok(Attempt::unready(&self.socket, libc::POLLIN, self.buffers.done()));
                }
                Err(error) => return Attempt::failed(error, before),
            }
        }
    }

    /// Whether the peer will send no more, which peeking cannot show.
    fn has_ended(&self) -> bool {
        self.socket.has_events(libc::POLLRDHUP)
    }

    fn receive_chunk(&mut self, task: &mut Task) -> SysResult<Incoming> {
        // tcp(7): with `MSG_TRUNC` the bytes are thrown away, and the buffer is not touched.
        let discards = self.flags & libc::MSG_TRUNC != 0
            && self.socket.socket_property(libc::SO_PROTOCOL) == Some(libc::IPPROTO_TCP)
            && self.socket.is_stream_socket();
        let mut room = Scratch::new(if discards {
            self.buffers.remaining().min(CHUNK)
        } else {
            let room = Room::of(task, &self.socket, &self.buffers)?;
            socket_read_len(task, &self.socket, room, self.flags)?
        });
        let control_len = self.header.filter(|(_, header)| header.control != 0);
        let control_len =
            control_len.map_or(0, |(_, header)| header.control_len.min(control::MAX_LEN));
        let mut message =
            task.world().receive(self.socket.handle(), &mut room, control_len, self.flags)?;

        if !control::import(task, &self.socket, &mut message.control, self.flags)? {
            message.flags |= libc::MSG_CTRUNC;
        }
        room.truncate(message.len);
        let peeked = self.flags & libc::MSG_PEEK != 0;
        control::name_sender(task, &self.socket, &mut message.control, &room, peeked);
        if discards {
            self.buffers.advance(room.len());
        } else {
            self.buffers.scatter(task, &room)?;
        }
        if let Some((out, len)) = self.address.take() {
            address::write(task, &message.address, out, len)?;
        }
        if let Some((at, header)) = self.header {
            task.write_bytes(UserAddr(header.control), &message.control)?;
            task.write(field(at, offset_of!(Header, control_len))?, &message.control.len())?;
            task.write(field(at, offset_of!(Header, flags))?, &message.flags)?;
        }
        Ok(message)
    }
}

fn sys_recvfrom(
    task: &mut Task,
    fd: i32,
    buf: UserAddr,
    len: usize,
    flags: i32,
    address: UserAddr,
    address_len: UserPtr<i32>,
) -> SysResult {
    let (socket, buffers) = (socket_of(task, fd)?, Buffers::single(buf, len)?);
    let address = (address.0 != 0).then_some((address, address_len));
    Receiving { socket, buffers, flags, address, header: None }.run(task)
}

fn sys_recvmsg(task: &mut Task, fd: i32, header: UserAddr, flags: i32) -> SysResult {
    let socket = socket_of(task, fd)?;
    Receiving::from_header(task, &socket, header, flags)?.run(task)
}

/// As on Linux, the timeout is looked at only after each message.
fn sys_recvmmsg(
    task: &mut Task,
    fd: i32,
    entries: UserPtr<BatchEntry>,
    count: u32,
    flags: i32,
    timeout: UserPtr<Timespec>,
) -> SysResult {
    let limit = task.read_optional(timeout)?.map(|limit| limit.to_duration()).transpose()?;
    let deadline = limit.map(|limit| task.kernel.now().saturating_add(limit));
    let socket = socket_of(task, fd)?;
    let count = MAX_VECTORS.min(count as usize);
    let message_flags = flags & !(libc::MSG_WAITFORONE | libc::MSG_WAITALL);
    let receive_one = move |task: &mut Task, socket: &Rc<OpenFile>, index| -> SysResult<bool> {
        let entry = entries.at(index)?;
        let mut message = Receiving::from_header(task, socket, entry.addr(), message_flags)?;
        let Attempt::Done(len) = message.attempt(task)? else { return Ok(false) };
        BatchEntry::store_len(task, entry, len).map(|()| true)
    };
    let mut received = 0;
    retry_blocking(task, blocking(flags), move |task| {
        while received < count {
            match receive_one(task, &socket, received) {
                Ok(true) => received += 1,
                Ok(false) if received != 0 && flags & libc::MSG_WAITFORONE != 0 => break,
                Ok(false) => return Ok(Attempt::unready(&socket, libc::POLLIN, received)),
                Err(error) => return Attempt::failed(error, received),
            }
            if let Some(left) = deadline.map(|deadline| deadline.saturating_sub(task.kernel.now()))
            {
                task.write(timeout, &left.into())?;
                if left.is_zero() {
                    break;
                }
            }
        }
        Ok(Attempt::Done(received as u64))
    })
}
