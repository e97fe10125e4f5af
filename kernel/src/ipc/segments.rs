//! Shared memory segments. Their attachments are ordinary shared mappings, so they are counted from
//! the regions, whatever fork, exec and `munmap` have done to those.

use hindsight_vmm::{ObjectId, Pid, Recorder};

use super::table::Table;

/// The bit of a segment's mode that says that it ends with its last attachment.
pub const SHM_DEST: u32 = 0o1000;
pub const SHM_LOCKED: u32 = 0o2000;

#[derive(Clone, Copy)]
pub struct Segment {
    pub object: ObjectId,
    pub len: u64,
    pub attached: u64,
    pub detached: u64,
    pub creator: Pid,
    pub last_user: Pid,
}

impl Table<Segment> {
    /// Forgets the removed segments that are no longer attached. Their memory has gone already.
    pub fn forget_dead(&mut self, machine: &Recorder) {
        let dead: Vec<_> = self
            .iter()
            .filter(|(_, it)| it.permissions.mode & SHM_DEST != 0)
            .filter(|(_, it)| !machine.is_mapped(it.object.object))
            .map(|(id, _)| id)
            .collect();
        for id in dead {
            self.remove(id);
        }
    }
}
