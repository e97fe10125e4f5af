//! Branching from another machine's snapshot, which is the machine's part in a [`crate::StartUp`].
//!
//! Until the branch, the kernel makes its changes as ever, but the spaces have only their tables.

use std::collections::BTreeSet;

use hindsight_replay_log::{Backing, ObjectId};

use super::slot::SpaceSlot;
use super::{Machine, Snapshot};
use crate::error::VmmError;
use crate::objects::SavedPages;
use crate::space::{Contents, Memory};

pub struct BranchPoint {
    snapshot: Snapshot,
    /// What the objects hold that guests have stored to.
    stored: Vec<(ObjectId, SavedPages)>,
}

impl Machine {
    /// There is none while a mapping of an object that can change has private pages, as a branch maps its own object anew.
    pub fn branch_point(
        &mut self,
        stored_to: &BTreeSet<ObjectId>,
    ) -> Result<Option<BranchPoint>, VmmError> {
        for memory in self.slots.values().map(SpaceSlot::memory) {
            let changeable = memory.regions().iter().filter(|it| self.objects.may_change(it));
            if memory.written_runs_in(changeable)?.iter().any(|(_, runs)| !runs.is_empty()) {
                return Ok(None);
            }
        }
        let mapped = stored_to.iter().filter(|&&id| self.views(id).next().is_some());
        let stored = mapped.map(|&id| Ok((id, self.objects.get(id)?.save_pages(None)?)));
        let stored = stored.collect::<Result<_, VmmError>>()?;
        Ok(Some(BranchPoint { snapshot: self.snapshot()?, stored }))
    }

    /// Says whether this machine, which is empty, can branch from `snapshot`. If so it cannot run or be
    /// read until [`Self::branch_from`].
    pub fn await_branch(&mut self, BranchPoint { snapshot, .. }: &BranchPoint) -> bool {
        let can_branch = snapshot.spaces.values().all(|(memory, _)| memory.belongs_to(&self.host));
        if can_branch {
            self.contents = Contents::TablesOnly;
        }
        can_branch
    }

    /// Takes the spaces and threads of another run's snapshot of the same moment. It keeps its own objects, as its kernel
    /// changes those, and gives them what guests have stored.
    pub fn branch_from(&mut self, point: &BranchPoint) -> Result<(), VmmError> {
        let BranchPoint { snapshot, stored } = point;
        stored.iter().try_for_each(|(id, pages)| self.objects.get(*id)?.put_back(pages))?;
        let empty = std::mem::take(&mut self.slots);
        empty.into_values().filter_map(SpaceSlot::into_memory).try_for_each(Memory::end)?;
        self.contents = Contents::Real;
        self.threads = snapshot.threads.clone().into_iter().collect();
        self.objects.adopt_hashes(&snapshot.objects.table);
        for (&id, (memory, program)) in &snapshot.spaces {
            let mut slot = SpaceSlot::frozen(memory.clone(), program.clone());
            for region in memory.regions().iter() {
                if matches!(region.backing, Backing::Shared { .. })
                    || self.objects.may_change(&region)
                {
                    slot.space()?.memory.map(&self.objects, region)?;
                }
            }
            self.slots.insert(id, slot);
        }
        Ok(())
    }
}
