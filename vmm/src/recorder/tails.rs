//! The bytes of a shared file's last page that lie past its end.
//!
//! A mapping can store there, and Linux may keep what is stored for later mappings, or clear it when
//! the file grows: `mmap(2)`, "Bugs". A file system on disk also clears it whenever it writes the page
//! back. None of that shows in the file, so replay has to be told.
//!
//! The tail of a writable file on disk is therefore read around each run of a thread. Once it has been
//! zeros for a while, its page is write-protected instead, and costs nothing until the next store.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::{
    AddrRange, Backing, ByteBuf, Effect, ObjectId, PAGE_SIZE, SpaceId, UserAddr,
};

use super::Recorder;
use crate::error::VmmError;
use crate::objects::{is_in_memory, tail};

/// About as many readings as cost what a fault on a protected page does.
const QUIET_READINGS: u32 = 8;

#[derive(Default)]
pub(super) struct Tails {
    /// The objects that guests can store to, and whether the host writes each back.
    writable: BTreeMap<ObjectId, bool>,
    /// Any other tail that is written back is zeros, and protected in every writable mapping.
    watched: BTreeMap<ObjectId, Watched>,
    /// The objects whose tail has been logged for a mapping.
    seen: BTreeSet<ObjectId>,
}

#[derive(Default)]
struct Watched {
    /// Less its final zeros.
    logged: Vec<u8>,
    quiet_readings: u32,
}

impl Tails {
    /// The object is no longer mapped.
    pub fn close(&mut self, object: ObjectId) {
        self.watched.remove(&object);
        if self.writable.remove(&object).is_some() {
            self.seen.remove(&object);
        }
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.close(object);
        self.seen.remove(&object);
    }
}

impl Recorder {
    /// The object is a file itself, and a guest may be about to map it writable.
    pub fn allow_stores(&mut self, object: ObjectId) -> Result<(), VmmError> {
        let is_written_back = !is_in_memory(&*self.followed_file(object)?.get()?);
        self.tails.writable.insert(object, is_written_back);
        Ok(())
    }

    /// A guest may now be able to store past the object's end unnoticed.
    pub(super) fn watch_tail(&mut self, object: ObjectId) {
        if self.tails.writable.get(&object) == Some(&true) {
            self.tails.watched.entry(object).or_default().quiet_readings = 0;
        }
    }

    /// The same for all that is mapped in `range`.
    pub(super) fn watch_tails(&mut self, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        if !self.tails.writable.is_empty() {
            let shown: Vec<_> =
                self.regions(space)?.within(range).filter_map(|it| it.object()).collect();
            shown.into_iter().for_each(|(object, _)| self.watch_tail(object));
        }
        Ok(())
    }

    /// The object's last page is about to be mapped, and is not now.
    pub(super) fn log_tail_for_mapping(&mut self, object: ObjectId) -> Result<(), VmmError> {
        if self.tails.seen.insert(object) || self.tails.writable.contains_key(&object) {
            self.log_tail_from(object, self.object(object)?.len)?;
        }
        Ok(())
    }

    /// Logs what the file shows from `offset` to the end of that page.
    pub(super) fn log_tail_from(&mut self, object: ObjectId, offset: u64) -> Result<(), VmmError> {
        self.read_tail(object, offset)?.map_or(Ok(()), |bytes| self.log_tail(object, offset, bytes))
    }

    /// Logs the tails that have changed. Call once a thread of `space` has run.
    pub(super) fn log_changed_tails(&mut self, space: SpaceId) -> Result<(), VmmError> {
        if self.tails.writable.is_empty() {
            return Ok(());
        }
        self.take_tripped(space)?;
        for object in Vec::from_iter(self.tails.watched.keys().copied()) {
            if self.check_tail(object)? >= QUIET_READINGS && self.protect_tail(object)? {
                self.tails.watched.remove(&object);
            }
        }
        Ok(())
    }

    /// The same for what the host may have cleared. Call before a thread runs.
    pub(super) fn log_cleared_tails(&mut self) -> Result<(), VmmError> {
        let stored = self.tails.watched.iter().filter(|(_, it)| !it.logged.is_empty());
        let stored: Vec<_> = stored.map(|(&object, _)| object).collect();
        stored.into_iter().try_for_each(|object| self.check_tail(object).map(drop))
    }

    /// Watches the tails that have lost their protection in `space`.
    pub(super) fn take_tripped(&mut self, space: SpaceId) -> Result<(), VmmError> {
        let tripped = self.machine.memory(space)?.take_tripped();
        tripped.into_iter().for_each(|object| self.watch_tail(object));
        Ok(())
    }

    /// Says for how many readings it has been zeros.
    fn check_tail(&mut self, object: ObjectId) -> Result<u32, VmmError> {
        let len = self.object(object)?.len;
        let bytes = self.read_tail(object, len)?;
        let watched = self.tails.watched.entry(object).or_default();
        let is_quiet = bytes.as_ref().is_none_or(Vec::is_empty);
        watched.quiet_readings =
            if is_quiet { watched.quiet_readings.saturating_add(1) } else { 0 };
        let quiet_readings = watched.quiet_readings;
        if let Some(bytes) = bytes.filter(|bytes| *bytes != watched.logged) {
            self.log_tail(object, len, bytes)?;
        }
        Ok(quiet_readings)
    }

    /// Less its final zeros. There is none at a page's start, or if an outsider has cut the page off.
    fn read_tail(&self, object: ObjectId, offset: u64) -> Result<Option<Vec<u8>>, VmmError> {
        if offset.is_multiple_of(PAGE_SIZE) {
            return Ok(None);
        }
        Ok(tail::read(&*self.followed_file(object)?.get()?, offset).ok().map(|mut bytes| {
            bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
            bytes
        }))
    }

    fn log_tail(&mut self, object: ObjectId, offset: u64, bytes: Vec<u8>) -> Result<(), VmmError> {
        let skipped = crate::index(self.object(object)?.len.saturating_sub(offset));
        self.watch_tail(object);
        if let Some(watched) = self.tails.watched.get_mut(&object) {
            watched.logged = bytes.get(skipped..).unwrap_or_default().to_vec();
        }
        self.change(Effect::WriteTail { object, offset, bytes: ByteBuf::from(bytes) })
    }

    /// Says whether no guest can store to the tail unnoticed.
    fn protect_tail(&mut self, object: ObjectId) -> Result<bool, VmmError> {
        let len = self.object(object)?.len;
        let views = self.machine.views(object).filter(|_| !len.is_multiple_of(PAGE_SIZE));
        let places: Vec<_> = views
            .filter_map(|(space, region)| {
                let Backing::Shared { offset, .. } = region.backing else { return None };
                let skipped = len.checked_sub(offset).filter(|&it| it < region.range.len())?;
                region.protection.write.then_some((space, UserAddr(region.range.start.0 + skipped)))
            })
            .collect();
        for (space, addr) in places {
            if !self.machine.memory_mut(space)?.set_tripwire(addr, object)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
