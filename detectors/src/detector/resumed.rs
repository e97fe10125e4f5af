//! Raising no false alarm in a recording that starts from a snapshot.
//!
//! Its heaps have blocks that are not known, and its threads are in calls whose beginning was not seen. Any of those may
//! allocate or synchronize. So the return from such a call of a library is taken to have done both.

use hindsight_vmm::SpaceId;

use super::running::Running;
use super::{Detector, Space, Unchecked};
use crate::heap::Heap;

impl Detector {
    /// Call before it has any thread.
    pub(super) fn resume_spaces(&mut self, spaces: impl Iterator<Item = SpaceId>) {
        let mut spaces = spaces.peekable();
        self.unchecked.extend(spaces.peek().map(|_| Unchecked::OldBlocks));
        self.spaces.extend(
            spaces.map(|space| (space, Space { heap: Heap::partial(), ..Space::default() })),
        );
    }
}

impl Running<'_> {
    /// Whether it runs in a function that was called before the snapshot.
    pub(super) fn is_in_old_frame(&self) -> bool {
        self.thread.is_old && self.thread.calls.callers().next().is_none()
    }

    /// It has returned from such a function, at `rip`.
    #[cold]
    pub(super) fn leave_old_frame(&mut self, rip: u64, result: Option<u64>, record: u64) {
        let zone = self.zone(rip);
        if zone.is_allocator
            || result.is_some_and(|it| zone.is_libc && !self.space.heap.is_clear(it, 1))
        {
            self.space.heap.forget_gaps();
        }
        if self.common.plan.wanted.races && (zone.is_libc || zone.is_allocator || zone.is_loader) {
            self.common.races.meet_all(self.thread.slot, record);
        }
    }
}
