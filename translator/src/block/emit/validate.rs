//! Volatile code, which compares its source bytes with the guest's memory each time that it runs.

use hindsight_abi::Slot;
use iced_x86::Register::{RAX, RCX};

use super::Emitter;
use crate::assembler::{Mem, Size};
use crate::exit::{ExitKind, Phase, Spilled};
use crate::linkage;

impl Emitter<'_> {
    /// Leaves the cache unless the guest's bytes from `start` to `end` are those being translated.
    pub(super) fn validate_source(&mut self, start: u64, end: u64) {
        let source = self.request.source(start, end);
        let stale = self.restoring_stub(Spilled::RAX_RCX, start, ExitKind::Stale);
        linkage::spill(&mut self.out.hot, Spilled::RAX_RCX);
        if self.request.counts_runs && start == self.request.rip {
            self.count_down(Slot::ComparisonsLeft, Spilled::RAX_RCX, ExitKind::Hot);
        }
        self.recovery_point(start, Phase::Check, Spilled::RAX_RCX);
        let hot = &mut self.out.hot;
        for (offset, size) in Size::split(source.len()) {
            let mut expected = [0; 8];
            expected[..size as usize].copy_from_slice(&source[offset..][..size as usize]);
            hot.mov_imm(RAX, start + offset as u64);
            hot.load_zero_extended(RAX, size, Mem::Base(RAX));
            hot.mov_imm(RCX, u64::from_le_bytes(expected).wrapping_neg());
            hot.lea(RCX, Mem::Sum(RCX, RAX));
            hot.jmp_unless_rcx_is_zero(stale);
        }
        linkage::restore(hot, Spilled::RAX_RCX);
    }
}
