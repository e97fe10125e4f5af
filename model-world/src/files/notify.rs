//! `inotify(7)`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use zerocopy::IntoBytes;

use super::inode::Inode;
use crate::description::{Object, Readiness};
use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

/// Linux's default `max_queued_events`.
const MOST_EVENTS: usize = 16384;

#[derive(Default)]
pub struct Inotify {
    events: RefCell<VecDeque<Vec<u8>>>,
    watched: RefCell<BTreeMap<i32, Weak<Inode>>>,
    last_watch: Cell<i32>,
    arrivals: Cell<u64>,
}

#[derive(Clone)]
pub struct Watch {
    inotify: Weak<Inotify>,
    number: i32,
    mask: u32,
}

impl Inotify {
    pub fn add_watch(self: &Rc<Self>, inode: &Rc<Inode>, mask: u32) -> ErrnoResult<i32> {
        if mask & libc::IN_ALL_EVENTS == 0 {
            return Err(Errno::EINVAL);
        }
        if mask & libc::IN_ONLYDIR != 0 {
            inode.directory()?;
        }
        let mut watches = inode.watches.borrow_mut();
        watches.retain(|watch| watch.inotify.strong_count() != 0);
        if let Some(watch) = watches.iter_mut().find(|it| it.inotify.as_ptr() == Rc::as_ptr(self)) {
            if mask & libc::IN_MASK_CREATE != 0 {
                return Err(Errno::EEXIST);
            }
            watch.mask = mask | if mask & libc::IN_MASK_ADD == 0 { 0 } else { watch.mask };
            return Ok(watch.number);
        }
        let number = self.last_watch.get().checked_add(1).ok_or(Errno::ENOSPC)?;
        self.last_watch.set(number);
        watches.push(Watch { inotify: Rc::downgrade(self), number, mask });
        self.watched.borrow_mut().insert(number, Rc::downgrade(inode));
        Ok(number)
    }

    pub fn remove_watch(&self, number: i32) -> ErrnoResult<()> {
        let inode = self.watched.borrow_mut().remove(&number).ok_or(Errno::EINVAL)?;
        if let Some(inode) = inode.upgrade() {
            let is_it = |it: &Watch| it.number == number && std::ptr::eq(it.inotify.as_ptr(), self);
            inode.watches.borrow_mut().retain(|watch| !is_it(watch));
        }
        self.post(number, libc::IN_IGNORED, 0, b"");
        Ok(())
    }

    fn post(&self, watch: i32, mask: u32, cookie: u32, name: &[u8]) {
        let mut events = self.events.borrow_mut();
        let (watch, mask, cookie, name) = match events.len() {
            ..MOST_EVENTS => (watch, mask, cookie, name),
            _ => (-1, libc::IN_Q_OVERFLOW, 0, &b""[..]),
        };
        let room = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(16) };
        let head = [watch.cast_unsigned(), mask, cookie, u32::try_from(room).unwrap_or(0)];
        let mut event = [head.as_bytes(), name].concat();
        event.resize(size_of_val(&head) + room, 0);
        if events.back() != Some(&event) {
            events.push_back(event);
            self.arrivals.update(|count| count + 1);
        }
    }
}

impl Object for Inotify {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        let (mut events, mut len) = (self.events.borrow_mut(), 0);
        while let Some(event) = events.pop_front_if(|event| len + event.len() <= buf.len()) {
            buf[len..len + event.len()].copy_from_slice(&event);
            len += event.len();
        }
        match len {
            0 if events.is_empty() => Err(Errno::EAGAIN),
            0 => Err(Errno::EINVAL),
            _ => Ok(len),
        }
    }

    fn unread(&self) -> Option<usize> {
        Some(self.events.borrow().iter().map(Vec::len).sum())
    }

    fn readiness(&self) -> Readiness {
        Readiness::default().input(!self.events.borrow().is_empty(), self.arrivals.get())
    }
}

impl Inode {
    /// Tells its own watchers and those of its directory.
    pub fn notify(&self, event: u32) {
        if let Some(parent) = self.parent() {
            parent.notify_entry(event, 0, &self.place.borrow().1, self);
        }
        self.notify_entry(event, 0, b"", self);
    }

    pub fn notify_self(&self, event: u32) {
        self.tell(event, 0, b"");
    }

    pub fn notify_entry(&self, event: u32, cookie: u32, name: &[u8], entry: &Inode) {
        self.tell(event | if entry.is_directory() { libc::IN_ISDIR } else { 0 }, cookie, name);
    }

    /// Call when it has lost a name.
    pub fn notify_unlinked(&self) {
        if !self.is_directory() {
            self.notify_self(libc::IN_ATTRIB);
        }
        if self.is_unlinked() {
            self.notify_self(libc::IN_DELETE_SELF);
        }
    }

    fn tell(&self, event: u32, cookie: u32, name: &[u8]) {
        let watches = self.watches.borrow().clone();
        for Watch { inotify, number, mask } in watches {
            let Some(inotify) = inotify.upgrade() else { continue };
            let is_wanted = mask & event & libc::IN_ALL_EVENTS != 0;
            if is_wanted {
                inotify.post(number, event, cookie, name);
            }
            if event == libc::IN_DELETE_SELF || is_wanted && mask & libc::IN_ONESHOT != 0 {
                let _ = inotify.remove_watch(number);
            }
        }
    }
}
