//! A process's descriptors, and the record locks that go with them.
//!
//! For a real process the table has only the descriptors that are modelled, and no locks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::locks::LockOwner;
use super::open_file::OpenFile;
use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::world::FileId;

#[derive(Clone)]
struct Slot {
    file: Rc<OpenFile>,
    close_on_exec: bool,
}

/// One thread's hold on a table. The descriptors close when the last hold goes.
#[derive(Default)]
pub struct FdTable(Rc<RefCell<Table>>);

#[derive(Default)]
struct Table {
    /// Sparse, because a guest may ask for any number below its limit.
    slots: BTreeMap<i32, Slot>,
    /// Every descriptor below this one is in use.
    first_free: i32,
    /// The highest descriptor that has ever been in use.
    highest_ever: i32,
    /// The description that holds the process's record locks on each file. The model knows no processes.
    lock_owners: BTreeMap<FileId, Rc<LockOwner>>,
}

impl FdTable {
    pub fn share(&self) -> Self {
        Self(Rc::clone(&self.0))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    /// Takes a copy, if others hold the table too.
    pub fn unshare(&mut self) {
        Rc::make_mut(&mut self.0);
    }

    /// The file of a descriptor that may be used for more than naming it.
    pub fn get(&self, fd: i32) -> Result<Rc<OpenFile>, Errno> {
        self.get_any(fd)
            .and_then(|file| if file.is_path_only() { Err(Errno::EBADF) } else { Ok(file) })
    }

    /// The file of any descriptor, those opened with `O_PATH` included.
    pub fn get_any(&self, fd: i32) -> Result<Rc<OpenFile>, Errno> {
        self.0.borrow().slots.get(&fd).map(|slot| Rc::clone(&slot.file)).ok_or(Errno::EBADF)
    }

    pub fn descriptors(&self) -> Vec<i32> {
        self.0.borrow().slots.keys().copied().collect()
    }

    /// The length of Linux's table, which grows by doubling and never shrinks.
    pub fn capacity(&self) -> usize {
        (self.0.borrow().highest_ever.cast_unsigned() as usize + 1).next_power_of_two().max(64)
    }

    /// The lowest unused descriptor that is at least `from` and below `limit`.
    pub fn lowest_free(&mut self, from: i32, limit: u64) -> Result<i32, Errno> {
        let mut table = self.0.borrow_mut();
        let mut fd = from.max(table.first_free);
        for &used in table.slots.range(fd..).map(|(used, _)| used) {
            if used != fd {
                break;
            }
            fd = fd.checked_add(1).ok_or(Errno::EMFILE)?;
        }
        if from <= table.first_free {
            table.first_free = fd;
        }
        if u64::from(fd.cast_unsigned()) < limit { Ok(fd) } else { Err(Errno::EMFILE) }
    }

    /// Makes `fd` name `file`, closing what it named before.
    pub fn replace(&mut self, fd: i32, file: Rc<OpenFile>, close_on_exec: bool) {
        let mut table = self.0.borrow_mut();
        if let Some(old) = table.slots.get(&fd) {
            file.take_place_of(&old.file);
        }
        table.highest_ever = table.highest_ever.max(fd);
        if let Some(old) = table.slots.insert(fd, Slot { file, close_on_exec }) {
            let _ = table.close_slot(old);
        }
    }

    /// The descriptor is closed even if the file reports an error.
    pub fn close(&mut self, fd: i32) -> Result<(), Errno> {
        let mut table = self.0.borrow_mut();
        let slot = table.slots.remove(&fd).ok_or(Errno::EBADF)?;
        table.first_free = table.first_free.min(fd);
        table.close_slot(slot)
    }

    pub fn close_range(&mut self, range: RangeInclusive<i32>) {
        self.0.borrow_mut().close_where(|fd, _| range.contains(&fd));
    }

    pub fn close_on_exec(&mut self) {
        self.0.borrow_mut().close_where(|_, slot| slot.close_on_exec);
    }

    pub fn closes_on_exec(&self, fd: i32) -> Result<bool, Errno> {
        self.0.borrow().slots.get(&fd).map(|slot| slot.close_on_exec).ok_or(Errno::EBADF)
    }

    pub fn set_close_on_exec(&mut self, range: RangeInclusive<i32>, close_on_exec: bool) {
        let mut table = self.0.borrow_mut();
        table.slots.range_mut(range).for_each(|(_, slot)| slot.close_on_exec = close_on_exec);
    }

    pub fn holds(&self, file: &WorldFile) -> bool {
        self.0.borrow().slots.values().any(|slot| std::ptr::eq::<WorldFile>(&**slot.file, file))
    }

    pub fn held_locks(&self, file: FileId) -> Option<Rc<LockOwner>> {
        self.0.borrow().lock_owners.get(&file).cloned()
    }

    /// What the process takes record locks on `file` through.
    pub fn lock_owner(&mut self, file: &OpenFile) -> Result<Rc<LockOwner>, Errno> {
        let mut table = self.0.borrow_mut();
        if let Some(owner) = table.lock_owners.get(&file.id()) {
            return Ok(Rc::clone(owner));
        }
        let owner = Rc::new(LockOwner::new(file.open_lock_owner()?));
        table.lock_owners.insert(file.id(), Rc::clone(&owner));
        Ok(owner)
    }
}

impl Table {
    fn close_where(&mut self, doomed: impl Fn(i32, &Slot) -> bool) {
        let closed: Vec<_> = self.slots.extract_if(.., |&fd, slot| doomed(fd, slot)).collect();
        for (fd, slot) in closed {
            self.first_free = self.first_free.min(fd);
            let _ = self.close_slot(slot);
        }
    }

    /// Closing any descriptor of a file releases all the process's locks on it: `fcntl(2)`.
    /// Only `close` reports the error.
    fn close_slot(&mut self, Slot { file, .. }: Slot) -> Result<(), Errno> {
        let locks = if file.is_path_only() { None } else { self.lock_owners.remove(&file.id()) };
        let closed = file.close();
        if let Some(owner) = locks {
            owner.file.unlock();
        }
        closed
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.close_where(|_, _| true);
    }
}

/// A copy, as a child process gets, has the same files and none of the locks.
impl Clone for Table {
    fn clone(&self) -> Self {
        Self {
            slots: self.slots.clone(),
            first_free: self.first_free,
            highest_ever: self.slots.keys().next_back().copied().unwrap_or(0),
            lock_owners: BTreeMap::new(),
        }
    }
}
