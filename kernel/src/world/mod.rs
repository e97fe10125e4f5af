//! Everything outside the guest: clocks, entropy, files, sockets and the signals of strangers.
//!
//! The kernel learns about the outside only through [`World`], and through a real process's own calls.
//! Flags, modes and structures are
//! Linux's own. Only [`World::wait`] and [`World::suspend`] sleep: any other method that would
//! have to fails with `EAGAIN`, whether or not the guest asked for `O_NONBLOCK`.

mod descriptors;
mod file_system;
mod identity;
pub mod ioctl;
mod network;
mod simulated;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use hindsight_vmm::Pid;

pub use self::descriptors::*;
pub use self::file_system::*;
pub use self::identity::*;
pub use self::network::*;
pub use self::simulated::*;

use crate::errno::Errno;

/// A result whose error is the guest's to handle, as those of a world all are.
pub type ErrnoResult<T> = Result<T, Errno>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Realtime,
    Monotonic,
    MonotonicRaw,
    Boottime,
    Tai,
}

/// Events to wait for on one handle, and those that happened, as in `struct pollfd`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Interest {
    pub handle: Handle,
    pub events: i16,
    pub ready: i16,
}

impl Interest {
    pub fn new(handle: Handle, events: i16) -> Self {
        Self { handle, events, ready: 0 }
    }
}

/// What only a simulated world does. On the host, a guest's own process does it.
pub trait Model: FileChanges + FileControls + Connections {}

pub trait World: FileSystem + Descriptors + Network {
    /// On the host, a call gets here only to change something in `/proc` that is made up.
    fn model(&self) -> ErrnoResult<&dyn Model> {
        Err(Errno::EPERM)
    }

    fn now(&self, clock: Clock) -> Duration;
    fn resolution(&self, clock: Clock) -> Duration;
    /// The answer to `rdtsc`.
    fn timestamp(&self) -> u64;
    fn fill_random(&self, buf: &mut [u8]);
    /// Bytes with which the C library hardens its stack and heap, and on which nothing else depends.
    fn fill_hardening_key(&self, buf: &mut [u8]) {
        self.fill_random(buf);
    }
    /// A `struct utsname`.
    fn uname(&self) -> [u8; 390];
    /// A `struct sysinfo`.
    fn sysinfo(&self) -> [u8; 112];
    fn inherited(&self) -> &Inherited;
    /// Whether a signal from outside may be waiting. Cheap enough to ask at every stop.
    fn has_signal(&self) -> bool;
    /// The `siginfo_t` of the oldest signal from outside.
    fn take_signal(&self) -> Option<[u8; 128]>;
    /// Whether the signal just taken was sent to the recorder's whole process group.
    fn was_sent_to_group(&self, signal: u8) -> bool;
    /// Whether the id is that of the recorder, or of a thread or process that works for it. Guests
    /// neither see nor signal those.
    fn is_recorders_own(&self, id: Pid) -> bool;
    /// Runs `action` with the caller's rights.
    fn act_as(&self, _who: Caller, action: &mut dyn FnMut()) -> ErrnoResult<()> {
        action();
        Ok(())
    }

    /// Whether the recorder was started with POSIX locks on the file.
    fn has_inherited_locks(&self, _file: FileId) -> bool {
        false
    }

    /// `F_GETLK` or `F_SETLK` for the owner of those locks.
    fn use_inherited_locks(
        &self,
        _file: Handle,
        _command: i32,
        _lock: &mut RangeLock,
    ) -> ErrnoResult<()> {
        Err(Errno::ENOLCK)
    }

    /// The recorder's descriptor behind the handle.
    fn descriptor(&self, _handle: Handle) -> ErrnoResult<BorrowedFd<'_>> {
        Err(Errno::EBADF)
    }

    /// Has the recorder woken once, when one of these is ready. They take the place of any earlier ones.
    /// With none, it returns once the watch keeps no file open.
    fn watch(&self, _interests: &[Interest]) {}

    /// Stops the recorder as `signal` would, until it is continued.
    fn suspend(&self, signal: u8);
    /// Says whether the guest that is about to use a terminal ignores or blocks `SIGTTIN` and
    /// `SIGTTOU`, which decides what a background process may do with it.
    fn mute_terminal_signals(&self, input: bool, output: bool);

    /// Sleeps until an interest is ready, the timeout passes or a signal comes from outside.
    fn wait(&self, interests: &mut [Interest], timeout: Option<Duration>);
}
