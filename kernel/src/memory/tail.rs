//! The bytes of a shared file's last page that lie past its end.
//!
//! A mapping can store there, and Linux may keep what is stored for later mappings, or clear it when
//! the file grows: `mmap(2)`, "Bugs". A file system on disk also clears it whenever it writes the page
//! back. None of that shows in the file, so replay has to be told.

use std::collections::BTreeMap;

use hindsight_vmm::{
    AddrRange, Backing, ObjectId, PAGE_SIZE, Protection, Recorder, Region, SpaceId, UserAddr,
    VmmError,
};

use super::{Zone, page_floor, place};
use crate::errno::Errno;
use crate::error::{RunError, SysResult, tolerate};
use crate::kernel::Kernel;

/// The writable shared files on disk, each with the tail that was last logged, less its final zeros.
pub type Tails = BTreeMap<ObjectId, Vec<u8>>;

fn tail_len(file_len: u64) -> usize {
    usize::try_from(file_len.wrapping_neg() % PAGE_SIZE).unwrap_or(0)
}

fn trimmed(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

impl Kernel {
    /// Logs the tails that `space` shows, where they have changed. Call once its code has run.
    pub fn log_changed_tails(&mut self, space: SpaceId) -> Result<(), RunError> {
        for object in Vec::from_iter(self.objects.tails.keys().copied()) {
            let len = self.machine.object(object)?.len;
            if len % PAGE_SIZE == 0 {
                continue;
            }
            let shown = |region: Region| {
                let (_, offset) = region.object().filter(|&(shown, _)| shown == object)?;
                let skipped = len.checked_sub(offset).filter(|&it| it < region.range.len())?;
                region.protection.allows_loads().then(|| UserAddr(region.range.start.0 + skipped))
            };
            let Some(addr) = self.machine.regions(space)?.iter().find_map(shown) else { continue };
            let mut bytes = vec![0; tail_len(len)];
            if self.machine.read(space, addr, &mut bytes)? == bytes.len()
                && trimmed(&bytes) != self.objects.tails[&object]
            {
                tolerate(self.log_tail(object, len, &bytes))?;
            }
        }
        Ok(())
    }

    /// The same for what the host may have cleared. Call before `space` runs or ends.
    pub fn log_cleared_tails(&mut self, space: SpaceId) -> Result<(), RunError> {
        match self.objects.tails.values().all(Vec::is_empty) {
            true => Ok(()),
            false => self.log_changed_tails(space),
        }
    }

    /// What the object shows from `offset` to the end of that page.
    pub(super) fn read_tail(&mut self, object: ObjectId, offset: u64) -> SysResult<Vec<u8>> {
        let mut bytes = vec![0; tail_len(offset)];
        if !bytes.is_empty() {
            self.with_page(object, offset, |machine, space, addr| {
                machine.read(space, addr, &mut bytes)
            })?;
        }
        Ok(bytes)
    }

    /// Logs what [`Self::read_tail`] gave, and leaves the file alone.
    pub(super) fn log_tail(
        &mut self,
        object: ObjectId,
        offset: u64,
        bytes: &[u8],
    ) -> SysResult<()> {
        if bytes.is_empty() || page_floor(offset) >= self.machine.object(object)?.len {
            return Ok(());
        }
        self.objects.tails.entry(object).and_modify(|logged| *logged = trimmed(bytes).into());
        Ok(self.machine.tail_changed(object, offset, trimmed(bytes))?)
    }

    /// Maps the page for the length of one access, which no guest can notice.
    fn with_page(
        &mut self,
        object: ObjectId,
        offset: u64,
        access: impl FnOnce(&mut Recorder, SpaceId, UserAddr) -> Result<usize, VmmError>,
    ) -> SysResult<()> {
        let room = |&space| -> Option<(SpaceId, AddrRange)> {
            Some((
                space,
                place(self.machine.regions(space).ok()?, Zone::Data, PAGE_SIZE, PAGE_SIZE)?,
            ))
        };
        let (space, page) = self.spaces.keys().find_map(room).ok_or(Errno::ENOMEM)?;
        let backing = Backing::Shared { object, offset: page_floor(offset) };
        self.machine.map(space, page, Protection::READ, backing)?;
        access(&mut self.machine, space, UserAddr(page.start.0 + offset % PAGE_SIZE))?;
        Ok(self.machine.unmap(space, page)?)
    }
}
