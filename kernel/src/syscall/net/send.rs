//! Sending on sockets.

use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::address::{self, SocketAddress};
use super::{BatchEntry, Header, control, socket_of};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::{Buffers, MAX_VECTORS};
use crate::file::sink::{self, PendingWrite};
use crate::socket::unix::Sender;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::Outgoing;

syscalls! {
    sendto => sys_sendto, class(Writes(Buffer)),
        host(of(&[Sink, Sent, Value, MessageFlags, In(Items(5, 1))]).waiting(Output).or(net::binding));
    sendmsg => sys_sendmsg, class(Writes(Message)),
        host(of(&[Sink, SentMessage, MessageFlags]).waiting(Output).or(net::binding));
    sendmmsg => sys_sendmmsg, class(Writes(Messages)),
        host(of(&[Sink, SentMessages, Value, MessageFlags]).waiting(Output).or(net::binding));
}

/// A message, and how much of it has gone.
struct Sending {
    socket: Rc<OpenFile>,
    buffers: Buffers,
    flags: i32,
    address: Option<SocketAddress>,
    control: Vec<u8>,
    passed_files: Vec<Rc<OpenFile>>,
    claimed_sender: Option<Sender>,
}

impl Sending {
    fn new(socket: &Rc<OpenFile>, buffers: Buffers, flags: i32) -> Self {
        let socket = Rc::clone(socket);
        Self {
            socket,
            buffers,
            flags,
            address: None,
            control: Vec::new(),
            passed_files: Vec::new(),
            claimed_sender: None,
        }
    }

    fn from_header(
        task: &mut Task,
        socket: &Rc<OpenFile>,
        header: UserAddr,
        flags: i32,
    ) -> SysResult<Self> {
        let header: Header = task.read(UserPtr::new(header))?;
        let mut message = Self::new(socket, header.buffers(task)?, flags);
        if header.address != 0 && header.address_len != 0 {
            let len = header.address_len.min(address::MAX_LEN);
            message.address = Some(SocketAddress::read(task, UserAddr(header.address), len)?);
        }
        if header.control_len > control::MAX_LEN {
            return Err(Errno::ENOBUFS.into());
        }
        message.control = task.read_bytes(UserAddr(header.control), header.control_len)?;
        (message.passed_files, message.claimed_sender) =
            control::export(task, &mut message.control)?;
        Ok(message)
    }

    fn run(mut self, task: &mut Task) -> SysResult {
        retry_blocking(task, blocking(self.flags), move |task| self.attempt(task))
    }

    fn attempt(&mut self, task: &mut Task) -> SysResult<Attempt> {
        let chunk = self.socket.ops().begin_write(task, &self.socket, self.buffers.remaining())?;
        loop {
            let wanted = self.buffers.remaining().min(chunk);
            let result = self.send_chunk(task, wanted);
            let done = self.buffers.done();
            match result {
                Ok(_) if self.buffers.remaining() == 0 => return Ok(Attempt::Done(done as u64)),
                Ok(len) if len == wanted => {}
                Ok(_) | Err(SysError::Guest(Errno::EAGAIN)) => {
                    return Ok(Attempt::unready(&self.socket, libc::POLLOUT, done));
                }
                // With `MSG_FASTOPEN` the call connects first.
                Err(SysError::Guest(Errno::EINPROGRESS | Errno::EALREADY)) if self.may_wait() => {
                    self.forget_first_chunk_extras();
                    return Ok(Attempt::unready(&self.socket, libc::POLLOUT, done));
                }
                Err(SysError::Guest(errno))
                    if done == 0 && self.flags & libc::MSG_NOSIGNAL == 0 =>
                {
                    return Err(sink::signal_failure(task, &self.socket, errno));
                }
                Err(error) => return Attempt::failed(error, done),
            }
        }
    }

    fn may_wait(&self) -> bool {
        self.flags & libc::MSG_DONTWAIT == 0 && !self.socket.is_nonblocking()
    }

    fn send_chunk(&mut self, task: &mut Task, wanted: usize) -> SysResult<usize> {
        let data = self.buffers.gather(task, wanted)?;
        if data.len() < wanted {
            return Err(Errno::EFAULT.into());
        }
        // The urgent byte is the last of the whole message.
        let is_last = wanted == self.buffers.remaining();
        let flags = if is_last { self.flags } else { self.flags & !libc::MSG_OOB };
        let address = self.address.as_ref().map(SocketAddress::get);
        let message = Outgoing { data: &data, address, control: &self.control };
        let len =
            task.world().send(task.caller(), self.socket.handle(), message, flags)?.min(wanted);
        task.note_sent(&self.socket, address, self.claimed_sender, &data[..len]);
        for file in &self.passed_files {
            let receiver = task.receiver(&self.socket, address);
            task.kernel.passed_outputs.note_sent(file, receiver.as_ref());
        }
        PendingWrite::new(task, &self.socket, None, 0)?.wrote(
            task,
            &data[..len],
            Some(&mut self.buffers),
        )?;
        self.forget_first_chunk_extras();
        Ok(len)
    }

    fn forget_first_chunk_extras(&mut self) {
        self.flags &= !libc::MSG_FASTOPEN;
        self.address = None;
        self.control.clear();
        self.passed_files.clear();
    }
}

pub(super) fn blocking(flags: i32) -> Blocking {
    Blocking::unless(flags & libc::MSG_DONTWAIT != 0)
}

fn sys_sendto(
    task: &mut Task,
    fd: i32,
    buf: UserAddr,
    len: usize,
    flags: i32,
    address: UserAddr,
    address_len: i32,
) -> SysResult {
    let mut message = Sending::new(&socket_of(task, fd)?, Buffers::single(buf, len)?, flags);
    if address.0 != 0 {
        message.address = Some(SocketAddress::read(task, address, address_len)?);
    }
    message.run(task)
}

fn sys_sendmsg(task: &mut Task, fd: i32, header: UserAddr, flags: i32) -> SysResult {
    let socket = socket_of(task, fd)?;
    Sending::from_header(task, &socket, header, flags)?.run(task)
}

fn sys_sendmmsg(
    task: &mut Task,
    fd: i32,
    entries: UserPtr<BatchEntry>,
    count: u32,
    flags: i32,
) -> SysResult {
    let socket = socket_of(task, fd)?;
    let count = MAX_VECTORS.min(count as usize);
    let (mut sent, mut under_way) = (0, None);
    retry_blocking(task, blocking(flags), move |task| {
        while sent < count {
            let entry = entries.at(sent)?;
            let mut attempt = |task: &mut Task| -> SysResult<Option<Sending>> {
                let mut message = match under_way.take() {
                    Some(message) => message,
                    None => Sending::from_header(task, &socket, entry.addr(), flags)?,
                };
                let is_done = matches!(message.attempt(task)?, Attempt::Done(_));
                BatchEntry::store_len(task, entry, message.buffers.done() as u64)?;
                Ok((!is_done).then_some(message))
            };
            match attempt(task) {
                Ok(None) => sent += 1,
                Ok(Some(message)) => {
                    // A message that is partly sent counts, should the call end here.
                    let begun = usize::from(message.buffers.done() != 0);
                    under_way = Some(message);
                    return Ok(Attempt::unready(&socket, libc::POLLOUT, sent + begun));
                }
                Err(error) => return Attempt::failed(error, sent),
            }
        }
        Ok(Attempt::Done(sent as u64))
    })
}
