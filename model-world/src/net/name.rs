//! Socket addresses, between `struct sockaddr` and values.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::IntoBytes;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, unix_path};

const LONGEST_UNIX_PATH: usize = 108;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Unix = libc::AF_UNIX as isize,
    Inet = libc::AF_INET as isize,
    Inet6 = libc::AF_INET6 as isize,
    Netlink = libc::AF_NETLINK as isize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// Empty if unnamed, and with a zero first if abstract.
    Unix(Vec<u8>),
    /// An IPv4 address is one, even if it was written as mapped into IPv6.
    Inet(SocketAddr),
    Netlink(u32),
}

pub fn family_of(address: &[u8]) -> ErrnoResult<i32> {
    Ok(u16::from_ne_bytes(*address.first_chunk().ok_or(Errno::EINVAL)?).into())
}

fn field<const LEN: usize>(address: &[u8], at: usize) -> ErrnoResult<[u8; LEN]> {
    address.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EINVAL)
}

impl Family {
    pub fn numbered(domain: i32) -> ErrnoResult<Self> {
        let all = [Self::Unix, Self::Inet, Self::Inet6, Self::Netlink];
        all.into_iter().find(|&family| family as i32 == domain).ok_or(Errno::EAFNOSUPPORT)
    }

    pub fn is_inet(self) -> bool {
        matches!(self, Self::Inet | Self::Inet6)
    }

    /// The name of a socket that has not been bound.
    pub fn unnamed(self) -> Name {
        match self {
            Self::Unix => Name::Unix(Vec::new()),
            Self::Inet => Name::Inet((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Inet6 => Name::Inet((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Netlink => Name::Netlink(0),
        }
    }

    pub fn decode(self, address: &[u8]) -> ErrnoResult<Name> {
        let inet = |ip: IpAddr| {
            Ok(Name::Inet((ip.to_canonical(), u16::from_be_bytes(field(address, 2)?)).into()))
        };
        match (self, family_of(address)?) {
            (Self::Unix, libc::AF_UNIX) if address.len() <= 2 + LONGEST_UNIX_PATH => {
                Ok(Name::Unix(unix_path(address).unwrap_or(&address[2..]).to_vec()))
            }
            (Self::Inet | Self::Inet6, libc::AF_INET) if address.len() >= 16 => {
                inet(field::<4>(address, 4)?.into())
            }
            (Self::Inet6, libc::AF_INET6) => inet(field::<16>(address, 8)?.into()),
            (Self::Netlink, libc::AF_NETLINK) => {
                Ok(Name::Netlink(u32::from_ne_bytes(field(address, 4)?)))
            }
            _ if self.is_inet() && address.len() >= 16 => Err(Errno::EAFNOSUPPORT),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn encode(self, name: &Name) -> Vec<u8> {
        let rest = match name {
            Name::Unix(path) if path.first().is_some_and(|&byte| byte != 0) => {
                [&path[..], &[0]].concat()
            }
            Name::Unix(path) => path.clone(),
            Name::Netlink(port) => [&[0; 2], port.as_bytes(), &[0; 4]].concat(),
            Name::Inet(address) => {
                let (port, v6) = (address.port().to_be_bytes(), self == Self::Inet6);
                match address.ip() {
                    IpAddr::V4(ip) if !v6 => [&port[..], &ip.octets(), &[0; 8]].concat(),
                    IpAddr::V4(ip) => {
                        [&port[..], &[0; 4], &ip.to_ipv6_mapped().octets(), &[0; 4]].concat()
                    }
                    IpAddr::V6(ip) => [&port[..], &[0; 4], &ip.octets(), &[0; 4]].concat(),
                }
            }
        };
        [(self as u16).as_bytes(), &rest].concat()
    }
}
