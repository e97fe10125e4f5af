//! IEEE 754 doubles in integer arithmetic, since the runtime may touch no vector register.
//!
//! Results are rounded to the nearest. `None` is for a result that is too large or too small to be normal, and for
//! arithmetic on an infinity: the debugger then decides.

use core::cmp::Ordering;

pub const SIGN: u64 = 1 << 63;
const FRACTION_BITS: u32 = 52;
const INFINITY: u64 = 0x7ff << FRACTION_BITS;
const NAN: u64 = INFINITY | 1 << (FRACTION_BITS - 1);
/// The power of two of the last place, for a biased exponent of zero.
const BIAS: i32 = 1075;
/// More than a double's precision, with room for it in 128 bits.
const GUARD_BITS: u32 = 70;

/// `significand` times two to the `exponent`.
#[derive(Clone, Copy)]
struct Finite {
    is_negative: bool,
    significand: u128,
    exponent: i32,
}

impl Finite {
    fn of(bits: u64) -> Option<Self> {
        let biased =
            i32::try_from((bits & !SIGN) >> FRACTION_BITS).ok().filter(|&it| it != 0x7ff)?;
        let fraction = bits & ((1 << FRACTION_BITS) - 1);
        Some(Self {
            is_negative: bits & SIGN != 0,
            significand: (u64::from(biased != 0) << FRACTION_BITS | fraction).into(),
            exponent: biased.max(1) - BIAS,
        })
    }

    /// With exactly that many bits in its significand, unless it is zero.
    fn rounded(self, precision: u32) -> Self {
        let Self { significand, exponent, .. } = self;
        let width = u128::BITS - significand.leading_zeros();
        let Some(excess) = width.checked_sub(precision).filter(|&it| it != 0) else {
            let lack = precision - width;
            return Self {
                significand: significand << lack,
                exponent: exponent - lack.cast_signed(),
                ..self
            };
        };
        let to_even = (1 << (excess - 1)) - 1 + (significand >> excess & 1);
        let kept = (significand + to_even) >> excess;
        let carry = u32::from(kept >> precision != 0);
        Self {
            significand: kept >> carry,
            exponent: exponent + (excess + carry).cast_signed(),
            ..self
        }
    }

    fn bits(self) -> Option<u64> {
        let Self { is_negative, significand, exponent } = self.rounded(FRACTION_BITS + 1);
        let sign = if is_negative { SIGN } else { 0 };
        if significand == 0 {
            return Some(sign);
        }
        let biased = u64::try_from(exponent + BIAS).ok().filter(|it| (1..0x7ff).contains(it))?;
        Some(sign | (((biased - 1) << FRACTION_BITS) + u64::try_from(significand).ok()?))
    }
}

fn is_nan(bits: u64) -> bool {
    bits & !SIGN > INFINITY
}

pub fn compare(left: u64, right: u64) -> Option<Ordering> {
    let key = |bits: u64| if bits & SIGN == 0 { SIGN + bits } else { SIGN - (bits & !SIGN) };
    (!is_nan(left) && !is_nan(right)).then(|| key(left).cmp(&key(right)))
}

/// Only one that a double holds exactly, so that rounding it to a single is the only rounding.
pub fn from_integer(is_negative: bool, magnitude: u64) -> Option<u64> {
    let is_exact = magnitude >> (FRACTION_BITS + 1) == 0;
    is_exact.then_some(Finite { is_negative, significand: magnitude.into(), exponent: 0 })?.bits()
}

pub fn from_single(bits: u64) -> Option<u64> {
    let (sign, biased, fraction) =
        (bits << 32 & SIGN, (bits >> 23 & 0xff) as i32, bits & 0x7f_ffff);
    if biased == 0xff {
        return Some(sign | INFINITY | fraction);
    }
    let significand = (u64::from(biased != 0) << 23 | fraction).into();
    Finite { is_negative: sign != 0, significand, exponent: biased.max(1) - 150 }.bits()
}

