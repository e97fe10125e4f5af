//! The guest memory that a read or a write names, and the bounded host memory that stands in for it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use hindsight_vmm::UserAddr;
use zerocopy::FromZeros;

use crate::errno::Errno;

/// The most that Linux moves in one call.
pub const MAX_TRANSFER: usize = 0x7fff_f000;
/// The most that we move in one step of a call that can be divided.
pub const CHUNK: usize = 1 << 20;
/// More than Linux takes in one datagram of any family.
pub const MAX_DATAGRAM: usize = 16 << 20;
/// What a pipe holds by default. Bytes that do not fit are copied in again at the next attempt.
pub const PIPE_CHUNK: usize = 1 << 16;
pub const MAX_VECTORS: usize = 1024;

/// `struct iovec`: an address and a length.
pub type IoVector = [u64; 2];

/// Runs of guest memory, of which the first `done` bytes have been dealt with.
pub struct Buffers {
    parts: Vec<(UserAddr, usize)>,
    len: usize,
    done: usize,
}

impl Buffers {
    pub fn single(addr: UserAddr, len: usize) -> Result<Self, Errno> {
        Self::new([[addr.0, len as u64]])
    }

    pub(super) fn new(vectors: impl IntoIterator<Item = IoVector>) -> Result<Self, Errno> {
        let mut buffers = Self { parts: Vec::new(), len: 0, done: 0 };
        for [addr, len] in vectors.into_iter().filter(|&[_, len]| len != 0) {
            addr.checked_add(len).filter(|&end| end <= 1 << 47).ok_or(Errno::EFAULT)?;
            let len = usize::try_from(len).unwrap_or(usize::MAX).min(MAX_TRANSFER - buffers.len);
            buffers.parts.push((UserAddr(addr), len));
            buffers.len += len;
        }
        Ok(buffers)
    }

    pub fn done(&self) -> usize {
        self.done
    }

    pub fn remaining(&self) -> usize {
        self.len - self.done
    }

    pub fn advance(&mut self, len: usize) {
        self.done += len.min(self.remaining());
    }

    /// Where the next `len` bytes lie, as addresses with their offset among those bytes.
    pub fn pieces(&self, len: usize) -> impl Iterator<Item = (UserAddr, std::ops::Range<usize>)> {
        let (first, last) = (self.done, self.done + len);
        let mut next = 0;
        self.parts.iter().filter_map(move |&(addr, part_len)| {
            let part = next..next + part_len;
            next = part.end;
            let (start, end) = (part.start.max(first), part.end.min(last));
            (start < end).then(|| {
                (UserAddr(addr.0 + (start - part.start) as u64), start - first..end - first)
            })
        })
    }

    /// Starts again from the first byte.
    pub fn rewind(&mut self) {
        self.done = 0;
    }
}

/// Reused host memory, aligned as `O_DIRECT` needs. It starts with whatever it held last.
pub struct Scratch {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Scratch {
    const ALIGNMENT: usize = 4096;

    /// The caller bounds `len`.
    pub fn new(len: usize) -> Self {
        let mut storage = SPARE.take();
        if storage.len() < len + Self::ALIGNMENT {
            storage = vec![0; len.next_power_of_two() + Self::ALIGNMENT];
        }
        Self::within(storage, len)
    }

    /// For a length that the guest has chosen, and for which there may be no memory.
    pub fn try_new(len: usize) -> Result<Self, Errno> {
        if len <= MAX_DATAGRAM {
            return Ok(Self::new(len));
        }
        let storage = u8::new_vec_zeroed(len + Self::ALIGNMENT).or(Err(Errno::ENOMEM))?;
        Ok(Self::within(storage, len))
    }

    fn within(storage: Vec<u8>, len: usize) -> Self {
        let start = storage.as_ptr().addr().wrapping_neg() % Self::ALIGNMENT;
        Self { storage, start, len }
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.storage.len() <= MAX_DATAGRAM + Self::ALIGNMENT {
            SPARE.set(std::mem::take(&mut self.storage));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_resume_inside_a_vector() {
        let mut buffers = Buffers::new([[0x1000, 4], [0x5000, 0], [0x2000, 6]]).unwrap();
        buffers.advance(3);
        let pieces: Vec<_> = buffers.pieces(5).collect();
        assert_eq!(pieces, [(UserAddr(0x1003), 0..1), (UserAddr(0x2000), 1..5)]);
    }

    #[test]
    fn lengths_are_capped_and_ranges_stay_in_user_space() {
        let huge = Buffers::new([[0x1000, 1 << 40], [0x1000, 1 << 40]]).unwrap();
        assert_eq!(huge.remaining(), MAX_TRANSFER);
        assert_eq!(Buffers::single(UserAddr(0x1000), usize::MAX).err(), Some(Errno::EFAULT));
    }
}
