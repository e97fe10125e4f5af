//! An instruction that may reach memory which outsiders can write: see [`hindsight_abi::relay`].
//!
//! It ends by running as it is, on the shadow. Before that, a load is compared with the real memory, a store is made
//! there too, and an update is tried on a copy until a compare-and-swap of its result succeeds.

use std::mem::offset_of;

use hindsight_abi::Slot;
use hindsight_abi::layout::SETTINGS;
use hindsight_abi::relay::Route;
use hindsight_abi::settings::Settings;
use iced_x86::Register::{self, RAX, RBX, RCX, RDX};
use iced_x86::{Code, ConditionCode, Instruction, MemoryOperand};

use super::Emitter;
use super::copy::memory_operand;
use crate::assembler::{Assembler, Label, Mem, Size};
use crate::block::decode::Op;
use crate::exit::{ExitKind, Phase, Spilled};
use crate::linkage;
use crate::relay::{Relay, RelayKind, relayable};
use crate::stores::has_bit_offset;

/// The instruction, as one that reaches its operand through `base`.
struct Access {
    rip: u64,
    instruction: Instruction,
    base: Register,
    len: usize,
    spilled: Spilled,
}

pub(super) fn encode(code: &mut Assembler, instruction: Result<Instruction, iced_x86::IcedError>) {
    code.encode(&instruction.expect("the operands suit the opcode"));
}

fn at(base: Register, offset: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, i64::try_from(offset).expect("an offset is small"))
}

fn offset_from(base: Register, offset: usize) -> Mem {
    Mem::Offset(base, i32::try_from(offset).expect("an offset is small"))
}

fn within(slot: Slot, offset: usize) -> Mem {
    Mem::At(slot.address() + offset as u64)
}

pub(super) fn absolute(address: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address.cast_signed())
}

/// Keeps the guest's flags in their slot, by way of `rax`.
pub(super) fn save_flags(code: &mut Assembler) {
    code.encode(&Instruction::with(Code::Lahf));
    encode(code, Instruction::with1(Code::Seto_rm8, Register::AL));
    code.store(Slot::RelayFlags, RAX);
}

pub(super) fn load_flags(code: &mut Assembler) {
    code.load(RAX, Slot::RelayFlags);
    encode(code, Instruction::with2(Code::Add_AL_imm8, Register::AL, 0x7f));
    code.encode(&Instruction::with(Code::Sahf));
}

/// The comparison and the compare-and-swap of that much memory, and as much of `rcx`.
fn sized(size: Size) -> (Code, Code, Register) {
    match size {
        Size::Byte => (Code::Cmp_rm8_r8, Code::Cmpxchg_rm8_r8, Register::CL),
        Size::Word => (Code::Cmp_rm16_r16, Code::Cmpxchg_rm16_r16, Register::CX),
        Size::Dword => (Code::Cmp_rm32_r32, Code::Cmpxchg_rm32_r32, Register::ECX),
        Size::Qword => (Code::Cmp_rm64_r64, Code::Cmpxchg_rm64_r64, RCX),
    }
}

/// Gives the guest its flags, and the registers that are spilled but for the base.
fn restore(code: &mut Assembler, access: &Access) {
    load_flags(code);
    let others = access.spilled.slots().filter(|&(register, _)| register != access.base);
    others.for_each(|(register, slot)| code.load(register, slot));
}

/// Turns the base from the address of the bytes into that of the operand.
fn remove_bias(code: &mut Assembler, access: &Access) {
    if has_bit_offset(&access.instruction) {
        encode(
            code,
            Instruction::with2(
                Code::Sub_r64_rm64,
                access.base,
                absolute(Slot::RelayBias.address()),
            ),
        );
    }
}

/// Copies the real bytes, which `rax` points to, to their slot.
fn see(code: &mut Assembler, len: usize) {
    for (offset, size) in Size::split(len) {
        code.load_zero_extended(RCX, size, offset_from(RAX, offset));
        code.store(within(Slot::RelaySeen, offset), RCX);
    }
}

