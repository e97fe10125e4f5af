//! Giving one of a real helper's tasks the turn, and getting it back.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::call::{Blocking, NOT_BEGUN};
use hindsight_abi::control::Command;
use hindsight_abi::layout::{BATCH, GUEST_STACK};
use hindsight_abi::task::{CONTESTED, LEAVE, STOP};

use super::Own;
use super::task::{CallEnd, HostTask, State};
use crate::error::VmmError;
use crate::helper::batch::Call;
use crate::helper::mailbox::LIFE_CHECK;
use crate::helper::{Helper, wild};

/// Interrupts a task's call, or its direct execution. Any signal would do.
const KICK: i32 = libc::SIGURG;
/// How long a call that may be about to return keeps the turn, once another's has ended.
const GRACE: Duration = Duration::from_millis(1);

/// How long the VMM waits for a task before it has the run end, or detaches the call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    Endless,
    /// See [`super::Board::limit_turn`].
    Turn,
    None,
}

impl Helper {
    /// Makes commands go to `task`. If it is in a call, that is cut short.
    pub fn select(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        self.select_as_is(task).and_then(|()| self.interrupt(task))
    }

    pub(super) fn select_as_is(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        self.pause()?;
        let previous = self.selected();
        if !Rc::ptr_eq(&previous, task) {
            // It may be waiting inside the VM, which only one task can be in.
            if previous.state.get() == State::Idle && self.has_vm() {
                self.batch(&[]).map(drop)?;
            }
            self.mailbox.forget_reply();
            self.tasks().selected.replace(task.clone());
            self.describe_selected();
        }
        Ok(())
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
    }

    /// Call before each command, as a process in another space may share the task's table and move our descriptors.
    fn describe_table(&self, task: &HostTask) {
        let (table, settings) = (task.table.borrow(), self.shared().settings());
        let vcpu = self.has_vm().then_some((&settings.vcpu, Own::Vcpu));
        for (word, own) in vcpu.into_iter().chain([(&settings.arena, Own::Arena)]) {
            word.update(table.number(own));
        }
    }

