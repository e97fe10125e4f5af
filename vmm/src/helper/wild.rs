//! Finding the guest's wild stores to the part of the reserved range where they cannot fault.
//!
//! Translated code and the runtime must be able to write [`WRITABLE`], so the guest can. Natively such a
//! store would have faulted, and a run that goes on after it proves nothing. So the VMM knows what nearly
//! all of that memory should hold, and a difference ends the run.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use hindsight_abi::Slot;
use hindsight_abi::layout::{BODY_DATA, CONTROL, NORMAL_TABLE, REPLY, UNUSED, WRITABLE};

use super::{Helper, Shared};
use crate::error::VmmError;
use crate::{PAGE, index};

/// How many runs lie between two checks of a space that goes on.
const RUNS_PER_CHECK: u32 = 1 << 14;

pub struct Expected {
    /// What [`REPLY`] holds.
    reply: RefCell<Vec<u8>>,
    /// How often guest code has run since all was last found in order.
    runs: Cell<u32>,
    /// Guest code has run since the lookup table was last emptied.
    has_used_table: Cell<bool>,
}

impl Default for Expected {
    fn default() -> Self {
        let (runs, has_used_table) = Default::default();
        Self { reply: vec![0; index(REPLY.end - REPLY.start)].into(), runs, has_used_table }
    }
}

impl Expected {
    pub fn is_checked(&self) -> bool {
        self.runs.get() == 0
    }

    /// Whether it is checked, and has nothing in its lookup table.
    pub fn is_blank(&self) -> bool {
        !self.has_used_table.get()
    }
}

/// Whether a body's store to `address` is wild, and yet would not fault.
pub fn is_exposed(address: u64) -> bool {
    let is_writable = WRITABLE.contains(&address) || BODY_DATA.contains(&address);
    is_writable && !Slot::is_written_by_gate(address)
}

fn require_intact(is_intact: bool, range: Range<u64>) -> Result<(), VmmError> {
    if is_intact { Ok(()) } else { Err(VmmError::WildStore(range)) }
}

/// The one check that can be made while the guest runs.
pub(super) fn check_unused(shared: &Shared) -> Result<(), VmmError> {
    UNUSED.into_iter().try_for_each(|range| {
        let zeros = &[0; PAGE][..index(range.end - range.start)];
        require_intact(shared.holds(range.start, zeros), range)
    })
}

/// Writes whole words, or the start of one, to [`NORMAL_TABLE`].
pub fn write_to_table(shared: &Shared, address: u64, bytes: &[u8]) {
    let words = address..address + bytes.len().next_multiple_of(8) as u64;
    let old = shared.sum(words.clone());
    if old != 0 || !shared.holds(address, bytes) {
        shared.write(address, bytes);
        let change = shared.sum(words).wrapping_sub(old);
        shared.control().table_sum.add(change);
    }
}

impl Helper {
    /// Fails if the guest has changed memory of ours.
    pub fn check_for_wild_stores(&self) -> Result<(), VmmError> {
        if self.expected.is_checked() {
            return Ok(());
        }
        self.check_with(|shared| shared.sum(NORMAL_TABLE))
    }

    /// The same once guest code will not run again. It leaves the lookup table all zeros, for the next helper.
    pub fn check_and_empty_table(&self) -> Result<(), VmmError> {
        if !self.expected.is_blank() {
            self.check_with(|shared| shared.take_sum(NORMAL_TABLE))?;
            self.shared().control().table_sum.set(0);
            self.expected.has_used_table.set(false);
        }
        Ok(())
    }

    fn check_with(&self, sum_table: impl FnOnce(&Shared) -> u64) -> Result<(), VmmError> {
        let shared = self.shared();
        self.accept_signal_frame()?;
        check_unused(shared)?;
        require_intact(shared.holds(REPLY.start, &self.expected.reply.borrow()), REPLY)?;
        require_intact(sum_table(shared) == shared.control().table_sum.get(), NORMAL_TABLE)?;
        self.expected.runs.set(0);
        Ok(())
    }

    /// Guest code is about to run.
    pub(super) fn count_run(&self) -> Result<(), VmmError> {
        if self.expected.runs.get() >= RUNS_PER_CHECK {
            self.check_for_wild_stores()?;
        }
        self.expected.runs.update(|runs| runs + 1);
        self.expected.has_used_table.set(true);
        Ok(())
    }

    /// Takes in what Linux has written to deliver a signal.
    pub(super) fn accept_signal_frame(&self) -> Result<(), VmmError> {
        let (shared, frame) = (self.shared(), self.shared().control().signal_frame.get());
        // A real process has stacks of its own for signals.
        if frame != 0 && !self.is_real() {
            require_intact(REPLY.contains(&frame), CONTROL.range())?;
            shared.read(frame, &mut self.expected.reply.borrow_mut()[index(frame - REPLY.start)..]);
            shared.control().signal_frame.set(0);
        }
        Ok(())
    }

    /// Lets `command` write the start of [`REPLY`], which then fills `reply`.
    pub fn with_reply<T>(
        &self,
        reply: &mut [u8],
        command: impl FnOnce() -> Result<T, VmmError>,
    ) -> Result<T, VmmError> {
        let (shared, len) = (self.shared(), reply.len());
        require_intact(shared.holds(REPLY.start, &self.expected.reply.borrow()[..len]), REPLY)?;
        let result = command();
        shared.read(REPLY.start, reply);
        self.expected.reply.borrow_mut()[..len].copy_from_slice(reply);
        result
    }
}
