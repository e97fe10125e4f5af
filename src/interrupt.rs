//! What ends a simulation or a replay from outside: a signal, the time limit, or output that nobody reads.
//!
//! None of it is passed to the guests, whose run would then depend on when it came.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{mem, ptr};

static SIGNAL: AtomicU8 = AtomicU8::new(0);

extern "C" fn note_signal(signal: i32) {
    SIGNAL.store(u8::try_from(signal).unwrap_or(0), Ordering::Relaxed);
}

/// From now on the signals that ask a program to end are noted, unless they were being ignored.
pub fn catch_signals() {
    handle_with(note_signal as *const () as usize);
}

/// They end the process again.
pub fn release_signals() {
    handle_with(libc::SIG_DFL);
}

fn handle_with(handler: libc::sighandler_t) {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: the one handler of ours only stores to an atomic.
        unsafe {
            if libc::signal(signal, handler) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn note_broken_pipe() {
    note_signal(libc::SIGPIPE);
}

pub fn signal() -> Option<u8> {
    Some(SIGNAL.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

/// Whether the signal waits for a thread to take it, as it does while that one cannot be interrupted.
/// Only a thread that blocks the signal can tell.
pub fn is_pending(signal: u8) -> bool {
    // SAFETY: all zeros is the empty set, and it is live for both calls.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigpending(&raw mut set) == 0 && libc::sigismember(&raw const set, signal.into()) == 1
    }
}

/// A thread that `spawn` starts takes no signal.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is the empty set, and both sets are live for the calls.
    let before = unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        before
    };
    let result = spawn();
    // SAFETY: the set is live.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut()) };
    result
}

/// The real time at which a run is given up, if there is one.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(limit: Option<Duration>) -> Self {
        Self(limit.and_then(|limit| Instant::now().checked_add(limit)))
    }

    /// A signal also says so.
    pub fn says_stop(self) -> bool {
        signal().is_some() || self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }
}
