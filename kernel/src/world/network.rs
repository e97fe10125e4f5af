//! The part of a world that works on sockets.

pub use hindsight_abi::call::is_plain_option;

use super::{Caller, ErrnoResult, Handle, Opened};

/// The bytes of a `struct sockaddr`.
#[derive(Clone, Copy, Debug)]
pub struct Address<'a> {
    pub bytes: &'a [u8],
    /// Where the relative path of a Unix socket starts.
    pub directory: Handle,
}

#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub data: &'a [u8],
    pub address: Option<Address<'a>>,
    /// Control messages, in which `SCM_RIGHTS` holds handles that were [`Network::export`]ed.
    pub control: &'a [u8],
}

#[derive(Clone, Debug, Default)]
pub struct Incoming {
    /// With `MSG_TRUNC` this may exceed the buffer.
    pub len: usize,
    pub address: Vec<u8>,
    /// Control messages, in which `SCM_RIGHTS` holds handles to [`Network::import`].
    pub control: Vec<u8>,
    pub flags: i32,
}

pub trait Network {
    /// Reads an option for which [`is_plain_option`] holds, and gives its length, which is
    /// also known after `ERANGE`.
    fn option(
        &self,
        socket: Handle,
        level: i32,
        name: i32,
        buf: &mut [u8],
    ) -> (ErrnoResult<()>, usize);

    fn send(
        &self,
        who: Caller,
        socket: Handle,
        message: Outgoing,
        flags: i32,
    ) -> ErrnoResult<usize>;

    fn receive(
        &self,
        socket: Handle,
        buf: &mut [u8],
        control_len: usize,
        flags: i32,
    ) -> ErrnoResult<Incoming>;

    /// Fills `buf` with the records of `SIOCGIFCONF`, or with no buffer says how long they are.
    fn interfaces(&self, socket: Handle, buf: Option<&mut [u8]>) -> ErrnoResult<usize>;

    /// Takes ownership of a handle that was received.
    fn import(&self, handle: Handle) -> ErrnoResult<Opened>;
}

/// The calls on sockets that a real process makes itself.
pub trait Connections {
    fn socket(&self, who: Caller, domain: i32, kind: i32, protocol: i32) -> ErrnoResult<Opened>;

    fn socket_pair(
        &self,
        who: Caller,
        domain: i32,
        kind: i32,
        protocol: i32,
    ) -> ErrnoResult<[Opened; 2]>;

    fn bind(&self, who: Caller, socket: Handle, address: Address) -> ErrnoResult<()>;

    /// Behaves as on a socket with `O_NONBLOCK`.
    fn connect(&self, who: Caller, socket: Handle, address: Address) -> ErrnoResult<()>;

    fn listen(&self, who: Caller, socket: Handle, backlog: i32) -> ErrnoResult<()>;

    /// Gives the connection and its peer's address.
    fn accept(&self, socket: Handle, flags: i32) -> ErrnoResult<(Opened, Vec<u8>)>;

    fn shutdown(&self, socket: Handle, how: i32) -> ErrnoResult<()>;

    fn local_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>>;

    fn peer_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>>;

    fn set_option(
        &self,
        who: Caller,
        socket: Handle,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> ErrnoResult<()>;

    /// Attaches a classic BPF program with `SO_ATTACH_FILTER` or `SO_ATTACH_REUSEPORT_CBPF`.
    fn attach_filter(&self, socket: Handle, name: i32, program: &[u8]) -> ErrnoResult<()>;

    /// Prepares a handle for being sent, perhaps to a process outside.
    fn export(&self, handle: Handle) -> ErrnoResult<()>;
}

/// The path in a socket address, unless that is abstract, unnamed or of another family.
pub fn unix_path(address: &[u8]) -> Option<&[u8]> {
    let (family, rest) = address.split_first_chunk()?;
    let path = rest.split(|&byte| byte == 0).next()?;
    (i32::from(u16::from_ne_bytes(*family)) == libc::AF_UNIX && !path.is_empty()).then_some(path)
}
