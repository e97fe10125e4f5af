//! Helpers that are the guests' own processes, as they are under `record`.
//!
//! Each guest process is one host process for its whole life, and each guest thread one of its tasks. So
//! a helper, which is an address space, has any number of tasks, of one process or of several. Commands go
//! to the task that is selected.

mod arena;
mod board;
mod deaths;
mod host_vdso;
mod keeper;
mod lifeline;
mod own_descriptors;
mod process;
mod run;
mod scratch;
mod start;
mod task;
mod traps;
mod turn;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rangemap::RangeSet;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

pub use self::board::{Board, Notice, ShapeRow, timestamp, wake_recorder};
pub use self::keeper::Keeper;
pub use self::own_descriptors::Own;
pub use self::process::Dying;
use self::run::Running;
pub use self::scratch::LARGEST_KEPT as LARGEST_KEPT_SCRATCH;
pub use self::task::{CallEnd, HostTask};
use super::Helper;

/// What only a real helper has.
pub(super) struct Tasks {
    board: Rc<Board>,
    /// By their slots.
    slots: RefCell<Vec<Rc<HostTask>>>,
    selected: RefCell<Rc<HostTask>>,
    running: Running,
    /// How much of [`hindsight_abi::layout::TASKS`] is mapped.
    mapped_len: Cell<u64>,
    /// The scratch memory that is in use, with the hole after each part.
    scratch: RefCell<RangeSet<u64>>,
    /// That of the table of descriptors that the runtime's classes of files are about.
    epoch: Cell<u64>,
    /// The limit on descriptors has been lifted for a moment.
    is_unlimited: Cell<bool>,
    /// The helper's `/proc/PID/mem`, once Linux has refused the quicker way to its memory.
    pub memory_file: RefCell<Option<File>>,
}

impl Helper {
    pub fn is_real(&self) -> bool {
        self.tasks.is_some()
    }

    fn tasks(&self) -> &Tasks {
        self.tasks.as_ref().expect("only a real helper is asked")
    }

    /// One of the selected task's descriptors, if Linux lets us just take that. It knows only those of a process's
    /// first task.
    pub(super) fn copy_descriptor(&self, descriptor: u32) -> Option<OwnedFd> {
        let (task, slots) = (self.selected(), self.tasks().slots.borrow());
        slots.iter().find(|it| it.tid == task.pid() && !it.is_gone() && it.shares_table(&task))?;
        pidfd_getfd(&task.process.pidfd, descriptor.try_into().ok()?, PidfdGetfdFlags::empty()).ok()
    }

    /// The task that commands go to.
    pub fn selected(&self) -> Rc<HostTask> {
        self.tasks().selected.borrow().clone()
    }
}
