//! An address space, and running a thread in it.

mod access;
mod aliases;
mod anchor;
mod calls;
mod code;
mod deferred;
mod direct;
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
mod trace;
mod watch;
mod windows;

use hindsight_abi::fast_path::CallMode;
use hindsight_translator::{VectorState, VirtualCpu};

pub use self::access::whole;
pub use self::anchor::is_near;
pub use self::fault::{Fault, PageFaultKind};
pub use self::host::{Host, Setup};
pub use self::memory::{Contents, Memory, Runs, Scan};
pub use self::processor::{CacheEntry, CacheExit, StoreHook, guest_registers};
use self::run::Run;
pub use self::run::{DIRECT_BUDGET, RelayStop, RunContext, RunExit, RunMode};
pub use self::saved_code::SavedCode;
pub use self::shadows::Shadowed;
pub use self::tallies::{Site, Tallies, Tally};
pub use self::trace::TracePlan;
use crate::checks::Checks;

pub struct Space {
    pub memory: Memory,
    /// The vector state of the thread that runs next, if the helper's processor does not hold it yet.
    pending_vector: Option<VectorState>,
    /// How often a real thread has been asked for its vector state.
    vector_requests: u32,
    /// How often the cache had been written when the helper's processor last entered it.
    writes_seen: u64,
    /// That of the present run, in which a step's calls always leave the cache.
    call_mode: CallMode,
    /// The present run does not wait while its thread runs freely.
    may_leave: bool,
    may_go_direct: bool,
    /// The helper has entered the cache, and how it has left that has not been looked at.
    is_entered: bool,
    under_way: Option<Run>,
}

impl Space {
    pub fn new(memory: Memory) -> Self {
        let pending_vector = Some(VectorState::initial(&memory.host.setup.cpu));
        let (writes_seen, may_leave, may_go_direct, is_entered, under_way) = Default::default();
        let call_mode = CallMode::Exit;
        Self {
            memory,
            pending_vector,
            vector_requests: 0,
            writes_seen,
            call_mode,
            may_leave,
            may_go_direct,
            is_entered,
            under_way,
        }
    }

    /// Whether a run has been left with [`RunExit::UnderWay`], and not been resumed to its end.
    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub fn checks(&self) -> Option<&'static Checks> {
        self.memory.host.setup.checks
    }

    pub fn cpu(&self) -> &VirtualCpu {
        &self.memory.host.setup.cpu
    }
}
