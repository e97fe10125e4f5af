//! One socket of any family and type, and what `poll` says about it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Node};

use super::{Family, Name, Net};
use crate::description::{READABLE, Readiness, WRITABLE};
use crate::queue::{Queue, Signal};

/// Linux's default buffer size, and about what the two ends of its TCP hold together.
pub const BUFFER_LEN: usize = 212_992;
const TCP_BUFFER_LEN: usize = 2 << 20;

pub struct Socket {
    pub(super) net: Rc<Net>,
    pub(super) node: Node,
    pub family: Family,
    /// `SOCK_STREAM` and so on.
    pub(super) kind: i32,
    pub(super) name: RefCell<Option<Name>>,
    pub(super) state: RefCell<State>,
    /// What it has been sent. For a listener, that is connections.
    pub(super) inbox: Rc<Queue>,
    /// The user and the group that made it, or that made it listen.
    pub(super) owner: Cell<(u32, u32)>,
    pub(super) options: RefCell<BTreeMap<(i32, i32), Vec<u8>>>,
    /// An error to report once, from the given time on.
    pub(super) error: Cell<Option<(Errno, Duration)>>,
    pub(super) has_reported_reset: Cell<bool>,
    pub(super) is_shut_for_reading: Cell<bool>,
    pub(super) is_shut_for_writing: Cell<bool>,
    pub(super) is_unaccepted: Cell<bool>,
    /// How much later than usual the next thing that it sends arrives.
    pub delay: Cell<Duration>,
}

#[derive(Clone)]
pub enum State {
    Idle,
    Listening {
        backlog: usize,
    },
    /// The attempt to connect fails when the socket's error is due.
    Refused,
    Connected(Link),
    /// A datagram socket's default destination.
    Aimed(Name, Weak<Socket>),
}

#[derive(Clone)]
pub struct Link {
    pub outbox: Rc<Queue>,
    pub node: Node,
    pub name: Name,
    pub owner: (u32, u32),
    /// When the handshake is over.
    pub since: Duration,
    /// Whether `connect` has yet to say so.
    pub is_news: bool,
}

impl Socket {
    pub fn new(
        net: &Rc<Net>,
        owner: (u32, u32),
        domain: i32,
        kind: i32,
        protocol: i32,
    ) -> ErrnoResult<Rc<Self>> {
        use libc::{SOCK_DGRAM, SOCK_RAW, SOCK_SEQPACKET, SOCK_STREAM};
        let family = Family::numbered(domain)?;
        let kind = match (family, kind, protocol) {
            (_, ..1 | 11.., _) => return Err(Errno::EINVAL),
            (Family::Unix, SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET, 0 | libc::AF_UNIX) => kind,
            (Family::Netlink, SOCK_RAW | SOCK_DGRAM, libc::NETLINK_ROUTE) => SOCK_DGRAM,
            (_, SOCK_STREAM, 0 | libc::IPPROTO_TCP) if family.is_inet() => kind,
            (_, SOCK_DGRAM, 0 | libc::IPPROTO_UDP) if family.is_inet() => kind,
            (_, SOCK_RAW, _) if family.is_inet() => return Err(Errno::EPERM),
            _ => return Err(Errno::EPROTONOSUPPORT),
        };
        Ok(Self::on(net.clock.node.get(), net, owner, family, kind))
    }

    pub(super) fn on(
        node: Node,
        net: &Rc<Net>,
        owner: (u32, u32),
        family: Family,
        kind: i32,
    ) -> Rc<Self> {
        let inbox = match kind {
            libc::SOCK_STREAM if family.is_inet() => Queue::of_bytes(&net.clock, TCP_BUFFER_LEN),
            libc::SOCK_STREAM => Queue::of_bytes(&net.clock, BUFFER_LEN),
            _ => Queue::of_messages(&net.clock, BUFFER_LEN),
        };
        Rc::new(Self {
            net: Rc::clone(net),
            node,
            family,
            kind,
            name: RefCell::default(),
            state: RefCell::new(State::Idle),
            inbox: Rc::new(inbox),
            owner: Cell::new(owner),
            options: RefCell::default(),
            error: Cell::new(None),
            has_reported_reset: Cell::new(false),
            is_shut_for_reading: Cell::new(false),
            is_shut_for_writing: Cell::new(false),
            is_unaccepted: Cell::new(false),
            delay: Cell::default(),
        })
    }

