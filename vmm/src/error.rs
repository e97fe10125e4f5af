//! Failures of the machine. What the guest does wrong is a [`crate::Fault`], not one of these.

use std::io;
use std::ops::Range;

use hindsight_replay_log::{AddrRange, LogError, ObjectId, SpaceId, ThreadId, UserAddr};
use rustix::process::{Resource, getrlimit};

#[derive(Debug, thiserror::Error)]
pub enum VmmError {
    /// Nothing was changed or logged, so a kernel can pass this on to the guest.
    #[error("the host refused a mapping or a process: {}{}", .0, limits_behind(.0))]
    Refused(io::Error),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the {platform} platform is unavailable: {reason}")]
    Unavailable { platform: &'static str, reason: String },
    #[error("this processor lacks features that the recording uses: {}", .0.join(", "))]
    MissingFeatures(Vec<String>),
    #[error("cannot {action}: {source}{}", limits_behind(source))]
    Host { action: &'static str, source: io::Error },
    #[error("the process that holds the guest's memory is gone; was it killed for lack of memory?")]
    HelperDied,
    #[error("KVM stopped the guest with exit reason {reason} and result {result}")]
    Kvm { reason: u64, result: i64 },
    #[error(
        "vm.memfd_noexec forbids running a helper process from memory, and neither the temporary \
         directory nor the cache can hold a program; set TMPDIR to a directory that can"
    )]
    NoPlaceForHelper,
    #[error(
        "this kernel seals the vDSO (CONFIG_MSEAL_SYSTEM_MAPPINGS), which a guest must not have; \
         with that option, Hindsight needs Linux 6.17"
    )]
    SealedVdso,
    #[error(
        "the program stored through a wild pointer to {:#x}-{:#x}, which is Hindsight's own memory; \
         natively it would have got SIGSEGV",
        .0.start,
        .0.end
    )]
    WildStore(Range<u64>),
    #[error(
        "translated code stopped unexpectedly at {0:#x}; did the guest write to Hindsight's reserved range?"
    )]
    Corrupted(u64),
    #[error("the run does not start as the earlier ones did")]
    Strayed,
    #[error("an address space was to be changed while it ran")]
    UnderWay,
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

/// Names the limits of this process that may have caused `error`.
fn limits_behind(error: &io::Error) -> String {
    let limits: &[_] = match error.raw_os_error() {
        Some(libc::ENOMEM) => &[(Resource::As, 'v', 1024), (Resource::Data, 'd', 1024)],
        Some(libc::EAGAIN) => &[(Resource::Nproc, 'u', 1)],
        _ => &[],
    };
    let name = |&(resource, option, unit): &(Resource, char, u64)| {
        Some(format!("; `ulimit -{option}` is {}", getrlimit(resource).current? / unit))
    };
    limits.iter().filter_map(name).collect()
}

pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

impl VmmError {
    /// For a change that leaves nothing behind if the host is short of something.
    pub(crate) fn into_refusal(self) -> Self {
        match self {
            Self::Host { source, .. } if is_shortage(&source) => Self::Refused(source),
            error => error,
        }
    }
}

/// A change that makes no sense for the machine as it is.
#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("it names pages that its file does not have")]
    Pages,
    #[error("there is no thread {0}")]
    NoThread(ThreadId),
    #[error("there is no address space {0}")]
    NoSpace(SpaceId),
    #[error("there is no memory object {0}")]
    NoObject(ObjectId),
    #[error("{0} exists already")]
    Exists(&'static str),
    #[error("address space {0} still has threads")]
    InUse(SpaceId),
    #[error("{0} cannot be mapped")]
    Range(AddrRange),
    #[error("{0} is not all mapped")]
    NotMapped(AddrRange),
    #[error("memory at {0} is not accessible")]
    Inaccessible(UserAddr),
    #[error("memory object {0} cannot change like that")]
    ObjectChange(ObjectId),
    #[error("the registers cannot hold these values")]
    Registers,
    #[error("no instruction is waiting for an answer")]
    NoQuery,
}

/// Names the step at which a host call failed.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T, VmmError>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T, VmmError> {
        self.map_err(|source| VmmError::Host { action, source: source.into() })
    }
}
