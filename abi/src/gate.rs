//! The gate: guest code of ours that enters a check, and allocates memory that outlasts a rewind.

use crate::layout::GATE;

/// What the gate's code starts with a jump to.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    /// Is jumped to at the first instruction of a checked function. The check, in `r11`, takes that
    /// function's place with all its arguments, those on the stack too, and returns to `r10`.
    Enter,
    /// Where a check returns to if its verdict is an `int`.
    AfterInt,
    /// Where a check returns to if its verdict is a byte.
    AfterByte,
    Malloc,
    Calloc,
    Realloc,
    Free,
    Strdup,
}

impl Entry {
    pub const fn address(self) -> u64 {
        GATE.start + 8 * self as u64
    }
}

/// It lies at [`crate::layout::GATE_STATE`].
#[repr(C)]
pub struct State {
    /// Not zero until the [`Initializer`]s have been called.
    pub is_pending: u64,
    /// Not zero once they have been called for the first time.
    pub is_constructed: u64,
}

/// A function to call before the next check. [`crate::layout::INITIALIZERS`] has a list of them, which
/// a null function ends.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "derives", derive(zerocopy::Immutable, zerocopy::IntoBytes))]
#[repr(C)]
pub struct Initializer {
    pub function: u64,
    /// If not zero, the address at which to store what the function returns.
    pub result: u64,
}
