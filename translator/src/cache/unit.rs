//! A unit: blocks that are chained to each other, and to no others.
//!
//! The direct branches within a unit are remembered, so that all the branches to one guest address can
//! be aimed at a new block at once, or back at a stub when the block is dropped.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Probe;
use crate::assembler::Link;
use crate::exit::Mode;
use crate::layout::Spot;

const PAGE_BITS: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitId(pub u16);

impl UnitId {
    pub const COUNT: usize = 1 << 13;
}

pub type Key = (Mode, u64);

/// One more than an index of [`Unit::links`].
type LinkId = NonZero<u32>;

/// All that is known of one guest address in one mode. There are millions, so it is kept small.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Target {
    /// Where its code starts, and where it ends.
    pub block: Option<(Spot, Spot)>,
    /// Where branches to it go while there is no block.
    pub stub: Option<Spot>,
    last_link: Option<LinkId>,
    /// Indirect branches can find it.
    pub is_listed: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unit {
    /// The guest addresses of its image. `None` for the unit that is one space's own.
    pub image: Option<Range<u64>>,
    pub probe: Probe,
    pub targets: FxHashMap<Key, Target>,
    /// Each with the one before it that has the same target.
    links: Vec<(Link, Option<LinkId>)>,
    /// The code by which direct branches look up an address in another unit.
    pub relays: FxHashMap<Key, u64>,
    /// The ends of the blocks that were dropped, by their starts. Their branches need no aiming.
    pub dropped: BTreeMap<u64, u64>,
    /// The blocks made from each guest page.
    pages: BTreeMap<u64, Vec<Key>>,
    /// The length of its code, without the stubs.
    pub len: u64,
    /// Its code would be another if assertions were switched the other way.
    pub has_sites: bool,
    /// A space has run it since the cache was loaded.
    #[serde(skip)]
    pub is_used: bool,
}

impl Unit {
    pub fn new(image: Option<Range<u64>>, probe: Probe) -> Self {
        Self { image, probe, ..Self::default() }
    }

    /// Gives the target, whose branch is remembered if it may have to be aimed again.
    pub fn add_link(&mut self, key: Key, link: Link, blocks_last: bool) -> &mut Target {
        let target = self.targets.entry(key).or_default();
        if target.block.is_none() || !blocks_last {
            self.links.push((link, target.last_link));
            target.last_link = u32::try_from(self.links.len()).ok().and_then(NonZero::new);
        }
        target
    }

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

    /// The block at `key` was made from the bytes up to `end`.
    pub fn note_source(&mut self, key: Key, end: u64) {
        for page in key.1 >> PAGE_BITS..=end.wrapping_sub(1).max(key.1) >> PAGE_BITS {
            self.pages.entry(page).or_default().push(key);
        }
    }

    /// Forgets and gives the blocks that were made from a page that `range` touches.
    pub fn take_made_from(&mut self, range: &Range<u64>) -> Vec<Key> {
        let pages = range.start >> PAGE_BITS..=(range.end - 1) >> PAGE_BITS;
        self.pages.extract_if(pages, |_, _| true).flat_map(|(_, keys)| keys).collect()
    }
}

fn index(id: LinkId) -> usize {
    id.get() as usize - 1
}
