//! Which pages of a space are executable, for its threads to run directly.

use std::ops::Range;

use hindsight_abi::direct::{SAMPLED_FAULTS, refused_entry};
use hindsight_replay_log::{AddrRange, Backing, PAGE_SIZE, UserAddr};
use hindsight_translator::Hazard;

use crate::error::VmmError;
use crate::helper::{Call, Masked, arg};
use crate::objects::{Object, Objects};
use crate::regions::{Region, USER_RANGE};
use crate::space::Memory;
use crate::space::memory::{FEW_REGIONS, host_protection};

/// With more for each fault that the runtime shows, hiding the timestamp counter costs more than it saves.
const MOST_OTHER_TRAPS: u64 = SAMPLED_FAULTS as u64 / 4;
/// Each splits a mapping of the helper's.
const MOST_RUNS: usize = 1 << 12;

impl Memory {
    /// Makes traps cheap again, and lets the runtime read the clock with none. So no page that has `rdtsc` may stay executable.
    pub(super) fn show_counter(&mut self) -> Result<(), VmmError> {
        self.forget_executable(USER_RANGE)?;
        let code = self.regions.iter().filter(|it| it.protection.execute && !it.protection.write);
        for Region { range, protection, .. } in
            code.filter(|it| matches!(it.backing, Backing::Private { .. }))
        {
            let arguments = [range.start.0, range.len(), host_protection(protection)];
            self.helper.call_soon(Call::new(libc::SYS_mprotect, &arguments))?;
        }
        self.direct.hides_counter = false;
        Ok(())
    }

    /// The helper cannot execute `address`. If it could before, its whole mapping has been made anew.
    pub(super) fn doubt_execution(&mut self, address: u64) -> Result<(), VmmError> {
        let is_doubtful = self.direct.executable.contains(&address);
        let region = self.regions.find(UserAddr(address)).filter(|_| is_doubtful);
        region.map_or(Ok(()), |it| self.forget_executable(it.range))
    }

    /// What is mapped in `range` is about to change.
    pub(in crate::space) fn forget_executable(&mut self, range: AddrRange) -> Result<(), VmmError> {
        if range.is_empty() {
            return Ok(());
        }
        self.direct.executable.remove(range.start.0..range.end.0);
        if !self.helper.has_mask_in(&(0..u64::MAX)) {
            return Ok(());
        }
        // A masked page looks written, and must not come to share a region with one that has been writable.
        let around = |address| self.regions.find(UserAddr(address)).map_or(range, |it| it.range);
        let [before, after] = [range.start.0.wrapping_sub(1), range.end.0];
        self.unmask(around(before).start.0..around(after).end.0)
    }

    /// Makes the pages in `range` readable again.
    pub(in crate::space) fn unmask(&mut self, range: Range<u64>) -> Result<(), VmmError> {
        let pages = self.helper.unmask(range)?;
        pages.iter().for_each(|&page| self.direct.executable.remove(page..page + PAGE_SIZE));
        Ok(())
    }

    /// The guest, the host or the runtime reads some of `range`, so that is never masked.
    pub(in crate::space) fn expose_code(&mut self, range: AddrRange) -> Result<(), VmmError> {
        let code = self.regions.within(range).filter(|it| it.protection.execute);
        self.direct.exposed.extend(code.map(|it| it.range.start.0..it.range.end.0));
        self.unmask(range.start.0..range.end.0)
    }

    /// An access has faulted at `address`. Says whether that was for a mask, which is now gone.
    pub(in crate::space) fn expose_masked(&mut self, address: u64) -> Result<bool, VmmError> {
        let byte = AddrRange::new(address, address.saturating_add(1));
        let is_masked = self.helper.has_mask_in(&(byte.start.0..byte.end.0));
        is_masked.then(|| self.expose_code(byte)).transpose().map(|_| is_masked)
    }

    /// Makes a page of stored code executable but for the parts that are `traps`, if it can.
    fn mask(&mut self, page: u64, object: &Object, traps: &[Range<u16>]) -> Result<bool, VmmError> {
        let (range, is_original) = (page..page + PAGE_SIZE, object.file_to_map(false).1);
        if is_original || self.host.direct.cannot_mask.get() || self.direct.exposed.overlaps(&range)
        {
            return Ok(false);
        }
        let masked = self.helper.mask_page(page, traps)?;
        let file = object.info().name.escape_ascii();
        tracing::debug!(?masked, %file, page = %UserAddr(page), "masking a page");
        self.host.direct.cannot_mask.set(masked == Masked::Never);
        self.direct.executable.extend((masked == Masked::Yes).then_some(range));
        Ok(masked == Masked::Yes)
    }

