//! What has been sent one way through a pipe or a socket, and has not been read.
//!
//! A packet is in flight until it is due. Nothing has to deliver it: each look at the queue first
//! takes in what is due by then.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::clock::VirtualClock;

#[derive(Clone, Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    /// The sender's address, as the receiver is told it.
    pub from: Vec<u8>,
    /// The sender's user and group.
    pub sender: (u32, u32),
    /// Open files that are passed, or a connection to accept.
    pub attachments: Vec<Rc<dyn Any>>,
}

pub enum Signal {
    Packet(Packet),
    /// The sender will send no more.
    End,
    /// The sender has abandoned the connection.
    Reset,
}

pub struct Queue {
    clock: Rc<VirtualClock>,
    flying: RefCell<VecDeque<(Duration, Signal)>>,
    arrived: RefCell<VecDeque<Packet>>,
    /// How much of the first packet has been read.
    taken: Cell<usize>,
    /// What is in flight or unread, with `overhead` for each packet.
    load: Cell<usize>,
    overhead: usize,
    pub capacity: Cell<usize>,
    ended: Cell<bool>,
    reset: Cell<bool>,
    /// Its reader is gone.
    closed: Cell<bool>,
    arrivals: Cell<u64>,
    vacancies: Cell<u64>,
}

/// The least room at which a writer is told to go on. Anything this short is written whole.
pub const ATOMIC_LEN: usize = libc::PIPE_BUF;

impl Queue {
    pub fn of_bytes(clock: &Rc<VirtualClock>, capacity: usize) -> Self {
        Self {
            clock: Rc::clone(clock),
            flying: RefCell::default(),
            arrived: RefCell::default(),
            taken: Cell::new(0),
            load: Cell::new(0),
            overhead: 0,
            capacity: Cell::new(capacity),
            ended: Cell::new(false),
            reset: Cell::new(false),
            closed: Cell::new(false),
            arrivals: Cell::new(0),
            vacancies: Cell::new(0),
        }
    }

    pub fn of_messages(clock: &Rc<VirtualClock>, capacity: usize) -> Self {
        Self { overhead: 512, ..Self::of_bytes(clock, capacity) }
    }

    pub fn room(&self) -> usize {
        self.capacity.get().saturating_sub(self.load.get())
    }

    pub fn is_writable(&self) -> bool {
        self.room() >= ATOMIC_LEN
    }

    /// Sends it to arrive at `due`, or after all that is in flight if that is later.
    pub fn send(&self, due: Duration, signal: Signal) {
        let last = self.flying.borrow().back().map(|&(due, _)| due);
        self.send_unordered(due.max(last.unwrap_or_default()), signal);
    }

    /// Sends it to arrive at `due`, perhaps ahead of what is in flight.
    pub fn send_unordered(&self, due: Duration, signal: Signal) {
        if let Signal::Packet(packet) = &signal {
            self.load.update(|load| load + packet.bytes.len() + self.overhead);
        }
        self.clock.set_alarm(due);
        let mut flying = self.flying.borrow_mut();
        let place = flying.partition_point(|&(other, _)| other <= due);
        flying.insert(place, (due, signal));
    }

    pub fn push(&self, bytes: &[u8]) {
        let packet = Packet { bytes: bytes.to_vec(), ..Packet::default() };
        self.send(Duration::ZERO, Signal::Packet(packet));
    }

    fn settle(&self) -> &Self {
        let (mut flying, now) = (self.flying.borrow_mut(), self.clock.now());
        while let Some((_, signal)) = flying.pop_front_if(|(due, _)| *due <= now) {
            match signal {
                Signal::Packet(packet) => self.arrived.borrow_mut().push_back(packet),
                Signal::End => self.ended.set(self.ended.get() || !self.reset.get()),
                Signal::Reset => self.reset.set(true),
            }
            self.arrivals.update(|count| count + 1);
        }
        self
    }

