//! Sending and receiving.

use std::net::SocketAddr;
use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

use super::socket::{BUFFER_LEN, Link, Socket, State};
use super::{Destination, Family, Name, interfaces};
use crate::convert::fill;
use crate::description::{Object, Readiness};
use crate::queue::{ATOMIC_LEN, Packet, Signal};

const LONGEST_UDP: usize = 65507;

impl Socket {
    /// Gives how many of the packet's bytes were taken.
    pub fn send(self: &Rc<Self>, packet: Packet, to: Option<Destination>) -> ErrnoResult<usize> {
        self.take_error()?;
        let to = match (self.state(), to) {
            (State::Connected(link), _) => return self.send_along(&link, packet),
            (State::Refused, _) => return Err(Errno::EAGAIN),
            _ if self.is_tcp() || self.is_shut_for_writing.get() => return Err(Errno::EPIPE),
            _ if !self.is_datagram() => return Err(Errno::ENOTCONN),
            _ if self.family == Family::Netlink => Destination::Kernel,
            (_, Some(to)) => to,
            (State::Aimed(Name::Inet(address), _), None) => Destination::Inet(address),
            (State::Aimed(_, peer), None) => {
                Destination::Unix(peer.upgrade().ok_or(Errno::ECONNREFUSED)?)
            }
            _ if self.family.is_inet() => return Err(Errno::EDESTADDRREQ),
            _ => return Err(Errno::ENOTCONN),
        };
        let len = packet.bytes.len();
        match to {
            Destination::Unix(peer) => self.send_unix_datagram(&peer, packet)?,
            Destination::Inet(address) => self.send_udp(address, packet)?,
            Destination::Kernel => self.ask_kernel(&packet.bytes)?,
        }
        Ok(len)
    }

    fn send_along(&self, link: &Link, mut packet: Packet) -> ErrnoResult<usize> {
        if !self.has_come(link.since) {
            return Err(Errno::EAGAIN);
        }
        if self.is_output_over(link) {
            return Err(Errno::EPIPE);
        }
        let (len, room) = (packet.bytes.len(), link.outbox.room());
        if self.kind == libc::SOCK_SEQPACKET && len > BUFFER_LEN {
            return Err(Errno::EMSGSIZE);
        }
        if room < len.min(ATOMIC_LEN) || room == 0 {
            return Err(Errno::EAGAIN);
        }
        if self.kind == libc::SOCK_STREAM {
            packet.bytes.truncate(room);
        }
        let len = packet.bytes.len();
        if len == 0 && self.kind == libc::SOCK_STREAM {
        } else if link.outbox.is_closed() {
            // TCP learns only from the answer that nobody reads any more.
            self.inbox.send(self.net.arrival(link.node, self.node), Signal::Reset);
        } else {
            self.signal(link, Signal::Packet(packet));
        }
        Ok(len)
    }

    fn send_unix_datagram(&self, peer: &Self, mut packet: Packet) -> ErrnoResult<()> {
        match peer.state() {
            _ if peer.kind != self.kind => return Err(Errno::EPROTOTYPE),
            State::Aimed(_, its) if !std::ptr::eq(its.as_ptr(), self) => return Err(Errno::EPERM),
            _ if packet.bytes.len() > BUFFER_LEN => return Err(Errno::EMSGSIZE),
            _ if peer.inbox.is_closed() => return Err(Errno::EPIPE),
            _ if !peer.inbox.is_writable() => return Err(Errno::EAGAIN),
            _ => {}
        }
        if self.is_bound() {
            packet.from = self.family.encode(&self.own_name());
        }
        peer.inbox.send(self.net.clock.now() + self.delay.take(), Signal::Packet(packet));
        Ok(())
    }

