//! Reaching a shared mapping through its file, which takes a fraction of the time that it does through the helper.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use hindsight_replay_log::{Backing, UserAddr};
use hindsight_translator::Access;

use super::Objects;
use crate::regions::RegionMap;

impl Objects {
    /// Says whether it has read all the bytes. If not, only the helper can tell how many the guest could.
    pub fn read_shared(
        &self,
        regions: &RegionMap,
        addr: UserAddr,
        bytes: &mut [u8],
        access: Access,
    ) -> bool {
        let place = self.place(regions, addr, bytes.len(), access);
        place.is_some_and(|(file, offset)| file.read_exact_at(bytes, offset).is_ok())
    }

    /// The same for a write, which a sealed file takes only through a mapping.
    pub fn write_shared(&self, regions: &RegionMap, addr: UserAddr, bytes: &[u8]) -> bool {
        let place = self.place(regions, addr, bytes.len(), Access::Write);
        place.is_some_and(|(file, offset)| file.write_all_at(bytes, offset).is_ok())
    }

    /// The file and the offset of bytes that one shared mapping shows, and that the guest may access.
    fn place(
        &self,
        regions: &RegionMap,
        addr: UserAddr,
        len: usize,
        access: Access,
    ) -> Option<(Rc<File>, u64)> {
        let region = regions.find(addr).filter(|it| it.allows(access))?;
        let Backing::Shared { object, offset } = region.backing else { return None };
        let (object, offset) = (self.all.get(&object)?, offset + (addr.0 - region.range.start.0));
        let is_inside = len as u64 <= region.range.end.0 - addr.0
            && offset.checked_add(len as u64)? <= object.len;
        // A guest's own description may append.
        let is_plain = !object.is_shadow() && object.file.is_own() && object.file.segment.is_none();
        (is_inside && is_plain).then(|| object.file().ok()).flatten().map(|file| (file, offset))
    }
}
