//! What the user is shown of a run whose time is up.

use hindsight_vmm::{Pid, Recorder, SpaceId, ThreadId};

/// A thread that was alive when the time ran out.
pub struct LiveThread {
    pub id: ThreadId,
    pub space: SpaceId,
    pub pid: Pid,
    pub tid: Pid,
    pub name: Vec<u8>,
    /// It waits in the system call whose number is in `rax`.
    pub is_blocked: bool,
    pub is_stopped: bool,
}

/// Looks at the threads, and changes nothing.
pub type OnTimeout = Box<dyn FnOnce(&mut Recorder, &[LiveThread])>;
