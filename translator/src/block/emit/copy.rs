//! Instructions that are copied, and the three ways to reach a `rip`-relative operand from the cache.

use hindsight_abi::Slot;
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::Emitter;
use super::ticks::Tick;
use crate::assembler::displacement;
use crate::block::decode::Op;
use crate::exit::{Phase, Spilled};

/// How far a displacement is kept from its limits, since an instruction's end is not known until it
/// is encoded.
const MARGIN: u64 = 32;

impl Emitter<'_> {
    /// Copies an instruction. Consecutive copies share one recovery point.
    pub(super) fn copy(&mut self, op: &Op) {
        let instruction = &op.instruction;
        let (start, bytes) = (self.out.hot.here(), self.request.bytes_of(instruction));
        let mut new_displacement = None;
        if instruction.is_ip_rel_memory_operand() {
            new_displacement =
                displacement(start + bytes.len() as u64, instruction.ip_rel_memory_address())
                    .filter(|_| instruction.memory_base() == Register::RIP);
            if new_displacement.is_none() {
                return self.reencode(instruction.ip(), *instruction);
            }
        }
        let continues_copy = self.out.points.last().is_some_and(|last| {
            last.copied
                && last.recovery.ticked == (self.tick != Tick::Due)
                && start - last.host.address() == instruction.ip() - last.recovery.rip
        });
        if !continues_copy {
            self.recovery_point(instruction.ip(), Phase::Guest, Spilled::NONE).copied = true;
        }
        self.out.hot.bytes(bytes);
        if let Some(value) = new_displacement {
            self.out
                .hot
                .patch(start + op.offsets.displacement_offset() as u64, &value.to_le_bytes());
        }
    }

    /// Writes `instruction` with another opcode.
    pub(super) fn replace(&mut self, instruction: &Instruction, code: Code) {
        let mut replacement = *instruction;
        replacement.set_code(code);
        self.reencode(instruction.ip(), replacement);
    }

    /// Copies a store of the x87 environment, and then zeroes its pointers: `len` bytes from `offset`.
    /// They would show the address in the cache of the last x87 instruction.
    pub(super) fn store_x87_environment(&mut self, op: &Op, offset: u8, len: u8) {
        self.copy(op);
        for offset in (offset..offset + len).step_by(2) {
            let mut operand = memory_operand(&op.instruction);
            operand.displacement = operand.displacement.wrapping_add(offset.into());
            if operand.base.is_gpr32() || operand.index.is_gpr32() || operand.displ_size == 4 {
                operand.displacement &= 0xffff_ffff;
            }
            operand.displ_size = operand.displ_size.max(1);
            // Within a few bytes of the limit of a displacement, the pointers cannot be named.
            let store = Instruction::with2(Code::Mov_rm16_imm16, operand, 0).expect("a valid form");
            if iced_x86::Encoder::new(64).encode(&store, op.instruction.ip()).is_ok() {
                self.reencode(op.instruction.ip(), store);
            }
        }
    }

    /// Encodes `instruction` for the guest's at `rip`. A `rip`-relative operand keeps its address: it
    /// stays relative if it is near, or becomes absolute if it is low, or else goes through a register.
    pub(super) fn reencode(&mut self, rip: u64, mut instruction: Instruction) {
        let mut spilled = Spilled::NONE;
        if instruction.is_ip_rel_memory_operand() {
            let (here, target) = (self.out.hot.here(), instruction.ip_rel_memory_address());
            let is_near =
                [here - MARGIN, here + MARGIN].iter().all(|&at| displacement(at, target).is_some());
            instruction.set_memory_displacement64(target);
            instruction.set_memory_displ_size(8);
            if is_near {
                instruction.set_memory_base(Register::RIP);
            } else if displacement(0, target).is_some() {
                instruction.set_memory_base(Register::None);
            } else {
                let scratch = self.unused_register(&instruction);
                self.out.hot.store(Slot::SpilledOther, scratch);
                self.out.hot.mov_imm(scratch, target);
                instruction.set_memory_base(scratch);
                instruction.set_memory_displacement64(0);
                instruction.set_memory_displ_size(0);
                spilled = Spilled::Other(scratch);
            }
        }
        self.recovery_point(rip, Phase::Guest, spilled);
        self.out.hot.encode(&instruction);
        if let Spilled::Other(scratch) = spilled {
            self.out.hot.load(scratch, Slot::SpilledOther);
        }
    }

    /// A register that `instruction` does not use. It needs no REX prefix, which an instruction that
    /// names `ah` cannot have.
    fn unused_register(&mut self, instruction: &Instruction) -> Register {
        let used = self.info.info(instruction).used_registers();
        [Register::RSI, Register::RDI, Register::RBX, Register::RCX]
            .into_iter()
            .find(|&candidate| used.iter().all(|used| used.register().full_register() != candidate))
            .expect("no instruction with a rip-relative operand uses all four")
    }
}

pub(super) fn memory_operand(instruction: &Instruction) -> MemoryOperand {
    MemoryOperand::new(
        instruction.memory_base(),
        instruction.memory_index(),
        instruction.memory_index_scale(),
        instruction.memory_displacement64().cast_signed(),
        instruction.memory_displ_size(),
        false,
        instruction.segment_prefix(),
    )
}
