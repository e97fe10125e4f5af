//! The map of the reserved range, in order of address.
//!
//! What translated code uses lies at the top of the range, so that images loaded just above it are
//! within reach of a 32-bit displacement from the code cache.

use core::ops::Range;

use crate::undo::UndoEntry;
use crate::{Mode, Place, Slots, Word32};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const PAGE: u64 = 4 * KIB;

const fn span(start: u64, len: u64) -> Range<u64> {
    start..start + len
}

/// The addresses that no guest mapping may use.
pub const RESERVED: Range<u64> = 0x7e80_0000_0000..0x7e81_0000_0000;
/// Guest addresses that all of the code cache reaches relative to `rip`.
pub const NEAR: Range<u64> = span(RESERVED.end, 1536 * MIB);

// ---- Checks.

/// Guest code and data that only assertions see. Stores to it are not rewound.
pub const CHECKS: Range<u64> = span(RESERVED.start + 2048 * MIB, 1024 * MIB);
pub const MOST_CHECKS: usize = 1024;
pub const CHECK_SPACING: u64 = 32;
/// For a check, [`Slots::site`] also has one more than the check's number, from this bit on.
pub const CHECK_SHIFT: u32 = 48;

/// Where the body of a check starts.
pub const fn check_body(number: u16) -> u64 {
    CHECKS.start + PAGE + CHECK_SPACING * number as u64
}

// ---- The runtime.

/// The runtime's code, which starts with a jump for each [`crate::Routine`].
pub const RUNTIME: Range<u64> = span(RESERVED.end - 256 * MIB, 64 * KIB);

// ---- Each space's own data.

/// All that is in this section.
pub const DATA: Range<u64> = MEMBERS.start..UNDO_LOG.range().end;
/// A byte for each unit of the cache, which is not zero if the space may run the unit.
pub const MEMBERS: Range<u64> = span(RUNTIME.start + 2 * MIB, 8 * KIB);

/// The two maps of watched memory, which only code with a probe reads.
pub const WATCH_DATA: Range<u64> = WATCH_MAP..WIDE_WATCH_MAP + 68 * KIB;
/// A byte for each value of an address's low 16 bits, and eight that wrap around. It is not zero if
/// such an address is watched.
pub const WATCH_MAP: u64 = MEMBERS.start + 192 * KIB;
/// Like [`WATCH_MAP`], but not zero if one of the [`WIDEST_ACCESS`] bytes from there is watched.
pub const WIDE_WATCH_MAP: u64 = MEMBERS.start + 320 * KIB;
/// The widest access that is logged or watched in line.
pub const WIDEST_ACCESS: usize = 64;

/// The page of the slots and the tick counters.
pub const CONTROL_PAGE: Range<u64> = span(table(Mode::Normal) - PAGE, PAGE);
pub const SLOTS: Place<Slots> = Place::at(CONTROL_PAGE.start);
pub const COUNTERS: u8 = 16;
/// Each holds one more than its share of the ticks that may still retire.
pub const TICK_COUNTERS: Place<[Word32; COUNTERS as usize]> =
    Place::at(CONTROL_PAGE.start + PAGE / 2);

/// The address of one of the [`TICK_COUNTERS`].
pub const fn counter(number: u8) -> u64 {
    TICK_COUNTERS.address() + size_of::<Word32>() as u64 * number as u64
}

pub const TABLE_LEN: u64 = 512 * KIB;

/// The table through which indirect branches jump, with `rcx` spilled. Its index is the low 16 bits of
/// a guest address. [`TABLE_LEN`] further on are the tags: each slot's guest address, negated.
pub const fn table(mode: Mode) -> u64 {
    MEMBERS.start + (1 + 2 * mode as u64) * TABLE_LEN
}

/// What is used only for the bodies of assertions.
pub const BODY_DATA: Range<u64> = table(Mode::Body)..DATA.end;
/// It comes last, because a store past its end must fault.
pub const UNDO_LOG: Place<[UndoEntry; 1 << 16]> = Place::at(RUNTIME.start + 4676 * KIB);

// ---- The code cache.

/// Shared by all spaces, executable and not writable. It holds all that is in this section.
pub const CACHE: Range<u64> = span(RUNTIME.start + 6 * MIB, 194 * MIB);
/// For each value of [`crate::hash_address`], the 32-bit offset in [`CACHE`] of the first record in
/// that chain of the directory, or zero.
pub const DIRECTORY_HEADS: Range<u64> = span(CACHE.start, 4 << 16);
pub const STEP_LEN: u64 = 128 * KIB;

/// The place for code that is run once: a block, then its stubs.
pub const fn step_area(mode: Mode) -> u64 {
    CACHE.start + 512 * KIB + mode as u64 * STEP_LEN
}

/// The [`crate::directory::Record`]s.
pub const DIRECTORY: Range<u64> = span(CACHE.start + MIB, 25 * MIB);
/// Blocks.
pub const HOT: Range<u64> = span(DIRECTORY.end, 128 * MIB);
/// The stubs by which blocks leave the cache.
pub const COLD: Range<u64> = HOT.end..CACHE.end;
/// The cache is filled from each of these addresses up.
pub const CACHE_AREAS: [u64; 3] = [CACHE.start, HOT.start, COLD.start];
