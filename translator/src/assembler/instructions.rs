//! The instructions, with their operands in Intel's order. Only `add` and `dec` change the flags.

use iced_x86::{ConditionCode, Register};

use super::encoding::{self, Mem, OPERAND_SIZE_PREFIX, REGISTER_DIRECT, Size};
use super::encoding::{fields, number, rel32, rex};
use super::{Assembler, Label};

/// The length of [`Assembler::jmp`].
pub const JMP_LEN: u64 = 5;
/// A NOP that is as long as [`Assembler::jmp`].
pub const NOP5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// `jmp target`, for the address `at`.
#[inline]
pub fn jmp_bytes(at: u64, target: u64) -> [u8; 5] {
    let [a, b, c, d] = rel32(at + JMP_LEN, target);
    [0xe9, a, b, c, d]
}

impl Assembler {
    #[inline(always)]
    fn on_memory(&mut self, size: Size, opcode: &[u8], reg: u8, memory: Mem, immediate: &[u8]) {
        let start = self.here();
        encoding::with_memory(&mut self.code, start, size, opcode, reg, memory, immediate.len());
        if !immediate.is_empty() {
            self.bytes(immediate);
        }
    }

    /// `mov register, [memory]`
    #[inline(always)]
    pub fn load(&mut self, register: Register, memory: impl Into<Mem>) {
        self.on_memory(Size::Qword, &[0x8b], number(register), memory.into(), &[]);
    }

    /// `mov` or `movzx`: loads `size` bytes, and zeroes the rest of the register.
    #[inline(always)]
    pub fn load_zero_extended(&mut self, register: Register, size: Size, memory: Mem) {
        match size {
            Size::Byte => self.on_memory(Size::Dword, &[0x0f, 0xb6], number(register), memory, &[]),
            Size::Word => self.on_memory(Size::Dword, &[0x0f, 0xb7], number(register), memory, &[]),
            _ => self.on_memory(size, &[0x8b], number(register), memory, &[]),
        }
    }

    /// `mov r16, [memory]`, which keeps the rest of the register.
    #[inline(always)]
    pub fn load16(&mut self, register: Register, memory: Mem) {
        self.on_memory(Size::Word, &[0x8b], number(register), memory, &[]);
    }

    /// `mov [memory], register`
    #[inline(always)]
    pub fn store(&mut self, memory: impl Into<Mem>, register: Register) {
        self.store_low(Size::Qword, memory.into(), register);
    }

    /// `mov [memory], register`, of its low 16, 32 or 64 bits.
    #[inline(always)]
    pub fn store_low(&mut self, size: Size, memory: Mem, register: Register) {
        debug_assert!(size != Size::Byte);
        self.on_memory(size, &[0x89], number(register), memory, &[]);
    }

    /// `mov byte [memory], value`
    #[inline(always)]
    pub fn store_imm8(&mut self, memory: Mem, value: u8) {
        self.on_memory(Size::Byte, &[0xc6], 0, memory, &[value]);
    }

    /// `mov dword [memory], value`
    #[inline(always)]
    pub fn store_imm32(&mut self, memory: impl Into<Mem>, value: u32) {
        self.on_memory(Size::Dword, &[0xc7], 0, memory.into(), &value.to_le_bytes());
    }

    /// `mov dword [memory], label - base`
    #[inline(always)]
    pub fn store_label_offset(&mut self, memory: impl Into<Mem>, base: u64) -> Label {
        self.store_imm32(memory, 0);
        Label { base, ..self.relative_label(false) }
    }

    /// `mov register, value`
    #[inline(always)]
    pub fn mov_imm(&mut self, register: Register, value: u64) {
        let (small, number) = (u32::try_from(value), number(register));
        let size = if small.is_ok() { Size::Dword } else { Size::Qword };
        encoding::prefixes(&mut self.code, size, 0, 0, number);
        self.code.push(0xb8 | number & 7);
        match small {
            Ok(small) => self.bytes(&small.to_le_bytes()),
            Err(_) => self.bytes(&value.to_le_bytes()),
        }
    }

    /// `mov r16, r16`, which keeps the rest of the register.
    #[inline(always)]
    pub fn mov16(&mut self, to: Register, from: Register) {
        encoding::with_register(&mut self.code, Size::Word, &[0x89], number(from), to);
    }

    /// `mov r16, r16` with a REX prefix, so that it has four bytes whatever the registers.
    #[inline(always)]
    pub fn mov16_rex(&mut self, to: Register, from: Register) {
        let (to, from) = (number(to), number(from));
        let modrm = fields(REGISTER_DIRECT, from, to);
        self.bytes(&[OPERAND_SIZE_PREFIX, rex(Size::Word, from, 0, to), 0x89, modrm]);
    }

