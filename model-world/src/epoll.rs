//! `epoll(7)`. Nothing notifies a set: it asks its files whenever it is asked itself.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use super::description::{Description, Object, READABLE, Readiness, WRITABLE};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{EpollEvent, ErrnoResult, Handle};

/// How many sets may lie above another, as on Linux.
const DEEPEST: u8 = 4;

/// A description's number, and the handle by which it was added.
type Key = (u64, Handle);

#[derive(Default)]
pub struct Epoll {
    items: RefCell<BTreeMap<Key, Item>>,
    /// The next report starts after this item, so that all get their turn.
    last_reported: Cell<Option<Key>>,
    /// The longest chain of sets that has been above this one.
    depth: Cell<u8>,
}

struct Item {
    file: Weak<Description>,
    event: EpollEvent,
    /// The file's state when it was last reported.
    reported: Option<Readiness>,
}

impl Item {
    fn has(&self, flag: i32) -> bool {
        self.event.events & flag.cast_unsigned() != 0
    }

    /// The file's state with only the events that are wanted, if that is to be reported.
    fn due(&self) -> Option<Readiness> {
        let [low, high, ..] = self.event.events.to_le_bytes();
        let wanted = i16::from_le_bytes([low, high]) | libc::POLLERR | libc::POLLHUP;
        let mut now = self.file.upgrade()?.readiness();
        now.events &= wanted;
        let is_due = match self.reported {
            Some(_) if self.has(libc::EPOLLONESHOT) => false,
            Some(then) if self.has(libc::EPOLLET) => {
                now.events & !then.events != 0
                    || wanted & READABLE != 0 && now.arrivals != then.arrivals
                    || wanted & WRITABLE != 0 && now.vacancies != then.vacancies
            }
            _ => true,
        };
        (is_due && now.events != 0).then_some(now)
    }
}

impl Epoll {
    pub fn change(
        &self,
        operation: i32,
        handle: Handle,
        file: &Rc<Description>,
        event: EpollEvent,
    ) -> ErrnoResult<()> {
        let inner = file.object::<Self>();
        if inner.as_deref().is_some_and(|inner| std::ptr::eq(inner, self)) {
            return Err(Errno::EINVAL);
        }
        let key = (file.number, handle);
        let is_known = self.items.borrow().contains_key(&key);
        match (operation, is_known) {
            (libc::EPOLL_CTL_ADD, true) => return Err(Errno::EEXIST),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false) => return Err(Errno::ENOENT),
            (libc::EPOLL_CTL_DEL, true) => {
                self.items.borrow_mut().remove(&key);
                return Ok(());
            }
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _) => {}
            _ => return Err(Errno::EINVAL),
        }
        inner.map_or(Ok(()), |inner| inner.sink(self.depth.get() + 1, self))?;
        let item = Item { file: Rc::downgrade(file), event, reported: None };
        self.items.borrow_mut().insert(key, item);
        Ok(())
    }

    /// Notes that it is about to lie at `depth`, below `outer`.
    fn sink(&self, depth: u8, outer: &Self) -> ErrnoResult<()> {
        if depth > DEEPEST || std::ptr::eq(self, outer) {
            return Err(Errno::ELOOP);
        }
        let items = self.items.borrow();
        let mut sets = items.values().filter_map(|item| item.file.upgrade()?.object::<Self>());
        sets.try_for_each(|inner| inner.sink(depth + 1, outer))?;
        self.depth.update(|own| own.max(depth));
        Ok(())
    }

    pub fn take(&self, events: &mut [EpollEvent]) -> usize {
        let mut items = self.items.borrow_mut();
        items.retain(|_, item| item.file.strong_count() != 0);
        let mut due: Vec<_> =
            items.iter().filter_map(|(&key, it)| Some((key, it.due()?))).collect();
        if due.len() > events.len() {
            let served = due.partition_point(|&(key, _)| Some(key) <= self.last_reported.get());
            due.rotate_left(served);
            due.truncate(events.len());
        }
        for (&(key, state), event) in due.iter().zip(events) {
            let item = items.get_mut(&key).expect("the key has just been found");
            item.reported = Some(state);
            *event = EpollEvent { events: state.events.cast_unsigned().into(), ..item.event };
            self.last_reported.set(Some(key));
        }
        due.len()
    }
}

impl Object for Epoll {
    fn readiness(&self) -> Readiness {
        let items = self.items.borrow();
        let news = items.values().filter_map(Item::due).map(|it| 1 + it.arrivals + it.vacancies);
        let news = news.reduce(u64::wrapping_add);
        Readiness::default().input(news.is_some(), news.unwrap_or(0))
    }
}