    pub fn has_packet(&self) -> bool {
        !self.settle().arrived.borrow().is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.settle().ended.get()
    }

    pub fn is_reset(&self) -> bool {
        self.settle().reset.get()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get()
    }

    pub fn arrivals(&self) -> u64 {
        self.settle().arrivals.get()
    }

    pub fn vacancies(&self) -> u64 {
        self.vacancies.get()
    }

    /// The number of packets that are in flight or unread.
    pub fn packets(&self) -> usize {
        self.flying.borrow().len() + self.arrived.borrow().len()
    }

    pub fn unread(&self) -> usize {
        let all: usize = self.settle().arrived.borrow().iter().map(|it| it.bytes.len()).sum();
        all - self.taken.get()
    }

    fn unload(&self, len: usize) {
        let was_writable = self.is_writable();
        self.load.update(|load| load - len);
        self.vacancies.update(|count| count + u64::from(!was_writable));
    }

    pub fn take_message(&self, peek: bool) -> Option<Packet> {
        let mut arrived = self.settle().arrived.borrow_mut();
        if peek {
            return arrived.front().cloned();
        }
        let packet = arrived.pop_front()?;
        self.unload(packet.bytes.len() + self.overhead);
        Some(packet)
    }

    /// Fills `buf` from as many packets as it takes, but stops after one with attachments, or after
    /// the first if `single`. Gives the length, and the last packet without its bytes.
    pub fn take_bytes(&self, buf: &mut [u8], peek: bool, single: bool) -> (usize, Packet) {
        let mut arrived = self.settle().arrived.borrow_mut();
        let (mut len, mut start, mut finished, mut last) =
            (0, self.taken.get(), 0, Packet::default());
        for packet in arrived.iter_mut() {
            let part = (packet.bytes.len() - start).min(buf.len() - len);
            if part == 0 {
                break;
            }
            buf[len..len + part].copy_from_slice(&packet.bytes[start..start + part]);
            (len, start) = (len + part, start + part);
            last.sender = packet.sender;
            last.attachments = if peek {
                packet.attachments.clone()
            } else {
                std::mem::take(&mut packet.attachments)
            };
            if start == packet.bytes.len() {
                (finished, start) = (finished + 1, 0);
            }
            if single || start != 0 || !last.attachments.is_empty() {
                break;
            }
        }
        if !peek {
            arrived.drain(..finished);
            self.taken.set(start);
            self.unload(len);
        }
        (len, last)
    }

    /// Throws away all that it holds, and says whether any of that was a packet.
    pub fn clear(&self) -> bool {
        let had_packets = self.load.get() != 0;
        self.taken.set(0);
        self.unload(self.load.get());
        // An attachment may be a socket that sends here as it closes.
        drop((self.flying.take(), self.arrived.take()));
        had_packets
    }

    pub fn close(&self) {
        self.closed.set(true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(text: &str) -> Signal {
        Signal::Packet(Packet { bytes: text.into(), ..Packet::default() })
    }

    #[test]
    fn a_late_packet_holds_up_a_stream_but_not_datagrams() {
        let (clock, second) = (Rc::new(VirtualClock::default()), Duration::from_secs(1));
        let (stream, datagrams) = (Queue::of_bytes(&clock, 9000), Queue::of_messages(&clock, 9000));
        for (due, text) in [(clock.now() + second, "late"), (clock.now(), "prompt")] {
            stream.send(due, packet(text));
            datagrams.send_unordered(due, packet(text));
        }
        assert!(!stream.has_packet());
        assert_eq!(datagrams.take_message(false).unwrap().bytes, b"prompt");
        clock.advance(second);
        let mut buf = [0; 7];
        assert_eq!((stream.take_bytes(&mut buf, false, false).0, &buf), (7, b"latepro"));
        assert_eq!((stream.unread(), stream.room()), (3, 8997));
        stream.push(b"!");
        assert_eq!((stream.take_bytes(&mut buf[..1], false, false).0, buf[0]), (1, b'm'));
    }
}
