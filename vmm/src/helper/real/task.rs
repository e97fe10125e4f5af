//! The VMM's side of one task of a real process.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use hindsight_abi::task::{DETACHED, IN_CALL, Task, TaskSlot, VMMS_TURN};
use hindsight_replay_log::Pid;

use super::own_descriptors::Table;
use super::process::HostProcess;
use crate::helper::Shared;

/// How a call that a task has made for its guest thread has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallEnd {
    pub result: u64,
    /// The host gave the task a signal meanwhile, which may have cut the call short.
    pub is_interrupted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It waits for a command.
    Idle,
    /// It is in a call that has been detached.
    Busy,
    /// It has ended, or has gone on in another helper.
    Gone,
}

pub struct HostTask {
    /// As the host knows it.
    pub tid: Pid,
    pub(super) slot: TaskSlot,
    /// Its bit among the board's news.
    pub(super) number: usize,
    pub(super) process: Rc<HostProcess>,
    pub(super) table: RefCell<Rc<Table>>,
    pub(super) shared: Rc<Shared>,
    pub(super) state: Cell<State>,
    /// That of its last detached call, until the kernel takes it.
    pub(super) end: Cell<Option<CallEnd>>,
    /// The start and the end of its scratch memory.
    pub(super) scratch: Cell<(u64, u64)>,
}

impl HostTask {
    /// As the host knows it.
    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    /// The processor time that its process has had since this was last asked.
    pub fn take_cpu_time(&self) -> Option<std::time::Duration> {
        self.process.take_cpu_time()
    }

    /// All that its process has had.
    pub fn cpu_time(&self) -> Option<std::time::Duration> {
        self.process.cpu_time()
    }

    pub fn is_gone(&self) -> bool {
        self.state.get() == State::Gone
    }

    /// Whether it has a detached call whose end has not been taken.
    pub fn has_call(&self) -> bool {
        self.state.get() == State::Busy || self.end.get().is_some()
    }

    pub fn has_ended_call(&self) -> bool {
        self.end.get().is_some()
    }

    /// The end of its detached call, if that has come.
    pub fn take_end(&self) -> Option<CallEnd> {
        self.end.take()
    }

    pub fn scratch(&self) -> Range<u64> {
        let (start, end) = self.scratch.get();
        start..end
    }

    pub(super) fn block(&self) -> &Task {
        self.shared.view(self.slot.task())
    }

    pub(super) fn has_answered(&self) -> bool {
        self.block().turn.load(SeqCst) == VMMS_TURN
    }

    pub(super) fn is_detached(&self) -> bool {
        self.block().state.load(SeqCst) & DETACHED != 0
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.block().state.load(SeqCst) & IN_CALL != 0
    }

    /// Whether to select it could change what its call does. The kernel makes a poll again with no loss.
    pub fn is_in_fragile_call(&self) -> bool {
        use libc::*;
        let polls = [
            SYS_poll,
            SYS_ppoll,
            SYS_select,
            SYS_pselect6,
            SYS_epoll_wait,
            SYS_epoll_pwait,
            SYS_epoll_pwait2,
        ];
        self.state.get() == State::Busy
            && self.is_in_call()
            && !polls.contains(&self.block().call.get().into())
    }

    /// Whether it waits for a command, and has saved the vector state with which its last run ended.
    pub fn has_saved_vectors(&self) -> bool {
        self.state.get() == State::Idle
            && self.has_answered()
            && self.block().has_saved_vectors.get() != 0
    }

    /// Where it has saved its vector state, if it has been told to. It must not be running.
    pub fn saved_vectors(&self) -> Option<u64> {
        let is_in_call = self.state.get() == State::Busy && self.is_in_call();
        (is_in_call || self.block().has_saved_vectors.get() != 0)
            .then_some(self.slot.saved_vectors())
    }

    /// Sets bits of its state, and detaches its call if it is in one that may wait.
    pub(super) fn urge(&self, bits: u32) {
        let mark = |state| Some(state | bits | if state & IN_CALL != 0 { DETACHED } else { 0 });
        let _ = self.block().state.fetch_update(SeqCst, SeqCst, mark);
    }

    /// Whether each sees the descriptors that the other opens.
    pub fn shares_table(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.table.borrow(), &other.table.borrow())
    }

    pub(super) fn call_end(&self) -> CallEnd {
        let block = self.block();
        CallEnd { result: block.result.get(), is_interrupted: block.is_interrupted.get() != 0 }
    }

    /// Keeps the end of its detached call if that is over, and says whether it has just done so.
    pub(super) fn settle(&self) -> bool {
        let is_over = self.state.get() == State::Busy && self.has_answered();
        if is_over {
            self.state.set(State::Idle);
            self.end.set(Some(self.call_end()));
        }
        is_over
    }
}
