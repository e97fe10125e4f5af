//! Giving one of a real helper's tasks the turn, and getting it back.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::call::{Blocking, NOT_BEGUN};
use hindsight_abi::control::Command;
use hindsight_abi::layout::{BATCH, GUEST_STACK, RING};
use hindsight_abi::ring;
use hindsight_abi::task::{CONTESTED, DETACHED, IN_CALL, STOP};

use super::Own;
use super::task::{CallEnd, HostTask, State};
use crate::error::VmmError;
use crate::helper::batch::Call;
use crate::helper::mailbox::{LIFE_CHECK, check_turn};
use crate::helper::{Helper, wild};
use crate::index;

/// Is given whole records from the ring, while the helper may go on adding to it.
pub type Drain<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), VmmError>;

/// How long a thread runs on once another's call has ended.
const GRACE: Duration = Duration::from_millis(1);
/// Interrupts a task's call. Any signal would do.
const KICK: i32 = libc::SIGURG;

impl Helper {
    /// Makes commands go to `task`. If it is in a call, that is cut short.
    pub fn select(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        let previous = self.selected();
        if !Rc::ptr_eq(&previous, task) {
            // It may be waiting inside the VM, which only one task can be in.
            if previous.state.get() == State::Idle && self.has_vm() {
                self.batch(&[]).map(drop)?;
            }
            self.stop_spinning();
            self.tasks().selected.replace(task.clone());
            self.describe_selected();
        }
        self.interrupt(task)
    }

    pub(crate) fn has_vm(&self) -> bool {
        self.shared().settings().vcpu.is_set()
    }

    /// Tells the runtime who has the turn.
    pub(crate) fn describe_selected(&self) {
        let (task, settings) = (self.selected(), self.shared().settings());
        settings.task.set(task.slot.0);
        settings.host_stack.set(task.slot.stack_top());
        settings.exit_stack.set(if self.has_vm() {
            GUEST_STACK.end
        } else {
            task.slot.stack_top()
        });
        if self.has_vm() {
            settings.vcpu.set(task.table.borrow().number(Own::Vcpu));
        }
    }