    /// The mapping at `address`, its object and the offset there, if it shows code that never changes.
    fn stored_code<'a>(
        &self,
        objects: &'a Objects,
        address: u64,
    ) -> Option<(Region, &'a Object, u64)> {
        let region = self.regions.find(UserAddr(address))?;
        let Backing::Private { object, offset } = region.backing else { return None };
        let object = objects.get(object).ok().filter(|it| it.is_fixed())?;
        (region.protection.execute && self.writable_once.within(region.range).next().is_none())
            .then(|| (region, object, offset + (address - region.range.start.0)))
    }

    pub(super) fn is_cold(&self, objects: &Objects, address: u64) -> bool {
        let code = self.stored_code(objects, address);
        code.is_some_and(|(_, object, offset)| {
            !object.code_map(&self.host.setup.cpu).is_examined(offset)
        })
    }

    pub(super) fn is_start(&self, objects: &Objects, rip: u64) -> bool {
        let code = self.stored_code(objects, rip);
        code.is_some_and(|(_, object, offset)| {
            object.code_map(&self.host.setup.cpu).is_start(offset)
        })
    }

    /// Says whether the page of `address` is executable now. Others in its mapping that are known to be harmless become so too.
    /// The thread `has_faulted` there, or else is about to come there from the cache.
    pub(super) fn make_executable(
        &mut self,
        objects: &Objects,
        address: u64,
        has_faulted: bool,
    ) -> Result<bool, VmmError> {
        if self.direct.executable.contains(&address) {
            return Ok(true);
        }
        let (slot, tag) = refused_entry(address);
        let shared = self.helper.shared().clone();
        let refused = &shared.settings().direct.refused[slot];
        let has_room =
            self.direct.executable.len() < MOST_RUNS && self.regions.count() < FEW_REGIONS;
        let code = self.stored_code(objects, address).filter(|_| has_room);
        let Some((region, object, offset)) = code else {
            refused.set(tag);
            return Ok(false);
        };
        let mut map = object.code_map(&self.host.setup.cpu);
        let was_examined = map.is_examined(offset);
        let [page, page_offset] = [address, offset].map(|it| it - it % PAGE_SIZE);
        let hazard = map.hazard(object.file_to_map(false).0, page_offset);
        // It is one of many such faults, which the runtime has kept to itself.
        let is_hot = hazard != Hazard::None && has_faulted && refused.get() == tag;
        map.hot.extend(is_hot.then_some(page_offset));
        if map.hot.contains(&page_offset)
            && let Some(traps) = map.traps_around(offset)
            && self.mask(page, object, traps)?
        {
            refused.set(0);
            return Ok(true);
        }
        match hazard {
            Hazard::None => {}
            // Hiding makes all other traps dearer.
            Hazard::Timestamp
                if self.direct.hides_counter
                    || is_hot
                        && std::mem::take(&mut self.direct.other_traps) <= MOST_OTHER_TRAPS =>
            {
                self.direct.hides_counter = true;
                refused.set(0);
            }
            hazard => {
                let file = object.info().name.escape_ascii();
                tracing::debug!(?hazard, %file, offset = %UserAddr(offset), "a page stays translated");
                refused.set(tag);
                return Ok(false);
            }
        }
        let (range, bias) =
            (region.range.start.0..region.range.end.0, address.wrapping_sub(offset));
        let is_first = !self.direct.executable.overlaps(&range);
        if is_first {
            map.note_use(object.file_to_map(false).0);
        }
        let offsets = range.start.wrapping_sub(bias)..range.end.wrapping_sub(bias);
        // A large program has hundreds of runs, and the others have most likely been seen to.
        let wanted = if is_first || was_examined { offsets.clone() } else { offset..offset + 1 };
        let runs = map.harmless(self.direct.hides_counter).overlapping(&wanted).map(|run| {
            let [start, end] = [run.start.max(offsets.start), run.end.min(offsets.end)];
            start.wrapping_add(bias)..end.wrapping_add(bias)
        });
        let new =
            Vec::from_iter(runs.flat_map(|run| Vec::from_iter(self.direct.executable.gaps(&run))));
        drop(map);
        self.allow_execution(object, new)
    }

    /// Makes these runs of harmless pages of the object executable, and says whether the host lets it.
    fn allow_execution(&mut self, object: &Object, new: Vec<Range<u64>>) -> Result<bool, VmmError> {
        let mut map = object.code_map(&self.host.setup.cpu);
        let protection = arg(libc::PROT_READ | libc::PROT_EXEC);
        let calls = new.iter().map(|it| [it.start, it.end - it.start, protection]);
        let calls = Vec::from_iter(calls.map(|it| Call::new(libc::SYS_mprotect, &it)));
        let may_be_executed = &mut map.may_be_executed[usize::from(object.file_to_map(false).1)];
        if *may_be_executed {
            calls.into_iter().try_for_each(|call| self.helper.call_soon(call))?;
        } else {
            for calls in calls.chunks(hindsight_abi::batch::MOST_CALLS) {
                if let Err(error) = self.helper.batch(calls)? {
                    tracing::debug!(%error, "no page can be made executable");
                    (self.direct.is_impossible, self.direct.balance) = (true, 0);
                    return Ok(false);
                }
            }
            // Older mappings show the stored file, of which the arena's success says nothing.
            *may_be_executed =
                !self.helper.has_in_arena(object) && self.helper.check_alive().is_ok();
        }
        self.direct.executable.extend(new);
        Ok(true)
    }
}
