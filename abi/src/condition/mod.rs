//! The conditions of breakpoints, as gdb's agent expressions.
//!
//! "Bytecode Descriptions" in gdb's manual specifies them. Any bytes can be evaluated: the stack and the number of
//! steps are bounded. Tracing and `printf` fail.
//!
//! gdb reserves the prefix `float` and never sends it. Here it makes the opcode after it work on doubles:
//!
//! | After `float` | Does |
//! |---|---|
//! | `add`, `sub`, `mul`, `div_signed`, `equal`, `less_signed` | the same on doubles |
//! | `ext`, `zero_ext` | converts a signed or an unsigned integer |
//! | `ref32` | converts the single in the low 32 bits |
//! | `const32` | rounds to the precision of a single |
//! | `reg` | replaces a number with the low 64 bits of that `xmm` register |

mod float;

use core::cmp::Ordering;

/// gdb only jumps forward, and a packet has room for fewer instructions than this.
const MAX_STEPS: usize = 1 << 15;

/// An expression that is always false.
pub const NEVER: [u8; 3] = [op::CONST8, 0, op::END];

/// An entry of [`crate::layout::CONDITIONS`] is a breakpoint's address, the length of an expression in two bytes, and the
/// expression. A breakpoint stops its thread unless it has entries and all are false.
pub fn entry(address: u64, code: &[u8]) -> impl Iterator<Item = u8> {
    let len = u16::try_from(code.len()).unwrap_or(u16::MAX);
    address.to_le_bytes().into_iter().chain(len.to_le_bytes()).chain(code.iter().copied())
}

/// Takes the first [`entry`] off `table`.
#[inline]
pub fn take_entry<'a>(table: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let (address, rest) = table.split_first_chunk()?;
    let (len, rest) = rest.split_first_chunk()?;
    *table = rest;
    Some((u64::from_le_bytes(*address), table.split_off(..usize::from(u16::from_le_bytes(*len)))?))
}

/// The stopped thread, as an expression sees it.
pub trait Subject {
    /// `number` is its place in the target description.
    fn register(&mut self, number: u16) -> Option<u64>;
    fn vector(&mut self, number: u8) -> Option<u64>;
    /// `len` is 1, 2, 4 or 8.
    fn load(&mut self, address: u64, len: u8) -> Option<u64>;
}

/// The processor's number for one of the first sixteen registers in the target description.
#[inline]
pub fn general_register(number: u16) -> Option<usize> {
    match usize::from(number) {
        index @ 0..8 => Some([0, 3, 1, 2, 6, 7, 5, 4][index]),
        index @ 8..16 => Some(index),
        _ => None,
    }
}

mod op {
    pub const FLOAT: u8 = 0x01;
    pub const ADD: u8 = 0x02;
    pub const SUB: u8 = 0x03;
    pub const MUL: u8 = 0x04;
    pub const DIV_SIGNED: u8 = 0x05;
    pub const DIV_UNSIGNED: u8 = 0x06;
    pub const REM_SIGNED: u8 = 0x07;
    pub const REM_UNSIGNED: u8 = 0x08;
    pub const LSH: u8 = 0x09;
    pub const RSH_SIGNED: u8 = 0x0a;
    pub const RSH_UNSIGNED: u8 = 0x0b;
    pub const LOG_NOT: u8 = 0x0e;
    pub const BIT_AND: u8 = 0x0f;
    pub const BIT_OR: u8 = 0x10;
    pub const BIT_XOR: u8 = 0x11;
    pub const BIT_NOT: u8 = 0x12;
    pub const EQUAL: u8 = 0x13;
    pub const LESS_SIGNED: u8 = 0x14;
    pub const LESS_UNSIGNED: u8 = 0x15;
    pub const EXT: u8 = 0x16;
    pub const REF8: u8 = 0x17;
    pub const REF32: u8 = 0x19;
    pub const REF64: u8 = 0x1a;
    pub const IF_GOTO: u8 = 0x20;
    pub const GOTO: u8 = 0x21;
    pub const CONST8: u8 = 0x22;
    pub const CONST32: u8 = 0x24;
    pub const CONST64: u8 = 0x25;
    pub const REG: u8 = 0x26;
    pub const END: u8 = 0x27;
    pub const DUP: u8 = 0x28;
    pub const POP: u8 = 0x29;
    pub const ZERO_EXT: u8 = 0x2a;
    pub const SWAP: u8 = 0x2b;
    pub const PICK: u8 = 0x32;
    pub const ROT: u8 = 0x33;
}

struct Machine<'a> {
    /// From the next instruction on.
    rest: &'a [u8],
    stack: &'a mut [u64],
    depth: usize,
}