    /// `movzx r32, r16`
    #[inline(always)]
    pub fn movzx16(&mut self, to: Register, from: Register) {
        encoding::with_register(&mut self.code, Size::Dword, &[0x0f, 0xb7], number(to), from);
    }

    #[inline(always)]
    pub fn bswap(&mut self, register: Register) {
        let number = number(register);
        self.bytes(&[rex(Size::Qword, 0, 0, number), 0x0f, 0xc8 | number & 7]);
    }

    #[inline(always)]
    pub fn lea(&mut self, register: Register, memory: Mem) {
        self.on_memory(Size::Qword, &[0x8d], number(register), memory, &[]);
    }

    /// `lea register, [label]`
    #[inline(always)]
    pub fn lea_label(&mut self, register: Register) -> Label {
        self.lea(register, Mem::At(self.here()));
        self.relative_label(false)
    }

    /// `add register, [memory]`
    #[inline(always)]
    pub fn add(&mut self, register: Register, memory: Mem) {
        self.on_memory(Size::Qword, &[0x03], number(register), memory, &[]);
    }

    /// `dec [memory]`, of 16, 32 or 64 bits.
    #[inline(always)]
    pub fn dec(&mut self, size: Size, memory: Mem) {
        debug_assert!(size != Size::Byte);
        self.on_memory(size, &[0xff], 1, memory, &[]);
    }

    /// `prefetchw [memory]`, which never faults, and is a NOP where it is not implemented.
    #[inline(always)]
    pub fn prefetch_for_write(&mut self, memory: Mem) {
        self.on_memory(Size::Dword, &[0x0f, 0x0d], 1, memory, &[]);
    }

    pub fn rdfsbase(&mut self, register: Register) {
        self.code.push(0xf3);
        encoding::with_register(&mut self.code, Size::Qword, &[0x0f, 0xae], 0, register);
    }

    pub fn rdgsbase(&mut self, register: Register) {
        self.code.push(0xf3);
        encoding::with_register(&mut self.code, Size::Qword, &[0x0f, 0xae], 1, register);
    }

    /// `push value`, sign-extended to 64 bits.
    #[inline]
    pub fn push_imm(&mut self, value: i32) {
        let [a, b, c, d] = value.to_le_bytes();
        self.bytes(&[0x68, a, b, c, d]);
    }

    /// `push qword [label]`
    #[inline]
    pub fn push_from_label(&mut self) -> Label {
        // It has 64 bits without a prefix.
        self.on_memory(Size::Dword, &[0xff], 6, Mem::At(self.here()), &[]);
        self.relative_label(false)
    }

    /// `jmp rel32`
    #[inline]
    pub fn jmp(&mut self, target: u64) {
        self.bytes(&jmp_bytes(self.here(), target));
    }

    /// `jmp qword [memory]`
    #[inline(always)]
    pub fn jmp_indirect(&mut self, memory: Mem) {
        // It has 64 bits without a prefix.
        self.on_memory(Size::Dword, &[0xff], 4, memory, &[]);
    }

    /// `jcc rel32`
    #[inline]
    pub fn jcc(&mut self, condition: ConditionCode, target: u64) {
        // iced numbers the conditions as they are encoded, but after `None`.
        let (condition, [a, b, c, d]) = (condition as u8 - 1, rel32(self.here() + 6, target));
        self.bytes(&[0x0f, 0x80 | condition, a, b, c, d]);
    }

    /// `jcc label`
    pub fn jcc_forward(&mut self, condition: ConditionCode) -> Label {
        self.jcc(condition, self.here());
        self.relative_label(false)
    }

    /// `jmp label`
    pub fn jmp_forward(&mut self) -> Label {
        self.jmp(self.here());
        self.relative_label(false)
    }

    /// `jmp rel8`
    #[inline]
    pub fn jmp_short(&mut self) -> Label {
        self.copy_short_branch(&[0xeb, 0])
    }

    /// `jrcxz`, the one conditional branch that reads no flag and changes no register.
    #[inline]
    pub fn jrcxz(&mut self) -> Label {
        self.copy_short_branch(&[0xe3, 0])
    }

    /// Copies a branch that ends in an 8-bit displacement, and gives it a new target.
    #[inline]
    pub fn copy_short_branch(&mut self, branch: &[u8]) -> Label {
        self.bytes(branch);
        self.relative_label(true)
    }

    /// Jumps to `target` unless `rcx` is zero, and reads no flag. It takes two instructions.
    #[inline]
    pub fn jmp_unless_rcx_is_zero(&mut self, target: u64) {
        let is_zero = self.jrcxz();
        self.jmp(target);
        self.bind(is_zero);
    }
}
