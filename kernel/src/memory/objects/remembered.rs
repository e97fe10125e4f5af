//! The objects of files that are no longer mapped, kept in case they are mapped again.
//!
//! Replay has their pages already, so only what has changed meanwhile is logged then. They hold no
//! descriptor, and so keep no file from being removed, executed or unmounted.

use std::collections::BTreeMap;

use hindsight_vmm::ObjectId;

const MOST_OBJECTS: usize = 256;
/// The memory that they may take at replay, apart from that of the latest.
const MOST_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Remembered {
    /// Oldest first, each with its memory.
    by_age: BTreeMap<u64, (ObjectId, u64)>,
    ages: BTreeMap<ObjectId, u64>,
    bytes: u64,
}

impl Remembered {
    pub fn contains(&self, object: ObjectId) -> bool {
        self.ages.contains_key(&object)
    }

    /// The object takes `bytes` of memory, and its last mapping had `mapped` of them. Gives the objects
    /// that there is no room for.
    pub fn insert(&mut self, object: ObjectId, bytes: u64, mapped: u64) -> Vec<ObjectId> {
        self.remove(object);
        // A window that moves through a huge file must not gather all of it.
        if bytes > MOST_BYTES.max(mapped.saturating_mul(2)) {
            return vec![object];
        }
        let mut evicted = Vec::new();
        while let Some((_, &(oldest, _))) = self.by_age.first_key_value()
            && (self.ages.len() >= MOST_OBJECTS || self.bytes > MOST_BYTES)
        {
            self.remove(oldest);
            evicted.push(oldest);
        }
        let age = self.by_age.last_key_value().map_or(0, |(age, _)| age + 1);
        self.by_age.insert(age, (object, bytes));
        self.ages.insert(object, age);
        self.bytes += bytes;
        evicted
    }

    pub fn remove(&mut self, object: ObjectId) {
        let entry = self.ages.remove(&object).and_then(|age| self.by_age.remove(&age));
        self.bytes -= entry.map_or(0, |(_, bytes)| bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room_and_a_window_is_not_gathered() {
        let (mut remembered, [one, two, three]) = (Remembered::default(), [1, 2, 3].map(ObjectId));
        assert_eq!(remembered.insert(one, MOST_BYTES, MOST_BYTES), []);
        assert_eq!(remembered.insert(two, 8 * MOST_BYTES, 8 * MOST_BYTES), []);
        assert_eq!(remembered.insert(three, 1, 1), [one, two]);
        assert_eq!(remembered.insert(three, 2 * MOST_BYTES, 4096), [three]);
        assert!(!remembered.contains(three));
    }
}