    fn send_udp(self: &Rc<Self>, address: SocketAddr, mut packet: Packet) -> ErrnoResult<()> {
        if packet.bytes.len() > LONGEST_UDP {
            return Err(Errno::EMSGSIZE);
        }
        let [to, from] = self.endpoints(address)?;
        let (node, from) = (self.net.route(self.node, to.ip())?, Name::Inet(from));
        let arrival = self.net.arrival(self.node, node) + self.delay.take();
        let listens = |it: &Self| it.peer_name().ok().is_none_or(|name| name == from);
        let is_lost = self.net.shut_until(self.node, node).is_some();
        self.net.note_message([self.node, node], (!is_lost).then_some(arrival), &packet.bytes);
        match self.net.receiver(node, self.kind, to, listens) {
            _ if is_lost => {}
            Some(receiver) if receiver.inbox.is_writable() => {
                packet.from = receiver.family.encode(&from);
                receiver.inbox.send_unordered(arrival, Signal::Packet(packet));
            }
            None if self.peer_name().is_ok() || self.is_set(libc::SOL_IP, libc::IP_RECVERR) => {
                self.set_error(Errno::ECONNREFUSED, arrival);
            }
            _ => {}
        }
        Ok(())
    }

    fn ask_kernel(self: &Rc<Self>, request: &[u8]) -> ErrnoResult<()> {
        self.bind_if_unbound()?;
        let Name::Netlink(port) = self.own_name() else { return Err(Errno::EINVAL) };
        if !self.inbox.is_writable() {
            return Err(Errno::ENOBUFS);
        }
        for bytes in interfaces::answer_netlink(self.node, port, request)? {
            let from = self.family.encode(&Name::Netlink(0));
            let packet = Packet { bytes, from, ..Packet::default() };
            self.inbox.send(self.net.clock.now(), Signal::Packet(packet));
        }
        Ok(())
    }

    /// Gives the length, which for a message may exceed `buf`, and the rest of what was sent.
    pub fn receive(&self, buf: &mut [u8], peek: bool) -> ErrnoResult<(usize, Packet)> {
        match self.state() {
            _ if self.is_datagram() => self.take_error()?,
            State::Connected(_) | State::Refused => {}
            _ if self.is_tcp() || self.kind == libc::SOCK_SEQPACKET => return Err(Errno::ENOTCONN),
            _ => return Err(Errno::EINVAL),
        }
        if self.kind == libc::SOCK_STREAM && self.inbox.has_packet() {
            // Each read must have one sender, whom it names.
            let single = self.is_set(libc::SOL_SOCKET, libc::SO_PASSCRED);
            return Ok(self.inbox.take_bytes(buf, peek, single));
        }
        if let Some(packet) = self.inbox.take_message(peek) {
            fill(buf, &packet.bytes);
            return Ok((packet.bytes.len(), packet));
        }
        if !self.inbox.has_ended() {
            self.take_error()?;
        }
        if self.is_input_over() { Ok(Default::default()) } else { Err(Errno::EAGAIN) }
    }
}

/// Writing needs the caller's credentials, so it goes through [`Socket::send`].
impl Object for Socket {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        if buf.is_empty() { Ok(0) } else { Ok(self.receive(buf, false)?.0.min(buf.len())) }
    }

    fn peek(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        Ok(self.receive(buf, true)?.0.min(buf.len()))
    }

    fn readiness(&self) -> Readiness {
        self.poll()
    }

    fn unread(&self) -> Option<usize> {
        let first = || self.inbox.take_message(true).map_or(0, |packet| packet.bytes.len());
        Some(if self.is_datagram() { first() } else { self.inbox.unread() })
    }

    fn control(&self, request: u64, _value: u64, buf: &mut [u8]) -> ErrnoResult<()> {
        match request {
            libc::TIOCOUTQ | libc::SIOCOUTQNSD | hindsight_kernel::world::ioctl::SIOCATMARK => {
                buf.fill(0)
            }
            _ => interfaces::answer_request(self.node, request, buf)?,
        }
        Ok(())
    }
}
