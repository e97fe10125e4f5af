//! The model's sockets, by handle.

use std::any::Any;
use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Address, Caller, Connections, ErrnoResult, Handle, Incoming, Location, Network, Opened,
    Outgoing,
};
use zerocopy::IntoBytes;

use super::ModelWorld;
use super::description::Description;
use super::files::{Right, WRITE};
use super::net::{Destination, Family, Name, Socket, family_of, interface_list};
use super::queue::Packet;
use crate::convert::fill;
use crate::machine::FIRST_PID;

const SOCKET_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
/// The length of a `struct cmsghdr`.
const HEADER_LEN: usize = 16;
/// Linux's `SCM_MAX_FD`.
const MOST_PASSED_FILES: usize = 253;

fn effective_ids(who: Caller) -> (u32, u32) {
    (who.credentials.uid.effective, who.credentials.gid.effective)
}

fn location<'a>(address: Address, path: &'a [u8]) -> Location<'a> {
    Location { directory: Some(address.directory), path, follow: true }
}

/// Appends a control message that is known to fit, and as much of its padding as does.
fn append(control: &mut Vec<u8>, room: usize, kind: i32, data: &[u8]) {
    control.extend(
        [(HEADER_LEN + data.len()).as_bytes(), [libc::SOL_SOCKET, kind].as_bytes(), data].concat(),
    );
    control.resize(control.len().next_multiple_of(8).min(room), 0);
}

impl ModelWorld {
    fn new_socket(
        &self,
        who: Caller,
        domain: i32,
        kind: i32,
        protocol: i32,
    ) -> ErrnoResult<Rc<Socket>> {
        Socket::new(&self.net, effective_ids(who), domain, kind & !SOCKET_FLAGS, protocol)
    }

    fn open_socket(&self, socket: Rc<Socket>, flags: i32) -> Opened {
        let inode =
            self.tree.new_nameless(self.inherited.caller(), libc::S_IFSOCK | 0o777, "socket:[{}]");
        self.table.open(inode, Some(socket), libc::O_RDWR | flags & libc::SOCK_NONBLOCK)
    }

    fn destination(
        &self,
        who: Caller,
        socket: &Socket,
        address: Address,
    ) -> ErrnoResult<Destination> {
        let peer = match socket.family.decode(address.bytes)? {
            Name::Inet(address) => return Ok(Destination::Inet(address)),
            Name::Netlink(_) => return Ok(Destination::Kernel),
            Name::Unix(path) if path.is_empty() => return Err(Errno::EINVAL),
            Name::Unix(path) if path[0] == 0 => self.net.abstract_socket(&path),
            Name::Unix(path) => {
                let inode = self.find(who, location(address, &path))?;
                inode.check(who, WRITE)?;
                inode.attached()
            }
        };
        peer.map(Destination::Unix).ok_or(Errno::ECONNREFUSED)
    }

    /// The files that control messages pass. The kernel has checked their lengths.
    fn passed_files(&self, mut control: &[u8]) -> ErrnoResult<Vec<Rc<dyn Any>>> {
        let mut files: Vec<Rc<dyn Any>> = Vec::new();
        while let Some(len) = control.first_chunk().map(|len| usize::from_ne_bytes(*len))
            && let Some(data) = control.get(HEADER_LEN..len)
        {
            if control[8..HEADER_LEN] == *[libc::SOL_SOCKET, libc::SCM_RIGHTS].as_bytes() {
                for &handle in data.as_chunks().0 {
                    files.push(self.table.get(Handle(i32::from_ne_bytes(handle)))?);
                }
            }
            control = control.get(len.next_multiple_of(8)..).unwrap_or_default();
        }
        if files.len() > MOST_PASSED_FILES { Err(Errno::EINVAL) } else { Ok(files) }
    }

    /// The control messages for a packet, and whether they are all there.
    fn control_for(&self, socket: &Socket, packet: Packet, room: usize) -> (Vec<u8>, bool) {
        let (mut control, mut is_whole) = (Vec::new(), true);
        if socket.family == Family::Unix && socket.is_set(libc::SOL_SOCKET, libc::SO_PASSCRED) {
            let sender = [FIRST_PID.0.cast_unsigned(), packet.sender.0, packet.sender.1];
            is_whole = room >= HEADER_LEN + size_of_val(&sender);
            if is_whole {
                append(&mut control, room, libc::SCM_CREDENTIALS, sender.as_bytes());
            }
        }
        let fitting = room.saturating_sub(control.len() + HEADER_LEN) / size_of::<Handle>();
        is_whole &= packet.attachments.len() <= fitting;
        let files =
            packet.attachments.into_iter().filter_map(|it| it.downcast::<Description>().ok());
        let handles: Vec<_> =
            files.take(fitting).map(|file| self.table.add(file).handle.0).collect();
        if !handles.is_empty() {
            append(&mut control, room, libc::SCM_RIGHTS, handles.as_bytes());
        }
        (control, is_whole)
    }
}

impl Network for ModelWorld {
    fn option(
        &self,
        socket: Handle,
        level: i32,
        name: i32,
        buf: &mut [u8],
    ) -> (ErrnoResult<()>, usize) {
        match self.socket_at(socket).and_then(|socket| socket.option(level, name)) {
            Ok(value) => {
                fill(buf, &value);
                (Ok(()), value.len().min(buf.len()))
            }
            Err(errno) => (Err(errno), 0),
        }
    }

