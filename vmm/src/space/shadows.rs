//! The regions of a real process that show memory which outsiders can write: see [`hindsight_abi::relay`].
//!
//! The helper maps the shadow there, but lets no access succeed. Only a page in which code has run may be read.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_replay_log::{AddrRange, Backing, ObjectId, PAGE_SIZE, UserAddr};

use super::Memory;
use super::memory::host_protection;
use crate::error::VmmError;
use crate::helper::arg;
use crate::index;
use crate::objects::Object;
use crate::regions::Region;

/// A space that has more regions of shadows is not checked for fences.
const MOST_FENCED: usize = 128;

#[derive(Clone, Default)]
pub struct Shadows {
    pub(super) objects: BTreeMap<ObjectId, Object>,
    /// One instruction runs with all that it needs of them accessible.
    pub(super) is_open: bool,
}

/// Addresses that show a run of one shadow.
#[derive(Clone)]
pub struct Shadowed {
    pub region: Region,
    pub object: ObjectId,
    pub offsets: Range<u64>,
}

impl Memory {
    pub fn has_shadows(&self) -> bool {
        !self.shadows.objects.is_empty()
    }

    pub fn shadow_regions(&self) -> impl Iterator<Item = Region> {
        self.shadows.objects.keys().flat_map(|&object| self.regions.of(object))
    }

    /// Whether no instruction can run on into a shadow, nor a repeated one reach it after some progress. Each use of one
    /// then stops a thread in the very state in which that came to the instruction.
    pub(super) fn are_shadows_fenced(&self) -> bool {
        let is_closed = |address| {
            let neighbour = self.regions.find(UserAddr(address));
            neighbour
                .is_none_or(|it| !it.protection.allows_loads() || self.shadow_of(&it).is_some())
        };
        self.shadow_regions().enumerate().all(|(count, Region { range, protection, .. })| {
            count < MOST_FENCED
                && !protection.execute
                && is_closed(range.start.0 - 1)
                && is_closed(range.end.0)
        })
    }

    /// With the offset at which the region starts.
    pub(super) fn shadow_of(&self, region: &Region) -> Option<(ObjectId, &Object, u64)> {
        let Backing::Shared { object, offset } = region.backing else { return None };
        Some((object, self.shadows.objects.get(&object)?, offset))
    }

    /// The parts of `range` that show shadows, unless the guest cannot access them at all.
    pub fn shadowed(&self, range: Range<u64>) -> Vec<Shadowed> {
        if !self.has_shadows() {
            return Vec::new();
        }
        let regions = self.regions.within(AddrRange::new(range.start, range.end));
        let shadowed =
            regions.filter(|it| it.protection.allows_loads() && self.shadow_of(it).is_some());
        shadowed
            .filter_map(|region| {
                region.offsets().map(|(object, offsets)| Shadowed { region, object, offsets })
            })
            .collect()
    }

    /// The protection that the helper has for it.
    pub(super) fn protection_of(&self, region: &Region) -> u64 {
        match self.shadow_of(region) {
            Some(_) => arg(libc::PROT_NONE),
            None => host_protection(region.protection),
        }
    }

    /// Regions have gone.
    pub(super) fn drop_unused_shadows(&mut self) -> Result<(), VmmError> {
        if !self.has_shadows() {
            return Ok(());
        }
        self.shadows.objects.retain(|&object, _| self.regions.of(object).next().is_some());
        self.drop_unused_aliases()
    }

    /// Makes the pages of these parts accessible as the guest has mapped them, or takes that back.
    pub fn set_open(&mut self, parts: &[Shadowed], is_open: bool) -> Result<(), VmmError> {
        self.make_deferred()?;
        self.shadows.is_open = is_open;
        for Shadowed { region, .. } in parts {
            let start = region.range.start.0 - region.range.start.0 % PAGE_SIZE;
            let protection = if is_open {
                host_protection(region.protection)
            } else {
                self.protection_of(region)
            };
            let arguments = [start, region.range.end.0 - start, protection];
            self.helper.require("reach shared memory", libc::SYS_mprotect, &arguments)?;
        }
        Ok(())
    }

    /// Lets the translator, and the code that it makes, read these pages.
    pub fn open_code(&mut self, pages: AddrRange) -> Result<(), VmmError> {
        self.forget_code(pages);
        let arguments = [pages.start.0, pages.len(), arg(libc::PROT_READ)];
        self.helper.require("reach shared memory", libc::SYS_mprotect, &arguments).map(drop)
    }

    /// Reads accessible bytes of which some are shadowed, as far as they have pages.
    pub(super) fn read_with_shadows(
        &self,
        addr: UserAddr,
        bytes: &mut [u8],
    ) -> Result<usize, VmmError> {
        let mut done = 0;
        for region in self.regions.within(AddrRange::new(addr.0, addr.0 + bytes.len() as u64)) {
            let part = &mut bytes[done..][..index(region.range.len())];
            let len = match self.shadow_of(&region) {
                Some((_, object, offset)) => object.read_mapped(offset, part)?,
                None => self.read(region.range.start, part)?,
            };
            done += len;
            if len < part.len() {
                break;
            }
        }
        Ok(done)
    }

    /// The same for writing, which the helper does to the real memory too.
    pub(super) fn write_with_shadows(
        &mut self,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        let mut done = 0;
        while done < bytes.len()
            && let at = addr.0 + done as u64
            && let Some(region) = self.regions.find(UserAddr(at))
        {
            let route = self.shadow_of(&region).is_some().then(|| self.route(at)).transpose()?;
            let end = route.map_or(region.range, |it| it.range).end.0;
            let part = &bytes[done..][..(bytes.len() - done).min(index(end - at))];
            let len = match route {
                Some(route) => {
                    let room = self.room_in_shadow(&region, at)?.min(part.len());
                    let len = self.helper.write(at.wrapping_add(route.real), &part[..room])?;
                    self.helper.write(at.wrapping_add(route.shadow), &part[..len])?
                }
                None => self.write(UserAddr(at), part)?,
            };
            done += len;
            if len < part.len() {
                break;
            }
        }
        Ok(done)
    }

    /// How many bytes from `at` the region's shadow has pages for.
    fn room_in_shadow(&self, region: &Region, at: u64) -> Result<usize, VmmError> {
        let Some((_, object, offset)) = self.shadow_of(region) else { return Ok(0) };
        Ok(index(object.present_end()?.saturating_sub(offset + (at - region.range.start.0))))
    }

    /// Whether the host would refuse a store to these shadowed bytes, as for want of room on a disk. A Linux
    /// before 5.14 cannot tell.
    pub fn refuses_stores(&mut self, part: AddrRange) -> Result<Option<u64>, VmmError> {
        let mut at = part.start.0 - part.start.0 % PAGE_SIZE;
        let mut step = u64::MAX;
        while at < part.end.0 {
            let route = self.route(at)?;
            let len = (route.range.end.0.min(part.end.0) - at).min(step);
            let arguments = [at.wrapping_add(route.real), len, arg(libc::MADV_POPULATE_WRITE)];
            match self.helper.syscall(libc::SYS_madvise, &arguments)? {
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                    if len <= PAGE_SIZE {
                        return Ok(Some(at));
                    }
                    step = PAGE_SIZE;
                }
                _ => at += len,
            }
        }
        Ok(None)
    }
}
