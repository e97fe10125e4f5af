//! A stopped tracee that is **lent** to its tracer's fast path for one slice.
//!
//! The runtime answers the usual requests from this copy, and notes what they change. The kernel makes those changes
//! once the slice is over, and trusts none of them.

use crate::{Word, Word32};

/// In words: `struct user_regs_struct`, `siginfo_t`, and the largest XSAVE image.
pub const GENERAL_WORDS: usize = 27;
pub const INFO_WORDS: usize = 16;
pub const MOST_VECTOR_WORDS: usize = 336;
/// Places in `struct user_regs_struct`.
pub const FS_BASE: usize = 21;
pub const GS_BASE: usize = 22;

// The states of one part.
/// Only the kernel can tell it.
pub const ABSENT: u32 = 0;
pub const LENT: u32 = 1;
/// It has what the tracer has set, which may not read back the same.
pub const CHANGED: u32 = 2;

#[repr(C)]
pub struct Tracee {
    pub general_state: Word32,
    pub info_state: Word32,
    pub vector_state: Word32,
    /// That of a whole image, in bytes.
    pub vector_len: Word32,
    /// The request that has resumed it, or zero.
    pub resumption: Word32,
    /// The signal that this request has passed on.
    pub signal: Word32,
    pub general: [Word; GENERAL_WORDS],
    pub info: [Word; INFO_WORDS],
    pub vector: [Word; MOST_VECTOR_WORDS],
}
