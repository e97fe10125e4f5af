//! What runs before an instruction: the check of volatile code, the undo log, and an assertion.

use iced_x86::{Code, Instruction, MemoryOperand, Register, UsedMemory};

use super::{Builder, Item, branches};
use crate::assembler::pieces;
use crate::exit::{Exit, ExitKind, Mode, Phase, Spilled};
use crate::layout::{
    CHECK_SHIFT, CONTINUED_MARK, LIBRARY_MARK, Routine, Slot, UNDO_ENTRY_LEN, check_body,
};

impl Builder<'_> {
    /// Leaves the cache unless the guest's bytes from `start` to `end` are those being translated.
    pub(super) fn check_source(&mut self, start: u64, end: u64) {
        let (source, stale) =
            (self.source(start, end), self.restoring_stub(start, ExitKind::Stale));
        self.out.hot.spill_rax_rcx();
        if self.request.reports && start == self.request.rip {
            let (hot, code) = (self.restoring_stub(start, ExitKind::Hot), &mut self.out.hot);
            code.load(Register::RCX, Slot::Checks);
            code.add_to_rcx(-1);
            code.store(Slot::Checks, Register::RCX);
            code.bytes(&[0xe3, 2, 0xeb, 5]); // to the jump that follows if rcx is zero, or else over it
            code.jump(hot);
        }
        self.mark(start, Phase::Check, Spilled::RAX_RCX);
        for (offset, size) in pieces(source.len()) {
            let mut expected = [0; 8];
            expected[..size.into()].copy_from_slice(&source[offset..offset + usize::from(size)]);
            let code = &mut self.out.hot;
            code.constant(Register::RAX, start + offset as u64);
            code.load_at(Register::RAX, Register::RAX, size);
            code.constant(Register::RCX, u64::from_le_bytes(expected).wrapping_neg());
            code.add_rax_to_rcx();
            code.jump_unless_rcx_is_zero(stale);
        }
        self.out.hot.restore_rax_rcx();
    }

    /// Saves the site's vector state, unless this body has done so.
    pub(super) fn save_vector_state(&mut self) {
        let (code, cold) = (&mut self.out.hot, &mut self.out.cold);
        code.store(Slot::SpilledRcx, Register::RCX);
        code.load(Register::RCX, Slot::Unsaved);
        code.jump_unless_rcx_is_zero(cold.here());
        cold.call_through_rcx(Routine::SaveVector);
        cold.jump(code.here());
        code.load(Register::RCX, Slot::SpilledRcx);
    }

    /// Appends the bytes that the instruction at `rip` is about to use to the undo log.
    pub(super) fn log_bytes(&mut self, rip: u64, memory: &UsedMemory, mark: u8) {
        self.out.hot.spill_rax_rcx();
        self.out.hot.store(Slot::SpilledRdx, Register::RDX);
        self.mark(rip, Phase::Undo, Spilled::RAX_RCX_RDX);
        self.load_address(memory);
        let code = &mut self.out.hot;
        code.load(Register::RCX, Slot::UndoCursor);
        for (offset, size) in pieces(memory.memory_size().size()) {
            let mark = if mark != 0 && offset > 0 { mark | CONTINUED_MARK } else { mark };
            let mark = if self.request.is_library { mark | LIBRARY_MARK } else { mark };
            code.load_at(Register::RDX, Register::RAX, size);
            code.bytes(&[0x48, 0x89, 0x01]); // mov [rcx], rax
            code.bytes(&[0xc6, 0x41, 7, size | mark]); // mov byte [rcx + 7], size
            code.bytes(&[0x48, 0x89, 0x51, 8]); // mov [rcx + 8], rdx
            code.bytes(&[0x48, 0x8d, 0x40, size]); // lea rax, [rax + size]
            code.add_to_rcx(UNDO_ENTRY_LEN.cast_signed());
        }
        code.store(Slot::UndoCursor, Register::RCX);
        code.restore_rax_rcx();
        code.load(Register::RDX, Slot::SpilledRdx);
    }

    pub(super) fn has_checks(&self, item: &Item) -> bool {
        !self.request.checks.is_empty() && item.instruction.ip() == self.request.rip
    }

    /// They are evaluated only if the instruction is then going to run, and so only once.
    pub(super) fn checks(&mut self, item: &Item) {
        let rip = item.instruction.ip();
        if branches::ticks(item) {
            let retry = self.out.hot.here();
            self.out.hot.store(Slot::SpilledRcx, Register::RCX);
            let charge = self.charge();
            self.refund(&charge);
            self.out.hot.load(Register::RCX, Slot::SpilledRcx);
            self.out.hot.bytes(&[0xeb, 5]); // over the way out
            self.settle(charge, Spilled::Rcx, retry, rip);
        }
        for &number in self.request.checks {
            self.site(
                rip | (u64::from(number) + 1) << CHECK_SHIFT,
                check_body(number),
                Routine::BeginCheck,
            );
        }
    }

    /// Enters the body of an assertion. A rewind comes back to the code that follows.
    pub(super) fn site(&mut self, site: u64, body: u64, by: Routine) {
        let code = &mut self.out.hot;
        code.store(Slot::SpilledRax, Register::RAX);
        code.constant(Register::RAX, site);
        code.store(Slot::Site, Register::RAX);
        code.bytes(&[0x48, 0x8d, 0x05, 5, 0, 0, 0]); // lea rax, [the second jump below]
        code.jump(by.address());
        if self.request.once {
            let stub =
                self.out.stub(Exit { mode: Mode::Body, rip: body, kind: ExitKind::Continue });
            self.out.hot.jump(stub);
        } else {
            let link = code.jump(Routine::Exit.address());
            self.out.links.push((link, Mode::Body, body));
        }
    }

    /// Leaves the address of `memory` in `rax`. It may change `rcx`.
    pub(super) fn load_address(&mut self, memory: &UsedMemory) {
        let code = &mut self.out.hot;
        if (memory.base(), memory.index()) == (Register::None, Register::None) {
            code.constant(Register::RAX, memory.displacement());
        } else {
            // `pop [rsp + d]` stores at d + 8, which a 32-bit displacement may not hold.
            let displacement = memory.displacement().cast_signed();
            let fitting = displacement.clamp(i32::MIN.into(), i32::MAX.into());
            let operand = MemoryOperand::new(
                memory.base(),
                memory.index(),
                memory.scale(),
                fitting,
                8,
                false,
                Register::None,
            );
            let lea = Instruction::with2(Code::Lea_r64_m, Register::RAX, operand);
            code.encode(&lea.expect("lea takes every memory operand"));
            if fitting != displacement {
                code.constant(Register::RCX, (displacement - fitting).cast_unsigned());
                code.bytes(&ADD_RCX_TO_RAX);
            }
        }
        let read_base = match memory.segment() {
            Register::FS => 0xc1,
            Register::GS => 0xc9,
            _ => return,
        };
        code.bytes(&[0xf3, 0x48, 0x0f, 0xae, read_base]); // rdfsbase or rdgsbase rcx
        code.bytes(&ADD_RCX_TO_RAX);
    }
}

/// `lea rax, [rax + rcx]`
const ADD_RCX_TO_RAX: [u8; 4] = [0x48, 0x8d, 0x04, 0x08];
