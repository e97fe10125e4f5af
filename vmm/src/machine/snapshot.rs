//! The whole machine at one moment, kept in memory.
//!
//! Private memory is in forked helpers, so the host copies it only as it changes. Snapshots share the
//! helper of a space that did not change between them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hindsight_replay_log::{Backing, PAGE_SIZE, SpaceId, ThreadId};

use super::slot::SpaceSlot;
use super::{Machine, Program, Thread};
use crate::error::VmmError;
use crate::helper::Usage;
use crate::objects::SavedObjects;
use crate::space::Memory;

pub struct Snapshot {
    pub spaces: BTreeMap<SpaceId, (Rc<Memory>, Option<Program>)>,
    /// Each holds its own vector state.
    pub threads: BTreeMap<ThreadId, Thread>,
    pub objects: SavedObjects,
}

impl Machine {
    pub fn snapshot(&mut self) -> Result<Snapshot, VmmError> {
        let mut threads = BTreeMap::from_iter(self.threads().map(|it| (it.info.id, it.clone())));
        for (&id, thread) in &mut threads {
            thread.vector = Some(self.vector_state(id)?);
        }
        let mut spaces = BTreeMap::new();
        for (&id, slot) in &mut self.slots {
            spaces.insert(id, (slot.freeze()?, slot.program.clone()));
        }
        let regions = spaces.values().flat_map(|(memory, _)| memory.regions().iter());
        let copied_on_write = regions.filter_map(|region| match region.backing {
            Backing::Private { object, .. } => Some(object),
            _ => None,
        });
        let objects = self.objects.save(copied_on_write)?;
        Ok(Snapshot { spaces, threads, objects })
    }

    /// The time that a snapshot would cost beyond its forks: to copy shared memory, at a byte a nanosecond, and for
    /// the faults that follow.
    pub fn snapshot_penalty(&self) -> Duration {
        let copying = Duration::from_nanos(self.objects.changeable_bytes());
        copying
            + self.host.setup.platform.refault_time().map_or(Duration::ZERO, |time| {
                let bytes: u64 =
                    self.slots.values().map(|slot| slot.memory().usage().proportional).sum();
                time.saturating_mul(u32::try_from(bytes / PAGE_SIZE).unwrap_or(u32::MAX))
            })
    }

    /// That of the live helpers.
    pub fn usage(&self) -> Usage {
        self.slots.values().filter_map(SpaceSlot::live_memory).map(Memory::usage).sum()
    }

    /// At least the private memory that a snapshot would hold, and earlier ones do not.
    pub fn unsaved_bytes(&self) -> u64 {
        let changed = self.slots.values().filter(|slot| !slot.is_frozen());
        changed.map(|slot| slot.memory().usage().proportional).sum()
    }

    pub fn restore(&mut self, snapshot: &Snapshot) -> Result<(), VmmError> {
        let mut old = std::mem::take(&mut self.slots);
        for (&id, (memory, program)) in &snapshot.spaces {
            let is_kept = old.get(&id).is_some_and(|slot| slot.is_copy_of(memory));
            let kept = is_kept.then(|| old.remove(&id)).flatten();
            let mut slot = kept.unwrap_or_else(|| SpaceSlot::frozen(memory.clone(), None));
            (slot.resident, slot.program) = (None, program.clone());
            self.slots.insert(id, slot);
        }
        old.into_values().filter_map(SpaceSlot::into_memory).for_each(Memory::abandon);
        self.threads = snapshot.threads.clone().into_iter().collect();
        self.objects.restore(&snapshot.objects)
    }

    /// Leaves no space, thread or object.
    pub fn clear(&mut self) {
        let slots = std::mem::take(&mut self.slots);
        slots.into_values().filter_map(SpaceSlot::into_memory).for_each(Memory::abandon);
        (self.threads, self.objects) = Default::default();
    }
}
