//! Where translated code finds its data and its routines.
//!
//! Everything lies at the top of the reserved range, so that images loaded just above it are within
//! reach of a 32-bit displacement from the code cache.

use std::num::NonZero;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::exit::Mode;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The addresses that no guest mapping may use.
pub const RESERVED: Range<u64> = 0x7e80_0000_0000..0x7e81_0000_0000;
/// Guest addresses that all of the code cache reaches relative to `rip`.
pub const NEAR: Range<u64> = RESERVED.end..RESERVED.end + 1536 * MIB;

const BASE: u64 = RESERVED.end - 256 * MIB;

/// Guest code and data that only assertions see. Stores to it are not rewound.
pub const CHECKS: Range<u64> = RESERVED.start + 2048 * MIB..RESERVED.start + 3072 * MIB;
pub const MOST_CHECKS: usize = 1024;
pub const CHECK_SPACING: u64 = 32;
/// For a check, [`Slot::Site`] also has one more than its number, from this bit on.
pub const CHECK_SHIFT: u32 = 48;

/// Where the body of a check starts.
pub fn check_body(number: u16) -> u64 {
    CHECKS.start + 4 * KIB + CHECK_SPACING * u64::from(number)
}

/// The code of the [`Routine`]s.
pub const RUNTIME: Range<u64> = BASE..BASE + 64 * KIB;
/// Each space's own. It holds the ranges that follow, the lookup tables, and the runtime's data.
pub const DATA: Range<u64> = BASE + 2 * MIB..UNDO_LOG.end;
/// A byte for each unit of the cache, which is not zero if the space may run it.
pub const MEMBERS: Range<u64> = BASE + 2 * MIB..BASE + 2 * MIB + 8 * KIB;
/// What is read only by code with a probe.
pub const WATCH_DATA: Range<u64> = WATCH_MAP..WIDE_WATCH_MAP + 68 * KIB;
/// A byte for each value of an address's low 16 bits, and eight that wrap around. It is not zero if
/// such an address is watched.
pub const WATCH_MAP: u64 = MEMBERS.start + 192 * KIB;
/// The same, but not zero if one of the [`WIDEST_ACCESS`] bytes from there is watched.
pub const WIDE_WATCH_MAP: u64 = MEMBERS.start + 320 * KIB;
/// The page that has the [`Slot`]s and the [`counter`]s.
pub const SLOTS: u64 = table(Mode::Normal) - 4 * KIB;
/// What is used only for the bodies of assertions.
pub const BODY_DATA: Range<u64> = table(Mode::Body)..UNDO_LOG.end;
/// A store past its end must fault.
pub const UNDO_LOG: Range<u64> = BASE + 4676 * KIB..BASE + 4676 * KIB + MIB;
/// Shared by all spaces, executable and not writable: the directory, then all translated code.
pub const CACHE: Range<u64> = BASE + 6 * MIB..BASE + 200 * MIB;

/// An address of code in [`CACHE`], in half the room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spot(NonZero<u32>);

impl Spot {
    pub fn at(address: u64) -> Self {
        let offset = u32::try_from(address - CACHE.start).ok().and_then(NonZero::new);
        Self(offset.expect("the cache is small, and starts with no code"))
    }

    pub fn address(self) -> u64 {
        CACHE.start + u64::from(self.0.get())
    }
}

/// The widest access that is logged or watched in line.
pub const WIDEST_ACCESS: usize = 64;
/// An undo entry is the address, with the size (1, 2, 4 or 8) in its top byte, then the old bytes.
pub const UNDO_ENTRY_LEN: u8 = 16;
/// Added to the size in an entry that only reports a load.
pub const LOAD_MARK: u8 = 0x80;
/// Added too in the later entries of one load.
pub const CONTINUED_MARK: u8 = 0x40;
/// Added, where loads are reported, in the entries that the C library and its kin make.
pub const LIBRARY_MARK: u8 = 0x20;

/// The 2¹⁶ chains of the directory, each as the 32-bit offset in [`CACHE`] of its first record, or
/// zero. The top half of an address's low 32 bits times [`DIRECTORY_MULTIPLIER`] picks the chain.
pub const DIRECTORY_HEADS: u64 = CACHE.start;
pub const DIRECTORY_MULTIPLIER: u32 = 0x61c8_8647;
/// A record has the guest address (8 bytes), the offsets in [`CACHE`] of the next record and of the
/// entry (4 each), the unit (2) and the mode (1).
pub const DIRECTORY: Range<u64> = CACHE.start + MIB..CACHE.start + 26 * MIB;

