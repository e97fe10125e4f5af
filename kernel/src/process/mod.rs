//! A process, and what its threads share.
//!
//! A process lives while it has a thread. The thread whose id is the pid may end before the others.

mod accounting;
pub mod clone;
mod family;
mod job;
mod parent;
pub mod pidfd;
pub mod table;
pub mod thread;
mod usage;
mod watchers;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{Pid, SpaceId};

pub use self::family::{Change, Family};
pub use self::usage::{Rusage, Usage};
pub use self::watchers::Watchers;
use crate::credentials::{Capability, IdChange};
use crate::namespace::PidNamespace;
use crate::signal::{ProcessSignals, Signal};
use crate::terminal::TerminalId;
use crate::world::{ALL_CAPABILITIES, Contents, Credentials, Ids, Limit};

pub const DEFAULT_TIMER_SLACK_NANOS: u64 = 50_000;

/// A thread group, and what its threads share.
pub struct Process {
    pub space: SpaceId,
    pub threads: BTreeSet<Pid>,
    pub parent: Pid,
    pub family: Family,
    pub group: Pid,
    pub session: Pid,
    pub terminal: Option<TerminalId>,
    /// The signal that has stopped it.
    pub stopped: Option<Signal>,
    pub watchers: Watchers,
    /// The program that it runs. A zombie has none.
    pub executable: Option<Rc<Contents>>,
    pub credentials: Credentials,
    /// What those come to for the recorder, if it is in another user namespace.
    pub outer_credentials: Option<Credentials>,
    pub pids: PidNamespace,
    /// The last change to its user ids, and the thread that made it.
    pub last_uid_change: Option<(Pid, IdChange)>,
    pub limits: [Limit; 16],
    pub signals: ProcessSignals,
    pub attributes: Attributes,
    /// When it started, on the boot clock.
    pub started: Duration,
    /// What its threads have used, those that have ended included.
    pub cpu_time: Duration,
    /// The largest estimated resident size of any address space that it has left.
    pub most_resident_bytes: u64,
}

impl Process {
    /// The soft limit on a resource.
    pub fn limit(&self, resource: u32) -> u64 {
        self.limits.get(resource as usize).map_or(u64::MAX, |limit| limit.soft)
    }

    /// The capabilities that survive exec without root.
    pub fn ambient_capabilities(&self) -> u64 {
        let sets = self.credentials.capabilities;
        self.attributes.ambient_set & sets.permitted & sets.inheritable
    }

    pub fn is_capable(&self, capability: Capability) -> bool {
        // A user namespace owns no resources.
        let is_global = matches!(capability, Capability::SysNice | Capability::SysResource);
        self.credentials.is_capable(capability) && !(is_global && self.outer_credentials.is_some())
    }
}

/// What `prctl` and `personality` set.
#[derive(Clone)]
pub struct Attributes {
    pub dumpable: bool,
    pub keep_capabilities: bool,
    pub no_new_privileges: bool,
    pub subreaper: bool,
    pub no_huge_pages: bool,
    pub parent_death_signal: u8,
    pub bounding_set: u64,
    /// Only the capabilities that are also permitted and inheritable count.
    pub ambient_set: u64,
    pub timer_slack_nanos: u64,
    pub personality: u32,
    /// But for `SECBIT_KEEP_CAPS`. Only a real process has any.
    pub secure_bits: u64,
    /// `PR_SET_MDWE` and `PR_MCE_KILL`.
    pub write_execute: u64,
    pub machine_check_policy: u64,
}

impl Attributes {
    /// Exec gave the recorder its bounding set if it is root, and otherwise its ambient set.
    pub fn inherited(credentials: &Credentials) -> Self {
        let permitted = credentials.capabilities.permitted;
        if credentials.uid.has_root() {
            Self { bounding_set: permitted, ..Self::default() }
        } else {
            Self { ambient_set: permitted, ..Self::default() }
        }
    }

    /// `prctl(2)`: what a change of the effective or file system id resets.
    pub fn note_change(&mut self, old: Ids, new: Ids) {
        if (old.effective, old.fs) != (new.effective, new.fs) {
            (self.dumpable, self.parent_death_signal) = (false, 0);
        }
    }
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            dumpable: true,
            keep_capabilities: false,
            no_new_privileges: false,
            subreaper: false,
            no_huge_pages: false,
            parent_death_signal: 0,
            bounding_set: ALL_CAPABILITIES,
            ambient_set: 0,
            timer_slack_nanos: DEFAULT_TIMER_SLACK_NANOS,
            personality: 0,
            secure_bits: 0,
            write_execute: 0,
            machine_check_policy: libc::PR_MCE_KILL_DEFAULT as u64,
        }
    }
}
