//! The trace, to which translated code appends what a tool has asked to see.
//!
//! No assertion runs under a tool, so the trace takes the place and the cursor of the undo log. The records of one
//! instruction form a group. It is appended whole before the instruction runs, and taken back if that then does not.

use core::ops::Range;

use crate::Slot;
use crate::layout::UNDO_LOG;

pub const BUFFER: Range<u64> = UNDO_LOG.range();
pub const CAPACITY: u64 = (BUFFER.end - BUFFER.start) / Record::LEN;
/// The operand that follows a repeated access's count, if it goes up.
pub const FORWARD: u64 = Slot::Direction.address() + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The value of these three is the address, and their detail is the length.
    Load,
    Store,
    /// A load and a store by one instruction.
    Update,
    /// The first element of a `rep` instruction. Its operands are the count and [`FORWARD`], or not.
    RepeatedLoad,
    RepeatedStore,
    /// The value is `rsp` before the call. The detail is 1 if a register has chosen the target.
    Call,
    /// The value is `rsp`, and the operand is `rax`.
    Return,
    /// The first instruction of a hooked function. The value is `rsp`, and the detail is the hook's number.
    Enter,
    /// The value is an address, and the operand is the register that is stored there.
    Stored,
    Mark,
    Syscall,
    /// The value and the operand are compared, and the detail is their length. If that is 0, they are a call's first arguments.
    Compared,
    /// One more value for the record before it.
    Operand,
}

/// What is known of an access's part in synchronization.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Atomicity {
    /// It could be either of the next two.
    #[default]
    Unknown,
    Plain,
    Atomic,
    /// The C library's own, which its locks are trusted to order.
    Library,
}

/// A value, and a word that has the instruction's address in its low 48 bits and the rest above.
#[derive(Clone, Copy, Debug)]
pub struct Record(pub [u64; 2]);

impl Record {
    pub const LEN: u64 = 16;
    pub const MOST_DETAIL: u16 = 511;
    const KIND: u32 = 48;
    const CONTINUES: u32 = 52;
    const ATOMICITY: u32 = 53;
    const DETAIL: u32 = 55;

    /// The second word. `continues` is false for the first of a group.
    pub const fn tag(
        rip: u64,
        kind: Kind,
        atomicity: Atomicity,
        detail: u16,
        continues: bool,
    ) -> u64 {
        rip & ((1 << Self::KIND) - 1)
            | (kind as u64) << Self::KIND
            | (continues as u64) << Self::CONTINUES
            | (atomicity as u64) << Self::ATOMICITY
            | (detail as u64) << Self::DETAIL
    }

    /// All but its value and its instruction's address, as a small number.
    #[inline]
    pub const fn traits(self) -> usize {
        (self.0[1] >> Self::KIND) as usize
    }

    /// How many traits there are with a smaller detail.
    pub const fn traits_below(detail: usize) -> usize {
        detail << (Self::DETAIL - Self::KIND)
    }

    pub const fn of_traits(traits: usize, value: u64) -> Self {
        Self([value, (traits as u64) << Self::KIND])
    }

    #[inline]
    pub const fn value(self) -> u64 {
        self.0[0]
    }

    #[inline]
    pub const fn rip(self) -> u64 {
        self.0[1] & ((1 << Self::KIND) - 1)
    }

    #[inline]
    pub const fn kind(self) -> Kind {
        match self.0[1] >> Self::KIND & 15 {
            0 => Kind::Load,
            1 => Kind::Store,
            2 => Kind::Update,
            3 => Kind::RepeatedLoad,
            4 => Kind::RepeatedStore,
            5 => Kind::Call,
            6 => Kind::Return,
            7 => Kind::Enter,
            8 => Kind::Stored,
            9 => Kind::Mark,
            10 => Kind::Syscall,
            11 => Kind::Compared,
            _ => Kind::Operand,
        }
    }

    /// Whether it is a [`Kind::Load`], a [`Kind::Store`] or a [`Kind::Update`].
    #[inline]
    pub const fn is_access(self) -> bool {
        self.0[1] >> Self::KIND & 15 <= Kind::Update as u64
    }

    #[inline]
    pub const fn continues(self) -> bool {
        self.0[1] >> Self::CONTINUES & 1 != 0
    }

    #[inline]
    pub const fn atomicity(self) -> Atomicity {
        match self.0[1] >> Self::ATOMICITY & 3 {
            0 => Atomicity::Unknown,
            1 => Atomicity::Plain,
            2 => Atomicity::Atomic,
            _ => Atomicity::Library,
        }
    }

    #[inline]
    pub const fn detail(self) -> u64 {
        self.0[1] >> Self::DETAIL
    }
}
