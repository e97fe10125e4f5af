//! A node's two interfaces, as `netdevice(7)` and `rtnetlink(7)` describe them.

use std::net::{Ipv4Addr, Ipv6Addr};

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Node};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Family, Name};
use crate::convert::fill;

const NAME_LEN: usize = 16;
const REQUEST_LEN: usize = 40;

struct Interface {
    index: u32,
    name: &'static [u8],
    address: Ipv4Addr,
    prefix_len: u8,
    flags: i32,
    hardware: (u16, [u8; 6]),
    mtu: u32,
}

fn interfaces(node: Node) -> [Interface; 2] {
    const UP: i32 = libc::IFF_UP | libc::IFF_RUNNING;
    [
        Interface {
            index: 1,
            name: b"lo\0",
            address: Ipv4Addr::LOCALHOST,
            prefix_len: 8,
            flags: UP | libc::IFF_LOOPBACK,
            hardware: (libc::ARPHRD_LOOPBACK, [0; 6]),
            mtu: 65536,
        },
        Interface {
            index: 2,
            name: b"eth0\0",
            address: node.address(),
            prefix_len: 24,
            flags: UP,
            hardware: (libc::ARPHRD_ETHER, [2, 0, 0, 0, 0, node.address().octets()[3]]),
            mtu: 1500,
        },
    ]
}

fn socket_address(ip: Ipv4Addr) -> Vec<u8> {
    Family::Inet.encode(&Name::Inet((ip, 0).into()))
}

/// The records of `SIOCGIFCONF`.
pub fn interface_list(node: Node) -> [[u8; REQUEST_LEN]; 2] {
    interfaces(node).map(|interface| {
        let mut record = [0; REQUEST_LEN];
        fill(&mut record, interface.name);
        fill(&mut record[NAME_LEN..], &socket_address(interface.address));
        record
    })
}

/// Answers in a `struct ifreq`.
pub fn answer_request(node: Node, request: u64, buf: &mut [u8]) -> ErrnoResult<()> {
    if buf.len() != REQUEST_LEN {
        return Err(Errno::ENOTTY);
    }
    let (name, value) = buf.split_at_mut(NAME_LEN);
    let is_meant = |it: &Interface| match request {
        libc::SIOCGIFNAME => value.starts_with(it.index.as_bytes()),
        _ => name.starts_with(it.name),
    };
    let it = interfaces(node).into_iter().find(is_meant).ok_or(Errno::ENODEV)?;
    match request {
        libc::SIOCGIFNAME => fill(name, it.name),
        libc::SIOCGIFINDEX => fill(value, it.index.as_bytes()),
        libc::SIOCGIFFLAGS => fill(value, it.flags.as_bytes()),
        libc::SIOCGIFMTU => fill(value, it.mtu.as_bytes()),
        libc::SIOCGIFADDR | libc::SIOCGIFDSTADDR => fill(value, &socket_address(it.address)),
        libc::SIOCGIFNETMASK => fill(value, &socket_address((!(!0u32 >> it.prefix_len)).into())),
        libc::SIOCGIFHWADDR => fill(value, &[it.hardware.0.as_bytes(), &it.hardware.1].concat()),
        _ => value.fill(0),
    }
    Ok(())
}

/// `struct nlmsghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + value.len()).expect("attributes are short");
    let mut bytes = [[len, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

impl Interface {
    fn link_message(&self) -> Vec<u8> {
        let head = [u32::from(self.hardware.0) << 16, self.index, self.flags.cast_unsigned(), 0];
        [
            head.as_bytes(),
            &attribute(libc::IFLA_IFNAME, self.name),
            &attribute(libc::IFLA_MTU, self.mtu.as_bytes()),
            &attribute(libc::IFLA_ADDRESS, &self.hardware.1),
        ]
        .concat()
    }

    fn address_message(&self, family: Family, prefix_len: u8, address: &[u8]) -> Vec<u8> {
        const PERMANENT: u8 = 0x80;
        let scope = if self.address.is_loopback() { libc::RT_SCOPE_HOST } else { 0 };
        [
            &[family as u8, prefix_len, PERMANENT, scope],
            self.index.as_bytes(),
            &attribute(libc::IFA_ADDRESS, address),
            &attribute(libc::IFA_LOCAL, address),
            &attribute(libc::IFA_LABEL, self.name),
        ]
        .concat()
    }
}

/// The datagrams that answer a request. Links and addresses can be listed, and no more.
pub fn answer_netlink(node: Node, port: u32, request: &[u8]) -> ErrnoResult<Vec<Vec<u8>>> {
    const ERROR: u16 = 2;
    const DONE: u16 = 3;
    const MULTIPART: u16 = 2;
    let (asked, rest) = Header::read_from_prefix(request).or(Err(Errno::EINVAL))?;
    let message = |kind, flags, body: &[u8]| {
        let len = u32::try_from(size_of::<Header>() + body.len()).expect("messages are short");
        [Header { len, kind, flags, port, ..asked }.as_bytes(), body].concat()
    };
    let (all, is_dump) = (interfaces(node), i32::from(asked.flags) & libc::NLM_F_DUMP != 0);
    let (kind, bodies) = match asked.kind {
        libc::RTM_GETLINK if is_dump => {
            (libc::RTM_NEWLINK, all.iter().map(Interface::link_message).collect())
        }
        libc::RTM_GETADDR if is_dump => {
            let inet = |it: &Interface| {
                it.address_message(Family::Inet, it.prefix_len, &it.address.octets())
            };
            let mut bodies: Vec<_> = all.iter().map(inet).collect();
            bodies.push(all[0].address_message(Family::Inet6, 128, &Ipv6Addr::LOCALHOST.octets()));
            bodies.retain(|body| rest.first().is_none_or(|&family| [0, body[0]].contains(&family)));
            (libc::RTM_NEWADDR, bodies)
        }
        _ => {
            let body = [(-libc::EOPNOTSUPP).as_bytes(), asked.as_bytes()].concat();
            return Ok(vec![message(ERROR, 0, &body)]);
        }
    };
    let parts = bodies.iter().map(|body| message(kind, MULTIPART, body));
    Ok(parts.chain([message(DONE, MULTIPART, &[0; 4])]).collect())
}