pub fn round_to_single(bits: u64) -> Option<u64> {
    let Some(rounded) = Finite::of(bits).map(|it| it.rounded(24)) else { return Some(bits) };
    (rounded.significand == 0 || (-149..=104).contains(&rounded.exponent))
        .then_some(rounded)?
        .bits()
}

#[inline(always)]
fn arithmetic(left: u64, right: u64, work: fn(Finite, Finite) -> Option<Finite>) -> Option<u64> {
    if is_nan(left) || is_nan(right) {
        return Some(NAN);
    }
    work(Finite::of(left)?, Finite::of(right)?)?.bits()
}

pub fn add(left: u64, right: u64) -> Option<u64> {
    let (large, small) = if left & !SIGN < right & !SIGN { (right, left) } else { (left, right) };
    arithmetic(large, small, |large, small| {
        let gap = (large.exponent - small.exponent).cast_unsigned();
        if gap > GUARD_BITS {
            return Some(large);
        }
        let significand = match large.is_negative == small.is_negative {
            true => (large.significand << gap) + small.significand,
            false => (large.significand << gap) - small.significand,
        };
        Some(Finite { significand, exponent: small.exponent, ..large })
    })
}

pub fn multiply(left: u64, right: u64) -> Option<u64> {
    arithmetic(left, right, |left, right| {
        Some(Finite {
            is_negative: left.is_negative != right.is_negative,
            significand: left.significand * right.significand,
            exponent: left.exponent + right.exponent,
        })
    })
}

pub fn divide(left: u64, right: u64) -> Option<u64> {
    arithmetic(left, right, |left, right| {
        let left = left.rounded(FRACTION_BITS + 1 + GUARD_BITS);
        let quotient = left.significand.checked_div(right.significand)?;
        let is_inexact = quotient * right.significand != left.significand;
        Some(Finite {
            is_negative: left.is_negative != right.is_negative,
            significand: quotient | u128::from(is_inexact),
            exponent: left.exponent - right.exponent,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> impl Iterator<Item = f64> + Clone {
        let edges =
            [0.0, 1.0, 0.1, 3.0, 1e-310, 1e300, f64::EPSILON, f64::MAX, f64::INFINITY, f64::NAN];
        let spread = (1..300_u64).map(|it| {
            let mixed = it.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            f64::from_bits(
                (980 + it % 90) << FRACTION_BITS | (mixed >> 12) >> (it % 53) << (it % 53),
            )
        });
        edges.into_iter().chain(spread).flat_map(|it| [it, -it])
    }

    #[track_caller]
    fn agrees(ours: Option<u64>, hardware: f64, must_answer: bool) {
        match ours.map(f64::from_bits) {
            Some(ours) => {
                assert!(ours == hardware || ours.is_nan() && hardware.is_nan(), "{ours} {hardware}")
            }
            None => assert!(!must_answer, "no {hardware}"),
        }
    }

    #[test]
    fn it_agrees_with_the_processor() {
        for (x, y) in samples().flat_map(|x| samples().map(move |y| (x, y))) {
            let (left, right) = (x.to_bits(), y.to_bits());
            assert_eq!(compare(left, right), x.partial_cmp(&y));
            agrees(add(left, right), x + y, (x + y).is_normal());
            agrees(multiply(left, right), x * y, (x * y).is_normal());
            agrees(divide(left, right), x / y, (x / y).is_normal());
        }
    }

    #[test]
    #[allow(clippy::cast_possible_truncation)] // that is the rounding
    fn conversions_agree_with_the_processor() {
        for x in samples() {
            let single = x as f32;
            agrees(round_to_single(x.to_bits()), single.into(), single.is_normal());
            agrees(from_single(single.to_bits().into()), single.into(), true);
        }
        agrees(from_integer(true, 12345), -12345.0, true);
        assert_eq!(from_integer(false, (1 << 53) + 1), None);
    }
}
