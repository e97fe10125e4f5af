//! Waking a task that sleeps, if possible by way of one that spins.
//!
//! When the turn goes to another task, the last is still spinning on the only core that is free. To send it to sleep and wake
//! the other from here takes an idle core and an interrupt, which in a virtual machine is tens of microseconds. So the
//! one that spins gets an **errand**: it wakes the other itself and then sleeps, which is one context switch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::layout::DOORS;
use hindsight_abi::task::{AWAKE, Task, TaskSlot, VMMS_TURN, door};
use rustix::thread::futex;

use crate::helper::Shared;

/// So many of the last tasks to have had the turn may still be spinning.
const MOST_RECENT: usize = 3;
/// One that takes longer to accept an errand has lost its core.
const PATIENCE: Duration = Duration::from_micros(3);

pub struct Doors {
    cache: Rc<Shared>,
    /// What a door was last set to. It does not repeat, so it does not matter that emptying the cache may clear them.
    knock: Cell<u32>,
    given: Cell<u32>,
    /// The latest is last.
    recent: RefCell<VecDeque<(Weak<Shared>, TaskSlot)>>,
}

impl Doors {
    pub fn new(cache: Rc<Shared>) -> Self {
        let (knock, given, recent) = Default::default();
        Self { cache, knock, given, recent }
    }

    /// The task in this slot is about to get the turn. Others that spin can be [dismissed](Self::dismiss_others).
    pub fn note_turn(&self, shared: &Rc<Shared>, slot: TaskSlot) {
        let task = shared.view(slot.task());
        if task.door.get() == 0 {
            self.given.update(|last| last % (u32::MAX / 2) + 1);
            task.door.set(self.given.get());
        }
        let mut recent = self.recent.borrow_mut();
        let is_it = |it: &(Weak<Shared>, _)| it.0.as_ptr() == Rc::as_ptr(shared) && it.1 == slot;
        if !recent.back().is_some_and(is_it) {
            recent.retain(|it| !is_it(it));
            if recent.len() == MOST_RECENT {
                recent.pop_front();
            }
            recent.push_back((Rc::downgrade(shared), slot));
        }
    }

    /// Sends to sleep the tasks that spin with nothing to do, but for `task`, which has just got the turn. Says whether
    /// one of them wakes that.
    pub fn dismiss_others(&self, task: &Task) -> bool {
        let (mut recent, mut is_woken) = (self.recent.borrow_mut(), false);
        recent.retain(|(shared, slot)| {
            let Some(shared) = shared.upgrade() else { return false };
            let other = shared.view(slot.task());
            if std::ptr::eq(other, task) || other.turn.load(Relaxed) != VMMS_TURN {
                return true;
            }
            if other.is_asleep.load(Relaxed) == AWAKE {
                is_woken = is_woken || self.send_on_errand(other, task);
                other.spin.set(0);
            }
            false
        });
        is_woken
    }

    fn send_on_errand(&self, waker: &Task, sleeper: &Task) -> bool {
        let (place, core) = (sleeper.is_asleep.load(SeqCst), waker.core.get());
        let is_able = waker.has_door.get() != 0 && core != sleeper.vmms_core.get();
        if !is_able || self.knock(place).is_none() {
            return false;
        }
        waker.errand.store(place, SeqCst);
        let start = Instant::now();
        while waker.errand.load(Relaxed) != 0 && start.elapsed() < PATIENCE {
            std::hint::spin_loop();
        }
        let is_accepted = waker.errand.swap(0, SeqCst) == 0;
        if is_accepted {
            sleeper.core.set(core);
        }
        is_accepted
    }

    /// Wakes the task from here, if it may be asleep.
    pub fn wake(&self, task: &Task) {
        let place = task.is_asleep.load(SeqCst);
        if place != AWAKE {
            let (word, all) = (self.knock(place).unwrap_or(&task.turn), i32::MAX.cast_unsigned());
            let _ = futex::wake(word, futex::Flags::empty(), all);
        }
    }

    /// Changes the door that a value of [`Task::is_asleep`] names, if it names one.
    fn knock(&self, place: u32) -> Option<&AtomicU32> {
        let door = &self.cache.view(DOORS)[door(place)?];
        self.knock.update(|last| last.wrapping_add(1).max(1));
        door.store(self.knock.get(), SeqCst);
        Some(door)
    }
}
