//! What fork does with memory.

use hindsight_vmm::{SpaceId, USER_RANGE};

use super::Marks;
use crate::error::SysResult;
use crate::task::Task;

impl Task<'_> {
    /// Finishes the address space of a child, which starts as a copy of this one.
    pub fn bequeath_memory(&mut self, space: SpaceId) -> SysResult<()> {
        let mut layout = self.address_space().clone();
        layout.locks_new_mappings = false;
        for (range, marks) in self.marks(USER_RANGE) {
            if marks.locked {
                layout.marks.insert(range.start.0..range.end.0, Marks { locked: false, ..marks });
            }
            if marks.omitted_by_fork {
                self.kernel.machine.unmap(space, range)?;
                layout.marks.remove(range.start.0..range.end.0);
            } else if marks.wiped_by_fork {
                self.kernel.machine.discard(space, range)?;
            }
        }
        self.kernel.spaces.insert(space, layout);
        Ok(())
    }
}
