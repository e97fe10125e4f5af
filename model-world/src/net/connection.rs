//! Making, accepting and ending connections.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::socket::{Link, Socket, State};
use super::{Family, Name};
use crate::queue::{Packet, Signal};
use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

/// Linux's default `somaxconn`.
const LONGEST_BACKLOG: usize = 4096;

/// An address, with the socket that has it if that is a Unix one.
pub enum Destination {
    Unix(Rc<Socket>),
    Inet(SocketAddr),
    Kernel,
}

impl Socket {
    fn link_to(&self, peer: &Self, since: Duration, is_news: bool) {
        let (outbox, name, owner) = (Rc::clone(&peer.inbox), peer.own_name(), peer.owner.get());
        let link = Link { outbox, node: peer.node, name, owner, since, is_news };
        self.state.replace(State::Connected(link));
    }

    pub fn pair(first: &Rc<Self>, second: &Rc<Self>) {
        for (socket, peer) in [(first, second), (second, first)] {
            if socket.is_datagram() {
                socket.state.replace(State::Aimed(peer.own_name(), Rc::downgrade(peer)));
            } else {
                socket.link_to(peer, Duration::ZERO, false);
            }
        }
    }

    pub fn listen(self: &Rc<Self>, owner: (u32, u32), backlog: i32) -> ErrnoResult<()> {
        match self.state() {
            _ if self.is_datagram() => return Err(Errno::EOPNOTSUPP),
            State::Idle | State::Listening { .. } if self.is_bound() || self.is_tcp() => {}
            _ => return Err(Errno::EINVAL),
        }
        self.bind_if_unbound()?;
        self.inet_name().map_or(Ok(()), |address| self.check_port(address))?;
        let backlog = usize::try_from(backlog).unwrap_or(usize::MAX).min(LONGEST_BACKLOG);
        self.owner.set(owner);
        self.state.replace(State::Listening { backlog });
        Ok(())
    }

    /// Gives the connection and its peer's name.
    pub fn accept(&self) -> ErrnoResult<(Rc<Self>, Name)> {
        if !self.is_listening() || self.is_shut_for_reading.get() {
            return Err(if self.is_datagram() { Errno::EOPNOTSUPP } else { Errno::EINVAL });
        }
        let arrived = self.inbox.take_message(false).and_then(|mut it| it.attachments.pop());
        let socket: Rc<Self> = arrived.and_then(|it| it.downcast().ok()).ok_or(Errno::EAGAIN)?;
        socket.is_unaccepted.set(false);
        let State::Connected(link) = socket.state() else { return Err(Errno::EAGAIN) };
        Ok((socket, link.name))
    }

    /// The address that a packet is really sent to, and the one that it comes from.
    pub(super) fn endpoints(self: &Rc<Self>, mut to: SocketAddr) -> ErrnoResult<[SocketAddr; 2]> {
        if to.is_ipv4()
            && self.family == Family::Inet6
            && self.is_set(libc::SOL_IPV6, libc::IPV6_V6ONLY)
        {
            return Err(Errno::ENETUNREACH);
        }
        self.net.route(self.node, to.ip())?;
        self.bind_if_unbound().or(Err(Errno::EADDRNOTAVAIL))?;
        let loopback: IpAddr =
            if to.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        if to.ip().is_unspecified() {
            to.set_ip(loopback);
        }
        let mut from = self.inet_name().ok_or(Errno::EINVAL)?;
        if from.ip().is_unspecified() {
            from.set_ip(if to.ip().is_loopback() { loopback } else { self.node.address().into() });
        }
        if from.is_ipv4() == to.is_ipv4() { Ok([to, from]) } else { Err(Errno::ENETUNREACH) }
    }

    /// Fails with `EINPROGRESS` or `EALREADY` while the outcome is not known. Asking again gives it.
    pub fn connect(
        self: &Rc<Self>,
        to: Destination,
        owner: (u32, u32),
        waits: bool,
    ) -> ErrnoResult<()> {
        match (self.state(), to) {
            (_, to) if self.is_datagram() => self.aim(to),
            (State::Idle, Destination::Unix(listener)) => self.connect_unix(&listener, owner),
            (State::Idle, Destination::Inet(address)) => {
                self.connect_tcp(address)?;
                match waits.then(|| self.outcome()) {
                    None | Some(Err(Errno::EALREADY)) => Err(Errno::EINPROGRESS),
                    Some(outcome) => outcome,
                }
            }
            (State::Idle | State::Listening { .. }, _) => Err(Errno::EINVAL),
            _ => self.outcome(),
        }
    }