    fn send(
        &self,
        who: Caller,
        socket: Handle,
        message: Outgoing,
        flags: i32,
    ) -> ErrnoResult<usize> {
        let socket = self.socket_at(socket)?;
        if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let address = message.address.filter(|_| !socket.is_tcp());
        let to = address.map(|address| self.destination(who, &socket, address)).transpose()?;
        let control = if socket.family == Family::Unix { message.control } else { &[] };
        let packet = Packet {
            bytes: message.data.to_vec(),
            from: Vec::new(),
            sender: (who.credentials.uid.real, who.credentials.gid.real),
            attachments: self.passed_files(control)?,
        };
        self.note_readiness_changed();
        socket.send(packet, to)
    }

    fn receive(
        &self,
        socket: Handle,
        buf: &mut [u8],
        control_len: usize,
        flags: i32,
    ) -> ErrnoResult<Incoming> {
        let socket = self.socket_at(socket)?;
        if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
            return Err(if flags & libc::MSG_OOB == 0 { Errno::EAGAIN } else { Errno::EINVAL });
        }
        let (len, mut packet) = socket.receive(buf, flags & libc::MSG_PEEK != 0)?;
        self.note_readiness_changed();
        let address = std::mem::take(&mut packet.from);
        let (control, is_whole) = self.control_for(&socket, packet, control_len);
        let cut =
            i32::from(len > buf.len()) * libc::MSG_TRUNC + i32::from(!is_whole) * libc::MSG_CTRUNC;
        let len = if flags & libc::MSG_TRUNC == 0 { len.min(buf.len()) } else { len };
        Ok(Incoming { len, address, control, flags: cut | flags & libc::MSG_CMSG_CLOEXEC })
    }

    fn interfaces(&self, _socket: Handle, buf: Option<&mut [u8]>) -> ErrnoResult<usize> {
        let records = interface_list(self.clock.node.get());
        let Some(buf) = buf else { return Ok(size_of_val(&records)) };
        let fitting = records[..records.len().min(buf.len() / records[0].len())].as_flattened();
        fill(buf, fitting);
        Ok(fitting.len())
    }

    fn import(&self, handle: Handle) -> ErrnoResult<Opened> {
        Ok(self.table.get(handle)?.opened(handle))
    }
}

impl Connections for ModelWorld {
    fn socket(&self, who: Caller, domain: i32, kind: i32, protocol: i32) -> ErrnoResult<Opened> {
        Ok(self.open_socket(self.new_socket(who, domain, kind, protocol)?, kind))
    }

    fn socket_pair(
        &self,
        who: Caller,
        domain: i32,
        kind: i32,
        protocol: i32,
    ) -> ErrnoResult<[Opened; 2]> {
        let new = || self.new_socket(who, domain, kind, protocol);
        let pair = [new()?, new()?];
        if domain != libc::AF_UNIX {
            return Err(Errno::EOPNOTSUPP);
        }
        Socket::pair(&pair[0], &pair[1]);
        Ok(pair.map(|socket| self.open_socket(socket, kind)))
    }

    fn bind(&self, who: Caller, socket: Handle, address: Address) -> ErrnoResult<()> {
        let socket = self.socket_at(socket)?;
        let name = socket.family.decode(address.bytes)?;
        if let Name::Unix(path) = &name
            && path.first().is_some_and(|&byte| byte != 0)
            && !socket.is_bound()
        {
            let route = self.route(location(address, path))?;
            match self.tree.make(who, &route, libc::S_IFSOCK | 0o777, 0) {
                Err(Errno::EEXIST) => return Err(Errno::EADDRINUSE),
                made => made?.attach(&socket),
            }
        }
        socket.bind(name, Right::LowPorts.is_held_by(who))
    }

    fn connect(&self, who: Caller, handle: Handle, address: Address) -> ErrnoResult<()> {
        let socket = self.socket_at(handle)?;
        self.note_readiness_changed();
        if family_of(address.bytes)? == libc::AF_UNSPEC {
            return socket.disconnect();
        }
        let waits = !self.table.get(handle)?.has_flag(libc::O_NONBLOCK);
        socket.connect(self.destination(who, &socket, address)?, effective_ids(who), waits)
    }

    fn listen(&self, who: Caller, socket: Handle, backlog: i32) -> ErrnoResult<()> {
        self.socket_at(socket)?.listen(effective_ids(who), backlog)
    }

    fn accept(&self, socket: Handle, flags: i32) -> ErrnoResult<(Opened, Vec<u8>)> {
        let (connection, peer) = self.socket_at(socket)?.accept()?;
        let peer = connection.family.encode(&peer);
        Ok((self.open_socket(connection, flags), peer))
    }

    fn shutdown(&self, socket: Handle, how: i32) -> ErrnoResult<()> {
        self.note_readiness_changed();
        self.socket_at(socket)?.shut_down(how)
    }

    fn local_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>> {
        let socket = self.socket_at(socket)?;
        Ok(socket.family.encode(&socket.own_name()))
    }

    fn peer_address(&self, socket: Handle) -> ErrnoResult<Vec<u8>> {
        let socket = self.socket_at(socket)?;
        Ok(socket.family.encode(&socket.peer_name()?))
    }

    fn set_option(
        &self,
        _who: Caller,
        socket: Handle,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> ErrnoResult<()> {
        self.socket_at(socket)?.set_option(level, name, value)
    }

    fn attach_filter(&self, _socket: Handle, _name: i32, _program: &[u8]) -> ErrnoResult<()> {
        Err(Errno::ENOPROTOOPT)
    }

    fn export(&self, _handle: Handle) -> ErrnoResult<()> {
        Ok(())
    }
}
