//! An address space, and running a thread in it.

mod access;
mod aliases;
mod calls;
mod code;
mod deferred;
mod fault;
mod guards;
mod host;
mod life;
mod memory;
mod processor;
mod run;
mod saved_code;
mod shadows;
mod tallies;
mod watch;
mod windows;

use hindsight_translator::{VectorState, VirtualCpu};

pub use self::calls::Calls;
pub use self::fault::{Fault, PageFaultKind};
pub use self::host::{Host, Setup};
pub use self::memory::{Contents, Memory};
pub use self::processor::{CacheEntry, CacheExit, StoreHook, guest_registers};
pub use self::run::{RelayStop, RunContext, RunExit, RunMode};
pub use self::saved_code::SavedCode;
pub use self::shadows::Shadowed;
pub use self::tallies::{Site, Tallies, Tally};
use crate::checks::Checks;

pub struct Space {
    pub memory: Memory,
    /// The vector state of the thread that runs next, if the helper's processor does not hold it yet.
    pending_vector: Option<VectorState>,
    /// How often the cache had been written when the helper's processor last entered it.
    writes_seen: u64,
}

impl Space {
    pub fn new(memory: Memory) -> Self {
        let pending_vector = Some(VectorState::initial(&memory.host.setup.cpu));
        Self { memory, pending_vector, writes_seen: 0 }
    }

    pub fn checks(&self) -> Option<&'static Checks> {
        self.memory.host.setup.checks
    }

    pub fn cpu(&self) -> &VirtualCpu {
        &self.memory.host.setup.cpu
    }
}
