//! A real helper's run of guest code, which goes on while the VMM does other things.
//!
//! Any other command to the helper pauses the run first. What the run has left in shared memory outlasts that.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::board::file_hash;
use hindsight_abi::control::Command;
use hindsight_abi::fast_path::ANY_FILE;
use hindsight_abi::layout::{CONTROL_PAGE, RING};
use hindsight_abi::ring;
use hindsight_abi::task::{CONTESTED, LEAVE, STOP};

use super::task::HostTask;
use super::turn::Patience;
use crate::error::VmmError;
use crate::helper::{Helper, wild};
use crate::index;

#[derive(Default)]
pub(super) struct Running {
    /// The task that is in the cache, or was when last seen.
    task: RefCell<Option<Rc<HostTask>>>,
    /// The task whose run has been paused, and whether it lived to leave the cache.
    paused: RefCell<Option<(Rc<HostTask>, bool)>>,
    /// The bits of its state that it has each time that it enters the cache.
    urges: Cell<u32>,
}

impl Helper {
    fn runner(&self) -> Option<Rc<HostTask>> {
        self.tasks().running.task.borrow().clone()
    }

    /// Call before a run. If it `is_contested`, a call that is going to wait ends it.
    pub fn prepare_run(&self, is_contested: bool) {
        self.tasks().running.urges.set(if is_contested { CONTESTED } else { 0 });
    }

    /// From now on the run is contested. If it `must_stop`, it ends as soon as it can.
    pub fn urge_run(&self, must_stop: bool) {
        let urges = &self.tasks().running.urges;
        urges.update(|old| old | CONTESTED | if must_stop { STOP } else { 0 });
        self.runner().inspect(|task| task.urge(urges.get()));
    }

    /// The run ends as soon as it can, even where its thread will need an anchor.
    pub fn insist(&self) {
        self.tasks().running.urges.update(|old| old | LEAVE);
        self.urge_run(true);
        self.runner().inspect(|task| self.kick(task));
    }

    /// Whether the run must end where it is, given whether it has lost count.
    pub fn must_leave(&self, is_uncounted: bool) -> bool {
        let urge = if is_uncounted { LEAVE } else { STOP };
        self.tasks.as_ref().is_some_and(|tasks| tasks.running.urges.get() & urge != 0)
    }

    /// Waits for a run that has been urged to stop, but not past `end`. Says whether it has left the cache.
    pub fn await_stop(&self, end: Instant) -> bool {
        let board = &self.tasks().board;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let rung = board.rung();
            board.collect();
            self.urge_run(true);
            if self.has_stopped() {
                return true;
            }
            board.sleep(rung, Some(left), || self.has_stopped());
        }
        false
    }

    pub(crate) fn start_real_run(&self) -> Result<(), VmmError> {
        let (task, running) = (self.selected(), &self.tasks().running);
        // It starts at the ring's beginning again, so that a process that makes few calls touches little of that.
        let calls = &self.shared().control().calls;
        self.ring_tail.set(0);
        [&calls.head, &calls.tail, &calls.sending].iter().for_each(|it| it.store(0, Relaxed));
        calls.changing.store(0, Relaxed);
        self.hand_over_copies();
        self.post_task(&task, Command::Run, running.urges.get())?;
        running.task.replace(Some(task));
        Ok(())
    }

    /// Whether [`Self::finish_run`] would return at once.
    pub fn has_stopped(&self) -> bool {
        let task = self.tasks().running.task.borrow();
        task.as_ref().is_none_or(|it| it.has_answered() || it.is_detached() || it.is_gone())
    }

    /// Whether the run is likely to be using a core.
    pub fn is_computing(&self) -> bool {
        !self.has_stopped() && self.runner().is_some_and(|task| !task.is_in_call())
    }

    /// Spins for as long as that pays, or until the run has stopped or the VMM `is_wanted`.
    pub fn spin_for_run(&self, is_wanted: impl Fn() -> bool) {
        self.runner().inspect(|task| {
            self.mailbox.spin_for_reply(task.block(), &self.pool.spinning, is_wanted);
        });
    }

    /// The run has stopped after the VMM had gone to sleep.
    pub fn note_slept(&self) {
        self.mailbox.note_slept();
    }

    /// Makes sure that the run can end. A `thorough` look takes longer.
    pub fn check_run(&self, is_thorough: bool) -> Result<(), VmmError> {
        let Some(task) = self.runner() else { return Ok(()) };
        self.mailbox.check_turn(task.block())?;
        if is_thorough {
            self.tasks().board.find_deaths();
            self.tasks().board.check_stopped(task.pid());
            wild::check_unused(self.shared())?;
        }
        task.process.resume();
        Ok(())
    }

    /// Has the run leave the cache, if there is one.
    pub fn pause(&self) -> Result<(), VmmError> {
        if !self.has_stopped() {
            self.urge_run(true);
            self.runner().inspect(|task| task.urge(LEAVE));
        }
        self.await_run(Patience::None)
    }

    fn await_run(&self, patience: Patience) -> Result<(), VmmError> {
        let running = &self.tasks().running;
        let Some(task) = running.task.take() else { return Ok(()) };
        let ended = self.await_reply(&task, patience);
        running.paused.replace(Some((task, ended.is_ok())));
        if matches!(ended, Err(VmmError::HelperDied)) { Ok(()) } else { ended }
    }

    pub(crate) fn finish_real_run(&self) -> Result<(), VmmError> {
        self.await_run(if self.has_stopped() { Patience::None } else { Patience::Endless })?;
        match self.tasks().running.paused.take() {
            Some((task, true)) => self.select_as_is(&task),
            _ => Err(VmmError::HelperDied),
        }
    }

    /// At most the sequence number of a call that sends and is not in the ring, if the run has begun one.
    pub fn sending(&self) -> Option<u64> {
        Some(self.shared().control().calls.sending.load(SeqCst)).filter(|&number| number != 0)
    }

    /// Waits until the fast path is not changing the file. It must have been told that the file is mapped.
    pub fn await_changes(&self, [device, inode]: [u64; 2]) -> Result<(), VmmError> {
        const SHORT_CALL: Duration = Duration::from_micros(50);
        let marks = [ANY_FILE, u32::from(file_hash(device, inode)) + 1];
        let changing = &self.shared().control().calls.changing;
        let is_changing = || !self.has_stopped() && marks.contains(&changing.load(SeqCst));
        if is_changing() {
            std::thread::sleep(SHORT_CALL);
        }
        if is_changing() { self.pause() } else { Ok(()) }
    }

    /// Appends the whole records that the ring has got, while the helper may go on adding to it.
    pub fn drain_ring(&self, records: &mut Vec<u8>) -> Result<(), VmmError> {
        let calls = &self.shared().control().calls;
        let (tail, head) = (self.ring_tail.get(), calls.head.load(Acquire));
        let (len, offset) = (head.wrapping_sub(tail), tail % ring::LEN);
        if len > ring::LEN {
            return Err(VmmError::WildStore(CONTROL_PAGE));
        }
        if len != 0 {
            let first = len.min(ring::LEN - offset);
            self.shared().append_to(records, RING.start + offset, index(first));
            self.shared().append_to(records, RING.start, index(len - first));
            self.ring_tail.set(head);
            calls.tail.store(head, Release);
        }
        Ok(())
    }
}
