//! Descriptors that do not use up the limit on open files.
//!
//! On Linux a mapping costs no descriptor, but here each memory object needs one. So once objects
//! take a quarter of the limit, the oldest are parked with a [`Keeper`], and fetched when needed.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, RawFd};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

use super::keeper::Keeper;

/// A thread keeps so many open whatever other threads hold.
const FEWEST_OPEN: usize = 8;

/// How many are open in this process.
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// How many may be, by the limit as it was when last reached.
static MOST: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's open ones, oldest first.
    static QUEUE: RefCell<VecDeque<Weak<Parkable>>> = RefCell::default();
    static KEEPERS: RefCell<Vec<Weak<Keeper>>> = RefCell::default();
}

/// It is open, parked or both. The default is neither, and stands for no file.
#[derive(Default)]
pub struct Parkable {
    open: RefCell<Option<Rc<File>>>,
    parked: OnceCell<(Rc<Keeper>, RawFd)>,
}

impl Parkable {
    pub fn new(file: File) -> Rc<Self> {
        let new = Rc::<Self>::default();
        new.admit(file);
        new
    }

    pub fn get(self: &Rc<Self>) -> io::Result<Rc<File>> {
        if let Some(file) = &*self.open.borrow() {
            return Ok(file.clone());
        }
        let (keeper, number) = self.parked.get().ok_or(rustix::io::Errno::BADF)?;
        Ok(self.admit(keeper.get(*number)?.into()))
    }

    fn admit(self: &Rc<Self>, file: File) -> Rc<File> {
        let file = Rc::new(file);
        self.open.replace(Some(file.clone()));
        let open = OPEN.fetch_add(1, Relaxed);
        if open >= MOST.load(Relaxed) {
            let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, crate::index);
            MOST.store(limit / 4, Relaxed);
        }
        let most = MOST.load(Relaxed);
        QUEUE.with_borrow_mut(|queue| {
            queue.push_back(Rc::downgrade(self));
            if queue.len() > 2 * (open + FEWEST_OPEN) {
                queue.retain(|it| it.strong_count() != 0);
            }
            while OPEN.load(Relaxed) > most && queue.len() > FEWEST_OPEN {
                // If the host has no room for a keeper, the limit itself is what remains.
                if queue[0].upgrade().is_some_and(|oldest| oldest.park().is_none()) {
                    break;
                }
                queue.pop_front();
            }
        });
        file
    }

    fn park(&self) -> Option<()> {
        if self.parked.get().is_none() {
            let place = find_place(self.open.borrow().as_deref()?)?;
            self.parked.get_or_init(|| place);
        }
        self.close();
        Some(())
    }

    fn close(&self) {
        OPEN.fetch_sub(self.open.take().is_some().into(), Relaxed);
    }
}

fn find_place(file: &File) -> Option<(Rc<Keeper>, RawFd)> {
    let put = |keeper: Rc<Keeper>| keeper.put(file.as_fd()).map(|number| (keeper, number));
    KEEPERS.with_borrow_mut(|keepers| {
        keepers.retain(|keeper| keeper.strong_count() != 0);
        keepers.iter().filter_map(Weak::upgrade).find_map(put).or_else(|| {
            let keeper = Rc::new(Keeper::start().ok()?);
            keepers.push(Rc::downgrade(&keeper));
            put(keeper)
        })
    })
}

impl Drop for Parkable {
    fn drop(&mut self) {
        self.close();
        self.parked.get().iter().for_each(|(keeper, number)| keeper.close(*number));
    }
}