impl Machine<'_> {
    /// Operands are big-endian.
    fn operand(&mut self, len: usize) -> Option<u64> {
        let bytes = self.rest.split_off(..len)?;
        Some(bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn short(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes([self.byte()?, self.byte()?]))
    }

    fn push(&mut self, value: u64) -> Option<()> {
        *self.stack.get_mut(self.depth)? = value;
        self.depth += 1;
        Some(())
    }

    fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        Some(self.stack[self.depth])
    }

    /// Carries out what follows [`op::FLOAT`].
    fn float(&mut self, subject: &mut impl Subject) -> Option<u64> {
        let (opcode, top) = (self.byte()?, self.pop()?);
        match opcode {
            op::REG => subject.vector(top.try_into().ok()?),
            op::EXT => float::from_integer(top.cast_signed() < 0, top.cast_signed().unsigned_abs()),
            op::ZERO_EXT => float::from_integer(false, top),
            op::REF32 => float::from_single(top),
            op::CONST32 => float::round_to_single(top),
            op::ADD => float::add(self.pop()?, top),
            op::SUB => float::add(self.pop()?, top ^ float::SIGN),
            op::MUL => float::multiply(self.pop()?, top),
            op::DIV_SIGNED => float::divide(self.pop()?, top),
            op::EQUAL => Some((float::compare(self.pop()?, top) == Some(Ordering::Equal)).into()),
            op::LESS_SIGNED => {
                Some((float::compare(self.pop()?, top) == Some(Ordering::Less)).into())
            }
            _ => None,
        }
    }

    /// The topmost `count` values, the deepest first.
    fn top(&mut self, count: usize) -> Option<&mut [u64]> {
        self.stack.get_mut(self.depth.checked_sub(count)?..self.depth)
    }
}

/// `None` if the expression fails, or needs more than `stack`.
#[inline]
pub fn evaluate(code: &[u8], stack: &mut [u64], subject: &mut impl Subject) -> Option<u64> {
    let mut machine = Machine { rest: code, stack, depth: 0 };
    for _ in 0..MAX_STEPS {
        let opcode = machine.byte()?;
        let result = match opcode {
            op::END => return machine.pop(),
            op::CONST8..=op::CONST64 => machine.operand(1 << (opcode - op::CONST8))?,
            op::REG => subject.register(machine.short()?)?,
            op::REF8..=op::REF64 => subject.load(machine.pop()?, 1 << (opcode - op::REF8))?,
            op::FLOAT => machine.float(subject)?,
            op::LOG_NOT => (machine.pop()? == 0).into(),
            op::BIT_NOT => !machine.pop()?,
            op::EXT | op::ZERO_EXT => {
                let unused = 64_u64.saturating_sub(machine.operand(1)?);
                let back = if opcode == op::EXT { op::RSH_SIGNED } else { op::RSH_UNSIGNED };
                binary(back, binary(op::LSH, machine.pop()?, unused)?, unused)?
            }
            op::DUP => machine.top(1)?[0],
            op::PICK => {
                let below = machine.byte()?;
                machine.top(usize::from(below) + 1)?[0]
            }
            op::POP => {
                machine.pop()?;
                continue;
            }
            op::SWAP | op::ROT => {
                machine.top(if opcode == op::SWAP { 2 } else { 3 })?.rotate_right(1);
                continue;
            }
            op::GOTO | op::IF_GOTO => {
                let target = machine.short()?;
                if opcode == op::GOTO || machine.pop()? != 0 {
                    machine.rest = code.get(target.into()..)?;
                }
                continue;
            }
            _ => {
                let right = machine.pop()?;
                binary(opcode, machine.pop()?, right)?
            }
        };
        machine.push(result)?;
    }
    None
}

/// A shift by 64 or more fails, since only gdb knows what it makes of that.
fn binary(opcode: u8, left: u64, right: u64) -> Option<u64> {
    let (signed_left, signed_right) = (left.cast_signed(), right.cast_signed());
    let count = || u32::try_from(right).ok();
    Some(match opcode {
        op::ADD => left.wrapping_add(right),
        op::SUB => left.wrapping_sub(right),
        op::MUL => left.wrapping_mul(right),
        op::DIV_SIGNED => signed_left.checked_div(signed_right)?.cast_unsigned(),
        op::DIV_UNSIGNED => left.checked_div(right)?,
        op::REM_SIGNED => signed_left.checked_rem(signed_right)?.cast_unsigned(),
        op::REM_UNSIGNED => left.checked_rem(right)?,
        op::LSH => left.checked_shl(count()?)?,
        op::RSH_SIGNED => signed_left.checked_shr(count()?)?.cast_unsigned(),
        op::RSH_UNSIGNED => left.checked_shr(count()?)?,
        op::BIT_AND => left & right,
        op::BIT_OR => left | right,
        op::BIT_XOR => left ^ right,
        op::EQUAL => (left == right).into(),
        op::LESS_SIGNED => (signed_left < signed_right).into(),
        op::LESS_UNSIGNED => (left < right).into(),
        _ => return None,
    })
}
