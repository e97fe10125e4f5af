//! Branches. One that could move backward ticks, and is charged before it runs.

use std::ops::ControlFlow::{Break, Continue};

use hindsight_abi::Slot;
use iced_x86::Register::{self, RAX, RCX, RSI, RSP};
use iced_x86::{Code, ConditionCode, Instruction, OpKind};

use super::copy::memory_operand;
use super::ticks::Tick;
use super::{Emitter, Flow};
use crate::assembler::{Assembler, Label, Mem};
use crate::block::decode::Op;
use crate::classify::{Class, is_canonical};
use crate::exit::{Exit, ExitKind, Mode, Phase, Spilled};
use crate::link::Link;
use crate::linkage;

impl Emitter<'_> {
    pub(super) fn direct_branch(&mut self, op: &Op) -> Flow {
        let (branch, rip, retry) = (&op.instruction, op.rip(), self.out.hot.here());
        let charge = (op.ticks() && self.tick == Tick::Due).then(|| {
            self.out.hot.store(Slot::SpilledRcx, RCX);
            let charge = self.charge();
            self.out.hot.load(RCX, Slot::SpilledRcx);
            self.tick = Tick::Charged;
            charge
        });
        match op.class {
            Class::Conditional => self.take(branch, Some(branch.condition_code())),
            Class::Loop => {
                let taken = self.out.hot.copy_short_branch(self.request.bytes_of(branch));
                let not_taken = self.out.hot.jmp_short();
                self.out.hot.bind(taken);
                self.take(branch, None);
                self.out.hot.bind(not_taken);
            }
            Class::Call if is_canonical(branch.near_branch64()) => {
                self.recovery_point(rip, Phase::Guest, Spilled::NONE);
                self.push_return_address(branch);
                self.take(branch, None);
            }
            _ => self.take(branch, None),
        }
        let falls_through = matches!(op.class, Class::Conditional | Class::Loop);
        match charge {
            None if falls_through => return Continue(()),
            None => {}
            Some(charge) => {
                if falls_through {
                    self.go_to(branch.next_ip());
                }
                self.slow_path(charge, Spilled::Rcx, retry, rip);
            }
        }
        Break(())
    }

    /// Jumps through the lookup table. A step leaves the cache instead, with the target in `rax`.
    pub(super) fn indirect_branch(&mut self, op: &Op) {
        let (branch, rip, mode) = (&op.instruction, op.rip(), self.request.mode);
        if self.tick == Tick::ChargedAndLookedUp {
            linkage::table_index_on_stack(&mut self.out.hot, mode, 0);
            self.pop_return_address(branch);
            return linkage::jump_through_table(&mut self.out.hot);
        }
        let (retry, scratch) = (self.out.hot.here(), self.scratch_for_target(op));
        let spilled = scratch.map_or(Spilled::Rcx, Spilled::Branch);
        let target = scratch.unwrap_or(branch.op0_register());
        linkage::spill(&mut self.out.hot, spilled);
        if let Some(scratch) = scratch {
            self.load_target(op, scratch);
        }

        // All that can stop the branch comes before its first effect.
        let (hot, cold) = (&mut self.out.hot, &mut self.out.cold);
        if self.request.is_step {
            hot.mov_imm(RCX, 1 << 47);
            hot.lea(RCX, Mem::Sum(RCX, target));
            keep_top_16_bits(hot, RCX);
            hot.jmp_unless_rcx_is_zero(cold.here());
        } else {
            linkage::look_up(hot, cold, mode, target);
        }
        let ticked = self.tick == Tick::Charged;
        self.restoring_stub(spilled, rip, ExitKind::BadTarget { ticked });
        let escapes = (mode == Mode::Body && op.class != Class::IndirectCall)
            .then(|| self.branch_if_escaping(op));
        let charge = (!ticked).then(|| self.charge());
        self.tick = Tick::Charged;

        if op.class == Class::IndirectCall {
            self.recovery_point(rip, Phase::Guest, spilled);
            self.push_return_address(branch);
        } else if op.class == Class::Return {
            self.pop_return_address(branch);
        }
        let hot = &mut self.out.hot;
        if self.request.is_step {
            hot.jmp(mode.miss().address());
        } else {
            linkage::table_index(hot, mode, target);
            if let Some(scratch) = scratch {
                hot.load(scratch, Slot::SpilledRax);
            }
            linkage::jump_through_table(hot);
        }

        if let Some(charge) = charge {
            self.slow_path(charge, spilled, retry, rip);
        }
        if let Some(escapes) = escapes {
            let stub = self.restoring_stub(spilled, rip, ExitKind::Escape);
            self.out.hot.bind(escapes);
            self.out.hot.jmp(stub);
        }
    }

    /// Goes on at a guest address.
    pub(super) fn go_to(&mut self, rip: u64) {
        self.branch_to(None, self.request.mode, rip);
    }

    /// Branches to guest code, which for a step means leaving the cache. With no condition it is a
    /// `jmp`.
    pub(super) fn branch_to(&mut self, condition: Option<ConditionCode>, mode: Mode, rip: u64) {
        if self.request.is_step {
            let stub = self.out.stub(Exit { mode, rip, kind: ExitKind::Continue });
            Link::emit(&mut self.out.hot, condition, stub);
        } else {
            self.out.link(condition, mode, rip);
        }
    }

    /// Writes the taken side of a direct branch.
    fn take(&mut self, branch: &Instruction, condition: Option<ConditionCode>) {
        if is_canonical(branch.near_branch64()) {
            self.branch_to(condition, self.request.mode, branch.near_branch64());
        } else {
            let stub = self.stub(branch.ip(), ExitKind::BadTarget { ticked: false });
            Link::emit(&mut self.out.hot, condition, stub);
        }
    }

    /// The register to load the target into, unless it can stay in its own. A spill delays whatever
    /// next reads the register by about ten cycles, so this picks one that is likely to be dead.
    fn scratch_for_target(&self, op: &Op) -> Option<Register> {
        match (op.class, op.instruction.op0_register()) {
            _ if self.request.is_step => Some(RAX),
            (Class::Return, _) => Some(RSI),
            (_, Register::None | RCX | RSP) => Some(RAX),
            _ => None,
        }
    }

    fn load_target(&mut self, op: &Op, into: Register) {
        let branch = &op.instruction;
        if op.class == Class::Return {
            self.recovery_point(op.rip(), Phase::Guest, Spilled::NONE);
            return self.out.hot.load(into, Mem::Base(RSP));
        }
        let load = match branch.op0_kind() {
            OpKind::Register => Instruction::with2(Code::Mov_r64_rm64, into, branch.op0_register()),
            _ => Instruction::with2(Code::Mov_r64_rm64, into, memory_operand(branch)),
        };
        self.reencode(op.rip(), load.expect("mov takes every operand that a branch takes"));
    }

    /// Branches if `op` will leave the guest's stack pointer above that of the assertion's site. A
    /// `longjmp` that brings it level with the site's has left the body too.
    fn branch_if_escaping(&mut self, op: &Op) -> Label {
        let rise = if op.class == Class::Return { 8 } else { self.analysis.switches_stack.into() };
        let hot = &mut self.out.hot;
        hot.load(RCX, Slot::NegatedSiteRsp);
        hot.lea(RCX, Mem::SumOffset(RSP, RCX, rise - 1));
        keep_top_16_bits(hot, RCX);
        hot.jrcxz()
    }

    /// It takes one instruction, so that a fault leaves nothing half done.
    fn push_return_address(&mut self, call: &Instruction) {
        match i32::try_from(call.next_ip()) {
            Ok(small) => self.out.hot.push_imm(small),
            Err(_) => self.literal = Some((self.out.hot.push_from_label(), call.next_ip())),
        }
    }

    fn pop_return_address(&mut self, ret: &Instruction) {
        self.out.hot.lea(RSP, Mem::stack(ret.stack_pointer_increment()));
    }
}

/// Leaves `register` zero only if its top 16 bits were. Unlike a shift, it keeps the flags.
fn keep_top_16_bits(code: &mut Assembler, register: Register) {
    code.bswap(register);
    code.movzx16(register, register);
}
