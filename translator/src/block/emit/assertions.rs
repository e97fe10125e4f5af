//! Entering the body of an assertion or a check, and saving what a body may change.

use std::mem::offset_of;

use hindsight_abi::layout::{CHECK_SHIFT, check_body};
use hindsight_abi::{Routine, Slot, TwoWayReturn};
use iced_x86::Register::RCX;

use super::Emitter;
use crate::block::decode::Op;
use crate::exit::{Mode, Spilled};
use crate::linkage;

impl Emitter<'_> {
    /// Enters the body of an assertion through `routine`. A rewind comes back to the code that follows.
    pub(super) fn site(&mut self, site: u64, body: u64, routine: Routine) {
        linkage::begin_assertion(&mut self.out.hot, routine, site);
        let start = self.out.hot.here();
        self.branch_to(None, Mode::Body, body);
        linkage::expect_field(&self.out.hot, start, offset_of!(TwoWayReturn, unusual));
    }

    /// Evaluates the checks that come before `op`. If it would then stop for want of a tick, it stops
    /// first, or they would be evaluated again when it resumes.
    pub(super) fn checks(&mut self, op: &Op) {
        if op.ticks() {
            let retry = self.out.hot.here();
            self.out.hot.store(Slot::SpilledRcx, RCX);
            let charge = self.charge();
            self.refund(&charge);
            self.out.hot.load(RCX, Slot::SpilledRcx);
            let has_tick = self.out.hot.jmp_short();
            self.slow_path(charge, Spilled::Rcx, retry, op.rip());
            self.out.hot.bind(has_tick);
        }
        for &number in self.request.checks {
            let site = op.rip() | (u64::from(number) + 1) << CHECK_SHIFT;
            self.site(site, check_body(number), Routine::BeginCheck);
        }
    }

    /// Saves the vector state that the site had, unless this evaluation of the body has done so.
    pub(super) fn save_vector_state(&mut self) {
        let (hot, cold) = (&mut self.out.hot, &mut self.out.cold);
        hot.store(Slot::SpilledRcx, RCX);
        hot.load(RCX, Slot::Unsaved);
        hot.jmp_unless_rcx_is_zero(cold.here());
        linkage::call(cold, Routine::SaveVector, hot.here());
        hot.load(RCX, Slot::SpilledRcx);
    }
}
