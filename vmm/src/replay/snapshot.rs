//! Snapshots of a replay in memory, and what they cost.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::cursor::Cursor;
use super::{Position, Replay, ReplayError};
use crate::helper::Usage;
use crate::machine::Snapshot;
use crate::space::Memory;

/// A replay as it was once. Snapshots share the pages that have not changed between them.
pub struct ReplaySnapshot {
    position: Position,
    pub(super) machine: Snapshot,
    cursor: Cursor,
}

impl ReplaySnapshot {
    pub fn position(&self) -> &Position {
        &self.position
    }

    /// False once a file has shrunk under it, after which it cannot be restored.
    pub fn is_intact(&self) -> bool {
        self.machine.objects.is_intact()
    }

    /// Its share of the bytes that are held for memory objects.
    pub fn object_bytes(&self) -> u64 {
        self.machine.objects.footprint()
    }

    /// The bytes that dropping it would free.
    pub fn exclusive_bytes(&self) -> u64 {
        let own = self.memories().filter(|memory| Rc::strong_count(memory) == 1);
        own.map(|it| it.usage().exclusive).sum::<u64>() + self.machine.objects.exclusive_bytes()
    }

    /// How many frozen helper processes these hold between them.
    pub fn helper_count(snapshots: &[&Self]) -> usize {
        Self::distinct_memories(snapshots).len()
    }

    /// The bytes that these hold between them. Pages that a live replay shares count in part.
    pub fn footprint(snapshots: &[&Self]) -> u64 {
        let private =
            Self::distinct_memories(snapshots).into_values().map(|it| it.usage().proportional);
        private.chain(snapshots.iter().map(|snapshot| snapshot.object_bytes())).sum()
    }

    fn memories(&self) -> impl Iterator<Item = &Rc<Memory>> {
        self.machine.spaces.values().map(|(memory, _)| memory)
    }

    /// By their addresses.
    fn distinct_memories<'a>(snapshots: &[&'a Self]) -> BTreeMap<usize, &'a Rc<Memory>> {
        let all = snapshots.iter().flat_map(|snapshot| snapshot.memories());
        all.map(|memory| (Rc::as_ptr(memory).addr(), memory)).collect()
    }
}

impl Replay {
    pub fn snapshot(&mut self) -> Result<ReplaySnapshot, ReplayError> {
        let machine = self.machine.snapshot().map_err(ReplayError::Machine)?;
        Ok(ReplaySnapshot { position: self.position.clone(), machine, cursor: self.cursor.clone() })
    }

    pub fn restore(&mut self, snapshot: &ReplaySnapshot) -> Result<(), ReplayError> {
        self.machine.restore(&snapshot.machine).map_err(ReplayError::Machine)?;
        self.cursor = snapshot.cursor.clone();
        self.set_position(snapshot.position.clone());
        Ok(())
    }

    /// The time that a snapshot would cost beyond its forks.
    pub fn snapshot_penalty(&self) -> Duration {
        self.machine.snapshot_penalty()
    }

    /// At least the private memory that a snapshot would hold, and earlier ones do not.
    pub fn unsaved_bytes(&self) -> u64 {
        self.machine.unsaved_bytes()
    }

    /// The bytes in objects that can change, which a snapshot copies at once.
    pub fn shared_bytes(&self) -> u64 {
        self.machine.objects.changeable_bytes()
    }

    /// The memory of its live helpers.
    pub fn usage(&self) -> Usage {
        self.machine.usage()
    }
}
