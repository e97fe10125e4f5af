//! The whole machine at one moment, kept in memory.
//!
//! Private memory is in forked helpers, so the host copies it only as it changes. Snapshots share the
//! helper of a space that did not change between them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hindsight_replay_log::{Backing, PAGE_SIZE, SpaceId, ThreadId};

use super::seat::Seat;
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
        let mut threads = self.threads.clone();
        for (&id, thread) in &mut threads {
            thread.vector = Some(self.vector_state(id)?);
        }
        let mut spaces = BTreeMap::new();
        for (&id, seat) in &mut self.seats {
            spaces.insert(id, (seat.freeze()?, seat.program.clone()));
        }
        let regions = spaces.values().flat_map(|(memory, _)| memory.regions().iter());
        let copied_on_write = regions.filter_map(|region| match region.backing {
            Backing::Private { object, .. } => Some(object),
            _ => None,
        });
        let objects = self.objects.save(copied_on_write)?;
        Ok(Snapshot { spaces, threads, objects })
    }

    /// The time that a snapshot would cost afterwards, beyond what its fork suggests.
    pub fn snapshot_penalty(&self) -> Duration {
        self.host.setup.platform.refault_time().map_or(Duration::ZERO, |time| {
            let bytes: u64 =
                self.seats.values().map(|seat| seat.memory().usage().proportional).sum();
            time.saturating_mul(u32::try_from(bytes / PAGE_SIZE).unwrap_or(u32::MAX))
        })
    }

    /// That of the live helpers.
    pub fn usage(&self) -> Usage {
        self.seats.values().filter_map(Seat::live_memory).map(Memory::usage).sum()
    }

    /// At least the private memory that a snapshot would hold, and earlier ones do not.
    pub fn unsaved_bytes(&self) -> u64 {
        let changed = self.seats.values().filter(|seat| !seat.is_frozen());
        changed.map(|seat| seat.memory().usage().proportional).sum()
    }

    pub fn restore(&mut self, snapshot: &Snapshot) -> Result<(), VmmError> {
        let mut old = std::mem::take(&mut self.seats);
        for (&id, (memory, program)) in &snapshot.spaces {
            let is_kept = old.get(&id).is_some_and(|seat| seat.is_copy_of(memory));
            let kept = is_kept.then(|| old.remove(&id)).flatten();
            let mut seat = kept.unwrap_or_else(|| Seat::frozen(memory.clone(), None));
            (seat.resident, seat.program) = (None, program.clone());
            self.seats.insert(id, seat);
        }
        old.into_values().filter_map(Seat::into_memory).for_each(Memory::abandon);
        self.threads.clone_from(&snapshot.threads);
        self.objects.restore(&snapshot.objects)
    }

    /// A hollow machine cannot run or be read, and has only its tables.
    pub fn set_hollow(&self, is_hollow: bool) {
        self.host.is_hollow.set(is_hollow);
    }

    pub fn can_branch_from(&self, snapshot: &Snapshot) -> bool {
        snapshot.spaces.values().all(|(memory, _)| memory.belongs_to(&self.host))
    }

    /// Fills a hollow machine from another run's snapshot of the same moment, in which no guest has
    /// stored to shared memory. It keeps its own objects, as its kernel changes those.
    pub fn branch_from(&mut self, snapshot: &Snapshot) -> Result<(), VmmError> {
        let hollow = std::mem::take(&mut self.seats);
        hollow.into_values().filter_map(Seat::into_memory).try_for_each(Memory::end)?;
        self.set_hollow(false);
        self.threads.clone_from(&snapshot.threads);
        self.objects.adopt_hashes(&snapshot.objects.table);
        for (&id, (memory, program)) in &snapshot.spaces {
            let mut seat = Seat::frozen(memory.clone(), program.clone());
            for region in memory.regions().iter() {
                if matches!(region.backing, Backing::Shared { .. }) {
                    seat.space()?.memory.map(&self.objects, region)?;
                }
            }
            self.seats.insert(id, seat);
        }
        Ok(())
    }

    /// Leaves no space, thread or object.
    pub fn clear(&mut self) {
        let seats = std::mem::take(&mut self.seats);
        seats.into_values().filter_map(Seat::into_memory).for_each(Memory::abandon);
        (self.threads, self.objects) = Default::default();
    }
}
