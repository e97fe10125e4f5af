//! Makes an instruction of any row of the opcode table, with the code that points it at memory.

use iced_x86::RoundingControl;
use iced_x86::{Code, Decoder, EncodingKind, Instruction, InstructionInfoFactory, MemoryOperand};
use iced_x86::{Mnemonic as M, OpAccess, OpCodeOperandKind as K, OpKind, Register as R};
use rand::Rng;

use super::addresses::set_memory;
use super::generator::Generator;
use super::state::{PAGE, value};

const ATTEMPTS: usize = 60;

impl Generator {
    pub fn any_instruction(&mut self) {
        loop {
            let code = self.any_opcode();
            if self.instruction(code) {
                return;
            }
        }
    }

    /// Writes nothing and gives false if it finds no valid operands that spare the reserved registers.
    pub fn instruction(&mut self, code: Code) -> bool {
        let (start, stack_is_lost) = (self.code.len(), self.stack_is_lost);
        for _ in 0..ATTEMPTS {
            if self.attempt(code).is_some() && self.accept(start) {
                return true;
            }
            self.code.truncate(start);
            self.stack_is_lost = stack_is_lost;
        }
        false
    }

    /// Whether the code from `start` decodes, and writes no reserved register.
    fn accept(&mut self, start: usize) -> bool {
        let mut factory = InstructionInfoFactory::new();
        for instruction in Decoder::new(64, &self.code[start..], 0) {
            let used = factory.info(&instruction).used_registers().iter();
            let written: Vec<_> = used
                .filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead))
                .map(|used| used.register().full_register())
                .collect();
            if instruction.is_invalid() || written.iter().any(|r| self.reserved.contains(r)) {
                return false;
            }
            self.stack_is_lost |= written.contains(&R::RSP);
        }
        true
    }

    fn attempt(&mut self, code: Code) -> Option<()> {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        self.implicit_operands(&instruction);
        let narrow = self.one_in(5);
        for (operand, &kind) in (0..).zip(code.op_code().op_kinds()) {
            self.operand(&mut instruction, operand, kind, narrow)?;
        }
        self.decorate(&mut instruction);
        let bytes = self.encode(&instruction)?;
        self.bytes(&bytes);
        Some(())
    }

    fn implicit_operands(&mut self, instruction: &Instruction) {
        let stack = self.options.place.stack_page();
        if instruction.is_stack_instruction() {
            self.recover_stack();
            if self.one_in(self.options.fault_rarity) {
                let offset = self.pick(&[0, 1, 7, 8, PAGE - 7, PAGE - 1, PAGE, 1 << 63]);
                self.set(R::RSP, stack + offset);
            }
        }
        match instruction.mnemonic() {
            M::Enter | M::Leave => self.set(R::RBP, stack + 0x300),
            M::Xgetbv => self.set(R::RCX, 0),
            _ => {}
        }
    }

    fn operand(
        &mut self,
        into: &mut Instruction,
        operand: u32,
        kind: K,
        narrow: bool,
    ) -> Option<()> {
        let name = format!("{kind:?}");
        let class = name.split('_').next()?;
        let (wide, short) = match kind {
            K::seg_rSI => (OpKind::MemorySegRSI, OpKind::MemorySegESI),
            K::es_rDI => (OpKind::MemoryESRDI, OpKind::MemoryESEDI),
            K::seg_rDI => (OpKind::MemorySegRDI, OpKind::MemorySegEDI),
            _ if class.starts_with("imm") => return self.immediate(into, operand, kind),
            _ if class == "mem" || kind == K::seg_rBX_al => {
                return self.memory_operand(into, operand, &name);
            }
            _ if name.contains("_or_mem") && (self.only_target.is_some() || !self.one_in(3)) => {
                return self.memory_operand(into, operand, &name);
            }
            _ => {
                let register = self.register(class, into.encoding() == EncodingKind::EVEX)?;
                into.set_op_kind(operand, OpKind::Register);
                into.set_op_register(operand, register);
                return Some(());
            }
        };
        let mut address = self.string_target();
        if kind != K::es_rDI {
            let (segment, base) = self.segment();
            into.set_segment_prefix(segment);
            address = address.wrapping_sub(base);
        }
        if narrow && address >> 32 != 0 {
            return None;
        }
        self.set_address(if kind == K::seg_rSI { R::RSI } else { R::RDI }, address, narrow);
        into.set_op_kind(operand, if narrow { short } else { wide });
        Some(())
    }

    fn string_target(&mut self) -> u64 {
        let len = self.pick(&[8, 16, 64]);
        self.target(len)
    }

    fn register(&mut self, class: &str, extended: bool) -> Option<R> {
        let vectors = if extended { 32 } else { 16 };
        let (first, count): (_, u32) = match class {
            "r8" => (R::AL, 20),
            "r16" => (R::AX, 16),
            "r32" => (R::EAX, 16),
            "r64" => (R::RAX, 16),
            "mm" => (R::MM0, 8),
            "xmm" => (R::XMM0, vectors),
            "ymm" => (R::YMM0, vectors),
            "zmm" => (R::ZMM0, vectors),
            "k" | "kp1" => (R::K0, 8),
            "sti" => (R::ST0, 8),
            "seg" => (R::ES, 6),
            "cr" => (R::CR0, 1),
            "dr" => (R::DR0, 1),
            _ => return R::values().find(|r| format!("{r:?}").eq_ignore_ascii_case(class)),
        };
        Some(first + self.random.random_range(0..count))
    }

    fn immediate(&mut self, into: &mut Instruction, operand: u32, kind: K) -> Option<()> {
        let is_second = operand == 1 && into.op0_kind() == OpKind::Immediate16
            || operand > 0 && into.op_kind(operand - 1) == OpKind::Immediate8;
        let number = value(&mut self.random);
        let (kind, number) = match kind {
            // The second of `enter`'s is a depth, and those of `extrq` and `insertq` are bit positions.
            K::imm8 if is_second => (OpKind::Immediate8_2nd, number % 8),
            K::imm8 => (OpKind::Immediate8, number),
            K::imm8_const_1 => (OpKind::Immediate8, 1),
            K::imm8sex16 => (OpKind::Immediate8to16, number),
            K::imm8sex32 => (OpKind::Immediate8to32, number),
            K::imm8sex64 => (OpKind::Immediate8to64, number),
            K::imm16 if into.mnemonic() == M::Enter => (OpKind::Immediate16, number % 1200),
            K::imm16 => (OpKind::Immediate16, number),
            K::imm32 => (OpKind::Immediate32, number),
            K::imm32sex64 => (OpKind::Immediate32to64, number),
            K::imm64 => (OpKind::Immediate64, number),
            _ => return None,
        };
        into.set_op_kind(operand, kind);
        into.try_set_immediate_u64(operand, number).ok()
    }

    fn memory_operand(&mut self, into: &mut Instruction, operand: u32, kind: &str) -> Option<()> {
        let len = into.op_code().memory_size().size() as u64;
        let target = self.target(if len == 0 { 64 } else { len });
        let memory = if kind == "mem_offs" {
            MemoryOperand::with_displ(target, 8)
        } else if kind == "seg_rBX_al" {
            self.set(R::RBX, target);
            MemoryOperand::with_base_index(R::RBX, R::AL)
        } else if let Some(shape) = kind.strip_prefix("mem_vsib") {
            self.vector_indices(into, shape, target)?
        } else if len <= 64 && !self.stack_is_lost && self.only_target.is_none() && self.one_in(10)
        {
            // The red zone.
            MemoryOperand::with_base_displ(R::RSP, self.pick(&[-128, -96, -64]))
        } else {
            self.memory(target)
        };
        into.set_op_kind(operand, OpKind::Memory);
        set_memory(into, memory);
        Some(())
    }

    /// Shifts the lanes of a register down to small signed or unsigned indices.
    fn vector_indices(&mut self, of: &Instruction, shape: &str, at: u64) -> Option<MemoryOperand> {
        let extended = of.encoding() == EncodingKind::EVEX;
        let index = self.register(&format!("{}mm", &shape[2..]), extended)?;
        let (code, first, shift) = match (extended, &shape[..2]) {
            (false, "32") => (Code::VEX_Vpsrad_ymm_ymm_imm8, R::YMM0, 27),
            (false, _) => (Code::VEX_Vpsrlq_ymm_ymm_imm8, R::YMM0, 59),
            (true, "32") => (Code::EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8, R::ZMM0, 27),
            (true, _) => (Code::EVEX_Vpsraq_zmm_k1z_zmmm512b64_imm8, R::ZMM0, 59),
        };
        let (whole, base) = (first + u32::try_from(index.number()).ok()?, self.free_register());
        self.emit(Instruction::with3(code, whole, whole, shift));
        self.set(base, at);
        Some(MemoryOperand::with_base_index_scale(base, index, self.pick(&[1, 2, 4, 8])))
    }

    /// Prefixes, masks, and the registers that would otherwise send an access far away.
    fn decorate(&mut self, instruction: &mut Instruction) {
        let row = instruction.op_code();
        let in_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        instruction.set_has_lock_prefix(row.can_use_lock_prefix() && in_memory && self.one_in(3));
        if instruction.has_lock_prefix() && instruction.op0_kind() != OpKind::Memory {
            instruction.set_has_lock_prefix(false);
        }
        if row.require_op_mask_register() || row.can_use_op_mask_register() && self.one_in(2) {
            instruction.set_op_mask(R::K0 + self.random.random_range(1..8u32));
            instruction.set_zeroing_masking(row.can_use_zeroing_masking() && self.one_in(2));
        }
        instruction.set_is_broadcast(row.can_broadcast() && in_memory && self.one_in(3));
        if row.can_use_rounding_control() && !in_memory && self.one_in(2) {
            let modes = [RoundingControl::RoundUp, RoundingControl::RoundTowardZero];
            instruction.set_rounding_control(self.pick(&modes));
        }
        if instruction.is_string_instruction() && !self.one_in(4) {
            let compares = row.can_use_repne_prefix() && instruction.rflags_written() != 0;
            match compares && self.one_in(2) {
                true => instruction.set_has_repne_prefix(true),
                false => instruction.set_has_rep_prefix(true),
            }
            let runs_off = !self.options.traced && self.one_in(4);
            let count = self.below(if runs_off { 2 * PAGE } else { 20 });
            self.set(R::RCX, count);
        }
        let tests_bit = matches!(instruction.mnemonic(), M::Bt | M::Bts | M::Btr | M::Btc);
        if tests_bit && in_memory && instruction.op1_kind() == OpKind::Register {
            let offset = self.below(4000).wrapping_sub(2000);
            self.set(instruction.op1_register().full_register(), offset);
        }
    }
}
