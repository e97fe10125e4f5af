//! The layout of an address space, and what the kernel knows about it beyond its regions.
//!
//! The layout is the same in every run. From the top: the stack, room for it to grow, mappings of
//! data, code near the translator's cache, and far below them the heap.

mod forced;
mod fork;
mod limits;
mod marks;
pub mod objects;

use std::collections::BTreeMap;

use hindsight_vmm::{
    AddrRange, Backing, NEAR_CODE, ObjectId, PAGE_SIZE, Protection, RESERVED, Recorder, RegionMap,
    SpaceId, USER_RANGE, UserAddr,
};
use rangemap::RangeMap;

pub const STACK_TOP: UserAddr = USER_RANGE.end;
/// Where the heap of a position-independent program starts.
pub const DETACHED_HEAP: UserAddr = UserAddr(0x5555_5600_0000);
const SMALLEST_STACK: u64 = 128 << 10;
const LARGEST_STACK: u64 = 4 << 30;
const DATA_TOP: u64 = 0x7ffe_0000_0000;
const HUGE_PAGE_SIZE: u64 = 2 << 20;

#[derive(Clone, Default)]
pub struct AddressSpace {
    /// From the first byte of the heap to the program break.
    pub heap: AddrRange,
    pub stack: AddrRange,
    pub code: AddrRange,
    pub data: AddrRange,
    /// The stack pointer that the program started with.
    pub first_rsp: UserAddr,
    pub arguments: AddrRange,
    pub environment: AddrRange,
    pub auxv: Vec<(u64, u64)>,
    /// The marks of the pages that have any.
    pub marks: RangeMap<u64, Marks>,
    /// `MCL_FUTURE`.
    pub locks_new_mappings: bool,
}

/// What Linux knows of a mapping and the machine does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// `MADV_DONTFORK`.
    pub omitted_by_fork: bool,
    /// `MADV_WIPEONFORK`.
    pub wiped_by_fork: bool,
    /// It is shared, and was mapped without the right to write.
    pub never_writable: bool,
    /// `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE`.
    pub huge_pages: Option<bool>,
    /// `mlock`. The host may still page it out, but no advice may drop it.
    pub locked: bool,
}

/// The layout of every address space that a process lives in.
#[derive(Default)]
pub struct AddressSpaces(BTreeMap<SpaceId, AddressSpace>);

impl AddressSpaces {
    pub fn get(&self, space: SpaceId) -> Option<&AddressSpace> {
        self.0.get(&space)
    }

    pub fn get_mut(&mut self, space: SpaceId) -> Option<&mut AddressSpace> {
        self.0.get_mut(&space)
    }

    pub fn insert(&mut self, space: SpaceId, layout: AddressSpace) {
        self.0.insert(space, layout);
    }

    pub fn remove(&mut self, space: SpaceId) {
        self.0.remove(&space);
    }

    /// How many shared mappings of the object there are, in all spaces.
    pub fn attachments(&self, machine: &Recorder, wanted: ObjectId) -> u64 {
        let spaces = self.0.keys().filter_map(|&space| machine.regions(space).ok());
        let shows_it = |it| matches!(it, Backing::Shared { object, .. } if object == wanted);
        spaces.flat_map(|regions| regions.iter()).filter(|it| shows_it(it.backing)).count() as u64
    }
}

/// Where a mapping goes when the guest leaves that to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zone {
    Code,
    Data,
    /// The same, with a free page on either side.
    Shared,
    /// The second gigabyte, for `MAP_32BIT`.
    Low,
}

pub fn page_floor(value: u64) -> u64 {
    value & !(PAGE_SIZE - 1)
}

pub fn page_ceil(value: u64) -> Option<u64> {
    value.checked_next_multiple_of(PAGE_SIZE)
}

pub fn is_mappable(range: AddrRange) -> bool {
    USER_RANGE.start <= range.start && range.end <= USER_RANGE.end && !range.overlaps(RESERVED)
}

/// Finds room for `len` bytes, at a multiple of `align`.
pub fn place(regions: &RegionMap, zone: Zone, len: u64, align: u64) -> Option<AddrRange> {
    const HIGH: AddrRange = AddrRange::new(NEAR_CODE.end.0, DATA_TOP);
    const REST: AddrRange = AddrRange::new(USER_RANGE.start.0, RESERVED.start.0);
    let choices: &[AddrRange] = match zone {
        Zone::Code => &[NEAR_CODE, HIGH, REST],
        Zone::Data | Zone::Shared => &[HIGH, REST],
        Zone::Low => &[const { AddrRange::new(1 << 30, 2 << 30) }],
    };
    // As on Linux, whole huge pages are aligned so that the host can back them as such.
    let align = if len.is_multiple_of(HUGE_PAGE_SIZE) { align.max(HUGE_PAGE_SIZE) } else { align };
    let start = choices.iter().find_map(|&choice| match zone {
        Zone::Shared => regions.highest_fenced(choice, len, align),
        _ => regions.highest_free(choice, len, align),
    })?;
    AddrRange::at(start, len)
}

/// The main stack under a soft `RLIMIT_STACK`.
pub fn stack_range(limit: u64) -> AddrRange {
    AddrRange::new(
        STACK_TOP.0 - page_floor(limit.clamp(SMALLEST_STACK, LARGEST_STACK)),
        STACK_TOP.0,
    )
}

pub fn protection(bits: i32) -> Protection {
    Protection {
        read: bits & libc::PROT_READ != 0,
        write: bits & libc::PROT_WRITE != 0,
        execute: bits & libc::PROT_EXEC != 0,
    }
}

/// What a mapping with this backing shows `bytes` further on.
pub fn advanced(backing: Backing, bytes: u64) -> Backing {
    match backing {
        Backing::Anonymous => backing,
        Backing::Private { object, offset } => Backing::Private { object, offset: offset + bytes },
        Backing::Shared { object, offset } => Backing::Shared { object, offset: offset + bytes },
    }
}