impl Emitter<'_> {
    /// Writes `op`, whose class is plain, as `relay` says. Says whether that was possible.
    pub(super) fn relay(&mut self, op: &Op, relay: Relay) -> bool {
        let Some((kind, len)) = relayable(&op.instruction, self.info) else {
            return false;
        };
        let is_done =
            (relay == Relay::Through).then(|| self.quick_relay(&op.instruction)).flatten();
        let mut access = self.redirect(op, len);
        let (rip, base, hot) = (access.rip, access.base, &mut self.out.hot);
        if kind == RelayKind::Update {
            access.spilled = Spilled::WideRelay(base);
        }
        linkage::spill(hot, access.spilled);
        match op.instruction.is_ip_rel_memory_operand() {
            true => hot.mov_imm(base, op.instruction.ip_rel_memory_address()),
            false => encode(
                hot,
                Instruction::with2(Code::Lea_r64_m, base, memory_operand(&op.instruction)),
            ),
        }
        if let segment @ (Register::FS | Register::GS) = op.instruction.memory_segment() {
            if segment == Register::FS {
                hot.rdfsbase(RAX)
            } else {
                hot.rdgsbase(RAX)
            }
            hot.lea(base, Mem::Sum(base, RAX));
            hot.load(RAX, Slot::SpilledRax);
        }
        if let Relay::Shadow(distance) = relay {
            hot.mov_imm(RAX, distance);
            hot.lea(base, Mem::Sum(base, RAX));
            hot.load(RAX, Slot::SpilledRax);
        } else {
            self.recovery_point(rip, Phase::Relay, access.spilled);
            let unrouted = self.find_route(&access, kind);
            match kind {
                RelayKind::Load => self.relay_load(&access),
                RelayKind::Store => self.relay_store(&access),
                RelayKind::Update => self.relay_update(&access),
            }
            self.out.hot.bind(unrouted);
            remove_bias(&mut self.out.hot, &access);
            restore(&mut self.out.hot, &access);
        }
        self.recovery_point(rip, Phase::Guest, Spilled::Other(base));
        self.out.hot.encode(&access.instruction);
        self.out.hot.load(base, Slot::SpilledOther);
        is_done.into_iter().for_each(|label| self.out.hot.bind(label));
        true
    }

    fn redirect(&mut self, op: &Op, len: usize) -> Access {
        let mut instruction = op.instruction;
        instruction.set_segment_prefix(Register::None);
        instruction.set_memory_base(RAX);
        instruction.set_memory_index(Register::None);
        instruction.set_memory_index_scale(1);
        instruction.set_memory_displacement64(0);
        instruction.set_memory_displ_size(0);
        // One that names `ah` can have no REX prefix, and uses at most one of the first two.
        let used = self.info.info(&instruction).used_registers();
        let base = [Register::RSI, Register::RDI, Register::R8]
            .into_iter()
            .find(|&candidate| used.iter().all(|it| it.register().full_register() != candidate))
            .expect("an instruction with a memory operand names at most two general registers");
        instruction.set_memory_base(base);
        Access { rip: op.rip(), instruction, base, len, spilled: Spilled::Relay(base) }
    }

    /// Leaves the address in the real memory in `rax`, and that in the shadow in the base. If no route has the
    /// bytes, it goes to the label with their own address.
    fn find_route(&mut self, access: &Access, kind: RelayKind) -> Label {
        let (code, base) = (&mut self.out.hot, access.base);
        let len = i32::try_from(access.len).expect("an access is short");
        if has_bit_offset(&access.instruction) {
            let bit = access.instruction.op1_register();
            let extension = match bit.size() {
                2 => Code::Movsx_r64_rm16,
                4 => Code::Movsxd_r64_rm32,
                _ => Code::Mov_r64_rm64,
            };
            encode(code, Instruction::with2(extension, RCX, bit));
        }
        save_flags(code);
        if has_bit_offset(&access.instruction) {
            encode(code, Instruction::with2(Code::Sar_rm64_imm8, RCX, 3));
            encode(code, Instruction::with2(Code::And_rm64_imm8, RCX, -len));
            code.store(Slot::RelayBias, RCX);
            code.lea(base, Mem::Sum(base, RCX));
        }

        let limit = if kind == RelayKind::Load {
            offset_of!(Route, len)
        } else {
            offset_of!(Route, writable_len)
        };
        code.lea(RCX, Mem::At(SETTINGS.address() + offset_of!(Settings, routes) as u64));
        let start = code.here();
        code.lea(RAX, Mem::Base(base));
        encode(
            code,
            Instruction::with2(Code::Sub_r64_rm64, RAX, at(RCX, offset_of!(Route, start))),
        );
        encode(code, Instruction::with2(Code::Add_rm64_imm8, RAX, len));
        let is_below = code.jcc_forward(ConditionCode::b);
        encode(code, Instruction::with2(Code::Cmp_r64_rm64, RAX, at(RCX, limit)));
        let is_found = code.jcc_forward(ConditionCode::be);
        code.bind(is_below);
        code.lea(RCX, offset_from(RCX, size_of::<Route>()));
        encode(code, Instruction::with2(Code::Cmp_rm64_imm8, at(RCX, offset_of!(Route, len)), 0));
        code.jcc(ConditionCode::ne, start);
        let unrouted = code.jcc_forward(ConditionCode::e);

        code.bind(is_found);
        code.lea(RAX, Mem::Base(base));
        code.add(RAX, offset_from(RCX, offset_of!(Route, real)));
        code.add(base, offset_from(RCX, offset_of!(Route, shadow)));
        unrouted
    }

    fn relay_load(&mut self, access: &Access) {
        see(&mut self.out.hot, access.len);
        self.compare_seen(access, Size::of(access.len).is_some());
    }

    /// Leaves the cache unless the shadow has what was seen, which may be `in_rcx`.
    fn compare_seen(&mut self, access: &Access, in_rcx: bool) {
        let changed = self.out.cold.here();
        restore(&mut self.out.cold, access);
        self.restoring_stub(Spilled::Other(access.base), access.rip, ExitKind::Changed);
        let hot = &mut self.out.hot;
        for (offset, size) in Size::split(access.len) {
            if !in_rcx {
                hot.load(RCX, within(Slot::RelaySeen, offset));
            }
            let (compare, _, register) = sized(size);
            encode(hot, Instruction::with2(compare, at(access.base, offset), register));
            hot.jcc(ConditionCode::ne, changed);
        }
    }

    /// Keeps both addresses. A store that reaches the real memory must not then fault on the shadow.
    fn prepare_store(&mut self, access: &Access) {
        let hot = &mut self.out.hot;
        for offset in [0, access.len - 1] {
            hot.load_zero_extended(RCX, Size::Byte, offset_from(access.base, offset));
        }
        hot.store(Slot::RelayReal, RAX);
        hot.store(Slot::RelayShadow, access.base);
    }

    fn relay_store(&mut self, access: &Access) {
        self.prepare_store(access);
        let hot = &mut self.out.hot;
        hot.lea(access.base, Mem::Base(RAX));
        restore(hot, access);
        hot.encode(&access.instruction);
        hot.load(access.base, Slot::RelayShadow);
    }

    fn relay_update(&mut self, access: &Access) {
        self.prepare_store(access);
        let (hot, base) = (&mut self.out.hot, access.base);
        let operand =
            Some(access.instruction.op1_register().full_register()).filter(|it| it.is_gpr64());
        // The first two are restored anyway.
        let operand = operand.filter(|it| ![RAX, RCX].contains(it));
        operand.inspect(|&register| hot.store(Slot::RelayOperand, register));

        let again = hot.here();
        hot.load(RAX, Slot::RelayReal);
        see(hot, access.len);
        for (offset, _) in Size::split(access.len) {
            hot.load(RCX, within(Slot::RelaySeen, offset));
            hot.store(within(Slot::RelayNew, offset), RCX);
        }
        hot.lea(base, Slot::RelayNew.into());
        remove_bias(hot, access);
        restore(hot, access);
        let mut trial = access.instruction;
        trial.set_has_lock_prefix(false);
        hot.encode(&trial);
        operand.inspect(|&register| hot.load(register, Slot::RelayOperand));

        hot.load(base, Slot::RelayReal);
        hot.load(RAX, Slot::RelaySeen);
        let swap = if let Some(size) = Size::of(access.len) {
            hot.load(RCX, Slot::RelayNew);
            let (_, swap, register) = sized(size);
            Instruction::with2(swap, at(base, 0), register)
        } else {
            hot.load(RDX, within(Slot::RelaySeen, 8));
            hot.load(RBX, Slot::RelayNew);
            hot.load(RCX, within(Slot::RelayNew, 8));
            Instruction::with1(Code::Cmpxchg16b_m128, at(base, 0))
        };
        encode(
            hot,
            swap.map(|mut swap| {
                swap.set_has_lock_prefix(true);
                swap
            }),
        );
        hot.jcc(ConditionCode::ne, again);
        hot.load(base, Slot::RelayShadow);
        self.compare_seen(access, false);
    }
}
