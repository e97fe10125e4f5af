//! The table of one address space's mappings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hindsight_abi::layout;
use hindsight_replay_log::{AddrRange, Backing, ObjectId, PAGE_SIZE, Protection, UserAddr};
use hindsight_translator::Access;

/// The translator's addresses. Mapping over them is an error.
pub const RESERVED: AddrRange = AddrRange::new(layout::RESERVED.start, layout::RESERVED.end);
/// Code loaded here runs fastest: it reaches its data from the code cache with 32-bit offsets.
pub const NEAR_CODE: AddrRange = AddrRange::new(layout::NEAR.start, layout::NEAR.end);
/// The addresses that a guest can map, apart from [`RESERVED`].
pub const USER_RANGE: AddrRange = AddrRange::new(0x1_0000, layout::USER_END);

/// The two parts of `range` that a guest can map. Either may be empty.
pub(crate) fn usable_parts(range: AddrRange) -> [AddrRange; 2] {
    let below = AddrRange { start: USER_RANGE.start, end: RESERVED.start };
    let above = AddrRange { start: RESERVED.end, end: USER_RANGE.end };
    [range.intersection(below), range.intersection(above)]
}

pub(crate) fn is_page_aligned(range: AddrRange) -> bool {
    (range.start.0 | range.end.0).is_multiple_of(PAGE_SIZE)
}

pub(crate) fn is_mappable(range: AddrRange) -> bool {
    !range.is_empty() && is_page_aligned(range) && usable_parts(range).contains(&range)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub range: AddrRange,
    pub protection: Protection,
    /// Its offset is that of `range.start`.
    pub backing: Backing,
}

impl Region {
    /// The object that it shows, and the offset of its first byte.
    pub fn object(&self) -> Option<(ObjectId, u64)> {
        match self.backing {
            Backing::Anonymous => None,
            Backing::Private { object, offset } | Backing::Shared { object, offset } => {
                Some((object, offset))
            }
        }
    }

    /// The object that it shows, and which bytes of it.
    pub fn offsets(&self) -> Option<(ObjectId, Range<u64>)> {
        self.object().map(|(object, offset)| (object, offset..offset + self.range.len()))
    }

    pub fn allows(&self, access: Access) -> bool {
        match access {
            Access::Read => self.protection.allows_loads(),
            Access::Write => self.protection.write,
            Access::Execute => self.protection.execute,
        }
    }

    fn shares_stores(&self) -> bool {
        self.protection.write && matches!(self.backing, Backing::Shared { .. })
    }

    fn backing_at(&self, addr: UserAddr) -> Backing {
        let skipped = addr.0 - self.range.start.0;
        match self.backing {
            Backing::Anonymous => Backing::Anonymous,
            Backing::Private { object, offset } => {
                Backing::Private { object, offset: offset + skipped }
            }
            Backing::Shared { object, offset } => {
                Backing::Shared { object, offset: offset + skipped }
            }
        }
    }

    /// The part that lies in `range`, if there is one.
    fn clipped(&self, range: AddrRange) -> Option<Self> {
        let range = self.range.intersection(range);
        (!range.is_empty()).then(|| Self { range, backing: self.backing_at(range.start), ..*self })
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        (self.range.end, self.protection) == (next.range.start, next.protection)
            && self.backing_at(self.range.end) == next.backing
    }
}

/// The mappings of one space. Neighbours that continue each other are merged.
#[derive(Clone, Debug, Default)]
pub struct RegionMap {
    by_start: BTreeMap<UserAddr, Region>,
    /// The starts of the regions that show an object.
    by_object: BTreeSet<(ObjectId, UserAddr)>,
    /// For each object, how many of those are shared and writable, unless none is.
    stored_to: BTreeMap<ObjectId, usize>,
    /// Addresses that the host will not give up, and that are therefore never free.
    pub(crate) obstacle: Option<AddrRange>,
}

