//! The network among the guests: who listens where, and how long a packet takes.
//!
//! Each node has a loopback interface and ports of its own, and one address that the others reach.

mod connection;
mod interfaces;
mod messages;
mod name;
mod options;
mod ports;
mod socket;
mod traffic;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Node};

pub use self::connection::Destination;
pub use self::interfaces::interface_list;
pub use self::name::{Family, Name, family_of};
pub use self::socket::Socket;
use super::clock::VirtualClock;

/// How long a packet takes from one node to another.
const LATENCY: Duration = Duration::from_micros(100);

pub struct Net {
    clock: Rc<VirtualClock>,
    nodes: usize,
    ports: RefCell<ports::Ports>,
    abstract_names: RefCell<BTreeMap<Vec<u8>, Weak<Socket>>>,
    /// Sets of nodes, one bit each, that reach only each other, and when that ends.
    partitions: RefCell<Vec<(u64, Duration)>>,
    /// When each node that has lost power has it again.
    outages: RefCell<BTreeMap<Node, Duration>>,
    last_made_up_name: Cell<u32>,
    pub messages: RefCell<messages::Messages>,
}

impl Net {
    /// `nodes` counts the checker too.
    pub fn new(clock: &Rc<VirtualClock>, nodes: usize) -> Rc<Self> {
        Rc::new(Self {
            clock: Rc::clone(clock),
            nodes,
            ports: RefCell::default(),
            abstract_names: RefCell::default(),
            partitions: RefCell::default(),
            outages: RefCell::default(),
            last_made_up_name: Cell::new(0),
            messages: RefCell::default(),
        })
    }

    /// Cuts off the nodes whose bits are set from the others. The checker still reaches them all.
    pub fn partition(&self, side: u64, time: Duration) {
        let (mut partitions, now) = (self.partitions.borrow_mut(), self.clock.now());
        partitions.retain(|&(_, end)| end > now);
        partitions.push((side, now + time));
    }

    /// The node sends and answers nothing for a while, and its peers are not told.
    pub fn power_off(&self, node: Node, time: Duration) {
        self.outages.borrow_mut().insert(node, self.clock.now() + time);
    }

    fn is_powered(&self, node: Node) -> bool {
        self.outages.borrow().get(&node).is_none_or(|&end| end <= self.clock.now())
    }

    /// When the way between two nodes opens, if it is shut.
    fn shut_until(&self, from: Node, to: Node) -> Option<Duration> {
        let (partitions, outages) = (self.partitions.borrow(), self.outages.borrow());
        let divides = |side: u64| {
            ![from, to].contains(&Node::CHECKER) && (side >> from.0 ^ side >> to.0) & 1 != 0
        };
        let cuts = partitions.iter().filter(|(side, _)| divides(*side)).map(|&(_, end)| end);
        let outages = [from, to].map(|node| outages.get(&node).copied());
        cuts.chain(outages.into_iter().flatten()).max().filter(|&end| end > self.clock.now())
    }

    /// When a packet arrives that is sent now, and again for as long as it is lost.
    fn arrival(&self, from: Node, to: Node) -> Duration {
        let start = self.shut_until(from, to).unwrap_or(self.clock.now());
        if from == to { start } else { start + LATENCY }
    }

    /// The node that `from` reaches at an address.
    fn route(&self, from: Node, ip: IpAddr) -> ErrnoResult<Node> {
        match ip {
            _ if ip.is_loopback() || ip.is_unspecified() => Ok(from),
            IpAddr::V4(v4) if v4.octets()[..3] == from.address().octets()[..3] => {
                let mut nodes = (0..u8::MAX).take(self.nodes).map(Node);
                nodes.find(|node| node.address() == v4).ok_or(Errno::EHOSTUNREACH)
            }
            _ => Err(Errno::ENETUNREACH),
        }
    }

    fn made_up_name(&self) -> u32 {
        self.last_made_up_name.update(|last| last.wrapping_add(1));
        self.last_made_up_name.get()
    }
}
