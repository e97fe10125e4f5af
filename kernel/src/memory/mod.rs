//! The layout of an address space, and what the kernel knows about it beyond its regions.
//!
//! The layout is the same in every run. From the top: the stack, room for it to grow, mappings of
//! data, code near the translator's cache, and far below them the heap.

mod fork;
mod marks;
mod objects;
mod private;
mod remembered;
mod settled;
mod shared;

use hindsight_vmm::{
    AddrRange, Backing, NEAR_CODE, PAGE_SIZE, Protection, RESERVED, RegionMap, SpaceId, USER_RANGE,
    UserAddr,
};
use rangemap::RangeMap;

pub use self::marks::Marks;
pub use self::objects::Objects;
use crate::error::SysResult;
use crate::kernel::Kernel;
use crate::task::Task;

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
    /// Only of the pages that have any.
    pub marks: RangeMap<u64, Marks>,
    /// `MCL_FUTURE`.
    pub locks_new_mappings: bool,
}

/// Where a mapping goes when the guest leaves that to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zone {
    Code,
    Data,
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
        Zone::Data => &[HIGH, REST],
        Zone::Low => &[const { AddrRange::new(1 << 30, 2 << 30) }],
    };
    // As on Linux, whole huge pages are aligned so that the host can back them as such.
    let align = if len.is_multiple_of(HUGE_PAGE_SIZE) { align.max(HUGE_PAGE_SIZE) } else { align };
    let start = choices.iter().find_map(|&choice| regions.highest_free(choice, len, align))?;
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

impl Task<'_> {
    /// Extends the main stack, which is mapped whole, to a raised `RLIMIT_STACK`.
    pub fn grow_stack(&mut self) -> SysResult<()> {
        let wanted = stack_range(self.process().limit(libc::RLIMIT_STACK));
        let added = AddrRange { start: wanted.start, end: self.address_space().stack.start };
        let regions = self.regions()?;
        if !added.is_empty()
            && regions.is_free(added)
            && let Some(stack) = regions.find(added.end)
        {
            self.kernel.machine.map(self.space, added, stack.protection, Backing::Anonymous)?;
            self.address_space().stack = wanted;
        }
        Ok(())
    }

    /// Whether `RLIMIT_AS` leaves room for `bytes` more. The main stack is mapped whole, where Linux
    /// counts only what it has grown to, so it is left out.
    pub fn may_map(&self, bytes: u64) -> SysResult<bool> {
        let limit = self.process().limit(libc::RLIMIT_AS);
        Ok(limit == u64::MAX || mapped_bytes(self.regions()?).saturating_add(bytes) <= limit)
    }
}

fn mapped_bytes(regions: &RegionMap) -> u64 {
    let counted = regions.iter().filter(|region| region.range.end != STACK_TOP);
    counted.map(|region| region.range.len()).sum()
}

impl Kernel {
    /// An estimate from above: all that the space can access, apart from its main stack.
    pub fn resident_bytes(&self, space: SpaceId) -> u64 {
        let regions = self.machine.regions(space).into_iter().flat_map(|regions| regions.iter());
        let counted = regions
            .filter(|region| region.protection.allows_loads() && region.range.end != STACK_TOP);
        counted.map(|region| region.range.len()).sum()
    }
}