    pub fn is_tcp(&self) -> bool {
        self.family.is_inet() && self.kind == libc::SOCK_STREAM
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.kind == libc::SOCK_DGRAM
    }

    pub(super) fn is_listening(&self) -> bool {
        matches!(*self.state.borrow(), State::Listening { .. })
    }

    pub(super) fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub(super) fn has_come(&self, time: Duration) -> bool {
        time <= self.net.clock.now()
    }

    pub fn owner(&self) -> (u32, u32) {
        self.owner.get()
    }

    pub fn own_name(&self) -> Name {
        self.name.borrow().clone().unwrap_or(self.family.unnamed())
    }

    pub fn peer_name(&self) -> ErrnoResult<Name> {
        match self.state() {
            State::Connected(_) if self.is_tcp() && self.inbox.is_reset() => Err(Errno::ENOTCONN),
            State::Connected(link) if self.has_come(link.since) => Ok(link.name),
            State::Aimed(name, _) => Ok(name),
            _ => Err(Errno::ENOTCONN),
        }
    }

    fn pending_error(&self) -> Option<Errno> {
        if self.inbox.is_reset() && !self.has_reported_reset.get() {
            // Linux's answer to a reset that follows an orderly end.
            return Some(if self.inbox.has_ended() { Errno::EPIPE } else { Errno::ECONNRESET });
        }
        self.error.get().filter(|&(_, due)| self.has_come(due)).map(|(errno, _)| errno)
    }

    /// Fails with the error that has not been reported, if there is one.
    pub(super) fn take_error(&self) -> ErrnoResult<()> {
        let Some(errno) = self.pending_error() else { return Ok(()) };
        self.has_reported_reset.set(self.inbox.is_reset());
        self.error.set(None);
        if matches!(self.state(), State::Refused) {
            self.state.replace(State::Idle);
        }
        Err(errno)
    }

    pub(super) fn set_error(&self, errno: Errno, due: Duration) {
        self.error.set(Some((errno, due)));
        self.net.clock.set_alarm(due);
    }

    /// Whether nothing more will come.
    pub(super) fn is_input_over(&self) -> bool {
        self.is_shut_for_reading.get() || self.inbox.has_ended() || self.inbox.is_reset()
    }

    pub(super) fn is_output_over(&self, link: &Link) -> bool {
        let is_refused = self.family == Family::Unix && link.outbox.is_closed();
        self.is_shut_for_writing.get() || self.inbox.is_reset() || is_refused
    }

    pub(super) fn poll(&self) -> Readiness {
        const INPUT_OVER: i16 = READABLE | libc::POLLRDHUP;
        let has_error = self.pending_error().is_some();
        let ready = Readiness::default()
            .input(self.inbox.has_packet(), self.inbox.arrivals())
            .with(has_error, libc::POLLERR)
            .with(self.is_input_over(), INPUT_OVER);
        match &*self.state.borrow() {
            State::Listening { .. } => ready,
            State::Refused => ready.with(has_error, INPUT_OVER | WRITABLE | libc::POLLHUP),
            State::Connected(link) if !self.has_come(link.since) => Readiness::default(),
            State::Connected(link) => {
                let is_over = self.is_output_over(link);
                let ready =
                    ready.output(is_over || link.outbox.is_writable(), link.outbox.vacancies());
                ready.with(is_over && self.is_input_over(), libc::POLLHUP)
            }
            State::Aimed(_, peer) if let Some(peer) = peer.upgrade() => {
                ready.output(peer.inbox.is_writable(), peer.inbox.vacancies())
            }
            _ => ready.with(true, WRITABLE).with(!self.is_datagram(), libc::POLLHUP),
        }
    }

    /// Sends something along a connection.
    pub(super) fn signal(&self, link: &Link, signal: Signal) {
        let arrival = match self.family {
            Family::Unix => self.net.clock.now(),
            _ => self.net.arrival(self.node, link.node),
        };
        let arrival = arrival + self.delay.take();
        if let Signal::Packet(packet) = &signal {
            self.net.note_message([self.node, link.node], Some(arrival), &packet.bytes);
        }
        link.outbox.send(arrival, signal);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.inbox.close();
        let had_unread = self.inbox.clear();
        if let State::Connected(link) = self.state() {
            let is_abrupt = had_unread
                || self.is_unaccepted.get()
                || self.is_tcp() && (self.aborts_on_close() || !self.net.is_powered(self.node));
            self.signal(&link, if is_abrupt { Signal::Reset } else { Signal::End });
        }
    }
}
