//! Logging what outsiders have written to memory that guests map: see [`hindsight_abi::relay`].
//!
//! A shadow changes only as replay's copy will: by the guests' stores, and by what is logged here.

use std::collections::BTreeSet;
use std::ops::Range;

use hindsight_replay_log::{ByteBuf, Effect, ObjectId, PAGE_SIZE, SpaceId, UserAddr};
use hindsight_translator::Access;

use super::Recorder;
use crate::error::VmmError;
use crate::index;
use crate::space::Shadowed;

/// How much is compared at a time.
const BATCH: u64 = 64 * PAGE_SIZE;
/// Fewer equal bytes than this between two changes are logged with them.
const SHORTEST_GAP: usize = 8;

/// The runs in which the two differ. A change is widened by at most `gap` equal bytes.
fn differences(old: &[u8], new: &[u8], gap: usize) -> Vec<Range<usize>> {
    const BLOCK: usize = 64;
    let mut runs: Vec<Range<usize>> = Vec::new();
    let blocks =
        old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate().filter(|(_, (old, new))| old != new);
    for (block, (old, new)) in blocks {
        let changed = old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
        for at in changed.map(|(offset, _)| block * BLOCK + offset) {
            match runs.last_mut().filter(|run| at <= run.end + gap) {
                Some(run) => run.end = at + 1,
                None => runs.push(at..at + 1),
            }
        }
    }
    runs
}

impl Recorder {
    /// Whether some of the bytes lie in memory that outsiders can write. The host cannot reach them there.
    pub fn is_shadowed(&self, space: SpaceId, addr: UserAddr, len: u64) -> bool {
        let range = addr.0..addr.0.saturating_add(len);
        self.machine.memory(space).is_ok_and(|memory| !memory.shadowed(range).is_empty())
    }

    /// Where the host finds the real memory of these bytes, if they are shadowed and it has them in one piece.
    pub fn real_address(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        len: u64,
    ) -> Result<Option<u64>, VmmError> {
        if !self.is_shadowed(space, addr, 1) {
            return Ok(None);
        }
        self.borrow_range(space, addr.0..addr.0.saturating_add(1))?;
        let route = self.machine.memory_mut(space)?.route(addr.0);
        let route = self.unless_lost(route)?.filter(|it| len <= it.range.end.0 - addr.0);
        Ok(route.map(|route| addr.0.wrapping_add(route.real)))
    }

    /// How often the guests' processes really have the object's memory mapped.
    pub fn alias_count(&self, object: ObjectId) -> u64 {
        let spaces = BTreeSet::from_iter(self.machine.views(object).map(|(space, _)| space));
        let memories = spaces.into_iter().filter_map(|space| self.machine.memory(space).ok());
        memories.map(|memory| memory.alias_count(object) as u64).sum()
    }

    /// The kernel is about to access these bytes for a guest.
    pub(super) fn prepare_access(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        len: usize,
        access: Access,
    ) -> Result<(), VmmError> {
        self.halt(space);
        for part in self.borrow_range(space, addr.0..addr.0.saturating_add(len as u64))? {
            if part.offsets.end > self.machine.objects.get(part.object)?.end() {
                self.follow_length(part.object)?;
            }
            if access == Access::Read {
                self.follow_bytes(&part)?;
            }
        }
        Ok(())
    }

    /// Gives the parts of `range` that show shadows, which the space may now use.
    pub(super) fn borrow_range(
        &mut self,
        space: SpaceId,
        range: Range<u64>,
    ) -> Result<Vec<Shadowed>, VmmError> {
        let parts = self.machine.memory(space)?.shadowed(range);
        parts.iter().try_for_each(|part| self.borrow(space, part.object)).map(|()| parts)
    }

    /// Gives a shadow the length that its file has now, and says whether that is another.
    pub(super) fn follow_length(&mut self, object: ObjectId) -> Result<bool, VmmError> {
        let Some(real) = self.machine.objects.get(object)?.real() else { return Ok(false) };
        let len = real.size()?;
        let has_changed = len != self.object(object)?.len;
        if has_changed {
            self.log_length(object, len)?;
        }
        Ok(has_changed)
    }

    pub(super) fn follow_bytes(
        &mut self,
        Shadowed { object, offsets, .. }: &Shadowed,
    ) -> Result<(), VmmError> {
        if !self.log_outside_writes(*object, offsets.clone())? && self.follow_length(*object)? {
            self.log_outside_writes(*object, offsets.clone())?;
        }
        Ok(())
    }

    /// Makes these bytes of a shadow what the real memory holds, as far as it has them. False if that has fewer.
    pub(super) fn log_outside_writes(
        &mut self,
        object: ObjectId,
        offsets: Range<u64>,
    ) -> Result<bool, VmmError> {
        self.halt_users(object);
        let shadow = self.machine.objects.get(object)?;
        let (Some(real), end) = (shadow.real(), offsets.end.min(shadow.end())) else {
            return Ok(true);
        };
        for start in (offsets.start..end).step_by(index(BATCH)) {
            let mut bytes = vec![0; index(BATCH.min(end - start))];
            let len = real.read_mapped(start, &mut bytes)?;
            self.log_outside_write(object, start, &bytes[..len])?;
            if len < bytes.len() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The real memory has been seen to hold these bytes.
    pub(super) fn log_outside_write(
        &mut self,
        object: ObjectId,
        start: u64,
        new: &[u8],
    ) -> Result<(), VmmError> {
        let mut old = vec![0; new.len()];
        let len = self.machine.objects.get(object)?.read_mapped(start, &mut old)?;
        for run in differences(&old[..len], &new[..len], SHORTEST_GAP - 1) {
            let (offset, bytes) = (start + run.start as u64, ByteBuf::from(&new[run]));
            self.change(Effect::OutsideWrite { object, offset, bytes })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_exact_but_for_short_gaps() {
        let (old, mut new) = ([0; 200], [0; 200]);
        for at in [3, 63, 64, 66, 199] {
            new[at] = 1;
        }
        assert_eq!(differences(&old, &new, 0), [3..4, 63..65, 66..67, 199..200]);
        assert_eq!(differences(&old, &new, 1), [3..4, 63..67, 199..200]);
        assert_eq!(differences(&old, &old, 7), []);
    }
}
