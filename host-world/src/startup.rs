//! What the recorder was started with, and so what the first guest process starts with.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io, ptr};

use hindsight_vmm::Pid;
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{Resource, Rlimit, getpriority_process, getrlimit, setrlimit};

use super::file_system;
use super::raw::{self, syscall};
use hindsight_kernel::world::{
    Capabilities, Credentials, FileId, Handle, Ids, Inherited, Kind, Limit, Location,
};

/// Linux's own ceiling for `pid_max`. The setting can be raised at any time, the ceiling cannot.
const PID_MAX_LIMIT: i32 = 1 << 22;

static IGNORED_SIGNALS: AtomicU64 = AtomicU64::new(0);
static CLOSED_STANDARD_DESCRIPTORS: AtomicU64 = AtomicU64::new(0);

/// Rust's runtime ignores `SIGPIPE` and opens closed standard descriptors before `main`, so the
/// state that the guest should inherit has to be noted earlier still.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_original_state;

extern "C" fn note_original_state() {
    for signal in 1..=64 {
        let mut action = [0usize; 4];
        let none = ptr::null::<u8>();
        // SAFETY: the kernel's `struct sigaction` is four words, of which the handler is first.
        let result = unsafe { syscall!(SYS_rt_sigaction, signal, none, action.as_mut_ptr(), 8) };
        if result.is_ok() && action[0] == libc::SIG_IGN {
            IGNORED_SIGNALS.fetch_or(1 << (signal - 1), Ordering::Relaxed);
        }
    }
    for number in 0..3 {
        // SAFETY: `F_GETFD` takes no pointer.
        if unsafe { syscall!(SYS_fcntl, number, libc::F_GETFD) }.is_err() {
            CLOSED_STANDARD_DESCRIPTORS.fetch_or(1 << number, Ordering::Relaxed);
        }
    }
}

pub fn inherited() -> io::Result<Inherited> {
    let mut blocked_signals = 0u64;
    // SAFETY: the mask is 8 bytes long, and the other calls take no pointers.
    let [pid, parent, group, session] = unsafe {
        let _ = syscall!(SYS_rt_sigprocmask, libc::SIG_BLOCK, 0, &raw mut blocked_signals, 8);
        [libc::getpid(), libc::getppid(), libc::getpgid(0), libc::getsid(0)].map(Pid)
    };
    let umask = rustix::process::umask(rustix::fs::Mode::from_bits_retain(0o077));
    rustix::process::umask(umask);
    Ok(Inherited {
        pid,
        parent,
        group,
        session,
        pid_max: PID_MAX_LIMIT,
        credentials: credentials()?,
        limits: std::array::from_fn(limit),
        umask: umask.bits(),
        ignored_signals: IGNORED_SIGNALS.load(Ordering::Relaxed),
        blocked_signals,
        nice: getpriority_process(None)?,
        cpus: cpus(),
    })
}

fn cpus() -> Vec<u8> {
    let mut mask = vec![0; 1024];
    // SAFETY: the pointer and the length describe one slice.
    let len = unsafe { syscall!(SYS_sched_getaffinity, 0, mask.len(), mask.as_mut_ptr()) };
    len.map_or_else(|_| 1u64.to_le_bytes().to_vec(), |len| mask[..len].to_vec())
}

fn limit(resource: usize) -> Limit {
    let mut pair = [u64::MAX; 2];
    // SAFETY: `struct rlimit` is two words. A resource that the host lacks stays unlimited.
    let _ = unsafe { syscall!(SYS_getrlimit, resource, pair.as_mut_ptr()) };
    Limit { soft: pair[0], hard: pair[1] }
}

fn credentials() -> io::Result<Credentials> {
    let ids = |get: unsafe extern "C" fn(*mut u32, *mut u32, *mut u32) -> i32| {
        let (mut real, mut effective, mut saved) = (0, 0, 0);
        // SAFETY: `getresuid` and `getresgid` write one id through each pointer.
        unsafe { get(&raw mut real, &raw mut effective, &raw mut saved) };
        Ids { real, effective, saved, fs: effective }
    };
    let sets = rustix::thread::capabilities(None)?;
    Ok(Credentials {
        uid: ids(libc::getresuid),
        gid: ids(libc::getresgid),
        groups: rustix::process::getgroups()?.into_iter().map(|gid| gid.as_raw()).collect(),
        capabilities: Capabilities {
            effective: sets.effective.bits(),
            permitted: sets.permitted.bits(),
            inheritable: sets.inheritable.bits(),
        },
    })
}

/// The descriptors that would survive `execve`. All that the recorder opens itself would not.
pub fn inheritable_descriptors() -> io::Result<Vec<i32>> {
    let listing = fs::read_dir("/proc/self/fd").map_err(|error| {
        io::Error::new(error.kind(), format!("cannot list /proc/self/fd: {error}"))
    })?;
    let closed = CLOSED_STANDARD_DESCRIPTORS.load(Ordering::Relaxed);
    Ok(listing
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok())
        .filter(|&number| number > 2 || closed & (1 << number) == 0)
        .filter(|&number| fcntl_getfd(raw::fd(&Handle(number))) == Ok(FdFlags::empty()))
        .collect())
}

/// The files that have been locked with `F_SETLK` through these descriptors. `execve` keeps such locks.
pub fn locked_files(descriptors: &[i32]) -> Vec<(Handle, FileId)> {
    let locked = |&number: &i32| {
        let stat = file_system::stat(Location::of(Handle(number))).ok();
        let stat = stat.filter(|stat| stat.kind() == Kind::Regular)?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{number}")).ok()?;
        let is_lock = |line: &str| line.starts_with("lock:") && line.contains(" POSIX ");
        info.lines().any(is_lock).then(|| (Handle(number), stat.id()))
    };
    descriptors.iter().filter_map(locked).collect()
}

/// Makes room for the recorder's descriptors, of which it has some for each process and mapped file.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // Failure leaves the limit that the guest would have had anyway.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
