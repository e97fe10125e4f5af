//! The few descriptors that a real process has for our sake, and its limit on the guest's.
//!
//! The guest's descriptors have their own numbers, so ours lie above them all, and move up when the guest's
//! come near. That is safe because a task uses ours only while it has the turn. The guest's limit is the
//! host's soft one. The hard one stays where it was, so that we can get past the other.
//!
//! Where the hard limit leaves no room above the guest's, the soft one is [`KEPT`] lower. A guest that asks
//! for one of the highest numbers by name still gets it, and ours move down.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use hindsight_abi::control::SOCKET_FD;
use hindsight_abi::layout::SCRATCH;

use crate::error::{Doing, VmmError};
use crate::helper::batch::Call;
use crate::helper::{Helper, arg};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Own {
    Socket,
    Vm,
    Vcpu,
    /// A file that a call of the guest's is to reach by name.
    File,
    Arena,
}

const ALL: [Own; 5] = [Own::Socket, Own::Vm, Own::Vcpu, Own::File, Own::Arena];
/// The numbers that are kept from the guest: ours, and some for files that are lent for a moment.
pub const KEPT: u64 = 8;
/// Linux's usual soft limit, so that ours seldom move and the table stays small.
const FIRST_BASE: u64 = 1024;
const FIRST_SIZE: u64 = 64;
/// Ours move once the guest has a descriptor this near.
const MARGIN: u64 = 64;
const ACTION: &str = "move a helper's own descriptors";

/// One of the host's tables of descriptors, which any number of tasks share.
#[derive(Clone)]
pub struct Table {
    /// The lowest of our numbers.
    base: Cell<u64>,
    /// The guest has had a descriptor above ours, so those never move up again.
    is_displaced: Cell<bool>,
    /// How many descriptors it would have room for without ours. `select` ignores any others.
    size: Cell<u64>,
    /// The runtime's classes of files hold if they were found with this value. Zero is none.
    epoch: Cell<u64>,
}

impl Table {
    /// That of a helper that has just been started.
    pub fn first() -> Rc<Self> {
        Rc::new(Self {
            base: Cell::new(SOCKET_FD),
            is_displaced: Cell::new(false),
            size: Cell::new(FIRST_SIZE),
            epoch: Cell::new(0),
        })
    }

    pub fn copy(&self) -> Rc<Self> {
        Rc::new(Self { epoch: Cell::new(0), ..self.clone() })
    }

    fn grow_for(&self, descriptor: u64) {
        if descriptor >= self.size.get() {
            self.size.set((descriptor + 1).next_power_of_two());
        }
    }

    pub fn number(&self, own: Own) -> u64 {
        self.base.get() + own as u64
    }
}

impl Helper {
    fn table(&self) -> Rc<Table> {
        self.selected().table.borrow().clone()
    }

    /// The number of one of ours in the task that takes the next command.
    pub fn own(&self, own: Own) -> Result<u64, VmmError> {
        if !self.is_real() {
            return Ok(self.plain_descriptors[own as usize].get());
        }
        match self.free_task() {
            Ok(_) | Err(VmmError::HelperDied) => Ok(self.table().number(own)),
            Err(error) => Err(error),
        }
    }

    /// Makes a descriptor that the helper has just got one of ours. Call it [`Self::without_descriptor_limit`].
    pub fn keep(&self, descriptor: u64, own: Own) -> Result<(), VmmError> {
        if !self.is_real() {
            self.plain_descriptors[own as usize].set(descriptor);
            return Ok(());
        }
        let number = self.own(own)?;
        if descriptor == number {
            return Ok(());
        }
        self.renumber(descriptor, number, own)?.doing(ACTION).map(drop)
    }

    fn renumber(&self, from: u64, to: u64, own: Own) -> Result<io::Result<u64>, VmmError> {
        let flags = if matches!(own, Own::Socket | Own::Arena) { 0 } else { arg(libc::O_CLOEXEC) };
        self.batch(&[
            Call::new(libc::SYS_dup3, &[from, to, flags]),
            Call::new(libc::SYS_close, &[from]),
        ])
    }

    fn set_limits(&self, limits: [u64; 2]) -> Result<io::Result<u64>, VmmError> {
        let at = SCRATCH.end - 16;
        self.shared().write_words(at, &limits);
        self.plain_syscall(libc::SYS_setrlimit, &[libc::RLIMIT_NOFILE.into(), at])
    }

    pub fn without_descriptor_limit<T>(
        &self,
        action: impl FnOnce() -> Result<T, VmmError>,
    ) -> Result<T, VmmError> {
        if !self.is_real() || self.tasks().is_unlimited.get() {
            return action();
        }
        self.own(Own::Socket)?;
        let [_, hard] = self.selected().process.descriptor_limits.get();
        self.set_limits([hard, hard])?.doing(ACTION)?;
        self.tasks().is_unlimited.set(true);
        let result = action();
        self.tasks().is_unlimited.set(false);
        self.set_limits([self.soft_limit(), hard])?.doing(ACTION)?;
        result
    }