    fn outcome(&self) -> ErrnoResult<()> {
        if matches!(self.state(), State::Refused) {
            self.take_error()?;
        }
        match &mut *self.state.borrow_mut() {
            State::Connected(link) if self.has_come(link.since) => {
                if std::mem::take(&mut link.is_news) { Ok(()) } else { Err(Errno::EISCONN) }
            }
            _ => Err(Errno::EALREADY),
        }
    }

    fn aim(self: &Rc<Self>, to: Destination) -> ErrnoResult<()> {
        self.state.replace(match to {
            Destination::Unix(peer) if peer.kind != self.kind => return Err(Errno::EPROTOTYPE),
            Destination::Unix(peer) => State::Aimed(peer.own_name(), Rc::downgrade(&peer)),
            Destination::Inet(address) => {
                let [to, from] = self.endpoints(address)?;
                self.name.replace(Some(Name::Inet(from)));
                State::Aimed(Name::Inet(to), Weak::new())
            }
            Destination::Kernel => State::Aimed(Name::Netlink(0), Weak::new()),
        });
        Ok(())
    }

    /// `connect` with `AF_UNSPEC`.
    pub fn disconnect(&self) -> ErrnoResult<()> {
        match self.state() {
            State::Aimed(..) => drop(self.state.replace(State::Idle)),
            _ if self.is_tcp() => self.abort(),
            _ if self.is_datagram() => {}
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    fn connect_unix(&self, listener: &Self, owner: (u32, u32)) -> ErrnoResult<()> {
        match listener.state() {
            _ if listener.kind != self.kind => return Err(Errno::EPROTOTYPE),
            State::Listening { backlog } if listener.inbox.packets() > backlog => {
                return Err(Errno::EAGAIN);
            }
            State::Listening { .. } if !listener.is_shut_for_reading.get() => {}
            _ => return Err(Errno::ECONNREFUSED),
        }
        self.owner.set(owner);
        self.join(listener, listener.own_name(), [Duration::ZERO; 2]);
        Ok(())
    }

    fn connect_tcp(self: &Rc<Self>, address: SocketAddr) -> ErrnoResult<()> {
        let [to, from] = self.endpoints(address)?;
        let node = self.net.route(self.node, to.ip())?;
        let arrival = self.net.arrival(self.node, node) + self.delay.take();
        let answered = arrival + if node == self.node { Duration::ZERO } else { super::LATENCY };
        let takes = |it: &Self| it.is_listening() && it.inbox.packets() <= LONGEST_BACKLOG;
        match self.net.receiver(node, self.kind, to, takes) {
            Some(listener) => {
                self.name.replace(Some(Name::Inet(from)));
                self.join(&listener, Name::Inet(to), [arrival, answered]);
            }
            None => {
                self.state.replace(State::Refused);
                self.set_error(Errno::ECONNREFUSED, answered);
            }
        }
        Ok(())
    }

    /// Makes the far end, which the listener gets at `arrival`. This end hears at `answered`.
    fn join(&self, listener: &Self, name: Name, [arrival, answered]: [Duration; 2]) {
        let far =
            Self::on(listener.node, &self.net, listener.owner.get(), listener.family, self.kind);
        far.name.replace(Some(name));
        far.options.replace(listener.options.borrow().clone());
        far.is_unaccepted.set(true);
        far.link_to(self, Duration::ZERO, false);
        self.link_to(&far, answered, self.is_tcp());
        self.net.clock.set_alarm(answered);
        let packet = Packet { attachments: vec![far], ..Packet::default() };
        listener.inbox.send_unordered(arrival, Signal::Packet(packet));
    }

    pub fn shut_down(&self, how: i32) -> ErrnoResult<()> {
        let (reading, writing) = match how {
            libc::SHUT_RD => (true, false),
            libc::SHUT_WR => (false, true),
            libc::SHUT_RDWR => (true, true),
            _ => return Err(Errno::EINVAL),
        };
        let state = self.state();
        if self.is_tcp() && self.is_listening() {
            if reading {
                self.state.replace(State::Idle);
                self.inbox.clear();
            }
            return Ok(());
        }
        if self.is_tcp() {
            self.peer_name()?;
        }
        self.is_shut_for_reading.update(|shut| shut || reading);
        if reading && self.family == Family::Unix {
            self.inbox.close();
        }
        if writing
            && !self.is_shut_for_writing.replace(true)
            && let State::Connected(link) = state
        {
            self.signal(&link, Signal::End);
        }
        if self.family.is_inet() { self.peer_name().map(drop) } else { Ok(()) }
    }

    /// Resets its connection at both ends.
    pub fn abort(&self) {
        let State::Connected(link) = self.state() else { return };
        if !self.has_come(link.since) || self.inbox.is_reset() {
            return;
        }
        self.inbox.clear();
        self.inbox.close();
        self.inbox.send(Duration::ZERO, Signal::Reset);
        self.signal(&link, Signal::Reset);
    }
}
