//! Checks that were written after the recording: virtual assertions at the entries of functions.
//!
//! Their code and data lie in [`ZONE`], which the recorded program could never map and which digests
//! leave out. A space gets them when a check first runs there, and a fork inherits them. Stores to
//! the zone are not rewound.

mod gate;
mod link;

use std::ops::Range;

use hindsight_abi::layout;
use hindsight_replay_log::{AddrRange, FileHash, Protection};

pub use self::gate::builtin;

const fn addresses(range: Range<u64>) -> AddrRange {
    AddrRange::new(range.start, range.end)
}

pub const ZONE: AddrRange = addresses(layout::CHECKS);
/// The code that enters checks, and the list of what must be called first.
pub const GATE: AddrRange = addresses(layout::GATE);
const STATE: AddrRange = addresses(layout::GATE_STATE);
const MISSING: AddrRange = addresses(layout::MISSING_SYMBOLS);
/// Where libraries may be placed.
pub const CHECK_LIBRARIES: AddrRange = addresses(layout::CHECK_LIBRARIES);
const HEAP: AddrRange = addresses(layout::CHECK_HEAP);

pub const MOST_CHECKS: usize = layout::MOST_CHECKS;
pub const MOST_CHECK_SYMBOLS: usize = 1 << 15;

#[derive(Debug, Default)]
pub struct Checks {
    pub checks: Vec<Check>,
    pub symbols: Vec<Symbol>,
    /// The libraries, with every relocation applied that needs no symbol.
    pub segments: Vec<Segment>,
    pub relocations: Vec<Relocation>,
    pub constructors: Vec<u64>,
    /// A verdict may depend on earlier evaluations, so none may be left out, even by a seek.
    pub keep_state: bool,
    /// Tells these checks from any others.
    pub identity: u128,
}

#[derive(Debug)]
pub struct Check {
    /// For reports.
    pub text: String,
    /// The files and offsets of the instructions before which it runs.
    pub entries: Vec<(FileHash, u64)>,
    /// One of the symbols.
    pub function: usize,
    /// Only the low byte of its result is defined, and not the low four.
    pub returns_byte: bool,
}

#[derive(Debug)]
pub struct Symbol {
    pub name: String,
    /// A space uses the first that it has.
    pub definitions: Vec<Definition>,
    /// With no definition, it is zero.
    pub is_weak: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Definition {
    /// With a file, `address` is the distance from where that file's first byte would lie if all of
    /// it were mapped as its code is.
    pub file: Option<FileHash>,
    pub address: u64,
    /// The code there returns the address to use.
    pub is_indirect: bool,
}

#[derive(Debug)]
pub struct Segment {
    pub range: AddrRange,
    pub protection: Protection,
    /// The rest is zeros.
    pub bytes: Vec<u8>,
}

#[derive(Debug)]
pub struct Relocation {
    pub at: u64,
    pub symbol: usize,
    pub addend: u64,
    /// The library never changes the word itself.
    pub is_constant: bool,
}

impl Checks {
    /// The offsets in `file` that have checks, with the number of each.
    pub(crate) fn entries_in(&self, file: FileHash) -> impl Iterator<Item = (u64, u16)> {
        (0..).zip(&self.checks).flat_map(move |(number, check)| {
            check
                .entries
                .iter()
                .filter(move |entry| entry.0 == file)
                .map(move |entry| (entry.1, number))
        })
    }

    /// The symbol that a bad access to `address` was meant for.
    pub(crate) fn missing_at(&self, address: u64) -> Option<&str> {
        let number = address.checked_sub(MISSING.start.0)? / link::MISSING_SPACING;
        Some(&self.symbols.get(crate::index(number))?.name)
    }
}
