//! Operands, and their encoding in prefixes, ModRM and SIB (Intel SDM, volume 2, chapter 2).
//!
//! Registers go by their 64-bit names, whatever the operand size. Nearly all operands are constants, so
//! once these functions are inlined only the bytes are left.

use iced_x86::Register;

/// The size of an operand, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Byte = 1,
    Word = 2,
    Dword = 4,
    Qword = 8,
}

impl Size {
    pub const DESCENDING: [Self; 4] = [Self::Qword, Self::Dword, Self::Word, Self::Byte];

    /// The size that has exactly `len` bytes.
    pub fn of(len: usize) -> Option<Self> {
        Self::DESCENDING.into_iter().find(|&size| size as usize == len)
    }

    pub fn largest_in(len: u64) -> Option<Self> {
        Self::DESCENDING.into_iter().find(|&size| size as u64 <= len)
    }

    /// Covers `len` bytes with the fewest operands, as (offset, size).
    pub fn split(len: usize) -> impl Iterator<Item = (usize, Self)> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            let size = Self::largest_in((len - offset) as u64)?;
            offset += size as usize;
            Some((offset - size as usize, size))
        })
    }
}

/// A memory operand.
#[derive(Clone, Copy, Debug)]
pub enum Mem {
    /// An address within 2 GiB, which is reached relative to `rip`.
    At(u64),
    /// `[base]`
    Base(Register),
    /// `[base + displacement]`
    Offset(Register, i32),
    /// `[base + index]`
    Sum(Register, Register),
    /// `[base + index + displacement]`
    SumOffset(Register, Register, i32),
    /// `[index * 8 + displacement]`
    Times8(Register, i32),
}

impl Mem {
    /// `[rsp + offset]`, in its shortest form.
    pub fn stack(offset: i32) -> Self {
        if offset == 0 { Self::Base(Register::RSP) } else { Self::Offset(Register::RSP, offset) }
    }
}

/// The displacement from `next` to `target`, if 32 bits hold it.
pub fn displacement(next: u64, target: u64) -> Option<i32> {
    i32::try_from(target.wrapping_sub(next).cast_signed()).ok()
}

/// The number of a general register, from 0 to 15.
#[inline(always)]
pub(super) fn number(register: Register) -> u8 {
    debug_assert!((Register::RAX as u8..=Register::R15 as u8).contains(&(register as u8)));
    register as u8 - Register::RAX as u8
}

/// The 32-bit field by which an instruction that ends at `next` reaches `target`.
#[inline]
pub fn rel32(next: u64, target: u64) -> [u8; 4] {
    displacement(next, target).expect("the translator's pages are within 2 GiB").to_le_bytes()
}

/// The REX prefix with no bit set.
pub(super) const REX: u8 = 0x40;
pub(super) const OPERAND_SIZE_PREFIX: u8 = 0x66;

/// ModRM's modes.
const NO_DISPLACEMENT: u8 = 0;
const DISPLACEMENT_8: u8 = 1;
const DISPLACEMENT_32: u8 = 2;
pub(super) const REGISTER_DIRECT: u8 = 3;
/// As ModRM's `rm`, it says that a SIB byte follows. As SIB's index, it says that there is none.
const SIB: u8 = 4;
/// With [`NO_DISPLACEMENT`], it stands for `rip` as ModRM's `rm`, and for no base as SIB's base.
const NO_BASE: u8 = 5;

#[inline(always)]
pub(super) fn rex(size: Size, reg: u8, index: u8, base: u8) -> u8 {
    REX | u8::from(size == Size::Qword) << 3 | (reg >> 3) << 2 | (index >> 3) << 1 | base >> 3
}

/// A ModRM byte or a SIB byte, which both have fields of 2, 3 and 3 bits.
#[inline(always)]
pub(super) fn fields(high: u8, middle: u8, low: u8) -> u8 {
    high << 6 | (middle & 7) << 3 | low & 7
}

/// Appends the prefixes that the operands need.
#[inline(always)]
pub(super) fn prefixes(code: &mut Vec<u8>, size: Size, reg: u8, index: u8, base: u8) {
    if size == Size::Word {
        code.push(OPERAND_SIZE_PREFIX);
    }
    let rex = rex(size, reg, index, base);
    if rex != REX {
        code.push(rex);
    }
}

/// Appends an instruction on two registers. `reg` may be an extension of the opcode.
#[inline(always)]
pub(super) fn with_register(code: &mut Vec<u8>, size: Size, opcode: &[u8], reg: u8, rm: Register) {
    prefixes(code, size, reg, 0, number(rm));
    push_opcode(code, opcode);
    code.push(fields(REGISTER_DIRECT, reg, number(rm)));
}

/// Appends an instruction on memory that will run at `start`, all but its immediate. `reg` may be an
/// extension of the opcode.
#[inline(always)]
pub(super) fn with_memory(
    code: &mut Vec<u8>,
    start: u64,
    size: Size,
    opcode: &[u8],
    reg: u8,
    memory: Mem,
    immediate_len: usize,
) {
    let (base, index, displacement) = match memory {
        Mem::At(target) => {
            let before = code.len();
            prefixes(code, size, reg, 0, 0);
            push_opcode(code, opcode);
            let len = code.len() - before + 5 + immediate_len;
            let [a, b, c, d] = rel32(start + len as u64, target);
            return code.extend_from_slice(&[fields(NO_DISPLACEMENT, reg, NO_BASE), a, b, c, d]);
        }
        Mem::Times8(index, displacement) => {
            let ([a, b, c, d], index) = (displacement.to_le_bytes(), index_number(index));
            let (modrm, sib) = (fields(NO_DISPLACEMENT, reg, SIB), fields(3, index, NO_BASE));
            prefixes(code, size, reg, index, 0);
            push_opcode(code, opcode);
            return code.extend_from_slice(&[modrm, sib, a, b, c, d]);
        }
        Mem::Base(base) => (number(base), SIB, None),
        Mem::Offset(base, offset) => (number(base), SIB, Some(offset)),
        Mem::Sum(base, index) => (number(base), index_number(index), None),
        Mem::SumOffset(base, index, offset) => (number(base), index_number(index), Some(offset)),
    };
    let mode = match displacement {
        None if base & 7 != NO_BASE => NO_DISPLACEMENT,
        Some(wide) if i8::try_from(wide).is_err() => DISPLACEMENT_32,
        _ => DISPLACEMENT_8,
    };
    prefixes(code, size, reg, index, base);
    push_opcode(code, opcode);
    if index != SIB || base & 7 == SIB {
        code.extend_from_slice(&[fields(mode, reg, SIB), fields(0, index, base)]);
    } else {
        code.push(fields(mode, reg, base));
    }
    let bytes = displacement.unwrap_or(0).to_le_bytes();
    match mode {
        DISPLACEMENT_8 => code.push(bytes[0]),
        DISPLACEMENT_32 => code.extend_from_slice(&bytes),
        _ => {}
    }
}

#[inline(always)]
fn index_number(index: Register) -> u8 {
    debug_assert!(index != Register::RSP, "rsp cannot be an index");
    number(index)
}

/// An opcode has one or two bytes, for which `extend_from_slice` is slower wherever it is not inlined.
#[inline(always)]
fn push_opcode(code: &mut Vec<u8>, opcode: &[u8]) {
    opcode.iter().for_each(|&byte| code.push(byte));
}
