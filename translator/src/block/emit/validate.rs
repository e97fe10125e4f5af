//! Volatile code, which compares its source bytes with the guest's memory each time that it runs.

use hindsight_abi::Slot;
use iced_x86::Register::{RAX, RCX};

use super::Emitter;
use crate::assembler::{Mem, Size};
use crate::exit::{ExitKind, Phase, Spilled};
use crate::linkage;

impl Emitter<'_> {
    /// Leaves the cache unless the guest's bytes from `start` to `end` are those being translated. It may compare
    /// others of the block's too, which ends at `block_end`, where that takes fewer loads.
    pub(super) fn validate_source(&mut self, start: u64, end: u64, block_end: u64) {
        let fitting = (end - start).next_power_of_two().min(block_end - self.request.rip);
        let size = Size::largest_in(fitting).expect("an instruction has a byte");
        let stale = self.restoring_stub(Spilled::RAX_RCX, start, ExitKind::Stale);
        linkage::spill(&mut self.out.hot, Spilled::RAX_RCX);
        if self.request.counts_runs && start == self.request.rip {
            self.count_down(Slot::ComparisonsLeft, Spilled::RAX_RCX, ExitKind::Hot);
        }
        self.recovery_point(start, Phase::Check, Spilled::RAX_RCX);
        let hot = &mut self.out.hot;
        for at in (start..end).step_by(size as usize).map(|at| at.min(block_end - size as u64)) {
            let mut expected = [0; 8];
            expected[..size as usize].copy_from_slice(self.request.source(at, at + size as u64));
            hot.mov_imm(RAX, at);
            hot.load_zero_extended(RAX, size, Mem::Base(RAX));
            hot.mov_imm(RCX, u64::from_le_bytes(expected).wrapping_neg());
            hot.lea(RCX, Mem::Sum(RCX, RAX));
            hot.jmp_unless_rcx_is_zero(stale);
        }
        linkage::restore(hot, Spilled::RAX_RCX);
    }
}
