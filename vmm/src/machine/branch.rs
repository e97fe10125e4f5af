//! Branching from another machine's snapshot, which is the machine's part in a [`crate::StartUp`].
//!
//! Until the branch, the kernel makes its changes as ever, but the spaces have only their tables.

use hindsight_replay_log::Backing;

use super::slot::SpaceSlot;
use super::{Machine, Snapshot};
use crate::error::VmmError;
use crate::space::{Contents, Memory};

impl Machine {
    /// Says whether this machine, which is empty, can branch from `snapshot`. If so it cannot run or be
    /// read until [`Self::branch_from`].
    pub fn await_branch(&mut self, snapshot: &Snapshot) -> bool {
        let can_branch = snapshot.spaces.values().all(|(memory, _)| memory.belongs_to(&self.host));
        if can_branch {
            self.contents = Contents::TablesOnly;
        }
        can_branch
    }

    /// Takes the spaces and threads of another run's snapshot of the same moment, in which no guest has
    /// stored to shared memory. It keeps its own objects, as its kernel changes those.
    pub fn branch_from(&mut self, snapshot: &Snapshot) -> Result<(), VmmError> {
        let empty = std::mem::take(&mut self.slots);
        empty.into_values().filter_map(SpaceSlot::into_memory).try_for_each(Memory::end)?;
        self.contents = Contents::Real;
        self.threads.clone_from(&snapshot.threads);
        self.objects.adopt_hashes(&snapshot.objects.table);
        for (&id, (memory, program)) in &snapshot.spaces {
            let mut slot = SpaceSlot::frozen(memory.clone(), program.clone());
            for region in memory.regions().iter() {
                if matches!(region.backing, Backing::Shared { .. }) {
                    slot.space()?.memory.map(&self.objects, region)?;
                }
            }
            self.slots.insert(id, slot);
        }
        Ok(())
    }
}
