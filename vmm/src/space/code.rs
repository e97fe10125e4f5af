//! Guest code as the translator fetches it, and which of it can change behind our back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hindsight_replay_log::{AddrRange, Backing, FileHash, PAGE_SIZE, UserAddr};
use hindsight_translator::{Access, Fetched, GuestCode, Image, LONGEST_INSTRUCTION, Tracing};

use super::guards::Guards;
use super::trace::TracePlan;
use crate::checks::Checks;
use crate::error::VmmError;
use crate::helper::Helper;
use crate::index;
use crate::objects::Objects;
use crate::regions::{Region, RegionMap};

/// The most pages of code that are kept in the VMM for the translator.
const MOST_CODE_PAGES: usize = 1024;

const LIBRARIES: [&[u8]; 4] = [b"libc.so", b"libstdc++", b"ld-linux", b"ld-musl"];

pub struct Code<'a> {
    pub helper: &'a Helper,
    pub regions: &'a RegionMap,
    pub writable_once: &'a RegionMap,
    pub objects: &'a Objects,
    pub checks: Option<&'static Checks>,
    pub plan: Option<&'a dyn TracePlan>,
    pub guards: &'a Guards,
    /// If not, guarded code checks its source like any other.
    pub trusts_guards: bool,
    pub pages: &'a mut BTreeMap<u64, Vec<u8>>,
    /// The pages in which a translation has been found stale since they were mapped.
    pub changed_pages: &'a mut BTreeSet<u64>,
    /// The address and the bytes of what was last read of code that can change. None runs while this exists.
    pub last_read: (u64, Vec<u8>),
    /// Why a fetch came up short, if it was not the guest's doing.
    pub error: Option<VmmError>,
}

impl Code<'_> {
    /// The page's code is the space's own from now on. Gives the addresses whose translations must go.
    pub fn note_stale(&mut self, address: u64) -> Range<u64> {
        let page = address - address % PAGE_SIZE;
        let start = self.shared_page(page).map_or(address, |image| image.start);
        self.changed_pages.insert(page);
        start..address.saturating_add(1)
    }

    fn file_image(&self, address: u64) -> Option<Image> {
        let Region { range, protection, backing } = self.regions.find(UserAddr(address))?;
        let Backing::Private { object, offset } = backing else { return None };
        let content = self.objects.get(object).ok()?.hash()?.0;
        (protection.execute && self.writable_once.within(range).next().is_none()).then_some(Image {
            range: range.start.0..range.end.0,
            content,
            offset,
        })
    }

    /// The range of the image that a page of shared memory is, unless the space can write it. A guest kernel's programs lie
    /// in such pages. It leaves out the addresses from which an instruction could reach the next page.
    fn shared_page(&self, address: u64) -> Option<Range<u64>> {
        let page = address - address % PAGE_SIZE;
        let Region { protection, backing, .. } = self.regions.find(UserAddr(address))?;
        let Backing::Shared { object, .. } = backing else { return None };
        let object = self.objects.get(object).ok()?;
        // Checks and tools go by a place in a stored file, which the page's hash does not tell.
        let is_nameless = object.origin().is_none() && !object.is_shadow();
        let is_steady =
            protection.execute && !protection.write && !self.changed_pages.contains(&page);
        let range = page..page + PAGE_SIZE - (LONGEST_INSTRUCTION as u64 - 1);
        (is_nameless && is_steady && range.contains(&address)).then_some(range)
    }

    /// Whether a change can come by another way than a write to these addresses.
    fn is_exposed(&self, region: &Region) -> bool {
        region.object().is_some_and(|(object, _)| {
            !self.objects.get(object).is_ok_and(|object| object.is_fixed())
        })
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        if self.objects.read_shared(self.regions, UserAddr(address), bytes, Access::Execute) {
            return bytes.len();
        }
        self.helper.read(address, bytes).unwrap_or_else(|error| {
            self.error = Some(error);
            0
        })
    }

    /// Reads on to the end of the page, for the blocks that are translated ahead.
    fn read_volatile(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        let (start, known) = &self.last_read;
        let rest = address.checked_sub(*start).and_then(|offset| known.get(index(offset)..));
        if let Some(known) = rest.and_then(|rest| rest.get(..bytes.len())) {
            bytes.copy_from_slice(known);
            return bytes.len();
        }
        let end = (address + bytes.len() as u64).next_multiple_of(PAGE_SIZE);
        let mut known = vec![0; index(end - address)];
        let len = self.read(address, &mut known);
        known.truncate(len);
        let len = len.min(bytes.len());
        bytes[..len].copy_from_slice(&known[..len]);
        self.last_read = (address, known);
        len
    }

    /// Reads through the copies, as one page serves many blocks.
    fn read_stable(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let at = address + done as u64;
            let (start, offset) = (at - at % PAGE_SIZE, index(at % PAGE_SIZE));
            if !self.pages.contains_key(&start) {
                let mut page = vec![0; index(PAGE_SIZE)];
                if self.read(start, &mut page) < page.len() {
                    break;
                }
                if self.pages.len() >= MOST_CODE_PAGES {
                    self.pages.clear();
                }
                self.pages.insert(start, page);
            }
            let len = (bytes.len() - done).min(index(PAGE_SIZE) - offset);
            bytes[done..done + len].copy_from_slice(&self.pages[&start][offset..offset + len]);
            done += len;
        }
        done
    }
}

