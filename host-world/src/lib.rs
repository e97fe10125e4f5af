//! The real machine as a world: what the recorder itself does there, where guests make most calls on their own.
//!
//! A [`Handle`] is a descriptor of the recorder. The crate wraps host calls,
//! so all of it may use `unsafe`.

#![allow(unsafe_code)]

mod alarm;
mod credentials;
mod describe;
mod descriptors;
mod file_system;
mod group_probe;
mod launch;
mod network;
mod outputs;
mod raw;
mod signals;
mod startup;
mod transfer;
mod watcher;

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hindsight_vmm::Pid;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::Timespec;

use self::credentials::CredentialSwitcher;
use self::group_probe::GroupProbe;
pub use self::launch::{Launch, record};
use self::outputs::Outputs;
use self::raw::syscall;
use self::signals::SignalQueue;
use self::watcher::Watcher;
use hindsight_kernel::heartbeat;
use hindsight_kernel::world::{
    Caller, Clock, ErrnoResult, FileId, Handle, Inherited, Interest, RangeLock, World,
};

struct HostWorld {
    inherited: Inherited,
    inherited_descriptors: Cell<Vec<i32>>,
    /// The descriptors through which the recorder has inherited POSIX locks.
    locked_files: Vec<(Handle, FileId)>,
    outputs: Outputs,
    switcher: CredentialSwitcher,
    proc_device: u64,
    signals: SignalQueue,
    group_probe: OnceCell<Option<GroupProbe>>,
    /// It is started when it is first needed.
    watcher: OnceCell<Option<Watcher>>,
}

impl HostWorld {
    /// Notes what the first process will inherit. It changes nothing about the recorder.
    fn new() -> io::Result<Self> {
        let inherited = startup::inherited()?;
        let descriptors = startup::inheritable_descriptors()?;
        Ok(Self {
            locked_files: startup::locked_files(&descriptors),
            outputs: Outputs::new(&descriptors),
            inherited_descriptors: Cell::new(descriptors),
            switcher: CredentialSwitcher::new(inherited.credentials.clone()),
            proc_device: rustix::fs::stat("/proc/self")?.st_dev,
            signals: SignalQueue::new()?,
            group_probe: OnceCell::new(),
            watcher: OnceCell::new(),
            inherited,
        })
    }

    /// From now on, signals sent to the recorder are kept for the guest.
    fn catch_signals(&self) {
        // Without one, a signal for the group is taken to be for the recorder alone.
        self.group_probe.get_or_init(|| GroupProbe::start().ok());
        heartbeat::note_ignored(self.inherited.ignored_signals);
        self.signals.open();
    }
}

/// Asks `clock_gettime` or `clock_getres`.
fn ask_clock(
    ask: unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> i32,
    clock: Clock,
) -> Duration {
    let id = match clock {
        Clock::Realtime => libc::CLOCK_REALTIME,
        Clock::Monotonic => libc::CLOCK_MONOTONIC,
        Clock::MonotonicRaw => libc::CLOCK_MONOTONIC_RAW,
        Clock::Boottime => libc::CLOCK_BOOTTIME,
        Clock::Tai => libc::CLOCK_TAI,
    };
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both functions write one `timespec`.
    unsafe { ask(id, &raw mut time) };
    Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec }.try_into().unwrap_or_default()
}

impl World for HostWorld {
    fn now(&self, clock: Clock) -> Duration {
        ask_clock(libc::clock_gettime, clock)
    }

    fn resolution(&self, clock: Clock) -> Duration {
        ask_clock(libc::clock_getres, clock)
    }

    fn timestamp(&self) -> u64 {
        // SAFETY: every x86-64 processor has `rdtsc`, and it touches no memory.
        unsafe { std::arch::x86_64::_rdtsc() }
    }

    fn fill_random(&self, mut buf: &mut [u8]) {
        while !buf.is_empty() {
            match getrandom(&mut *buf, GetRandomFlags::empty()) {
                Ok(len) => buf = &mut buf[len..],
                Err(rustix::io::Errno::INTR) => {}
                Err(error) => panic!("Linux has had getrandom since 3.17, but it says: {error}"),
            }
        }
    }

    fn uname(&self) -> [u8; 390] {
        let mut name = [0; 390];
        // SAFETY: the buffer is as long as `struct utsname`, so the call cannot fail either.
        let _ = unsafe { syscall!(SYS_uname, name.as_mut_ptr()) };
        name
    }

    fn sysinfo(&self) -> [u8; 112] {
        let mut info = [0; 112];
        // SAFETY: the buffer is as long as `struct sysinfo`, so the call cannot fail either.
        let _ = unsafe { syscall!(SYS_sysinfo, info.as_mut_ptr()) };
        info
    }

    fn inherited(&self) -> &Inherited {
        &self.inherited
    }

    fn has_signal(&self) -> bool {
        self.signals.has_signal()
    }

    fn take_signal(&self) -> Option<[u8; 128]> {
        self.signals.take()
    }

    fn was_sent_to_group(&self, signal: u8) -> bool {
        self.group_probe
            .get()
            .and_then(Option::as_ref)
            .is_some_and(|group_probe| group_probe.saw(signal))
    }

    fn is_recorders_own(&self, id: Pid) -> bool {
        let (recorder, none) = (self.inherited.pid.0, std::ptr::null::<u8>());
        let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: the only pointers are null. Neither call has an effect.
        unsafe {
            syscall!(SYS_tgkill, recorder, id.0, 0).is_ok()
                || syscall!(SYS_waitid, libc::P_PID, id.0, none, peek, none).is_ok()
        }
    }

    fn act_as(&self, who: Caller, action: &mut dyn FnMut()) -> ErrnoResult<()> {
        self.switcher.as_caller(who, || {
            action();
            Ok(())
        })
    }

    fn has_inherited_locks(&self, file: FileId) -> bool {
        self.locked_files.iter().any(|&(_, locked)| locked == file)
    }

    fn use_inherited_locks(
        &self,
        file: Handle,
        command: i32,
        lock: &mut RangeLock,
    ) -> ErrnoResult<()> {
        let command = if command == libc::F_GETLK { command } else { libc::F_SETLK };
        // SAFETY: `RangeLock` is `struct flock`.
        unsafe { syscall!(SYS_fcntl, file, command, std::ptr::from_mut(lock)) }.map(drop)
    }

    fn descriptor(&self, handle: Handle) -> ErrnoResult<BorrowedFd<'_>> {
        // SAFETY: the kernel uses a handle only between receiving it and closing it.
        Ok(unsafe { BorrowedFd::borrow_raw(handle.0) })
    }

    /// Without a thread, the kernel still looks once a second.
    fn watch(&self, interests: &[Interest]) {
        self.watcher
            .get_or_init(|| Watcher::start().ok())
            .iter()
            .for_each(|watcher| watcher.watch(interests));
    }

    fn suspend(&self, signal: u8) {
        signals::suspend(signal.into());
    }

    fn mute_terminal_signals(&self, input: bool, output: bool) {
        self.signals.mute_terminal(input, output);
    }

    fn wait(&self, interests: &mut [Interest], timeout: Option<Duration>) {
        if !interests.is_empty() {
            raw::poll(interests, timeout.and_then(|it| it.try_into().ok()));
        }
    }
}
