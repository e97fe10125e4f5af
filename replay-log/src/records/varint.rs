//! LEB128 numbers, as postcard has them, without its overhead.

use crate::error::Damage;

#[inline]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    out.push(value.to_le_bytes()[0]);
}

#[inline]
pub fn take(input: &mut &[u8]) -> Result<u64, Damage> {
    let (mut value, mut shift) = (0, 0);
    while shift < u64::BITS {
        let byte = *input.split_off_first().ok_or(Damage::Encoding)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
        shift += 7;
    }
    Err(Damage::Encoding)
}

#[inline]
pub fn take_usize(input: &mut &[u8]) -> Result<usize, Damage> {
    usize::try_from(take(input)?).map_err(|_| Damage::Encoding)
}

/// Makes a small difference of either sign a small number.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ (difference >> 63).wrapping_neg()
}

#[inline]
pub fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}
