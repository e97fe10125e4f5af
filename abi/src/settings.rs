//! What the VMM tells the runtime in memory that the helper, and so the guest, cannot write.

use crate::direct::DirectSettings;
use crate::fast_path::CallSettings;
use crate::relay::{MOST_ROUTES, Route};
use crate::{Word, Word32};

#[repr(C)]
pub struct Settings {
    /// The vCPU's descriptor, or zero where code runs in the helper itself.
    pub vcpu: Word,
    /// That of the file with copies of small stored files, in the task that has the turn.
    pub arena: Word,
    /// The components that `xsave` moves.
    pub xcr0: Word,
    /// The VMM's process id.
    pub parent: Word,
    /// If not zero, a new helper keeps the descriptors that it has inherited from this number on.
    pub kept_from: Word,
    /// Set if the helper is a guest's own process, and holds its descriptors.
    pub is_real: Word,
    /// Set once it has mapped [`crate::layout::BOARD`], whose bell then wakes the VMM.
    pub has_board: Word,
    /// Set if the host's vDSO lies at [`crate::layout::HOST_VDSO`].
    pub has_host_vdso: Word,
    /// As [`crate::board::Board::saves_vectors`], for this space alone.
    pub saves_vectors: Word,
    /// The [`crate::task::TaskSlot`] of the task that has the turn.
    pub task: Word,
    /// The top of that task's stack.
    pub host_stack: Word,
    /// The top of the stack on which the cache is left.
    pub exit_stack: Word,
    /// The helper maps [`crate::layout::DIRECTORY`] up to here. It may grow while the helper runs.
    pub directory_end: Word,
    pub run: RunSettings,
    pub direct: DirectSettings,
    pub calls: CallSettings,
    /// How many of [`Self::watched`] are in use. Between them they hold all the watched memory.
    pub watched_count: Word32,
    pub watched: [WatchedRange; MOST_WATCHED],
    /// The last two are never in use.
    pub routes: [Route; MOST_ROUTES + 2],
    pub copies: [MemoryCopy; MOST_COPIES],
}

pub const MOST_WATCHED: usize = 32;
pub const MOST_COPIES: usize = 16;

/// These are set for each run, so they have a cache line to themselves.
#[repr(C, align(64))]
pub struct RunSettings {
    /// The most ticks that a counter gets at a time, less one.
    pub most_share: Word,
    /// If not zero, the timestamp counts for which the run may go on after its first refill.
    pub time_limit: Word,
    /// The ticks that the run was granted.
    pub budget: Word,
    /// Unless it is set, the sites of assertions do not enter their bodies.
    pub evaluates_sites: Word,
    /// Unless it is set, checks do not run.
    pub evaluates_checks: Word,
    /// The fuel that each assertion starts with.
    pub full_fuel: Word,
    /// [`crate::layout::CONDITIONS`] is in use.
    pub has_conditions: Word,
}

#[repr(C)]
pub struct WatchedRange {
    pub start: Word,
    pub end: Word,
}

/// Both addresses are the helper's.
#[repr(C)]
pub struct MemoryCopy {
    pub destination: Word,
    pub source: Word,
    pub len: Word,
}
