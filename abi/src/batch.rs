//! System calls that the VMM has a helper make. Only the VMM writes them.

use crate::{Word, Word32};

pub const MOST_CALLS: usize = 96;
pub const MOST_QUEUED: usize = 24;

#[repr(C)]
pub struct Batch {
    /// How many of `calls` [`crate::control::Command::Batch`] makes. It goes on after a failure.
    pub len: Word32,
    /// For [`crate::control::Command::Call`], which makes the first: a [`crate::call::Blocking`].
    pub blocking: [Word; 2],
    pub calls: [BatchCall; MOST_CALLS],
    /// Changes of mappings that are made before the next command, whatever that is.
    pub queue: [BatchCall; MOST_QUEUED],
}

#[repr(C, align(64))]
pub struct BatchCall {
    pub number: Word32,
    /// A bit for each argument that is the address of an `int` to pass in its place.
    pub indirect: Word32,
    /// If set, its result is the batch's, unless a call fails.
    pub is_main: Word32,
    /// A `clone` with no stack has no use for the last. There it is the descriptor of the child's own
    /// shared memory.
    pub args: [Word; 6],
}
