//! Guests as real processes of the host's, which they are under `record`.
//!
//! Linux then has a guest's descriptors, directories, credentials, locks and System V objects, and the guest's
//! own process makes the calls on those. The kernel keeps what it has in any world: memory, signals, timers,
//! parents, sessions and terminals. It also keeps a table of the few files that it models, and borrows any
//! other from the process when it must look at one.

mod credentials;
mod files;
mod herd;
mod ids;
mod life;
mod notices;
mod robust;
mod run;

use std::collections::BTreeMap;

use hindsight_vmm::{HostThread, Pid, VmmError};

use self::herd::Herds;
pub use self::herd::Membership;
pub use self::ids::Ids;
pub use self::robust::Held;
use self::run::UnderWay;
use crate::kernel::Kernel;
use crate::task::Task;
use crate::world::FileId;

#[derive(Default)]
pub struct Host {
    pub ids: Ids,
    pub has_fast_path: bool,
    /// An outsider has stopped the first process by the host's id of it, and will continue it by that.
    pub is_first_halted: bool,
    /// What every process really executes.
    pub runtime: FileId,
    /// The most threads that run at a time.
    pub cores: usize,
    pub herds: Herds,
    pub leftovers: Leftovers,
    /// The threads whose slices have begun, and have not been taken up.
    under_way: BTreeMap<Pid, UnderWay>,
    /// The scheduler's count of changes to its pollers, if the world watches their files.
    watched: Option<u64>,
}

/// Whether the user has been told of the processes that outlive the first.
#[derive(Clone, Copy, Default)]
pub enum Leftovers {
    #[default]
    Unseen,
    Due(std::time::Duration),
    Named,
}

impl Kernel {
    pub fn is_real(&self) -> bool {
        self.machine.board().is_some()
    }
}

impl Task<'_> {
    pub fn is_real(&self) -> bool {
        self.kernel.is_real()
    }

    /// The host's thread of a real one.
    pub fn host(&self) -> Result<HostThread<'_>, VmmError> {
        self.kernel.machine.host(self.id)
    }
}
