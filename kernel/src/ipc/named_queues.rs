//! POSIX message queues: `mq_overview(7)`.
//!
//! To the world each description of a queue is an eventfd, whose count is kept such that it polls as
//! the queue should: 0 while that is empty, and the highest possible while it is full.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;

use super::table::Permissions;
use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::scheduler::WaitQueue;
use crate::signal::Signal;
use crate::world::World;

pub struct Notification {
    pub pid: Pid,
    /// It lapses when this description is closed.
    pub through: Weak<WorldFile>,
    /// The signal, and the `sigval` that goes with it.
    pub signal: Option<(Signal, u64)>,
}

#[derive(Default)]
pub struct NamedQueue {
    pub permissions: Permissions,
    pub capacity: usize,
    pub longest_message: usize,
    /// By priority, and then by the number of messages sent before.
    messages: BTreeMap<(Reverse<u32>, u64), Vec<u8>>,
    sent: u64,
    pub senders: WaitQueue,
    pub receivers: WaitQueue,
    pub notification: Option<Notification>,
}

pub type SharedQueue = Rc<RefCell<NamedQueue>>;

impl NamedQueue {
    pub fn new(permissions: Permissions, capacity: usize, longest_message: usize) -> Self {
        Self { permissions, capacity, longest_message, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.messages.len()
    }

    pub fn push(&mut self, priority: u32, text: Vec<u8>) {
        self.sent += 1;
        self.messages.insert((Reverse(priority), self.sent), text);
    }

    pub fn pop(&mut self) -> Option<(u32, Vec<u8>)> {
        self.messages.pop_first().map(|((Reverse(priority), _), text)| (priority, text))
    }
}

/// One `mq_open`.
#[derive(Clone)]
pub struct Opening {
    pub file: Weak<WorldFile>,
    pub queue: SharedQueue,
    pub access_mode: i32,
}

#[derive(Default)]
pub struct NamedQueues {
    pub names: BTreeMap<Vec<u8>, SharedQueue>,
    openings: Vec<Opening>,
}

impl NamedQueues {
    pub fn add(&mut self, opening: Opening) {
        self.openings.retain(|opening| opening.file.strong_count() != 0);
        self.openings.push(opening);
    }

    pub fn opening(&self, file: &WorldFile) -> Result<Opening, Errno> {
        let mut openings = self.openings.iter();
        openings.find(|it| std::ptr::eq(it.file.as_ptr(), file)).cloned().ok_or(Errno::EBADF)
    }

    /// Makes every description of the queue poll as it should.
    pub fn refresh(&self, world: &dyn World, queue: &SharedQueue) {
        let count = match queue.borrow().count() {
            0 => 0,
            count if count < queue.borrow().capacity => 1,
            _ => u64::MAX - 1,
        };
        let openings = self.openings.iter().filter(|opening| Rc::ptr_eq(&opening.queue, queue));
        for file in openings.filter_map(|opening| opening.file.upgrade()) {
            // The read fails if the count is 0 already, and after it the write cannot.
            let _ = world.read(file.end(None), &mut [0; 8], 0);
            let _ = world.write(file.end(None), &count.to_ne_bytes(), 0);
        }
    }
}
