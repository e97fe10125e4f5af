//! Catches the signals that are sent to the recorder, and keeps them for the guest.
//!
//! The handler writes each `siginfo_t` to a pipe, which queues it, and wakes the kernel. Handlers
//! do not restart calls: a terminal would otherwise send `SIGTTOU` for ever.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, mem, ptr};

use libc::{c_int, c_void, siginfo_t};
use rustix::pipe::{PipeFlags, pipe_with};

const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

static HAS_SIGNAL: AtomicBool = AtomicBool::new(false);
static PIPE: AtomicI32 = AtomicI32::new(-1);
static RECORDER: AtomicI32 = AtomicI32::new(0);
static FAULT_ACTIONS: OnceLock<[libc::sigaction; FAULTS.len()]> = OnceLock::new();

pub struct SignalQueue {
    reader: OwnedFd,
    writer: OwnedFd,
    muted: Cell<[bool; 2]>,
}

impl SignalQueue {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self { reader, writer, muted: Cell::default() })
    }

    pub fn open(&self) {
        // A smaller pipe only queues fewer real-time signals.
        let _ = rustix::pipe::fcntl_setpipe_size(&self.writer, 1 << 20);
        PIPE.store(self.writer.as_raw_fd(), Ordering::SeqCst);
        RECORDER.store(rustix::process::getpid().as_raw_nonzero().get(), Ordering::SeqCst);
        FAULT_ACTIONS.get_or_init(|| FAULTS.map(|signal| swap_action(signal, None)));
        let action = action(on_signal as *const () as usize);
        for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
            swap_action(signal, Some(&action));
            unblock(signal);
        }
    }

    pub fn has_signal(&self) -> bool {
        HAS_SIGNAL.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> Option<[u8; 128]> {
        // Lowering the flag before the read means that a signal in between raises it again.
        HAS_SIGNAL.store(false, Ordering::SeqCst);
        let mut info = [0; 128];
        rustix::io::read(&self.reader, &mut info).ok()?;
        HAS_SIGNAL.store(true, Ordering::SeqCst);
        Some(info)
    }

    pub fn mute_terminal(&self, input: bool, output: bool) {
        if self.muted.replace([input, output]) != [input, output] {
            for (signal, muted) in [(libc::SIGTTIN, input), (libc::SIGTTOU, output)] {
                let handler = if muted { libc::SIG_IGN } else { on_signal as *const () as usize };
                swap_action(signal, Some(&action(handler)));
            }
        }
    }
}

impl Drop for SignalQueue {
    fn drop(&mut self) {
        let own = self.writer.as_raw_fd();
        let _ = PIPE.compare_exchange(own, -1, Ordering::SeqCst, Ordering::SeqCst);
    }
}

/// Takes the default action of a stop signal, so that a shell sees the job stop.
pub fn suspend(signal: c_int) {
    let previous = swap_action(signal, Some(&action(libc::SIG_DFL)));
    // SAFETY: `raise` takes no pointers.
    unsafe { libc::raise(signal) };
    swap_action(signal, Some(&previous));
}

fn action(handler: usize) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `sigfillset` gets a live set.
    let mut action = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigfillset(&raw mut action.sa_mask);
        action
    };
    action.sa_sigaction = handler;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
    action
}

/// Gives the old action. `SIGKILL` and `SIGSTOP` keep theirs.
fn swap_action(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(libc::SIG_DFL);
    // SAFETY: both structures are live, and every handler installed here is async-signal-safe.
    unsafe { libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old) };
    old
}

fn unblock(signal: c_int) {
    // SAFETY: all zeros is the empty set, and it is live for both calls.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&raw mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, ptr::null_mut());
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, _context: *mut c_void) {
    // SAFETY: Linux passes a whole `siginfo_t`, and the thread's `errno` is always there.
    let (code, sender, errno) =
        unsafe { ((*info).si_code, (*info).si_pid(), *libc::__errno_location()) };
    let recorder = RECORDER.load(Ordering::Relaxed);
    let from_linux = code > 0;
    let fault = FAULTS.iter().position(|&fault| fault == signal).filter(|_| from_linux);
    if let Some((fault, actions)) = fault.zip(FAULT_ACTIONS.get()) {
        // The recorder's own fault: it happens again on return, and takes its usual course.
        swap_action(signal, Some(&actions[fault]));
        return;
    }
    // Helper processes cause `SIGCHLD`. A failed write causes `SIGPIPE` or `SIGXFSZ` in the
    // writer's own name, and the kernel raises those on the right guest thread itself.
    let own_business = (signal == libc::SIGCHLD && from_linux)
        || (matches!(code, libc::SI_USER | libc::SI_TKILL) && sender == recorder);
    // SAFETY: `getpid` and `write` are async-signal-safe, and `info` is 128 bytes long.
    unsafe {
        if !own_business && libc::getpid() == recorder {
            libc::write(PIPE.load(Ordering::Relaxed), info.cast(), 128);
            HAS_SIGNAL.store(true, Ordering::SeqCst);
            hindsight_kernel::heartbeat::note_signal(signal);
        }
        hindsight_vmm::wake_recorder(signal == libc::SIGCHLD);
        *libc::__errno_location() = errno;
    }
}
