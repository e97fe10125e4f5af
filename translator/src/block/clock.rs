//! Charging ticks.
//!
//! One counter would chain every branch to the last through memory, at about ten cycles a link. So
//! branches take turns over [`COUNTERS`], and the runtime refills an empty one from [`Slot::Ticks`]
//! or from the others. Only the sum means anything. The branch that finds none left does not run.

use super::Builder;
use super::ahead::Done;
use crate::assembler::Short;
use crate::exit::{ExitKind, Mode, Spilled};
use crate::layout::{CACHE, COUNTERS, Routine, Slot, counter};

const IF_ZERO: u8 = 4;

/// A charge whose way out is yet to be written.
pub(super) struct Charge {
    counter: u8,
    is_empty: Short,
}

impl Builder<'_> {
    fn next_counter(&mut self) -> u8 {
        self.out.counter = (self.out.counter + 1) % COUNTERS;
        self.out.counter
    }

    /// An instruction on the counter, as 32 bits for ticks and as 64 for fuel.
    fn on_counter(&mut self, opcode: [u8; 2], number: u8) {
        match self.request.mode {
            Mode::Normal => self.out.hot.relative(&opcode, counter(number), &[]),
            Mode::Body => {
                self.out.hot.relative(&[0x48, opcode[0], opcode[1]], Slot::Fuel.address(), &[])
            }
        }
    }

    /// Charges a tick through `rcx`, which is spilled.
    pub(super) fn charge(&mut self) -> Charge {
        let counter = self.next_counter();
        self.on_counter([0x8b, 0x0d], counter); // mov rcx, [counter]
        self.out.hot.add_to_rcx(-1);
        self.on_counter([0x89, 0x0d], counter); // mov [counter], rcx
        Charge { counter, is_empty: self.out.hot.jump_if_rcx_is_zero() }
    }

    /// Gives back the tick that has just been charged.
    pub(super) fn refund(&mut self, charge: &Charge) {
        self.out.hot.add_to_rcx(1);
        self.on_counter([0x89, 0x0d], charge.counter);
    }

    /// Writes the way out here, where the block does not fall through. `retry` is where the charge
    /// starts again, with no register spilled.
    pub(super) fn settle(&mut self, charge: Charge, spilled: Spilled, retry: u64, rip: u64) {
        self.out.hot.land(charge.is_empty);
        self.out.hot.jump(self.out.cold.here());
        self.out.cold.restore(spilled);
        self.refill(charge.counter, retry);
        self.stub(rip, ExitKind::TicksSpent);
    }

    /// Charges a tick where the flags are dead. `finish` brings the guest to `rip`, where it
    /// leaves the cache if no tick is left.
    pub(super) fn charge_with_flags(&mut self, finish: &[u8], rip: u64, kind: ExitKind) {
        let (counter, retry, is_empty) =
            (self.next_counter(), self.out.hot.here(), self.out.cold.here());
        self.refill(counter, retry);
        if self.done == Done::LookedUp {
            self.out.cold.restore(Spilled::Rcx);
        }
        self.out.cold.bytes(finish);
        self.stub(rip, kind);
        self.on_counter([0xff, 0x0d], counter); // dec
        self.out.hot.jump_if(IF_ZERO, is_empty);
    }

    /// Goes on in the cold code only if no tick is left.
    fn refill(&mut self, counter: u8, retry: u64) {
        if self.request.mode == Mode::Normal {
            let code = &mut self.out.cold;
            let way_back =
                u32::try_from(code.here() + 15 - CACHE.start).expect("the cache is small");
            code.relative(&[0xc7, 0x05], Slot::Exit.address(), &way_back.to_le_bytes());
            code.jump(Routine::Refill.address());
            code.jump(retry);
            code.bytes(&[counter]);
        }
    }
}