impl GuestCode for Code<'_> {
    fn image(&self, address: u64) -> Option<Image> {
        let Some(range) = self.shared_page(address) else { return self.file_image(address) };
        // Its blocks compare their source as they run, so this only chooses those that are likely to fit.
        let mut page = [0; crate::PAGE];
        self.objects.read_shared(self.regions, UserAddr(range.start), &mut page, Access::Execute);
        Some(Image { range, content: FileHash::of(&page).0, offset: 0 })
    }

    fn has_image(&self, address: u64) -> bool {
        self.shared_page(address).is_some() || self.file_image(address).is_some()
    }

    fn is_executable(&self, address: u64) -> bool {
        self.regions.accessible(UserAddr(address), 1, Access::Execute) != 0
    }

    fn checks(&self, range: Range<u64>) -> Vec<(u64, u16)> {
        let (mut found, Some(checks)) = (Vec::new(), self.checks) else { return Vec::new() };
        for region in self.regions.within(AddrRange::new(range.start, range.end)) {
            let Some((object, start)) = region.object() else { continue };
            let Some(file) = self.objects.get(object).ok().and_then(|object| object.origin())
            else {
                continue;
            };
            let entries = checks
                .entries_in(file)
                .map(|(offset, number)| (offset.wrapping_sub(start), number));
            let within = entries.filter(|&(distance, _)| distance < region.range.len());
            found
                .extend(within.map(|(distance, number)| (region.range.start.0 + distance, number)));
        }
        found
    }

    fn tracing(&self, address: u64) -> Tracing {
        let place = self.regions.find(UserAddr(address)).and_then(|region| {
            let (object, offset) = region.object()?;
            Some((self.objects.get(object).ok()?.info(), offset + (address - region.range.start.0)))
        });
        self.plan.map(|plan| plan.at(place)).unwrap_or_default()
    }

    fn is_library(&self, address: u64) -> bool {
        let name = self.objects.file_name(self.regions, UserAddr(address));
        LIBRARIES.iter().any(|library| name.starts_with(library))
    }

    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> Fetched {
        let mut len =
            self.regions.accessible(UserAddr(address), bytes.len() as u64, Access::Execute);
        let guarded = if self.trusts_guards { self.guards.reach(address, len) } else { 0 };
        if guarded >= LONGEST_INSTRUCTION as u64 {
            len = guarded;
        }
        let mut regions = self.regions.within(AddrRange::new(address, address + len));
        let volatile = len > guarded
            && regions.any(|region| region.protection.write || self.is_exposed(&region));
        let is_guardable = |region: Region| region.protection.write && !self.is_exposed(&region);
        let counts_runs = volatile
            && guarded == 0
            && self.regions.find(UserAddr(address)).is_some_and(is_guardable);
        drop(regions);
        let bytes = &mut bytes[..index(len)];
        let len = if volatile {
            self.read_volatile(address, bytes)
        } else {
            self.read_stable(address, bytes)
        };
        Fetched { len, volatile, counts_runs }
    }
}
