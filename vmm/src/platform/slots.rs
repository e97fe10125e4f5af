//! Which of the guest's addresses a VM has memory slots for.
//!
//! A slot is one run of the helper's addresses. KVM may have only 509, a CPU may give them only 512 GiB
//! of guest-physical addresses or less, and shadow paging pays 2 MiB of kernel memory for each GiB.
//! Most programs use a few windows of a GiB, so the first get a slot each for good. V8 puts every 256 KiB
//! in another GiB, so later slots are no larger than their mapping, and are deleted when no more fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hindsight_replay_log::AddrRange;

use super::tables::{FIRST_PHYSICAL, LARGE_PAGE, MOST_WINDOWS, OWN_WINDOW, WINDOW};
use crate::regions::{RESERVED, RegionMap, USER_RANGE};

const WHOLE_WINDOWS: usize = 16;
/// A helper that has more is not used again.
const FEW_WINDOWS: usize = 11;
/// A later slot lies within one aligned block of this size.
const BLOCK: u64 = 128 << 20;
const MOST_PHYSICAL_BITS: u32 = 39;

/// Addresses that lie together in guest-physical memory too.
#[derive(Clone, Debug)]
pub struct Extent {
    pub range: Range<u64>,
    pub physical: u64,
    first_slot: u64,
}

impl Extent {
    /// Each as a `struct kvm_userspace_memory_region`.
    pub fn slots(&self) -> impl Iterator<Item = [u64; 4]> + use<> {
        let Self { range: Range { start, end }, physical, first_slot } = *self;
        let len = end.min(USER_RANGE.end.0) - start;
        // No process has the last page of the lower half. With no slot it would be a device to KVM,
        // so it stands for another page that is never mapped.
        let last_page = [first_slot + 1, physical + len, end - start - len, RESERVED.start.0];
        [[first_slot, physical, len, start], last_page].into_iter().filter(|slot| slot[2] != 0)
    }
}

/// Where the next extent goes.
#[derive(Clone, Copy)]
struct Next {
    slot: u64,
    physical: u64,
}

pub struct Slots {
    most_slots: u64,
    physical_end: u64,
    /// The guest's, by their start.
    extents: BTreeMap<u64, Extent>,
    next: Next,
    after_windows: Next,
    /// The starts of deleted extents that still held a mapping.
    deleted: BTreeSet<u64>,
    /// How many of those have come back since the last deletion.
    returned: usize,
}

impl Slots {
    /// Also gives the extent of our own window.
    pub fn new(most_slots: u64, physical_bits: u32) -> (Self, Extent) {
        let range = OWN_WINDOW..OWN_WINDOW + WINDOW;
        let next = Next { slot: 1, physical: FIRST_PHYSICAL + WINDOW };
        let slots = Self {
            most_slots: most_slots.min(MOST_WINDOWS),
            physical_end: 1 << physical_bits.min(MOST_PHYSICAL_BITS),
            extents: BTreeMap::new(),
            next,
            after_windows: next,
            deleted: BTreeSet::new(),
            returned: 0,
        };
        (slots, Extent { range, physical: FIRST_PHYSICAL, first_slot: 0 })
    }

    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.extents.values()
    }

    /// The addresses of the extent that holds this one.
    pub fn around(&self, address: u64) -> Option<Range<u64>> {
        let (_, extent) = self.extents.range(..=address).next_back()?;
        extent.range.contains(&address).then(|| extent.range.clone())
    }

    pub fn has_windows_left(&self) -> bool {
        self.extents.len() <= FEW_WINDOWS
    }

    pub fn is_full(&self) -> bool {
        self.next.slot + 2 > self.most_slots || self.next.physical + BLOCK > self.physical_end
    }

    /// Whether the guest keeps using more than fits: much of what it has now was deleted before.
    pub fn is_thrashing(&self) -> bool {
        self.returned > self.extents.len() / 4
    }

    /// Adds an extent for `address`, which has none and lies in `mapping`.
    pub fn add(&mut self, address: u64, mapping: AddrRange) -> Extent {
        let around = |size: u64| address - address % size..address - address % size + size;
        let is_window = self.extents.len() < WHOLE_WINDOWS;
        let range = if is_window {
            around(WINDOW)
        } else {
            let below = self.extents.range(..address).next_back().map_or(0, |(_, it)| it.range.end);
            let above = self.extents.range(address..).next().map_or(u64::MAX, |(&start, _)| start);
            let start = mapping.start.0 - mapping.start.0 % LARGE_PAGE;
            let end = mapping.end.0.next_multiple_of(LARGE_PAGE);
            start.max(below).max(around(BLOCK).start)..end.min(above).min(around(BLOCK).end)
        };
        self.returned += usize::from(self.deleted.extract_if(range.clone(), |_| true).count() > 0);
        let extent = Extent { range, physical: self.next.physical, first_slot: self.next.slot };
        self.next.slot += extent.slots().count() as u64;
        self.next.physical += extent.range.end - extent.range.start;
        if is_window {
            self.after_windows = self.next;
        }
        self.extents.insert(extent.range.start, extent.clone());
        extent
    }

    /// Forgets all but the whole windows, and gives the numbers of the slots to delete.
    pub fn clear(&mut self, regions: &RegionMap) -> Range<u64> {
        let numbers = self.after_windows.slot..self.next.slot;
        let later = self.extents.extract_if(.., |_, it| numbers.contains(&it.first_slot));
        self.deleted.extend(later.map(|(start, _)| start));
        let first_page = |start: u64| AddrRange::new(start, start + LARGE_PAGE);
        self.deleted.retain(|&start| regions.within(first_page(start)).next().is_some());
        (self.next, self.returned) = (self.after_windows, 0);
        numbers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Touches small mappings, each in a GiB of its own, and gives how many got a slot.
    fn fill(slots: &mut Slots, most_slots: u64, physical_bits: u32) -> u64 {
        let mut count = 0;
        while !slots.is_full() {
            let start = (count + 1) * WINDOW + LARGE_PAGE;
            let extent = slots.add(start, AddrRange::new(start, start + (256 << 10)));
            for [number, physical, len, _] in extent.slots() {
                assert!(number < most_slots && physical + len <= 1 << physical_bits);
            }
            assert!(slots.around(start).is_some());
            count += 1;
        }
        count
    }

    #[test]
    fn small_mappings_fit_narrow_physical_addresses() {
        assert_eq!(fill(&mut Slots::new(32764, 36).0, 32764, 36), MOST_WINDOWS - 2);
    }

    #[test]
    fn deleting_slots_keeps_the_whole_windows() {
        let (mut slots, _) = Slots::new(509, 39);
        assert_eq!(fill(&mut slots, 509, 39), 507);
        assert_eq!(slots.clear(&RegionMap::default()), 17..508);
        assert!(
            slots.around(16 * WINDOW).is_some() && slots.around(17 * WINDOW + LARGE_PAGE).is_none()
        );
        assert!(!slots.is_full());
    }
}
