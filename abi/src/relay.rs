//! Relays: how translated code reaches memory that outsiders can write, while it is recorded.
//!
//! The guest's address shows the **shadow**, which is what replay will have there, and is inaccessible. Elsewhere the
//! helper has one alias of the shadow and one of the real memory. A relayed instruction uses both, and leaves the cache
//! if it loads something that the shadow lacks.

use crate::Word;

/// The most bytes that one relayed access has.
pub const WIDEST: usize = 32;
pub const MOST_ROUTES: usize = 16;

/// Guest addresses that have aliases. The longest comes first, and one with no `len` ends the list.
#[repr(C)]
pub struct Route {
    pub start: Word,
    pub len: Word,
    /// How many offsets have eight bytes of it.
    pub word_offsets: Word,
    /// Zero if the guest may not store there.
    pub writable_len: Word,
    /// What must be added to an address to reach each alias.
    pub real: Word,
    pub shadow: Word,
}

/// As `cmpxchg16b` needs it.
#[repr(C, align(16))]
pub struct Pair([Word; 2]);
