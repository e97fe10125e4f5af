//! Vector clocks whose time is the number of a record.
//!
//! A replay is serial, so that number serves every thread. What a thread has done at one record happens before another
//! thread's present if the other's clock has at least that number for it.

/// A thread's index in every clock. It is used again after the thread has ended.
pub type Slot = usize;

#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    #[inline]
    pub fn get(&self, slot: Slot) -> u64 {
        self.0.get(slot).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, slot: Slot, record: u64) {
        self.0.resize(self.0.len().max(slot + 1), 0);
        self.0[slot] = self.0[slot].max(record);
    }

    pub fn join(&mut self, other: &Self) {
        self.join_until(other, u64::MAX);
    }

    /// Takes only as much of `other` as it can have known at this record.
    pub fn join_until(&mut self, other: &Self, record: u64) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = (*own).max(record.min(*other));
        }
    }
}
