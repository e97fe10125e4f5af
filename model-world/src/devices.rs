//! `/dev/null` and its kin, and the three standard streams.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hindsight_vmm::Stream;

use super::clock::VirtualClock;
use super::description::{Object, Readiness};
use super::queue::Queue;
use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

/// All that the model has of the outside, besides the host's files.
pub trait Streams {
    /// Fills all of `buf`, unless the input ends first. Gives the length.
    fn read(&self, buf: &mut [u8]) -> usize;
    fn write(&self, stream: Stream, bytes: &[u8]);
}

pub type Entropy = Rc<RefCell<fastrand::Rng>>;

pub enum MemoryDevice {
    Null,
    Zero,
    Full,
    Random(Entropy),
}

impl MemoryDevice {
    pub fn numbered(device: u64, entropy: &Entropy) -> Option<Self> {
        Some(match (libc::major(device), libc::minor(device)) {
            (1, 3) => Self::Null,
            (1, 5) => Self::Zero,
            (1, 7) => Self::Full,
            (1, 8 | 9) => Self::Random(Rc::clone(entropy)),
            _ => return None,
        })
    }
}

impl Object for MemoryDevice {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        match self {
            Self::Null => return Ok(0),
            Self::Zero | Self::Full => buf.fill(0),
            Self::Random(entropy) => entropy.borrow_mut().fill(buf),
        }
        Ok(buf.len())
    }

    fn write(&self, bytes: &[u8]) -> ErrnoResult<usize> {
        if matches!(self, Self::Full) { Err(Errno::ENOSPC) } else { Ok(bytes.len()) }
    }

    fn readiness(&self) -> Readiness {
        Readiness::ALWAYS
    }
}

/// A pipe that is never full.
pub struct Output {
    pub streams: Rc<dyn Streams>,
    pub stream: Stream,
}

impl Object for Output {
    fn write(&self, bytes: &[u8]) -> ErrnoResult<usize> {
        self.streams.write(self.stream, bytes);
        Ok(bytes.len())
    }

    fn readiness(&self) -> Readiness {
        Readiness::default().output(true, 0)
    }
}

/// A pipe that is never found empty before its end. It is filled in whole blocks, so when and in
/// what pieces the bytes come changes nothing.
pub struct Input {
    streams: Rc<dyn Streams>,
    queue: Queue,
    has_ended: Cell<bool>,
}

impl Input {
    const BLOCK: usize = 1 << 16;

    pub fn new(streams: &Rc<dyn Streams>, clock: &Rc<VirtualClock>) -> Self {
        let queue = Queue::of_bytes(clock, Self::BLOCK);
        Self { streams: Rc::clone(streams), queue, has_ended: Cell::new(false) }
    }

    fn filled(&self) -> &Queue {
        if !self.queue.has_packet() && !self.has_ended.get() {
            let mut block = vec![0; Self::BLOCK];
            let len = self.streams.read(&mut block);
            self.has_ended.set(len < Self::BLOCK);
            if len != 0 {
                self.queue.push(&block[..len]);
            }
        }
        &self.queue
    }
}

impl Object for Input {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        Ok(self.filled().take_bytes(buf, false, false).0)
    }

    fn peek(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        Ok(self.filled().take_bytes(buf, true, false).0)
    }

    fn readiness(&self) -> Readiness {
        let is_over = self.has_ended.get() && !self.queue.has_packet();
        Readiness::default().input(true, self.queue.arrivals()).with(is_over, libc::POLLHUP)
    }

    fn unread(&self) -> Option<usize> {
        Some(self.filled().unread())
    }
}
