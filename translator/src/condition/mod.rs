//! The conditions of breakpoints, as gdb's agent expressions.
//!
//! "Bytecode Descriptions" in gdb's manual specifies them. Any bytes can be given: the stack and the number of
//! steps are bounded. Tracing and `printf` fail.
//!
//! gdb reserves the prefix `float` and never sends it. Here it makes the opcode after it work on doubles:
//!
//! | After `float` | Does |
//! |---|---|
//! | `add`, `sub`, `mul`, `div_signed`, `equal`, `less_signed` | the same on doubles |
//! | `ext`, `zero_ext` | converts a signed or an unsigned integer, if a double holds it exactly |
//! | `ref32` | converts the single in the low 32 bits |
//! | `const32` | rounds to the precision of a single |
//! | `reg` | gives the low 64 bits of the `xmm` register with that number |

mod compile;
mod evaluate;

pub use self::compile::compile;
pub use self::evaluate::{Subject, evaluate};

use crate::assembler::Size;

/// An expression that is always false.
pub const NEVER: [u8; 3] = [0x22, 0, 0x27];

/// A double holds every integer of so many bits.
const EXACT_BITS: u32 = f64::MANTISSA_DIGITS;

/// The processor's number for one of the first sixteen registers in the target description.
pub fn general_register(number: u16) -> Option<usize> {
    match usize::from(number) {
        index @ 0..8 => Some([0, 3, 1, 2, 6, 7, 5, 4][index]),
        index @ 8..16 => Some(index),
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum Op {
    Constant(u64),
    /// By its place in the target description.
    Register(u16),
    Vector(u8),
    Load(Size),
    LogicalNot,
    BitNot,
    /// Fills so many of the highest bits, with the sign or with zeros.
    Extend {
        is_signed: bool,
        unused: u32,
    },
    Integer(Operator),
    Double(DoubleOperator),
    IntegerToDouble {
        is_signed: bool,
    },
    SingleToDouble,
    RoundToSingle,
    /// Copies the value that lies so far below the top.
    Pick(u8),
    Pop,
    Swap,
    Rotate,
    Goto(usize),
    IfGoto(usize),
    End,
}

#[derive(Clone, Copy)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide {
        is_signed: bool,
    },
    Remainder {
        is_signed: bool,
    },
    /// A shift by 64 or more fails, since only gdb knows what it makes of that.
    ShiftLeft,
    ShiftRight {
        is_signed: bool,
    },
    And,
    Or,
    Xor,
    Equal,
    Less {
        is_signed: bool,
    },
}

#[derive(Clone, Copy)]
enum DoubleOperator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Equal,
    Less,
}

/// Takes a big-endian number off `code`.
fn operand<T: TryFrom<u64>>(code: &mut &[u8], len: usize) -> Option<T> {
    let bytes = code.split_off(..len)?;
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)).try_into().ok()
}

impl Op {
    /// Takes the first instruction off `code`.
    fn take(code: &mut &[u8]) -> Option<Self> {
        let opcode: u8 = operand(code, 1)?;
        Some(match opcode {
            0x01 => Self::take_float(code)?,
            0x02 => Self::Integer(Operator::Add),
            0x03 => Self::Integer(Operator::Subtract),
            0x04 => Self::Integer(Operator::Multiply),
            0x05 | 0x06 => Self::Integer(Operator::Divide { is_signed: opcode == 0x05 }),
            0x07 | 0x08 => Self::Integer(Operator::Remainder { is_signed: opcode == 0x07 }),
            0x09 => Self::Integer(Operator::ShiftLeft),
            0x0a | 0x0b => Self::Integer(Operator::ShiftRight { is_signed: opcode == 0x0a }),
            0x0e => Self::LogicalNot,
            0x0f => Self::Integer(Operator::And),
            0x10 => Self::Integer(Operator::Or),
            0x11 => Self::Integer(Operator::Xor),
            0x12 => Self::BitNot,
            0x13 => Self::Integer(Operator::Equal),
            0x14 | 0x15 => Self::Integer(Operator::Less { is_signed: opcode == 0x14 }),
            0x16 | 0x2a => {
                let kept = operand(code, 1).filter(|&it| it != 0)?;
                Self::Extend { is_signed: opcode == 0x16, unused: u64::BITS.saturating_sub(kept) }
            }
            0x17..=0x1a => Self::Load(Size::of(1 << (opcode - 0x17))?),
            0x20 => Self::IfGoto(operand(code, 2)?),
            0x21 => Self::Goto(operand(code, 2)?),
            0x22..=0x25 => Self::Constant(operand(code, 1 << (opcode - 0x22))?),
            0x26 => Self::Register(operand(code, 2)?),
            0x27 => Self::End,
            0x28 => Self::Pick(0),
            0x29 => Self::Pop,
            0x2b => Self::Swap,
            0x32 => Self::Pick(operand(code, 1)?),
            0x33 => Self::Rotate,
            _ => return None,
        })
    }

    fn take_float(code: &mut &[u8]) -> Option<Self> {
        let opcode: u8 = operand(code, 1)?;
        Some(match opcode {
            0x02 => Self::Double(DoubleOperator::Add),
            0x03 => Self::Double(DoubleOperator::Subtract),
            0x04 => Self::Double(DoubleOperator::Multiply),
            0x05 => Self::Double(DoubleOperator::Divide),
            0x13 => Self::Double(DoubleOperator::Equal),
            0x14 => Self::Double(DoubleOperator::Less),
            0x16 | 0x2a => Self::IntegerToDouble { is_signed: opcode == 0x16 },
            0x19 => Self::SingleToDouble,
            0x24 => Self::RoundToSingle,
            0x26 => Self::Vector(operand(code, 2).filter(|&it| it < 16)?),
            _ => return None,
        })
    }

    /// How many values it needs on the stack, and how many it leaves in their place.
    fn stack_effect(self) -> (usize, usize) {
        match self {
            Self::Goto(_) => (0, 0),
            Self::Constant(_) | Self::Register(_) | Self::Vector(_) => (0, 1),
            Self::Pop | Self::IfGoto(_) | Self::End => (1, 0),
            Self::Load(_)
            | Self::LogicalNot
            | Self::BitNot
            | Self::Extend { .. }
            | Self::IntegerToDouble { .. }
            | Self::SingleToDouble
            | Self::RoundToSingle => (1, 1),
            Self::Integer(_) | Self::Double(_) => (2, 1),
            Self::Swap => (2, 2),
            Self::Rotate => (3, 3),
            Self::Pick(below) => (usize::from(below) + 1, usize::from(below) + 2),
        }
    }
}