pub const TABLE_LEN: u64 = 512 * KIB;
pub(crate) const STEP_LEN: u64 = 128 * KIB;
/// Blocks.
pub(crate) const HOT: Range<u64> = DIRECTORY.end..DIRECTORY.end + 128 * MIB;
/// The stubs by which blocks leave the cache.
pub(crate) const COLD: Range<u64> = HOT.end..CACHE.end;

/// The cache is filled from each of these addresses up.
pub const CACHE_AREAS: [u64; 3] = [CACHE.start, HOT.start, COLD.start];

/// The table through which indirect branches jump, with `rcx` spilled. Its index is the low 16 bits of
/// a guest address. [`TABLE_LEN`] further on are the tags: each slot's guest address, negated.
pub const fn table(mode: Mode) -> u64 {
    MEMBERS.start + (1 + 2 * mode as u64) * TABLE_LEN
}

/// The place for code that is run once: a block, then its stubs.
pub(crate) fn step_area(mode: Mode) -> u64 {
    CACHE.start + 512 * KIB + mode as u64 * STEP_LEN
}

/// The words of [`DATA`] that translated code uses.
#[derive(Clone, Copy, Debug)]
pub enum Slot {
    SpilledRax,
    SpilledRcx,
    SpilledRdx,
    /// A register borrowed to reach a distant `rip`-relative operand.
    SpilledOther,
    /// The ticks that may still retire, apart from those that the [`counter`]s hold.
    Ticks,
    /// One more than the ticks that the body of an assertion may still take.
    Fuel,
    /// Where the next undo entry goes.
    UndoCursor,
    /// Minus the stack pointer at the assertion's site.
    NegatedSiteRsp,
    /// The guest address of the assertion's site.
    Site,
    /// The length of the access that [`Routine::Watch`] is asked about.
    WatchedLen,
    /// The guest address that [`Routine::Unlisted`] is to find.
    Sought,
    /// Not zero while a body has not touched the vector state or the segment bases.
    Unsaved,
    /// The checks of code in private memory that may still be made before one reports.
    Checks,
    /// In its low half, the number of the exit taken.
    Exit,
}

impl Slot {
    /// The bytes that slots take.
    pub const LEN: u64 = 128;

    pub const fn address(self) -> u64 {
        SLOTS + 8 * self as u64
    }
}

pub const COUNTERS: u8 = 16;

/// Holds, in 32 bits, one more than its share of the ticks.
pub const fn counter(number: u8) -> u64 {
    SLOTS + 0x800 + 4 * number as u64
}

/// What translated code jumps to. Each preserves all guest registers and flags unless it says otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Routine {
    /// Leaves the cache by the exit in [`Slot::Exit`].
    Exit,
    /// Leaves the cache to find the guest address in `rax`; `rax` and `rcx` are spilled.
    Miss,
    /// The same from the body of an assertion.
    BodyMiss,
    /// The table lacks [`Slot::Sought`]. Gives it its entry from the directory, or else one that leaves
    /// the cache, and jumps to `rcx`, which is spilled. Jumps five bytes further on if the address is not
    /// canonical.
    Unlisted,
    BodyUnlisted,
    /// Is given in [`Slot::Exit`] the offset in [`CACHE`] of five bytes of code and the number of an
    /// empty counter. Refills that and jumps to the code, or to what follows if no tick is left.
    Refill,
    /// Saves what [`Slot::Unsaved`] stands for and jumps to `rcx`, which is spilled.
    SaveVector,
    /// Jumps to `rcx`, or five bytes further on if the access at `rax` is watched. Both are spilled.
    Watch,
    /// Saves the machine and jumps to `rax`, which is spilled. Five bytes further on is the way
    /// back after a rewind, or while assertions are off.
    BeginAssertion,
    /// The same for a check, which has a switch of its own.
    BeginCheck,
    /// Undoes the body and takes the way back.
    Rewind,
    /// The same, for a body that has made [`crate::Hypercall::Happened`].
    RewindHappened,
}

impl Routine {
    pub const SPACING: u64 = 8;

    pub const fn address(self) -> u64 {
        RUNTIME.start + Self::SPACING * self as u64
    }
}