    /// Ends the task's detached call, if it is in one. A notice tells of that as if it had ended by itself.
    pub fn interrupt(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        self.pause()?;
        if task.state.get() == State::Busy {
            if !task.has_answered() {
                task.process.signal_task(task.tid, KICK);
            }
            match self.await_task(task, Patience::Endless) {
                Ok(()) | Err(VmmError::HelperDied) => self.tasks().board.settle(task),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Interrupts the task if it has been told to [`LEAVE`], and runs directly. It may be just about to, and so
    /// this must be repeated.
    pub(super) fn kick(&self, task: &HostTask) {
        let is_direct = self.shared().control().direct.since.is_set();
        if is_direct && task.block().state.load(SeqCst) & LEAVE != 0 {
            task.process.signal_task(task.tid, KICK);
        }
    }

    /// Ends the task's detached call, and says how that went.
    pub fn finish_call(&self, task: &Rc<HostTask>) -> Result<CallEnd, VmmError> {
        self.interrupt(task)?;
        Ok(task.take_end().unwrap_or(CallEnd { result: NOT_BEGUN, is_interrupted: true }))
    }

    /// Selects a task that can take a command: the same if it can, or else one that is free.
    pub(crate) fn free_task(&self) -> Result<Rc<HostTask>, VmmError> {
        self.pause()?;
        loop {
            let selected = self.selected();
            if selected.state.get() == State::Idle {
                return Ok(selected);
            }
            let in_state = |state| {
                self.tasks().slots.borrow().iter().find(|it| it.state.get() == state).cloned()
            };
            let other = in_state(State::Idle)
                .or_else(|| self.spare_task())
                .or_else(|| in_state(State::Busy));
            self.select(&other.ok_or(VmmError::HelperDied)?)?;
        }
    }

    /// One that can take a command with no harm to a guest's call.
    pub(crate) fn spare_task(&self) -> Option<Rc<HostTask>> {
        self.tasks()
            .slots
            .borrow()
            .iter()
            .find(|it| !it.is_gone() && !it.is_in_fragile_call())
            .cloned()
    }

    /// A task that is alive, through whose process the memory can be reached.
    pub(crate) fn living_task(&self) -> Option<Rc<HostTask>> {
        let any = || self.tasks().slots.borrow().iter().find(|it| !it.is_gone()).cloned();
        Some(self.selected()).filter(|it| !it.is_gone()).or_else(any)
    }

    /// Has `task` carry out a command of ours.
    pub(crate) fn call_task(&self, task: &Rc<HostTask>, command: Command) -> Result<u64, VmmError> {
        self.post_task(task, command, 0).and_then(|()| self.await_result(task))
    }

    /// That of the command that it has been given, unless it is gone.
    pub(crate) fn await_result(&self, task: &HostTask) -> Result<u64, VmmError> {
        self.await_reply(task, Patience::Endless).map(|()| task.block().result.get())
    }

    /// The task starts with these bits of [`hindsight_abi::task::Task::state`].
    pub(crate) fn post_task(
        &self,
        task: &HostTask,
        command: Command,
        state: u32,
    ) -> Result<(), VmmError> {
        if task.is_gone() {
            return Err(VmmError::HelperDied);
        }
        self.describe_table(task);
        task.block().state.store(state, Relaxed);
        task.block().is_interrupted.set(0);
        self.mailbox.post(task.block(), command, &self.pool.spinning);
        Ok(())
    }

    pub(super) fn await_reply(&self, task: &HostTask, patience: Patience) -> Result<(), VmmError> {
        let (block, bell) = (task.block(), self.tasks().board.bell());
        let rung = bell.rung.load(SeqCst);
        let is_wanted = || bell.rung.load(Relaxed) != rung;
        if patience == Patience::None {
            self.await_task(task, patience)?;
        } else if !self.mailbox.spin_for_reply(block, &self.pool.spinning, is_wanted) {
            self.await_task(task, patience)?;
            self.mailbox.note_slept();
        }
        if patience != Patience::Endless && task.is_detached() {
            if task.is_gone() {
                return Err(VmmError::HelperDied);
            }
            task.state.set(State::Busy);
            task.settle();
        }
        Ok(())
    }

    /// Waits until the task has answered, or has been detached.
    fn await_task(&self, task: &HostTask, how: Patience) -> Result<(), VmmError> {
        let (block, board) = (task.block(), &self.tasks().board);
        if !self.shared().settings().has_board.is_set() {
            while !task.is_gone() && !self.mailbox.doze(block, LIFE_CHECK) {
                board.find_deaths();
            }
        }
        let (is_guests, mut last_check) = (how != Patience::Endless, Instant::now());
        let mut deadline = if how == Patience::Turn { board.turn.get().0 } else { last_check };
        let is_over = || task.has_answered() || is_guests && task.is_detached();
        loop {
            let rung = board.bell().rung.load(SeqCst);
            board.collect();
            if is_over() {
                return Ok(());
            }
            if task.is_gone() {
                return Err(VmmError::HelperDied);
            }
            self.mailbox.check_turn(block)?;
            task.process.resume();
            let (now, mut patience) = (Instant::now(), LIFE_CHECK);
            if is_guests {
                let urgency = board.urgency();
                deadline = urgency.map_or(deadline, |is_urgent| {
                    deadline.min(if is_urgent { now } else { now + GRACE })
                });
                if urgency.is_some() || now >= deadline {
                    task.urge(if now >= deadline { CONTESTED | STOP } else { CONTESTED });
                }
                self.kick(task);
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
        let board = &self.tasks().board;
        let state = if board.turn.get().1 || board.urgency().is_some() { CONTESTED } else { 0 };
        let posted = self.post_task(&task, Command::Call, state);
        let ended = posted.and_then(|()| self.await_reply(&task, Patience::Turn));
        match self.check_queue().and(ended) {
            Ok(()) if task.has_call() => Ok(task.take_end()),
            Ok(()) => Ok(Some(task.call_end())),
            Err(VmmError::HelperDied) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
