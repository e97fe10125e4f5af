//! Which guest is at the other end of a Unix socket, and which sent a message.
//!
//! To the model every guest is the first process. So the kernel follows its guests' connections and
//! messages, and puts that right wherever the model names that pid.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::world::FileId;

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
pub enum Name {
    File(FileId),
    Abstract(Vec<u8>),
}

#[derive(Default)]
pub struct UnixSockets {
    bound: BTreeMap<Name, Weak<UnixEnd>>,
    /// Sockets that have been sent with `SCM_RIGHTS`.
    passed: VecDeque<(FileId, Rc<UnixEnd>)>,
}

pub(super) fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MEMORY {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl UnixEnd {
    pub fn new(is_stream: bool) -> Rc<Self> {
        Rc::new(Self { is_stream, ..Self::default() })
    }

    /// Connects to a listener on behalf of `pid`, and queues the far end for `accept`.
    pub fn connect(self: &Rc<Self>, listener: &Self, pid: Pid) {
        let far = Self::new(self.is_stream);
        self.link(&far, listener.peer_pid());
        far.link(self, Some(pid));
        remember(&mut listener.unaccepted.borrow_mut(), far);
    }

    /// Connections are accepted in the order in which they were made.
    pub fn accept(&self) -> Option<Rc<Self>> {
        self.unaccepted.borrow_mut().pop_front()
    }

    pub fn peer(&self) -> Option<Rc<Self>> {
        self.peer.borrow().upgrade()
    }

    /// The guest that sent the `bytes` that have just been received, or peeked at. `unread` counts what a
    /// stream still holds.
    pub fn sender_of(
        &self,
        bytes: &[u8],
        peeked: bool,
        unread: impl FnOnce() -> Option<usize>,
    ) -> Option<Sender> {
        let mut queue = self.sent_here.borrow_mut();
        if self.is_stream {
            let mut behind = unread()? + if peeked { 0 } else { bytes.len() };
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

    pub fn note_sent(&self, sender: Sender, bytes: &[u8]) {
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

impl UnixSockets {
    pub fn bind(&mut self, name: Name, end: &Rc<UnixEnd>) {
        self.bound.retain(|_, end| end.strong_count() != 0);
        self.bound.insert(name, Rc::downgrade(end));
    }

    pub fn bound_to(&self, name: &Name) -> Option<Rc<UnixEnd>> {
        self.bound.get(name)?.upgrade()
    }

    pub fn note_passed(&mut self, id: FileId, end: Rc<UnixEnd>) {
        remember(&mut self.passed, (id, end));
    }

    /// Lets a file that has been received go on as the socket that was sent.
    pub fn take_passed(&mut self, id: FileId) -> Option<Rc<UnixEnd>> {
        let index = self.passed.iter().position(|(passed, _)| *passed == id)?;
        Some(self.passed.remove(index)?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sender(pid: i32) -> Sender {
        Sender { pid, uid: 0, gid: 0 }
    }

    #[test]
    fn both_ends_of_a_connection_know_the_other_process() {
        let [listener, client] = [true; 2].map(UnixEnd::new);
        listener.note_listener(Pid(1));
        client.connect(&listener, Pid(2));
        assert_eq!(client.peer_pid(), Some(Pid(1)));
        assert_eq!(listener.accept().unwrap().peer_pid(), Some(Pid(2)));
        assert!(listener.accept().is_none());
    }

    #[test]
    fn a_streams_sender_follows_from_what_is_still_unread() {
        let end = UnixEnd::new(true);
        end.note_sent(sender(1), b"abc");
        end.note_sent(sender(2), b"de");
        assert_eq!(end.sender_of(b"abc", false, || Some(2)).map(|it| it.pid), Some(1));
        assert_eq!(end.sender_of(b"de", false, || Some(0)).map(|it| it.pid), Some(2));
    }
}