impl RegionMap {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Region> + '_ {
        self.by_start.values().copied()
    }

    /// The regions that show the object.
    pub fn of(&self, object: ObjectId) -> impl Iterator<Item = Region> + '_ {
        let starts = self.by_object.range((object, UserAddr(0))..=(object, UserAddr(u64::MAX)));
        starts.map(|(_, start)| self.by_start[start])
    }

    /// Whether any is shared and writable.
    pub fn shares_stores(&self) -> bool {
        !self.stored_to.is_empty()
    }

    /// The objects that those show.
    pub fn stored_to(&self) -> impl Iterator<Item = ObjectId> + '_ {
        self.stored_to.keys().copied()
    }

    pub fn stores_to(&self, object: ObjectId) -> bool {
        self.stored_to.contains_key(&object)
    }

    pub fn shows(&self, object: ObjectId) -> bool {
        self.of(object).next().is_some()
    }

    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    pub fn find(&self, addr: UserAddr) -> Option<Region> {
        let (_, region) = self.by_start.range(..=addr).next_back()?;
        region.range.contains(addr).then_some(*region)
    }

    /// The parts of regions that lie in `range`, clipped to it.
    pub fn within(&self, range: AddrRange) -> impl Iterator<Item = Region> + '_ {
        let first = self.find(range.start).map_or(range.start, |region| region.range.start);
        self.by_start
            .range(first..range.end.max(first))
            .filter_map(move |(_, region)| region.clipped(range))
    }

    pub fn covers(&self, range: AddrRange) -> bool {
        self.run(range, |_| true) == range.len()
    }

    /// Nothing is mapped there, and it lies in [`USER_RANGE`] and outside [`RESERVED`].
    pub fn is_free(&self, range: AddrRange) -> bool {
        usable_parts(range).contains(&range)
            && self.within(range).next().is_none()
            && self.obstacle.is_none_or(|it| !it.overlaps(range))
    }

    /// The highest free run of `len` bytes in `zone` that starts at a multiple of `align`. It leaves a page free on either
    /// side of each shared region, since a thread runs directly beside a shadow only if that has such a **fence**.
    pub fn highest_free(&self, zone: AddrRange, len: u64, align: u64) -> Option<UserAddr> {
        self.highest_with_margin(zone, (len, align), 0)
    }

    /// The same for a region that is going to be shared.
    pub fn highest_fenced(&self, zone: AddrRange, len: u64, align: u64) -> Option<UserAddr> {
        self.highest_with_margin(zone, (len, align), PAGE_SIZE)
    }

    fn highest_with_margin(
        &self,
        zone: AddrRange,
        size @ (len, _): (u64, u64),
        margin: u64,
    ) -> Option<UserAddr> {
        let start = self.highest_unmapped(zone, size, margin)?;
        match self.obstacle.filter(|it| it.overlaps(AddrRange::new(start.0, start.0 + len))) {
            Some(obstacle) => {
                self.highest_unmapped(AddrRange { end: obstacle.start, ..zone }, size, margin)
            }
            None => Some(start),
        }
    }

    fn highest_unmapped(
        &self,
        zone: AddrRange,
        (len, align): (u64, u64),
        margin: u64,
    ) -> Option<UserAddr> {
        usable_parts(zone).into_iter().rev().filter(|part| !part.is_empty()).find_map(|part| {
            let fit = |floor: UserAddr, ceiling: UserAddr| {
                let start = ceiling.0.checked_sub(len)?;
                Some(UserAddr(start - start.checked_rem(align)?))
                    .filter(|&start| start >= floor.max(part.start))
            };
            let mut ceiling = part.end;
            for (_, region) in self.by_start.range(..part.end).rev() {
                let is_shared = matches!(region.backing, Backing::Shared { .. });
                let margin = if is_shared { PAGE_SIZE } else { margin };
                let found = fit(UserAddr(region.range.end.0 + margin), ceiling);
                if found.is_some() || region.range.start <= part.start {
                    return found;
                }
                ceiling = UserAddr(region.range.start.0.saturating_sub(margin));
            }
            fit(part.start, ceiling)
        })
    }

    /// How many of the `len` bytes from `addr` the protections let the guest access.
    pub fn accessible(&self, addr: UserAddr, len: u64, access: Access) -> u64 {
        self.run(AddrRange::new(addr.0, addr.0.saturating_add(len)), |region| region.allows(access))
    }

    /// The bytes from the start of `range` up to the first hole or unwanted region.
    fn run(&self, range: AddrRange, wanted: impl Fn(&Region) -> bool) -> u64 {
        let mut end = range.start;
        for region in self.within(range) {
            if region.range.start != end || !wanted(&region) {
                break;
            }
            end = region.range.end;
        }
        end.0 - range.start.0
    }

    /// Replaces whatever is in its range.
    pub(crate) fn insert(&mut self, mut region: Region) {
        self.remove(region.range);
        if let Some(next) = self.find(region.range.end).filter(|next| region.is_continued_by(next))
        {
            self.take(next);
            region.range.end = next.range.end;
        }
        match self.by_start.range_mut(..region.range.start).next_back() {
            Some((_, previous)) if previous.is_continued_by(&region) => {
                previous.range.end = region.range.end
            }
            _ => self.put(region),
        }
    }

    /// Takes out and gives back what is in `range`.
    pub(crate) fn remove(&mut self, range: AddrRange) -> Vec<Region> {
        let removed: Vec<Region> = self.within(range).collect();
        for part in &removed {
            let whole = self.find(part.range.start).expect("the part came from a region");
            self.take(whole);
            let sides =
                [AddrRange::new(0, part.range.start.0), AddrRange::new(part.range.end.0, u64::MAX)];
            sides.into_iter().filter_map(|side| whole.clipped(side)).for_each(|it| self.put(it));
        }
        removed
    }

    fn put(&mut self, region: Region) {
        if let Some((object, _)) = region.object().filter(|_| region.shares_stores()) {
            *self.stored_to.entry(object).or_default() += 1;
        }
        self.by_start.insert(region.range.start, region);
        self.by_object.extend(region.object().map(|(object, _)| (object, region.range.start)));
    }

    fn take(&mut self, region: Region) {
        self.by_start.remove(&region.range.start);
        if let Some((object, _)) = region.object() {
            self.by_object.remove(&(object, region.range.start));
            if let Some(count) = self.stored_to.get_mut(&object).filter(|_| region.shares_stores())
            {
                *count -= 1;
                if *count == 0 {
                    self.stored_to.remove(&object);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(first: u64, end: u64) -> AddrRange {
        AddrRange::new(first * PAGE_SIZE, end * PAGE_SIZE)
    }

    fn file(range: AddrRange, offset: u64) -> Region {
        Region {
            range,
            protection: Protection::READ,
            backing: Backing::Private { object: ObjectId(1), offset },
        }
    }

    #[test]
    fn a_hole_splits_a_region_and_filling_it_joins_it_again() {
        let mut map = RegionMap::default();
        map.insert(file(pages(100, 110), 0));
        let hole = map.remove(pages(102, 104));
        assert_eq!(hole, [file(pages(102, 104), 2 * PAGE_SIZE)]);
        assert_eq!(
            map.iter().collect::<Vec<_>>(),
            [file(pages(100, 102), 0), file(pages(104, 110), 4 * PAGE_SIZE)]
        );
        assert_eq!(map.accessible(pages(100, 101).start, 1 << 20, Access::Read), 2 * PAGE_SIZE);
        assert_eq!((map.of(ObjectId(1)).count(), map.of(ObjectId(2)).count()), (2, 0));
        map.insert(hole[0]);
        assert!(map.of(ObjectId(1)).eq(map.iter()));
        assert_eq!(map.iter().collect::<Vec<_>>(), [file(pages(100, 110), 0)]);
    }

    #[test]
    fn free_runs_are_found_from_the_top_and_avoid_the_reserved_range() {
        let mut map = RegionMap::default();
        map.insert(file(pages(198, 300), 0));
        map.insert(file(pages(190, 197), 0));
        assert_eq!(
            map.highest_free(pages(100, 200), PAGE_SIZE, PAGE_SIZE),
            Some(pages(197, 198).start)
        );
        assert_eq!(
            map.highest_free(pages(100, 200), 2 * PAGE_SIZE, 8 * PAGE_SIZE),
            Some(pages(184, 186).start)
        );
        assert_eq!(map.highest_free(pages(191, 200), 2 * PAGE_SIZE, PAGE_SIZE), None);
        let zone = AddrRange::new(0, RESERVED.end.0);
        assert_eq!(
            map.highest_free(zone, PAGE_SIZE, PAGE_SIZE),
            Some(UserAddr(RESERVED.start.0 - PAGE_SIZE))
        );
    }
}
