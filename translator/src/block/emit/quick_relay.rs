//! A [relay](super::relay) for the commonest case: a load into a general register, by the first route.
//!
//! A register that is spilled and loaded again ties each turn of a loop to the last through memory. So this borrows only
//! the register that the load overwrites.

use std::mem::offset_of;

use hindsight_abi::Slot;
use hindsight_abi::layout::SETTINGS;
use hindsight_abi::relay::Route;
use hindsight_abi::settings::Settings;
use iced_x86::Register::{self, RAX, RSP};
use iced_x86::{Code, ConditionCode, Instruction, Mnemonic as M, OpKind};

use super::Emitter;
use super::copy::memory_operand;
use super::relay::{absolute, encode, load_flags, save_flags};
use crate::assembler::{Assembler, Label, Mem, Size};
use crate::exit::{Phase, Spilled};

fn route(field: usize) -> u64 {
    SETTINGS.address() + (offset_of!(Settings, routes) + field) as u64
}

/// The register that it overwrites whole, and how much it loads.
fn destination(load: &Instruction) -> Option<(Register, Size)> {
    let register = load.op0_register();
    let is_plain = matches!(load.mnemonic(), M::Mov | M::Movzx | M::Movsx | M::Movsxd)
        && load.op1_kind() == OpKind::Memory
        && (load.memory_base().is_gpr64() || load.memory_index().is_gpr64())
        && !load.has_segment_prefix()
        && (register.is_gpr32() || register.is_gpr64())
        && register.full_register() != RSP;
    Some((register.full_register(), Size::of(load.memory_size().size())?)).filter(|_| is_plain)
}

/// Runs `work`, which needs `rax`, while `scratch` keeps the guest's.
fn with_rax(code: &mut Assembler, scratch: Register, work: fn(&mut Assembler)) {
    let copy = |code: &mut Assembler, to, from| {
        if to != from {
            encode(code, Instruction::with2(Code::Mov_r64_rm64, to, from));
        }
    };
    copy(code, scratch, RAX);
    work(code);
    copy(code, RAX, scratch);
}

impl Emitter<'_> {
    /// Goes to the label once `load` has run. If that takes more than this can do, it falls through with nothing changed.
    pub(super) fn quick_relay(&mut self, load: &Instruction) -> Option<Label> {
        let (scratch, size) = destination(load)?;
        let operate = |code: &mut Assembler, opcode, address| {
            encode(code, Instruction::with2(opcode, scratch, absolute(address)));
        };
        let find_address = |code: &mut Assembler| {
            if [load.memory_base(), load.memory_index()].contains(&scratch) {
                code.load(scratch, Slot::SpilledOther);
            }
            encode(code, Instruction::with2(Code::Lea_r64_m, scratch, memory_operand(load)));
        };
        let load_from = |code: &mut Assembler, alias| {
            find_address(code);
            code.add(scratch, Mem::At(route(alias)));
            code.load_zero_extended(scratch, size, Mem::Base(scratch));
        };

        let hot = &mut self.out.hot;
        hot.store(Slot::SpilledOther, scratch);
        with_rax(hot, scratch, save_flags);
        find_address(hot);
        operate(hot, Code::Sub_r64_rm64, route(offset_of!(Route, start)));
        operate(hot, Code::Cmp_r64_rm64, route(offset_of!(Route, word_offsets)));
        let is_elsewhere = hot.jcc_forward(ConditionCode::ae);

        self.recovery_point(load.ip(), Phase::Relay, Spilled::Other(scratch));
        let hot = &mut self.out.hot;
        load_from(hot, offset_of!(Route, real));
        hot.store(Slot::RelaySeen, scratch);
        load_from(hot, offset_of!(Route, shadow));
        operate(hot, Code::Cmp_r64_rm64, Slot::RelaySeen.address());
        let has_changed = hot.jcc_forward(ConditionCode::ne);
        with_rax(hot, scratch, load_flags);
        let seen = absolute(Slot::RelaySeen.address());
        encode(hot, Instruction::with2(load.code(), load.op0_register(), seen));
        let is_done = hot.jmp_forward();

        hot.bind(is_elsewhere);
        hot.bind(has_changed);
        with_rax(hot, scratch, load_flags);
        hot.load(scratch, Slot::SpilledOther);
        Some(is_done)
    }
}
