//! Who acts on the world, and what the first process inherits from it.

use hindsight_vmm::Pid;

/// The four user ids, or the four group ids, of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub fs: u32,
}

/// Sets of capabilities, with bit `n` for capability `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: Ids,
    pub gid: Ids,
    pub groups: Vec<u32>,
    pub capabilities: Capabilities,
}

/// The process on whose behalf the world acts.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub credentials: &'a Credentials,
    pub umask: u32,
}

/// A resource limit, where `u64::MAX` is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
}

/// What the first process starts with.
#[derive(Clone, Debug)]
pub struct Inherited {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    /// No process outside has a pid this high.
    pub pid_max: i32,
    pub credentials: Credentials,
    /// Indexed by `RLIMIT_*`.
    pub limits: [Limit; 16],
    pub umask: u32,
    /// Bit `n - 1` stands for signal `n`.
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    pub nice: i32,
    /// The mask that `sched_getaffinity` gives.
    pub cpus: Vec<u8>,
}

impl Inherited {
    /// The user who started the run, as one who calls the world.
    pub fn caller(&self) -> Caller<'_> {
        Caller { credentials: &self.credentials, umask: self.umask }
    }
}

pub const ALL_CAPABILITIES: u64 = (1 << 41) - 1;
