//! The namespaces of real processes.
//!
//! All but those of pids are the host's own, and the kernel only keeps up with what they change of a process's credentials
//! and directories. Pid namespaces are the kernel's, as parents, signals and `/proc` are: to the host, no guest is in one.

mod ids;
mod life;
mod pids;

use std::collections::BTreeMap;

use hindsight_vmm::ObjectId;

pub use self::pids::{PidNamespace, PidNamespaces};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum IpcNamespace {
    #[default]
    Recorders,
    /// One that a guest has made, by our number for it. Its segments are memory of the guests' own.
    Made(u64),
    /// The recorder cannot attach its segments, so neither can guests.
    Joined,
}

#[derive(Default)]
pub struct Namespaces {
    pub pids: PidNamespaces,
    ipc_count: u64,
    /// Those of [`IpcNamespace::Made`] that have been attached and not removed.
    pub segments: BTreeMap<(u64, i32), ObjectId>,
}
