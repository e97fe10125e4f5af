//! Which guest is at the other end of a Unix socket, and which sent a message.
//!
//! To the world every guest is the recorder. So the kernel follows its guests' connections and
//! messages, and puts that right wherever the world names the recorder's pid.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::passed_outputs::PassedOutputs;
use super::{FileId, OpenFile};
use crate::task::Task;
use crate::world::{Address, Location, unix_path};

/// How many messages, connections or passed sockets are remembered. The oldest are forgotten.
const MEMORY: usize = 4096;
/// How much of a datagram is kept to know it by.
const HEAD_LEN: usize = 32;

/// `struct ucred`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sender {
    pub pid: i32,
    pub uid: u32,
    pub gid: u32,
}

/// One socket that a guest made.
#[derive(Default)]
pub struct UnixEnd {
    is_stream: bool,
    /// Who made the other end, or listens at it. For a listener, that is itself.
    peer_pid: Cell<Option<Pid>>,
    peer: RefCell<Weak<UnixEnd>>,
    unaccepted: RefCell<VecDeque<Rc<UnixEnd>>>,
    /// What guests have sent here. Reading does not take it away, so the oldest may be stale.
    sent_here: RefCell<VecDeque<Sent>>,
}

/// A datagram, or a run of a stream's bytes.
struct Sent {
    sender: Sender,
    len: usize,
    head: [u8; HEAD_LEN],
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    File(FileId),
    Abstract(Vec<u8>),
}

#[derive(Default)]
pub struct UnixSockets {
    bound: BTreeMap<Name, Weak<UnixEnd>>,
    /// Sockets that have been sent with `SCM_RIGHTS`.
    passed: VecDeque<(FileId, Rc<UnixEnd>)>,
    pub outputs: PassedOutputs,
}

pub(super) fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MEMORY {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl UnixEnd {
    /// Call for a new socket of the Unix family.
    pub fn attach(socket: &OpenFile) -> &Rc<Self> {
        socket.unix.get_or_init(|| {
            Rc::new(Self { is_stream: socket.is_stream_socket(), ..Self::default() })
        })
    }

    /// `pid` made the end `to`.
    pub fn link(&self, to: &Rc<Self>, pid: Option<Pid>) {
        self.peer.replace(Rc::downgrade(to));
        self.peer_pid.set(pid);
    }

    pub fn note_listener(&self, pid: Pid) {
        self.peer_pid.set(Some(pid));
    }

    pub fn peer_pid(&self) -> Option<Pid> {
        self.peer_pid.get()
    }

    fn note_sent(&self, sender: Sender, bytes: &[u8]) {
        let mut queue = self.sent_here.borrow_mut();
        match queue.back_mut() {
            Some(last) if self.is_stream && last.sender == sender => last.len += bytes.len(),
            _ => {
                let head = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
                remember(&mut queue, Sent { sender, len: bytes.len(), head });
            }
        }
    }
}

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
        self.kernel.unix_sockets.bound.get(&self.socket_name(address)?)?.upgrade()
    }

    pub fn note_bound(&mut self, socket: &OpenFile, address: Address) -> Option<()> {
        let end = socket.unix.get()?;
        // Linux makes up a name for a socket that is bound without one.
        let made_up = self.world().local_address(socket.handle()).ok()?;
        let bytes = if unix_path(address.bytes).is_some() { address.bytes } else { &made_up };
        let name = self.socket_name(Address { bytes, ..address })?;
        let bound = &mut self.kernel.unix_sockets.bound;
        bound.retain(|_, end| end.strong_count() != 0);
        bound.insert(name, Rc::downgrade(end));
        Some(())
    }

    pub fn note_connected(&self, socket: &OpenFile, address: Address) -> Option<()> {
        let (end, there) = (socket.unix.get()?, self.bound_end(address)?);
        if socket.socket_property(libc::SO_TYPE) == Some(libc::SOCK_DGRAM) {
            end.link(&there, None);
            return Some(());
        }
        let far = Rc::new(UnixEnd { is_stream: end.is_stream, ..UnixEnd::default() });
        end.link(&far, there.peer_pid());
        far.link(end, Some(self.pid));
        remember(&mut there.unaccepted.borrow_mut(), far);
        Some(())
    }

    /// Connections are accepted in the order in which they were made.
    pub fn note_accepted(&self, listener: &OpenFile, connection: &OpenFile) -> Option<()> {
        let listener = listener.unix.get()?;
        // The pid comes first in a `struct ucred`.
        if connection.socket_property(libc::SO_PEERCRED)? != self.kernel.first_pid().0 {
            return None;
        }
        connection.unix.set(listener.unaccepted.borrow_mut().pop_front()?).ok()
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
        let end = socket.unix.get()?;
        match address {
            Some(address) => self.bound_end(address),
            None => end.peer.borrow().upgrade(),
        }
    }

    /// The guest that sent the `bytes` that have just been received, or peeked at.
    pub fn sender_of(&self, socket: &OpenFile, bytes: &[u8], peeked: bool) -> Option<Sender> {
        let end = socket.unix.get()?;
        let mut queue = end.sent_here.borrow_mut();
        if end.is_stream {
            let (mut unread, request) = ([0; 4], u32::try_from(libc::FIONREAD).ok()?);
            self.world()
                .device_control(self.caller(), socket.handle(), request, 0, &mut unread)
                .ok()?;
            let mut behind =
                u32::from_ne_bytes(unread) as usize + if peeked { 0 } else { bytes.len() };
            let run = queue.iter().rev().find(|run| {
                behind = behind.saturating_sub(run.len);
                behind == 0
            });
            return run.or(queue.front()).map(|run| run.sender);
        }
        let head = &bytes[..bytes.len().min(HEAD_LEN)];
        let index =
            queue.iter().position(|it| it.len >= bytes.len() && it.head.starts_with(head))?;
        let sender = queue[index].sender;
        queue.drain(..index + usize::from(!peeked));
        Some(sender)
    }

    pub fn note_passed(&mut self, file: &OpenFile) -> Option<()> {
        let end = Rc::clone(file.unix.get()?);
        let id = self.world().stat(self.caller(), Location::of(file.handle())).ok()?.id();
        remember(&mut self.kernel.unix_sockets.passed, (id, end));
        Some(())
    }

    /// Lets a file that has been received go on as the socket that was sent.
    pub fn note_arrived(&mut self, file: &OpenFile) -> Option<()> {
        let passed = &mut self.kernel.unix_sockets.passed;
        let (_, end) = passed.remove(passed.iter().position(|(id, _)| *id == file.id())?)?;
        file.unix.set(end).ok()
    }
}
