//! A unit: blocks that are linked to each other, and to no others.
//!
//! The direct branches within a unit are remembered, so that all the branches to one guest address can
//! be retargeted at once: to a new block, or back to a stub when the block is dropped.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::block::Probe;
use crate::exit::Mode;
use crate::guest::GuestCode;
use crate::link::Link;
use crate::spot::Spot;

pub const PAGE_BITS: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitId(pub u16);

impl UnitId {
    pub const COUNT: usize = 1 << 13;
}

/// What a block is the translation of: a guest address, in one mode.
pub type Key = (Mode, u64);

/// One more than an index of [`Unit::links`].
type LinkId = NonZero<u32>;

/// All that a unit knows of one [`Key`]. There are millions, so it is kept small.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Target {
    /// Where its block starts, and where it ends.
    block: Option<(Spot, Spot)>,
    /// Where branches to it go while there is no block.
    stub: Option<Spot>,
    last_link: Option<LinkId>,
    is_in_directory: bool,
}

impl Target {
    /// The address of its block, if it has one.
    pub fn block(&self) -> Option<u64> {
        self.block.map(|(start, _)| start.address())
    }

    /// Whether indirect branches can find it.
    pub fn is_in_directory(&self) -> bool {
        self.is_in_directory
    }

    /// Where a branch to it goes now: its block, or else its stub, which is written when first needed.
    pub fn destination(&mut self, write_stub: impl FnOnce() -> u64) -> u64 {
        self.block()
            .unwrap_or_else(|| self.stub.get_or_insert_with(|| Spot::at(write_stub())).address())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unit {
    /// The guest addresses of its image. `None` for the unit that is private to one space.
    image: Option<Range<u64>>,
    probe: Probe,
    targets: FxHashMap<Key, Target>,
    /// Its direct branches, each with the previous one that has the same target.
    links: Vec<(Link, Option<LinkId>)>,
    /// The code through which its direct branches reach an address in another unit.
    trampolines: FxHashMap<Key, u64>,
    /// The ends of the blocks that were dropped, by their starts. Their branches can never run again.
    dropped: BTreeMap<u64, u64>,
    /// The blocks made from each guest page, each with the end of its source.
    pages: BTreeMap<u64, Vec<(Key, u64)>>,
    /// The length of its hot code.
    pub len: u64,
    /// It has made an assertion's site a NOP, so it is of no use where assertions are on.
    pub skips_sites: bool,
    /// A space has run it since the cache was loaded.
    #[serde(skip)]
    pub is_used: bool,
}

impl Unit {
    pub fn new(image: Option<Range<u64>>, probe: Probe) -> Self {
        Self { image, probe, ..Self::default() }
    }

    pub fn image(&self) -> Option<&Range<u64>> {
        self.image.as_ref()
    }

    pub fn probe(&self) -> Probe {
        self.probe
    }

    /// Whether the code at `rip` belongs in this unit.
    pub fn covers(&self, code: &impl GuestCode, rip: u64) -> bool {
        match &self.image {
            Some(range) => range.contains(&rip),
            None => !code.has_image(rip),
        }
    }

    /// Whether it has a block in `range`, or a branch to one.
    pub fn has_target_in(&self, range: &Range<u64>) -> bool {
        self.targets.keys().any(|(_, rip)| range.contains(rip))
    }

    pub fn target(&self, key: Key) -> Target {
        self.targets.get(&key).copied().unwrap_or_default()
    }

    pub fn target_mut(&mut self, key: Key) -> &mut Target {
        self.targets.entry(key).or_default()
    }

    /// Notes that the directory has a record for `key`.
    pub fn set_in_directory(&mut self, key: Key) -> Target {
        let target = self.target_mut(key);
        target.is_in_directory = true;
        *target
    }

    /// The address of the trampoline to `key`, which is written when first needed.
    pub fn trampoline(&mut self, key: Key, write: impl FnOnce() -> u64) -> u64 {
        *self.trampolines.entry(key).or_insert_with(write)
    }

    /// Notes that the block for `key` lies at `code` in the cache.
    pub fn add_block(&mut self, key: Key, code: Range<u64>) {
        self.target_mut(key).block = Some((Spot::at(code.start), Spot::at(code.end)));
    }

    /// Drops the block for `key`, and says whether there was one that a branch may lead to.
    pub fn drop_block(&mut self, key: Key) -> bool {
        let Some(target) = self.targets.get_mut(&key) else { return false };
        let Some((start, end)) = target.block.take() else { return false };
        self.dropped.insert(start.address(), end.address());
        target.last_link.is_some()
    }

    /// Gives the target of a new branch. The branch is remembered, unless it leads to a block and
    /// blocks are permanent.
    pub fn add_link(&mut self, key: Key, link: Link, blocks_are_permanent: bool) -> &mut Target {
        let target = self.targets.entry(key).or_default();
        if target.block.is_none() || !blocks_are_permanent {
            self.links.push((link, target.last_link));
            target.last_link = u32::try_from(self.links.len()).ok().and_then(NonZero::new);
        }
        target
    }

    /// The branch to `target` that was last added or visited.
    pub fn last_link(&self, target: &Target) -> Option<Link> {
        Some(self.links[index(target.last_link?)].0)
    }

    /// Shows `visit` the branches to `key` that can still run, and forgets the others.
    pub fn visit_links(&mut self, key: Key, mut visit: impl FnMut(Link)) {
        let Some(target) = self.targets.get_mut(&key) else { return };
        let mut next = target.last_link.take();
        while let Some(id) = next {
            let (link, earlier) = &mut self.links[index(id)];
            next = *earlier;
            let end = link.end();
            if self.dropped.range(..end).next_back().is_none_or(|(_, &last)| last < end) {
                *earlier = target.last_link.replace(id);
                visit(*link);
            }
        }
    }

    /// Notes that the block for `key` was made from the guest's bytes up to `end`.
    pub fn note_source(&mut self, key: Key, end: u64) {
        for page in key.1 >> PAGE_BITS..=end.wrapping_sub(1).max(key.1) >> PAGE_BITS {
            self.pages.entry(page).or_default().push((key, end));
        }
    }

    /// Forgets and gives the blocks that were made from some of `range`.
    pub fn take_made_from(&mut self, range: &Range<u64>) -> Vec<Key> {
        let pages = range.start >> PAGE_BITS..=(range.end - 1) >> PAGE_BITS;
        let overlaps =
            |&mut ((_, start), end): &mut (Key, u64)| start < range.end && range.start < end;
        let mut taken = Vec::new();
        let emptied = self.pages.extract_if(pages, |_, blocks| {
            taken.extend(blocks.extract_if(.., overlaps).map(|(key, _)| key));
            blocks.is_empty()
        });
        emptied.for_each(drop);
        taken
    }
}

fn index(id: LinkId) -> usize {
    id.get() as usize - 1
}
