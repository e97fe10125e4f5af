//! A thread, and what it does not share with the rest of its process.

use std::time::Duration;

use hindsight_vmm::{Pid, ThreadId, UserAddr};

use crate::entry::UserDispatch;
use crate::file::Files;
use crate::namespace::{IpcNamespace, PidNamespace};
use crate::seccomp::Seccomp;
use crate::signal::{SigSet, ThreadSignals};
use crate::syscall::time::Sleep;
use crate::trace::ThreadTrace;
use crate::wait::Continuation;

/// The longest thread name, without its terminator.
pub const NAME_MAX: usize = 15;

pub struct Thread {
    pub id: ThreadId,
    pub pid: Pid,
    pub tid: Pid,
    pub name: Vec<u8>,
    pub files: Files,
    pub signals: ThreadSignals,
    /// The rest of the system call that it is blocked in.
    pub continuation: Option<Continuation>,
    pub sched_attr: SchedAttr,
    /// The word that is cleared, and woken as a futex, when the thread ends.
    pub clear_tid: UserAddr,
    pub robust_list: UserAddr,
    /// Those on its list that the kernel would have to release if an outsider killed it now.
    pub held_locks: Vec<crate::host::Held>,
    /// It is blocked in `wait4` or `waitid`.
    pub awaits_children: bool,
    /// It is blocked in a poll of the host's.
    pub polls_host: bool,
    pub herd: crate::host::Membership,
    /// The thread that waits in `vfork` until this one ends or execs.
    pub vfork_parent: Option<Pid>,
    /// The thread that this one waits for in `vfork`. Until then only a signal that kills counts.
    pub vfork_child: Option<Pid>,
    pub trace: ThreadTrace,
    pub sandbox: Sandbox,
    pub dispatch: Option<UserDispatch>,
    /// For `restart_syscall`.
    pub sleep: Option<Sleep>,
    pub cpu_time: Duration,
}

/// What a thread has asked of the scheduler. It can read these back, but they decide nothing.
#[derive(Clone, Default)]
pub struct SchedAttr {
    pub nice: i32,
    pub policy: i32,
    pub priority: i32,
    pub io_priority: u16,
    /// One bit for each CPU.
    pub affinity: Vec<u8>,
}

impl Thread {
    pub fn new(
        id: ThreadId,
        pid: Pid,
        tid: Pid,
        mask: SigSet,
        sched_attr: SchedAttr,
        files: Files,
    ) -> Self {
        Self {
            id,
            pid,
            tid,
            name: Vec::new(),
            files,
            signals: ThreadSignals::new(mask),
            continuation: None,
            sched_attr,
            clear_tid: UserAddr(0),
            robust_list: UserAddr(0),
            held_locks: Vec::new(),
            awaits_children: false,
            polls_host: false,
            herd: Default::default(),
            vfork_parent: None,
            vfork_child: None,
            trace: ThreadTrace::default(),
            sandbox: Sandbox::default(),
            dispatch: None,
            sleep: None,
            cpu_time: Duration::ZERO,
        }
    }
}

/// What confines a thread, its children and its later programs.
#[derive(Clone, Default)]
pub struct Sandbox {
    pub seccomp: Seccomp,
    pub is_landlocked: bool,
    /// `None` if that is its process's own.
    pub childrens_pids: Option<PidNamespace>,
    pub ipc: IpcNamespace,
}
