//! Which [tails](super::tails) replay is known to have.

use std::collections::BTreeSet;

use hindsight_replay_log::ObjectId;

#[derive(Default)]
pub(super) struct Tails {
    /// The objects that guests can store to.
    writable: BTreeSet<ObjectId>,
    /// The objects whose tail has been logged for a mapping.
    seen: BTreeSet<ObjectId>,
}

impl Tails {
    pub fn allow_stores(&mut self, object: ObjectId) {
        self.writable.insert(object);
    }

    /// The object is being mapped. Says whether replay may lack its tail.
    pub fn note_mapping(&mut self, object: ObjectId) -> bool {
        self.seen.insert(object) || self.writable.contains(&object)
    }

    /// The object is no longer mapped.
    pub fn close(&mut self, object: ObjectId) {
        if self.writable.remove(&object) {
            self.seen.remove(&object);
        }
    }

    /// Replay may lack its tail at the next mapping.
    pub fn forget_mapping(&mut self, object: ObjectId) {
        self.seen.remove(&object);
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.close(object);
        self.seen.remove(&object);
    }
}
