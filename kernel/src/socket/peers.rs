//! Keeps [`super::unix`] in step with what guests do to their sockets.

use std::rc::Rc;

use super::file::unix_end;
use super::unix::Name;
use crate::file::OpenFile;
use crate::file::world_file::WorldFile;
use crate::socket::unix::{Sender, UnixEnd};
use crate::task::Task;
use crate::world::{Address, Location, unix_path};

impl Task<'_> {
    pub fn as_sender(&self) -> Sender {
        let credentials = &self.process().credentials;
        Sender { pid: self.pid.0, uid: credentials.uid.real, gid: credentials.gid.real }
    }

    fn socket_name(&self, address: Address) -> Option<Name> {
        let Some(path) = unix_path(address.bytes) else {
            return Some(Name::Abstract(address.bytes.to_vec()));
        };
        let at = Location { directory: Some(address.directory), path, follow: true };
        Some(Name::File(self.world().stat(self.caller(), at).ok()?.id()))
    }

    fn bound_end(&self, address: Address) -> Option<Rc<UnixEnd>> {
        self.kernel.unix_sockets.bound_to(&self.socket_name(address)?)
    }

    pub fn note_bound(&mut self, socket: &OpenFile, address: Address) -> Option<()> {
        let end = unix_end(socket)?;
        // Linux makes up a name for a socket that is bound without one.
        let made_up = self.model().ok()?.local_address(socket.handle()).ok()?;
        let bytes = if unix_path(address.bytes).is_some() { address.bytes } else { &made_up };
        let name = self.socket_name(Address { bytes, ..address })?;
        self.kernel.unix_sockets.bind(name, end);
        Some(())
    }

    pub fn note_connected(&self, socket: &OpenFile, address: Address) -> Option<()> {
        let (end, there) = (unix_end(socket)?, self.bound_end(address)?);
        if socket.socket_property(libc::SO_TYPE) == Some(libc::SOCK_DGRAM) {
            end.link(&there, None);
            return Some(());
        }
        end.connect(&there, self.pid);
        Some(())
    }

    /// The record of a connection that has just been accepted, if a guest made it.
    pub fn accepted_end(&self, listener: &OpenFile, connection: &WorldFile) -> Option<Rc<UnixEnd>> {
        let listener = unix_end(listener)?;
        // The pid comes first in a `struct ucred`.
        if connection.socket_property(libc::SO_PEERCRED)? != self.kernel.first_pid().0 {
            return None;
        }
        listener.accept()
    }

    pub fn note_sent(
        &self,
        socket: &OpenFile,
        address: Option<Address>,
        claimed: Option<Sender>,
        bytes: &[u8],
    ) -> Option<()> {
        self.receiver(socket, address)?.note_sent(claimed.unwrap_or(self.as_sender()), bytes);
        Some(())
    }

    /// The guests' socket that gets what is sent on `socket`.
    pub fn receiver(&self, socket: &OpenFile, address: Option<Address>) -> Option<Rc<UnixEnd>> {
        let end = unix_end(socket)?;
        match address {
            Some(address) => self.bound_end(address),
            None => end.peer(),
        }
    }

    /// The guest that sent the `bytes` that have just been received, or peeked at.
    pub fn sender_of(&self, socket: &OpenFile, bytes: &[u8], peeked: bool) -> Option<Sender> {
        unix_end(socket)?.sender_of(bytes, peeked, || {
            let (mut unread, request) = ([0; 4], u32::try_from(libc::FIONREAD).ok()?);
            self.world()
                .device_control(self.caller(), socket.handle(), request, 0, &mut unread)
                .ok()?;
            Some(u32::from_ne_bytes(unread) as usize)
        })
    }

    pub fn note_passed(&mut self, file: &OpenFile) -> Option<()> {
        let end = Rc::clone(unix_end(file)?);
        let id = self.world().stat(self.caller(), Location::of(file.handle())).ok()?.id();
        self.kernel.unix_sockets.note_passed(id, end);
        Some(())
    }
}
