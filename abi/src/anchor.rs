//! Looking for an anchor: the first visit to an address at which a thread has a certain state.
//!
//! Translated code compares one of the anchor's words at each visit, and the runtime compares them all if that
//! is equal. Only then is the cache left, for the VMM to compare the rest.

use core::mem::offset_of;
use core::ops::Range;

use crate::Word;
use crate::layout::ANCHOR;

// What each of the words is, by its index.
pub const GENERAL: Range<usize> = 0..16;
/// Words of the guest's memory.
pub const WITNESSES: Range<usize> = GENERAL.end..GENERAL.end + 32;
/// The low halves of `xmm0` to `xmm15`.
pub const VECTOR_LOW: Range<usize> = WITNESSES.end..WITNESSES.end + 16;
/// Their high halves, and the mantissas of the x87 registers.
pub const VECTOR_REST: Range<usize> = VECTOR_LOW.end..VECTOR_LOW.end + 24;
pub const WORDS: usize = VECTOR_REST.end;

/// A space that looks for nothing has zeros here, or the words of an earlier anchor without their distances.
#[repr(C)]
pub struct Sought {
    /// It stays zero, so a word that is all zeros is always equal.
    pub origin: Word,
    pub rip: Word,
    pub words: [SoughtWord; WORDS],
}

#[repr(C)]
pub struct SoughtWord {
    /// From [`Sought::origin`] to the word, or to where the runtime saves it.
    pub distance: Word,
    /// Zero less the value that it has at the anchor.
    pub negated: Word,
}

impl SoughtWord {
    const fn address(index: usize) -> u64 {
        ANCHOR.address() + (offset_of!(Sought, words) + index * size_of::<Self>()) as u64
    }

    pub const fn distance_address(index: usize) -> u64 {
        Self::address(index) + offset_of!(Self, distance) as u64
    }

    pub const fn negated_address(index: usize) -> u64 {
        Self::address(index) + offset_of!(Self, negated) as u64
    }
}

/// What the runtime has seen, from which the VMM chooses the word to compare in line.
#[repr(C)]
pub struct Misses {
    /// After so many more visits that the runtime turns down, the cache is left all the same.
    pub patience: Word,
    /// How often each word has differed.
    pub counts: [Word; WORDS],
}
