//! The host process of one guest process.
//!
//! Its parent is the process of its guest parent, or the recorder, which also adopts orphans. It stays a
//! zombie for as long as the guest's does, so its pid is never another's while the kernel uses it.

#![allow(unsafe_code)] // system calls that have no safe wrapper

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use hindsight_replay_log::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, Signal, kill_process, pidfd_open};

use super::lifeline::Lifeline;
use crate::error::{Doing, VmmError};

pub struct HostProcess {
    pub pid: Pid,
    /// The process that made it, unless that is the recorder.
    pub parent: Option<Pid>,
    pub pidfd: OwnedFd,
    /// An outsider has stopped it, and nobody is known to have continued it.
    pub is_halted: Cell<bool>,
    pub lifeline: RefCell<Option<Rc<Lifeline>>>,
    /// The numbers of its tasks.
    pub tasks: RefCell<BTreeSet<usize>>,
    /// The guest's soft `RLIMIT_NOFILE`, and the host's hard one.
    pub descriptor_limits: Cell<[u64; 2]>,
    cpu_time: Cell<Duration>,
}

pub fn host_pid(pid: Pid) -> rustix::process::Pid {
    rustix::process::Pid::from_raw(pid.0).expect("a process's id is positive")
}

impl HostProcess {
    /// It is like `maker` in what a fork inherits.
    pub fn new(pid: Pid, parent: Option<Pid>, maker: Option<&Self>) -> Result<Rc<Self>, VmmError> {
        let pidfd = pidfd_open(host_pid(pid), PidfdFlags::empty());
        let pidfd = pidfd.inspect_err(|_| _ = kill_process(host_pid(pid), Signal::KILL));
        Ok(Rc::new(Self {
            pid,
            parent,
            pidfd: pidfd.doing("watch a guest's process")?,
            is_halted: Cell::new(false),
            lifeline: maker.map(|it| it.lifeline.clone()).unwrap_or_default(),
            tasks: RefCell::default(),
            cpu_time: Cell::default(),
            descriptor_limits: maker.map(|it| it.descriptor_limits.clone()).unwrap_or_default(),
        }))
    }

    /// Sends one of its tasks a signal that the runtime knows for ours, and does not pass on.
    pub fn signal_task(&self, tid: Pid, signal: i32) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid.0, tid.0, signal) };
    }

    /// The processor time that it has had since this was last asked.
    pub fn take_cpu_time(&self) -> Option<Duration> {
        self.cpu_time().map(|now| now.saturating_sub(self.cpu_time.replace(now)))
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        const CPUCLOCK_SCHED: i32 = 2;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it fills one `struct timespec`.
        let result = unsafe { libc::clock_gettime(!self.pid.0 << 3 | CPUCLOCK_SCHED, &mut time) };
        let now = Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?);
        (result == 0).then_some(now)
    }

    /// Lets it run, if an outsider has stopped it. The kernel keeps the guest stopped if it should be.
    pub fn resume(&self) {
        if self.is_halted.take() {
            self.signal_task(self.pid, libc::SIGCONT);
        }
    }

    pub fn is_stopped(&self) -> bool {
        let text = std::fs::read(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        text.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" T"))
    }
}

/// A process that has been sent `SIGKILL`. Once this is dropped, it has closed its descriptors and given up its locks.
pub struct Dying(Rc<HostProcess>);

impl Dying {
    pub(super) fn new(process: Rc<HostProcess>) -> Self {
        let _ = kill_process(host_pid(process.pid), Signal::KILL);
        Self(process)
    }
}

impl Drop for Dying {
    fn drop(&mut self) {
        let _ = rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&self.0.pidfd, PollFlags::IN)], None)
        });
        self.0.lifeline.take();
    }
}
