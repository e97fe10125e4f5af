//! Conversions between the model's values and what Linux's interfaces take.

/// A length or an offset as an index. Hindsight builds only for 64-bit hosts.
pub fn index(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

/// A count as C's `int`.
pub fn int(value: impl TryInto<i32>) -> i32 {
    value.try_into().unwrap_or(i32::MAX)
}

/// Copies as many of `bytes` as fit.
pub fn fill(buf: &mut [u8], bytes: &[u8]) {
    let len = buf.len().min(bytes.len());
    buf[..len].copy_from_slice(&bytes[..len]);
}
