//! Evaluates an expression for a thread that has stopped.

use super::{DoubleOperator, EXACT_BITS, Op, Operator};

/// gdb only jumps forward, and a packet has room for fewer instructions than this.
const MAX_STEPS: usize = 1 << 15;

/// The stopped thread, as an expression sees it.
pub trait Subject {
    /// `number` is its place in the target description.
    fn register(&mut self, number: u16) -> Option<u64>;
    fn vector(&mut self, number: u8) -> Option<u64>;
    /// `len` is 1, 2, 4 or 8.
    fn load(&mut self, address: u64, len: u8) -> Option<u64>;
}

/// `None` if the expression fails.
#[allow(clippy::cast_possible_truncation, clippy::cast_precision_loss)] // as the opcodes ask
pub fn evaluate(code: &[u8], subject: &mut impl Subject) -> Option<u64> {
    let (mut rest, mut stack) = (code, Vec::new());
    for _ in 0..MAX_STEPS {
        let op = Op::take(&mut rest)?;
        let deepest = stack.len().checked_sub(op.stack_effect().0)?;
        let result = match op {
            Op::End => return stack.pop(),
            Op::Constant(value) => value,
            Op::Register(number) => subject.register(number)?,
            Op::Vector(number) => subject.vector(number)?,
            Op::Load(size) => subject.load(stack.pop()?, size as u8)?,
            Op::LogicalNot => (stack.pop()? == 0).into(),
            Op::BitNot => !stack.pop()?,
            Op::Extend { is_signed, unused } => {
                integer(Operator::ShiftRight { is_signed }, stack.pop()? << unused, unused.into())?
            }
            Op::Integer(operator) => {
                let right = stack.pop()?;
                integer(operator, stack.pop()?, right)?
            }
            Op::Double(operator) => {
                let right = f64::from_bits(stack.pop()?);
                double(operator, f64::from_bits(stack.pop()?), right)
            }
            Op::IntegerToDouble { is_signed } => {
                let value = stack.pop()?.cast_signed();
                let is_exact = value >> EXACT_BITS == 0 || is_signed && value >> EXACT_BITS == -1;
                is_exact.then_some(value as f64)?.to_bits()
            }
            Op::SingleToDouble => f64::from(f32::from_bits(stack.pop()? as u32)).to_bits(),
            Op::RoundToSingle => f64::from(f64::from_bits(stack.pop()?) as f32).to_bits(),
            Op::Pick(_) => stack[deepest],
            Op::Pop => {
                stack.pop();
                continue;
            }
            Op::Swap | Op::Rotate => {
                stack[deepest..].rotate_right(1);
                continue;
            }
            Op::Goto(target) | Op::IfGoto(target) => {
                if matches!(op, Op::Goto(_)) || stack.pop()? != 0 {
                    rest = code.get(target..)?;
                }
                continue;
            }
        };
        stack.push(result);
    }
    None
}

fn integer(operator: Operator, left: u64, right: u64) -> Option<u64> {
    let (signed_left, signed_right) = (left.cast_signed(), right.cast_signed());
    let count = || u32::try_from(right).ok();
    Some(match operator {
        Operator::Add => left.wrapping_add(right),
        Operator::Subtract => left.wrapping_sub(right),
        Operator::Multiply => left.wrapping_mul(right),
        Operator::Divide { is_signed: true } => {
            signed_left.checked_div(signed_right)?.cast_unsigned()
        }
        Operator::Divide { is_signed: false } => left.checked_div(right)?,
        Operator::Remainder { is_signed: true } => {
            signed_left.checked_rem(signed_right)?.cast_unsigned()
        }
        Operator::Remainder { is_signed: false } => left.checked_rem(right)?,
        Operator::ShiftLeft => left.checked_shl(count()?)?,
        Operator::ShiftRight { is_signed: true } => {
            signed_left.checked_shr(count()?)?.cast_unsigned()
        }
        Operator::ShiftRight { is_signed: false } => left.checked_shr(count()?)?,
        Operator::And => left & right,
        Operator::Or => left | right,
        Operator::Xor => left ^ right,
        Operator::Equal => (left == right).into(),
        Operator::Less { is_signed: true } => (signed_left < signed_right).into(),
        Operator::Less { is_signed: false } => (left < right).into(),
    })
}

fn double(operator: DoubleOperator, left: f64, right: f64) -> u64 {
    match operator {
        DoubleOperator::Add => (left + right).to_bits(),
        DoubleOperator::Subtract => (left - right).to_bits(),
        DoubleOperator::Multiply => (left * right).to_bits(),
        DoubleOperator::Divide => (left / right).to_bits(),
        DoubleOperator::Equal => (left == right).into(),
        DoubleOperator::Less => (left < right).into(),
    }
}
