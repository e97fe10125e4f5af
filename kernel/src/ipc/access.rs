//! Who a thread is to the objects of IPC, and what time it is to them.

use super::Access;
use crate::kernel::Kernel;
use crate::task::Task;
use crate::world::Clock;

impl Kernel {
    /// The time with which objects are stamped, in seconds since 1970.
    pub fn ipc_time(&self) -> u64 {
        self.world.now(Clock::Realtime).as_secs()
    }
}

impl Task<'_> {
    pub fn ipc_access(&self) -> Access {
        Access::new(self.pid, self.kernel.ipc_time(), &self.process().credentials)
    }
}
