//! Open file descriptions, and the table that gives them handles.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use hindsight_vmm::Stream;

use super::files::{Inode, PROC};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Handle, Kind, Opened};

pub const READABLE: i16 = libc::POLLIN | libc::POLLRDNORM;
pub const WRITABLE: i16 = libc::POLLOUT | libc::POLLWRNORM;

/// What stands behind a file that is neither regular nor a directory.
pub trait Object: Any {
    fn read(&self, _buf: &mut [u8]) -> ErrnoResult<usize> {
        Err(Errno::EINVAL)
    }

    /// As [`Self::read`], but the bytes stay.
    fn peek(&self, _buf: &mut [u8]) -> ErrnoResult<usize> {
        Err(Errno::EINVAL)
    }

    fn write(&self, _bytes: &[u8]) -> ErrnoResult<usize> {
        Err(Errno::EINVAL)
    }

    fn readiness(&self) -> Readiness;

    /// The answer to `FIONREAD`.
    fn unread(&self) -> Option<usize> {
        None
    }

    /// Any other request of `ioctl`.
    fn control(&self, _request: u64, _value: u64, _buf: &mut [u8]) -> ErrnoResult<()> {
        Err(Errno::ENOTTY)
    }
}

/// What `poll` says, with the counts by which edge-triggered epoll knows that something is new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    pub events: i16,
    /// Rises whenever there is more to read.
    pub arrivals: u64,
    /// Rises whenever writing becomes possible again.
    pub vacancies: u64,
}

impl Readiness {
    pub const ALWAYS: Self = Self { events: READABLE | WRITABLE, arrivals: 0, vacancies: 0 };

    pub fn input(self, is_ready: bool, arrivals: u64) -> Self {
        Self { arrivals, ..self.with(is_ready, READABLE) }
    }

    pub fn output(self, is_ready: bool, vacancies: u64) -> Self {
        Self { vacancies, ..self.with(is_ready, WRITABLE) }
    }

    pub fn with(self, holds: bool, events: i16) -> Self {
        Self { events: self.events | if holds { events } else { 0 }, ..self }
    }
}

pub struct Description {
    /// No other description ever has it.
    pub number: u64,
    pub inode: Rc<Inode>,
    pub object: Option<Rc<dyn Object>>,
    pub flags: Cell<i32>,
    /// In bytes for a file, in entries for a directory.
    pub position: Cell<u64>,
    /// A directory's records, as they were when it was last read from its start.
    pub listing: RefCell<Option<Vec<Vec<u8>>>>,
    pub stream: Option<Stream>,
}

impl Description {
    pub fn has_flag(&self, flag: i32) -> bool {
        self.flags.get() & flag != 0
    }

    pub fn writes(&self) -> bool {
        self.flags.get() & libc::O_ACCMODE != libc::O_RDONLY
    }

    pub fn object<T: Object>(&self) -> Option<Rc<T>> {
        let object: Rc<dyn Any> = self.object.clone()?;
        object.downcast().ok()
    }

    pub fn readiness(&self) -> Readiness {
        self.object.as_ref().map_or(Readiness::ALWAYS, |object| object.readiness())
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        self.inode.locks.borrow_mut().release(self.number);
        if !self.has_flag(libc::O_PATH) {
            let event = if self.writes() { libc::IN_CLOSE_WRITE } else { libc::IN_CLOSE_NOWRITE };
            self.inode.notify(event);
        }
    }
}

#[derive(Default)]
pub struct Table {
    slots: RefCell<Vec<Option<Rc<Description>>>>,
    free: RefCell<BTreeSet<usize>>,
    last_number: Cell<u64>,
}

impl Table {
    /// A description with those of `flags` that last.
    pub fn describe(
        &self,
        inode: Rc<Inode>,
        object: Option<Rc<dyn Object>>,
        flags: i32,
    ) -> Description {
        const PASSING: i32 =
            libc::O_CREAT | libc::O_EXCL | libc::O_NOCTTY | libc::O_TRUNC | libc::O_CLOEXEC;
        self.last_number.update(|last| last + 1);
        Description {
            number: self.last_number.get(),
            inode,
            object,
            flags: Cell::new(flags & !PASSING),
            position: Cell::new(0),
            listing: RefCell::default(),
            stream: None,
        }
    }

    pub fn open(&self, inode: Rc<Inode>, object: Option<Rc<dyn Object>>, flags: i32) -> Opened {
        self.add(Rc::new(self.describe(inode, object, flags)))
    }

    pub fn add(&self, description: Rc<Description>) -> Opened {
        let mut slots = self.slots.borrow_mut();
        let slot = self.free.borrow_mut().pop_first().unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        let opened = description.opened(Handle(i32::try_from(slot).unwrap_or(i32::MAX)));
        slots[slot] = Some(description);
        opened
    }

    pub fn get(&self, handle: Handle) -> ErrnoResult<Rc<Description>> {
        let slot = usize::try_from(handle.0).or(Err(Errno::EBADF))?;
        self.slots.borrow().get(slot).cloned().flatten().ok_or(Errno::EBADF)
    }

    /// The object behind a handle. If it is of another type, the error is `otherwise`.
    pub fn object<T: Object>(&self, handle: Handle, otherwise: Errno) -> ErrnoResult<Rc<T>> {
        self.get(handle)?.object().ok_or(otherwise)
    }

    pub fn close(&self, handle: Handle) -> Option<Rc<Description>> {
        let slot = usize::try_from(handle.0).ok()?;
        let description = self.slots.borrow_mut().get_mut(slot)?.take()?;
        self.free.borrow_mut().insert(slot);
        Some(description)
    }
}

impl Description {
    pub fn opened(&self, handle: Handle) -> Opened {
        let status = self.inode.status.borrow();
        Opened {
            handle,
            kind: Kind::of_mode(status.mode),
            id: status.id(),
            special_device: status.special_device,
            flags: self.flags.get(),
            in_proc: status.device == PROC,
            stream: self.stream,
        }
    }
}