    /// Gives the selected task's process the guest's limits on descriptors.
    pub fn limit_descriptors(&self, soft: u64, hard: u64) -> Result<(), VmmError> {
        let limits = &self.selected().process.descriptor_limits;
        let mut most = limits.get()[1];
        for wanted in [hard.saturating_add(KEPT), hard] {
            if wanted > most && self.set_limits([0, wanted])?.is_ok() {
                most = wanted;
            }
        }
        limits.set([soft.min(most), most]);
        self.set_limits([self.soft_limit(), most])?.map(drop).doing(ACTION)
    }

    pub fn hard_descriptor_limit(&self) -> u64 {
        self.selected().process.descriptor_limits.get()[1]
    }

    /// The host's limit for the selected task.
    fn soft_limit(&self) -> u64 {
        let (table, [soft, hard]) = (self.table(), self.selected().process.descriptor_limits.get());
        soft.min(if table.is_displaced.get() {
            table.base.get()
        } else {
            hard.saturating_sub(KEPT)
        })
    }

    /// Whether the guest may have this descriptor, and yet gets it only [`Self::without_descriptor_limit`].
    pub fn is_past_hosts_limit(&self, descriptor: u64) -> bool {
        (self.soft_limit()..self.selected().process.descriptor_limits.get()[0])
            .contains(&descriptor)
    }

    pub fn own_numbers(&self) -> Range<u64> {
        let base = self.table().base.get();
        base..base + ALL.len() as u64
    }

    /// A number above all of the selected task's guest's descriptors, and the lowest of them that
    /// [`Self::make_room_for`] must be told of.
    pub fn descriptor_bounds(&self) -> [u64; 2] {
        let table = self.table();
        let base = table.base.get();
        [
            if table.is_displaced.get() { u64::MAX } else { base },
            if self.soft_limit() <= base { base } else { base.saturating_sub(MARGIN) },
        ]
        .map(|bound| bound.min(table.size.get()))
    }

    /// The guest has, or is about to have, a descriptor of this number.
    pub fn make_room_for(&self, descriptor: u64) -> Result<(), VmmError> {
        let (table, [soft, _]) = (self.table(), self.selected().process.descriptor_limits.get());
        if descriptor >= soft {
            return Ok(());
        }
        table.grow_for(descriptor);
        if descriptor < self.descriptor_bounds()[1] {
            return Ok(());
        }
        self.move_own_up(2 * (descriptor + MARGIN))?;
        if descriptor < table.base.get() {
            return Ok(());
        }
        table.is_displaced.set(true);
        match self.own_numbers().contains(&descriptor) {
            true => self.move_own(self.free_numbers_below(table.base.get())?),
            false => self.without_descriptor_limit(|| Ok(())),
        }
    }

    /// The guest has a descriptor above the hard limit, which it has inherited.
    pub fn note_displaced(&self, descriptor: u64) {
        self.table().grow_for(descriptor);
        self.table().is_displaced.set(true);
    }

    /// The start of the highest run of free numbers that can hold ours.
    fn free_numbers_below(&self, end: u64) -> Result<u64, VmmError> {
        let mut run = 0;
        for number in (0..end).rev() {
            let flags = self.plain_syscall(libc::SYS_fcntl, &[number, arg(libc::F_GETFD)])?;
            run = if flags.is_ok() { 0 } else { run + 1 };
            if run == ALL.len() {
                return Ok(number);
            }
        }
        Err(VmmError::Refused(rustix::io::Errno::MFILE.into()))
    }

    pub(super) fn move_own_out_of_the_way(&self) -> Result<(), VmmError> {
        self.move_own_up(FIRST_BASE)
    }

    fn move_own_up(&self, wanted: u64) -> Result<(), VmmError> {
        let (table, [_, hard]) = (self.table(), self.selected().process.descriptor_limits.get());
        let base = wanted.min(hard.saturating_sub(KEPT));
        if base > table.base.get() && !table.is_displaced.get() {
            self.move_own(base)
        } else {
            Ok(())
        }
    }

    fn move_own(&self, base: u64) -> Result<(), VmmError> {
        let table = self.table();
        self.without_descriptor_limit(|| {
            for own in ALL.into_iter().rev() {
                match self.renumber(table.number(own), base + own as u64, own)? {
                    Err(error) if error.raw_os_error() == Some(libc::EBADF) => {}
                    result => drop(result.doing(ACTION)?),
                }
            }
            table.base.set(base);
            Ok(())
        })?;
        self.describe_selected();
        Ok(())
    }

    /// The selected task has taken a copy of its table.
    pub fn note_unshared(&self) {
        self.selected().table.replace(self.table().copy());
    }

    /// A descriptor of the selected task's may be another file than the runtime has found.
    pub fn forget_classes(&self) {
        self.table().epoch.set(0);
    }

    /// The value that the runtime's classes must have if they are about the selected task's descriptors.
    pub fn epoch(&self) -> u64 {
        let (tasks, table) = (self.tasks(), self.table());
        if table.epoch.get() == 0 || table.epoch.get() != tasks.epoch.get() {
            tasks.board.last_epoch.update(|last| last + 1);
            tasks.epoch.set(tasks.board.last_epoch.get());
            table.epoch.set(tasks.epoch.get());
        }
        tasks.epoch.get()
    }
}
