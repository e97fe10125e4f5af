//! Pipes and FIFOs: `pipe(7)`.

use std::cell::Cell;
use std::rc::Rc;

use super::clock::VirtualClock;
use super::description::{Object, Readiness};
use super::queue::{ATOMIC_LEN, Queue};
use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

const DEFAULT_CAPACITY: usize = 1 << 16;
const LARGEST_CAPACITY: usize = 1 << 20;

pub struct Pipe {
    queue: Queue,
    readers: Cell<usize>,
    writers: Cell<usize>,
    /// How often it has been opened for writing.
    writers_ever: Cell<u64>,
}

pub struct PipeEnd {
    pipe: Rc<Pipe>,
    reads: bool,
    writes: bool,
    /// The writers that had come and gone before this end was opened.
    writers_missed: u64,
}

impl Pipe {
    pub fn new(clock: &Rc<VirtualClock>) -> Rc<Self> {
        let (readers, writers, writers_ever) = Default::default();
        Rc::new(Self {
            queue: Queue::of_bytes(clock, DEFAULT_CAPACITY),
            readers,
            writers,
            writers_ever,
        })
    }

    pub fn open(self: &Rc<Self>, flags: i32) -> ErrnoResult<Rc<PipeEnd>> {
        let access = flags & libc::O_ACCMODE;
        let (reads, writes) = (access != libc::O_WRONLY, access != libc::O_RDONLY);
        if !reads && self.readers.get() == 0 {
            return Err(Errno::ENXIO);
        }
        let writers_missed = if self.writers.get() == 0 { self.writers_ever.get() } else { 0 };
        self.readers.update(|count| count + usize::from(reads));
        self.writers.update(|count| count + usize::from(writes));
        self.writers_ever.update(|count| count + u64::from(writes));
        Ok(Rc::new(PipeEnd { pipe: Rc::clone(self), reads, writes, writers_missed }))
    }
}

impl PipeEnd {
    pub fn has_met_writer(&self) -> bool {
        self.pipe.writers_ever.get() > self.writers_missed || self.pipe.queue.has_packet()
    }

    /// Gives the capacity, after making it at least `wanted` if that is given.
    pub fn capacity(&self, wanted: Option<usize>) -> ErrnoResult<usize> {
        let queue = &self.pipe.queue;
        match wanted.map(|len| len.max(ATOMIC_LEN).next_power_of_two()) {
            Some(len) if len > LARGEST_CAPACITY => return Err(Errno::EPERM),
            Some(len) if len < queue.unread() => return Err(Errno::EBUSY),
            Some(len) => queue.capacity.set(len),
            None => {}
        }
        Ok(queue.capacity.get())
    }

    fn take(&self, buf: &mut [u8], peek: bool) -> ErrnoResult<usize> {
        match self.pipe.queue.take_bytes(buf, peek, false).0 {
            0 if !buf.is_empty() && self.pipe.writers.get() != 0 => Err(Errno::EAGAIN),
            len => Ok(len),
        }
    }
}

impl Object for PipeEnd {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        self.take(buf, false)
    }

    fn peek(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        self.take(buf, true)
    }

    fn write(&self, bytes: &[u8]) -> ErrnoResult<usize> {
        let Pipe { queue, readers, .. } = &*self.pipe;
        let len = bytes.len().min(queue.room());
        match () {
            () if bytes.is_empty() => {}
            () if readers.get() == 0 => return Err(Errno::EPIPE),
            () if len < bytes.len().min(ATOMIC_LEN) => return Err(Errno::EAGAIN),
            () => queue.push(&bytes[..len]),
        }
        Ok(len)
    }

    fn readiness(&self) -> Readiness {
        let Pipe { queue, readers, writers, writers_ever } = &*self.pipe;
        let is_deserted = writers.get() == 0 && writers_ever.get() > self.writers_missed;
        Readiness::default()
            .input(self.reads && queue.has_packet(), queue.arrivals())
            .output(self.writes && queue.is_writable(), queue.vacancies())
            .with(self.reads && is_deserted, libc::POLLHUP)
            .with(self.writes && readers.get() == 0, libc::POLLERR)
    }

    fn unread(&self) -> Option<usize> {
        Some(self.pipe.queue.unread())
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        self.pipe.readers.update(|count| count - usize::from(self.reads));
        self.pipe.writers.update(|count| count - usize::from(self.writes));
    }
}
