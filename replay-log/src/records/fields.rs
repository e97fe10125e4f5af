//! The numbers that a slot keeps of its latest call. Those that change most come first, so that
//! the mask of changes is short.

use crate::PieceKind;

pub const COUNT: usize = 23;
pub type Fields = [u64; COUNT];

pub const TICKS: usize = 0;
pub const RESULT: usize = 1;
pub const CLOCK: usize = 2;
/// The content of a first piece that [`is_in_words`].
pub const WORDS: [usize; 4] = [7, 3, 14, 15];
pub const ARGS: [usize; 6] = [8, 4, 9, 10, 16, 17];
/// The addresses of the first two pieces.
pub const ADDRS: [usize; 2] = [5, 12];
/// Their [`form`]s.
pub const FORMS: [usize; 2] = [6, 13];
/// Twice the number of pieces, and one more if the call has a clock.
pub const SHAPE: usize = 11;
pub const R11: usize = 18;
/// The thread in the low half, and the space in the high half.
pub const TASK: usize = 19;
pub const NUMBER: usize = 20;
pub const RIP: usize = 21;
/// `next` less `rip`.
pub const STEP: usize = 22;

/// Twice a piece's length, and one more for text.
#[inline]
pub fn form(kind: PieceKind, len: usize) -> u64 {
    (len as u64) << 1 | u64::from(kind == PieceKind::Text)
}

/// Whether it is a write of one to four whole words.
#[inline]
pub fn is_in_words(form: u64) -> bool {
    matches!(form, 16 | 32 | 48 | 64)
}
