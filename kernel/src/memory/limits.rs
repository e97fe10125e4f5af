//! The size of an address space, and the limits on it.

use hindsight_vmm::{AddrRange, Backing, RegionMap, SpaceId};

use super::{STACK_TOP, stack_range};
use crate::error::SysResult;
use crate::kernel::Kernel;
use crate::task::Task;

impl Task<'_> {
    /// Extends the main stack, which is mapped whole, to a raised `RLIMIT_STACK`.
    pub fn grow_stack(&mut self) -> SysResult<()> {
        let wanted = stack_range(self.process().limit(libc::RLIMIT_STACK));
        let added = AddrRange { start: wanted.start, end: self.address_space().stack.start };
        let regions = self.regions()?;
        if !added.is_empty()
            && regions.is_free(added)
            && let Some(stack) = regions.find(added.end)
        {
            self.kernel.machine.map(self.space, added, stack.protection, Backing::Anonymous)?;
            self.address_space().stack = wanted;
        }
        Ok(())
    }

    /// Whether `RLIMIT_AS` leaves room for `bytes` more. The main stack is mapped whole, where Linux
    /// counts only what it has grown to, so it is left out.
    pub fn may_map(&self, bytes: u64) -> SysResult<bool> {
        let limit = self.process().limit(libc::RLIMIT_AS);
        Ok(limit == u64::MAX || mapped_bytes(self.regions()?).saturating_add(bytes) <= limit)
    }
}

fn mapped_bytes(regions: &RegionMap) -> u64 {
    let counted = regions.iter().filter(|region| region.range.end != STACK_TOP);
    counted.map(|region| region.range.len()).sum()
}

impl Kernel {
    /// An estimate from above: all that the space can access, apart from its main stack.
    pub fn resident_bytes(&self, space: SpaceId) -> u64 {
        let regions = self.machine.regions(space).into_iter().flat_map(|regions| regions.iter());
        let counted = regions
            .filter(|region| region.protection.allows_loads() && region.range.end != STACK_TOP);
        counted.map(|region| region.range.len()).sum()
    }
}
