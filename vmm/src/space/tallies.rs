//! How often each assertion has been evaluated, and at what cost.
//!
//! The runtime counts in a hash table of the space's own. A site that is not in it yet is rewound by
//! the VMM, which then adds it, and so knows what it is before its file is unmapped.

use std::collections::BTreeMap;

use hindsight_abi::layout::TALLIES;
use hindsight_abi::tally::{ENTRIES, TallyEntry, probes};
use hindsight_replay_log::{AddrRange, Backing, FileHash, PAGE_SIZE, UserAddr};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Memory;
use crate::objects::Objects;
use crate::{BOOT_NAME, PAGE};

/// Where an assertion is, in terms that hold in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Site {
    /// At this offset of a stored file.
    File(FileHash, u64),
    /// In code that is from no file.
    Address(UserAddr),
    /// The check of this number, at whichever entry.
    Check(u16),
    /// At this offset of a page with this XXH3-64, which a guest kernel has read from some file.
    Page(u64, u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub evaluated: u64,
    /// Evaluations of a `VASSERT_SOMETIMES` whose condition was true.
    pub happened: u64,
    /// The ticks that the body took, with a fixed number for each service of the sandbox.
    pub ticks: u64,
    pub failed: u64,
    pub skipped: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        let Self { evaluated, happened, ticks, failed, skipped } = self;
        let more = [other.evaluated, other.happened, other.ticks, other.failed, other.skipped];
        for (sum, more) in [evaluated, happened, ticks, failed, skipped].into_iter().zip(more) {
            *sum = sum.saturating_add(more);
        }
    }
}

pub type Tallies = BTreeMap<Site, Tally>;

/// The address of each site in a space's table, with the index of its entry.
pub type Entries = BTreeMap<u64, (usize, Site)>;

impl Memory {
    /// Whether the code there belongs to a program inside a guest kernel, which maps pages only as they are used.
    pub fn is_paged_by_guest(&self, objects: &Objects, address: UserAddr) -> bool {
        self.regions.find(address).is_some_and(|it| matches!(it.backing, Backing::Shared { .. }))
            && objects.iter().any(|(_, object, _)| object.name() == BOOT_NAME)
    }

    pub fn site(&self, objects: &Objects, address: UserAddr) -> Site {
        let (offset, mut page) = (address.0 % PAGE_SIZE, [0; PAGE]);
        if self.is_paged_by_guest(objects, address)
            && self.read_protected(address.0 - offset, &mut page).is_ok()
        {
            return Site::Page(xxh3_64(&page), offset);
        }
        let in_file = self.regions.find(address).and_then(|region| {
            let (object, offset) = region.object()?;
            let offset = offset + (address.0 - region.range.start.0);
            Some(Site::File(objects.get(object).ok()?.origin()?, offset))
        });
        in_file.unwrap_or(Site::Address(address))
    }

    /// Counts an evaluation that the VMM has seen through, and lets the runtime count the next.
    /// `address` is the site as the runtime names it.
    pub fn tally(&mut self, site: Site, address: UserAddr, tally: Tally) {
        *self.host.tallies.borrow_mut().entry(site).or_default() += tally;
        if self.tallied.contains_key(&address.0) {
            return;
        }
        if self.tallied.len() >= ENTRIES / 2 {
            self.collect_tallies();
        }
        let table = self.shared().view(TALLIES);
        if let Some(free) = probes(address.0).find(|&index| !table[index].site.is_set()) {
            table[free].site.set(address.0);
            self.tallied.insert(address.0, (free, site));
        }
    }

    /// Adds what the runtime has counted since the table was last emptied.
    pub fn add_tallies_to(&self, sums: &mut Tallies) {
        for &(index, site) in self.tallied.values() {
            let entry = &self.shared().view(TALLIES)[index];
            *sums.entry(site).or_default() += Tally {
                evaluated: entry.evaluated.get(),
                happened: entry.happened.get(),
                ticks: entry.ticks.get(),
                ..Tally::default()
            };
        }
    }

    /// Adds what the runtime has counted to the machine's sums, and empties the table.
    pub(super) fn collect_tallies(&mut self) {
        self.add_tallies_to(&mut self.host.tallies.borrow_mut());
        for (index, _) in std::mem::take(&mut self.tallied).into_values() {
            let TallyEntry { site, evaluated, happened, ticks } =
                &self.shared().view(TALLIES)[index];
            [site, evaluated, happened, ticks].into_iter().for_each(|word| word.set(0));
        }
    }

    /// Other code may come to lie in `range`.
    pub(super) fn forget_sites(&mut self, range: AddrRange) {
        if self.tallied.range(range.start.0..range.end.0).next().is_some() {
            self.collect_tallies();
        }
    }
}