    /// Ends the task's detached call, if it is in one. A notice tells of that as if it had ended by itself.
    pub fn interrupt(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        if task.state.get() == State::Busy {
            if !task.has_answered() {
                task.process.signal_task(task.tid, KICK);
            }
            match self.await_task(task, None) {
                Ok(()) | Err(VmmError::HelperDied) => self.tasks().board.settle(task),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Ends the task's detached call, and says how that went.
    pub fn finish_call(&self, task: &Rc<HostTask>) -> Result<CallEnd, VmmError> {
        self.interrupt(task)?;
        Ok(task.take_end().unwrap_or(CallEnd { result: NOT_BEGUN, is_interrupted: true }))
    }

    /// Selects a task that can take a command: the same if it can, or else one that is free.
    pub(crate) fn free_task(&self) -> Result<Rc<HostTask>, VmmError> {
        loop {
            let selected = self.selected();
            if selected.state.get() == State::Idle {
                return Ok(selected);
            }
            let in_state = |state| {
                self.tasks().slots.borrow().iter().find(|it| it.state.get() == state).cloned()
            };
            let other = in_state(State::Idle).or_else(|| in_state(State::Busy));
            self.select(&other.ok_or(VmmError::HelperDied)?)?;
        }
    }

    /// A task that is alive, through whose process the memory can be reached.
    pub(crate) fn living_task(&self) -> Option<Rc<HostTask>> {
        let any = || self.tasks().slots.borrow().iter().find(|it| !it.is_gone()).cloned();
        Some(self.selected()).filter(|it| !it.is_gone()).or_else(any)
    }

    /// Has `task` carry out a command. One that has a `drain` is the guest's own, and may be detached.
    pub(crate) fn call_task(
        &self,
        task: &Rc<HostTask>,
        command: Command,
        drain: Option<Drain<'_>>,
    ) -> Result<u64, VmmError> {
        let (block, board) = (task.block(), &self.tasks().board);
        if task.is_gone() {
            return Err(VmmError::HelperDied);
        }
        let is_contested = board.turn.get().1 || board.urgency().is_some();
        block.state.store(if is_contested { CONTESTED } else { 0 }, Relaxed);
        block.is_interrupted.set(0);
        let rung = board.bell().rung.load(SeqCst);
        let is_wanted = || board.bell().rung.load(Relaxed) != rung;
        let is_guests = drain.is_some();
        if !self.mailbox.post(block, command, &self.pool.spinning, is_wanted) {
            let start = Instant::now();
            self.await_task(task, drain)?;
            self.mailbox.note_slept(start);
        }
        if is_guests && block.state.load(SeqCst) & DETACHED != 0 {
            task.state.set(State::Busy);
            task.settle();
        }
        Ok(block.result.get())
    }

    /// Waits until the task has answered or, with a `drain`, until it is detached.
    fn await_task(&self, task: &HostTask, mut drain: Option<Drain<'_>>) -> Result<(), VmmError> {
        let (block, board) = (task.block(), &self.tasks().board);
        if !self.shared().settings().has_board.is_set() {
            while !task.is_gone() && !self.mailbox.doze(block, LIFE_CHECK) {
                board.find_deaths();
            }
        }
        let (mut deadline, mut last_check) = (board.turn.get().0, Instant::now());
        let is_guests = drain.is_some();
        let is_over =
            || task.has_answered() || is_guests && block.state.load(SeqCst) & DETACHED != 0;
        loop {
            let rung = board.bell().rung.load(SeqCst);
            board.collect();
            if is_over() {
                return Ok(());
            }
            if task.is_gone() {
                return Err(VmmError::HelperDied);
            }
            check_turn(block)?;
            task.process.resume();
            if let Some(drain) = &mut drain {
                self.drain_ring(*drain)?;
            }
            let (now, mut patience) = (Instant::now(), LIFE_CHECK);
            if is_guests {
                let urgency = board.urgency();
                deadline = urgency.map_or(deadline, |is_urgent| {
                    deadline.min(if is_urgent { now } else { now + GRACE })
                });
                let bits = if now >= deadline { CONTESTED | STOP } else { CONTESTED };
                if urgency.is_some() || now >= deadline {
                    let mark = |state| {
                        Some(state | bits | if state & IN_CALL != 0 { DETACHED } else { 0 })
                    };
                    let _ = block.state.fetch_update(SeqCst, SeqCst, mark);
                }
                // It may yet enter a call that waits, and the later it is, the less likely that is.
                let late = || (now - deadline).clamp(GRACE, LIFE_CHECK);
                patience =
                    deadline.checked_duration_since(now).unwrap_or_else(late).min(LIFE_CHECK);
            }
            if now - last_check >= LIFE_CHECK {
                last_check = now;
                board.find_deaths();
                board.check_stopped(task.pid());
                wild::check_unused(self.shared())?;
                continue;
            }
            board.sleep(rung, Some(patience), is_over);
        }
    }

    /// Makes a system call for the guest thread of the selected task. `None` if it has been detached and
    /// is not over.
    pub fn call_for_guest(
        &self,
        call: Call,
        blocking: Blocking,
    ) -> Result<Option<CallEnd>, VmmError> {
        let (task, batch) = (self.selected(), self.shared().view(BATCH));
        call.write_to(&batch.calls[0]);
        batch.blocking.iter().zip(blocking.to_words()).for_each(|(word, value)| word.set(value));
        self.hand_over_copies();
        match self.call_task(&task, Command::Call, Some(&mut |_| Ok(()))) {
            Ok(_) if task.has_call() => Ok(task.take_end()),
            Ok(_) => Ok(Some(task.call_end())),
            Err(VmmError::HelperDied) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn drain_ring(&self, drain: Drain<'_>) -> Result<(), VmmError> {
        let calls = &self.shared().control().calls;
        let (tail, head) = (self.ring_tail.get(), calls.head.load(Acquire));
        let len = head.wrapping_sub(tail);
        if len == 0 {
            return Ok(());
        }
        if len > ring::LEN {
            return Err(VmmError::WildStore(hindsight_abi::layout::CONTROL_PAGE));
        }
        let mut bytes = self.pool.ring_buffer.borrow_mut();
        if bytes.len() < index(len) {
            bytes.resize(index(len), 0);
        }
        let (bytes, offset) = (&mut bytes[..index(len)], tail % ring::LEN);
        let (first, rest) = bytes.split_at_mut(index(len.min(ring::LEN - offset)));
        self.shared().read(RING.start + offset, first);
        self.shared().read(RING.start, rest);
        self.ring_tail.set(head);
        calls.tail.store(head, Release);
        drain(bytes)
    }

    /// Starts the ring at its beginning again, so that a process that makes few calls touches little of it.
    pub(crate) fn empty_ring(&self) {
        let calls = &self.shared().control().calls;
        self.ring_tail.set(0);
        calls.head.store(0, Relaxed);
        calls.tail.store(0, Relaxed);
    }
}
