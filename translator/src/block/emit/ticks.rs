//! Charging ticks.
//!
//! One counter would chain every branch to the last through memory, at about ten cycles a link. So
//! branches take turns over [`COUNTERS`], and the runtime refills an empty one from [`Slot::Ticks`]
//! or from the others. Only the sum means anything. The branch that finds none left does not run.
//! The body of an assertion charges [`Slot::Fuel`] instead, which is never refilled.

use hindsight_abi::Slot;
use hindsight_abi::layout::{self, COUNTERS};
use iced_x86::ConditionCode;
use iced_x86::Register::RCX;

use super::Emitter;
use crate::assembler::{Label, Mem, Size};
use crate::block::decode::Op;
use crate::block::early_tick::{EarlyTick, Rerun};
use crate::exit::{ExitKind, Mode, Phase, Spilled};
use crate::linkage;

/// Hands out the counters in turn.
#[derive(Default)]
pub struct TickCounters {
    last: u8,
}

impl TickCounters {
    fn next(&mut self) -> u8 {
        self.last = (self.last + 1) % COUNTERS;
        self.last
    }
}

/// What the code written so far has done for the branch that ends the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tick {
    /// Nothing.
    Due,
    Charged,
    /// The branch is a return, and the lookup table has its target. `rcx` stays spilled until then.
    ChargedAndLookedUp,
}

/// A charge whose slow path, for an empty counter, is yet to be written.
pub(super) struct Charge {
    counter: u8,
    is_empty: Label,
}

impl Emitter<'_> {
    /// Charges a tick and keeps the flags. `rcx` must be spilled.
    pub(super) fn charge(&mut self) -> Charge {
        let counter = self.counters.next();
        let ((size, address), hot) = (self.counter_operand(counter), &mut self.out.hot);
        hot.load_zero_extended(RCX, size, Mem::At(address));
        hot.lea(RCX, Mem::Offset(RCX, -1));
        hot.store_low(size, Mem::At(address), RCX);
        Charge { counter, is_empty: hot.jrcxz() }
    }

    /// Gives back the tick that has just been charged.
    pub(super) fn refund(&mut self, charge: &Charge) {
        let ((size, address), hot) = (self.counter_operand(charge.counter), &mut self.out.hot);
        hot.lea(RCX, Mem::Offset(RCX, 1));
        hot.store_low(size, Mem::At(address), RCX);
    }

    /// Writes the slow path of the charge for the branch at `rip`. The hot code must not fall through
    /// to here. `retry` is where the charge starts again, with no register spilled.
    pub(super) fn slow_path(&mut self, charge: Charge, spilled: Spilled, retry: u64, rip: u64) {
        self.out.hot.bind(charge.is_empty);
        self.out.hot.jmp(self.out.cold.here());
        linkage::restore(&mut self.out.cold, spilled);
        self.refill(charge.counter, retry);
        self.stub(rip, ExitKind::TicksSpent);
    }

    /// Charges the block's tick where the flags are dead, and looks up its return address if it can.
    pub(super) fn charge_early(&mut self, ops: &[Op], early: &EarlyTick) {
        let setter = self.request.bytes_of(&ops[early.setter].instruction);
        let exit_rip = ops[early.exit_before].rip();
        if early.rerun == Rerun::BeforeCharge {
            self.copy(&ops[early.setter]);
        }
        // Each way out of the cache runs the setter, to give the guest its flags at `exit_rip`.
        if let Some(offset) = early.return_address_offset {
            self.out.hot.store(Slot::SpilledRcx, RCX);
            self.recovery_point(ops[early.before].rip(), Phase::Ahead, Spilled::Rcx);
            let mode = self.request.mode;
            linkage::look_up_on_stack(&mut self.out.hot, &mut self.out.cold, mode, offset);
            self.out.cold.load(RCX, Slot::SpilledRcx);
            self.out.cold.bytes(setter);
            self.stub(exit_rip, ExitKind::Continue);
            self.tick = Tick::ChargedAndLookedUp;
        } else {
            self.tick = Tick::Charged;
        }

        let (counter, retry) = (self.counters.next(), self.out.hot.here());
        let (size, address) = self.counter_operand(counter);
        self.out.hot.dec(size, Mem::At(address));
        self.out.hot.jcc(ConditionCode::e, self.out.cold.here());
        if early.rerun == Rerun::AfterCharge {
            self.out.hot.bytes(setter);
        }

        self.refill(counter, retry);
        if self.tick == Tick::ChargedAndLookedUp {
            self.out.cold.load(RCX, Slot::SpilledRcx);
        }
        self.out.cold.bytes(setter);
        self.stub(exit_rip, early.exit_kind);
    }

    /// The size and the address of what a tick is charged to.
    fn counter_operand(&self, counter: u8) -> (Size, u64) {
        match self.request.mode {
            Mode::Normal => (Size::Dword, layout::counter(counter)),
            Mode::Body => (Size::Qword, Slot::Fuel.address()),
        }
    }

    /// Writes cold code that goes back to `retry`, and falls through only if no tick is left.
    fn refill(&mut self, counter: u8, retry: u64) {
        if self.request.mode == Mode::Normal {
            linkage::refill(&mut self.out.cold, counter, retry);
        }
    }
}
