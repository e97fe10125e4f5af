//! Which socket has which name: `ip(7)` and `unix(7)`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Node};

use super::socket::Socket;
use super::{Name, Net};

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
const FIRST_UNPRIVILEGED: u16 = 1024;

#[derive(Default)]
pub struct Ports {
    /// By node, socket type and port.
    bound: BTreeMap<(Node, i32, u16), Vec<Weak<Socket>>>,
    last_ephemeral: u16,
    /// Sockets that share a port take turns.
    turn: usize,
}

impl Net {
    fn holders(&self, node: Node, kind: i32, port: u16) -> Vec<Rc<Socket>> {
        let ports = self.ports.borrow();
        ports
            .bound
            .get(&(node, kind, port))
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade)
            .collect()
    }

    fn free_port(&self, node: Node, kind: i32) -> ErrnoResult<u16> {
        let last = self.ports.borrow().last_ephemeral;
        let later = (*EPHEMERAL.start()).max(last + 1)..=*EPHEMERAL.end();
        let port = later.chain(EPHEMERAL).find(|&port| self.holders(node, kind, port).is_empty());
        port.inspect(|&port| self.ports.borrow_mut().last_ephemeral = port).ok_or(Errno::EADDRINUSE)
    }

    /// The socket of `node` that takes what is sent to an address, among those that `fit`.
    pub(super) fn receiver(
        &self,
        node: Node,
        kind: i32,
        address: SocketAddr,
        fit: impl Fn(&Socket) -> bool,
    ) -> Option<Rc<Socket>> {
        let mut sockets = self.holders(node, kind, address.port());
        sockets.retain(|socket| socket.covers(address.ip()) && fit(socket));
        let rank = |it: &Rc<Socket>| (it.peer_name().is_ok(), it.ip() == Some(address.ip()));
        let best = sockets.iter().map(rank).max()?;
        sockets.retain(|socket| rank(socket) == best);
        let turn = &mut self.ports.borrow_mut().turn;
        *turn += usize::from(sockets.len() > 1);
        Some(Rc::clone(&sockets[*turn % sockets.len()]))
    }

    pub fn abstract_socket(&self, name: &[u8]) -> Option<Rc<Socket>> {
        self.abstract_names.borrow().get(name)?.upgrade()
    }
}

impl Socket {
    pub(super) fn inet_name(&self) -> Option<SocketAddr> {
        match *self.name.borrow() {
            Some(Name::Inet(address)) => Some(address),
            _ => None,
        }
    }

    fn ip(&self) -> Option<IpAddr> {
        self.inet_name().map(|address| address.ip())
    }

    fn covers(&self, ip: IpAddr) -> bool {
        self.ip().is_some_and(|own| self.would_cover(own, ip))
    }

    /// Whether it takes what is sent to `ip`, if it is bound to `own`.
    fn would_cover(&self, own: IpAddr, ip: IpAddr) -> bool {
        let takes_both = own.is_ipv6() && !self.is_set(libc::SOL_IPV6, libc::IPV6_V6ONLY);
        own == ip || own.is_unspecified() && (own.is_ipv4() == ip.is_ipv4() || takes_both)
    }

    pub(super) fn check_port(&self, address: SocketAddr) -> ErrnoResult<()> {
        let conflicts = |other: &Socket| {
            let both = |name| [self, other].iter().all(|it| it.is_set(libc::SOL_SOCKET, name));
            let overlaps = other.covers(address.ip())
                || other.ip().is_some_and(|ip| self.would_cover(address.ip(), ip));
            let may_share =
                both(libc::SO_REUSEPORT) || both(libc::SO_REUSEADDR) && !other.is_listening();
            !std::ptr::eq(self, other) && overlaps && !may_share
        };
        let holders = self.net.holders(self.node, self.kind, address.port());
        if holders.iter().any(|it| conflicts(it)) { Err(Errno::EADDRINUSE) } else { Ok(()) }
    }

    pub fn is_bound(&self) -> bool {
        self.name.borrow().is_some()
    }

    /// The caller makes the file for a Unix socket's path.
    pub fn bind(self: &Rc<Self>, name: Name, is_privileged: bool) -> ErrnoResult<()> {
        if self.is_bound() {
            return Err(Errno::EINVAL);
        }
        let name = match name {
            Name::Inet(address) => Name::Inet(self.take_port(address, is_privileged)?),
            Name::Netlink(0) => Name::Netlink(self.net.made_up_name()),
            Name::Unix(path) if path.is_empty() => {
                let name = format!("\0{:05x}", self.net.made_up_name());
                return self.bind(Name::Unix(name.into()), is_privileged);
            }
            Name::Unix(path) if path[0] == 0 => {
                if self.net.abstract_socket(&path).is_some() {
                    return Err(Errno::EADDRINUSE);
                }
                self.net.abstract_names.borrow_mut().insert(path.clone(), Rc::downgrade(self));
                Name::Unix(path)
            }
            name => name,
        };
        self.name.replace(Some(name));
        Ok(())
    }

    pub(super) fn bind_if_unbound(self: &Rc<Self>) -> ErrnoResult<()> {
        if self.is_bound() { Ok(()) } else { self.bind(self.family.unnamed(), false) }
    }

    fn take_port(
        self: &Rc<Self>,
        mut address: SocketAddr,
        privileged: bool,
    ) -> ErrnoResult<SocketAddr> {
        if self.net.route(self.node, address.ip()) != Ok(self.node) {
            return Err(Errno::EADDRNOTAVAIL);
        }
        match address.port() {
            0 => address.set_port(self.net.free_port(self.node, self.kind)?),
            ..FIRST_UNPRIVILEGED if !privileged => return Err(Errno::EACCES),
            _ => self.check_port(address)?,
        }
        let mut ports = self.net.ports.borrow_mut();
        let holders = ports.bound.entry((self.node, self.kind, address.port())).or_default();
        holders.retain(|socket| socket.strong_count() != 0);
        holders.push(Rc::downgrade(self));
        Ok(address)
    }
}
