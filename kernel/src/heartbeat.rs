//! Lets another thread see whether the kernel is getting anywhere.
//!
//! The kernel has one thread, and acts on signals and on the time limit only between two steps. One
//! step can take any time: a digest, a copy of a huge file, a host call, a helper that does not answer.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::kernel::Kernel;
use crate::signal::{SigSet, Signal};

/// The signals that ask a program to end.
const ENDING: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];

const FEW_PROCESSES: u64 = 16;

static BEATS: AtomicU64 = AtomicU64::new(0);
static IS_WAITING: AtomicBool = AtomicBool::new(false);
/// Those of `ENDING` that have come from outside, and that the guests have yet to take and outlive.
static UNANSWERED: AtomicU64 = AtomicU64::new(0);
/// Those of `ENDING` that the program handles or blocks.
static DEFERRED: AtomicU64 = AtomicU64::new(0);
static IGNORED: AtomicU64 = AtomicU64::new(0);

/// The kernel's signs of life at one instant.
pub struct Heartbeat {
    /// Changes with every step.
    pub beats: u64,
    /// It sleeps, and a signal would wake it.
    pub is_waiting: bool,
}

/// A signal from outside that asks the program to end.
#[derive(Clone, Copy)]
pub struct EndRequest {
    pub signal: u8,
    /// The program neither handles nor blocks it.
    pub is_fatal: bool,
}

impl Heartbeat {
    pub fn read() -> Self {
        Self { beats: BEATS.load(Relaxed), is_waiting: IS_WAITING.load(Relaxed) }
    }

    /// Says that a step is done.
    pub fn beat() {
        BEATS.store(BEATS.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// The most pressing request that is unanswered. `is_pending` tells of signals that no handler has seen.
    pub fn end_request(is_pending: impl Fn(u8) -> bool) -> Option<EndRequest> {
        let [unanswered, deferred, ignored] =
            [&UNANSWERED, &DEFERRED, &IGNORED].map(|set| SigSet(set.load(Relaxed)));
        let has_come = |it: &Signal| unanswered.contains(*it) || is_pending(it.number());
        let signals = ENDING.into_iter().filter(has_come).filter(|&it| !ignored.contains(it));
        let signal = signals.min_by_key(|&it| deferred.contains(it))?;
        Some(EndRequest { signal: signal.number(), is_fatal: !deferred.contains(signal) })
    }
}

/// Notes that a signal has come from outside. Safe in a signal handler.
pub fn note_signal(number: i32) {
    if let Some(signal) = Signal::new(number).ok().filter(|signal| ENDING.contains(signal)) {
        UNANSWERED.fetch_or(SigSet::from(signal).0, SeqCst);
    }
}

/// Notes the signals that the program starts by ignoring.
pub fn note_ignored(signals: u64) {
    IGNORED.store(signals, Relaxed);
}

/// Runs a wait that any signal ends.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    IS_WAITING.store(true, Relaxed);
    let result = wait();
    IS_WAITING.store(false, Relaxed);
    Heartbeat::beat();
    result
}

impl Kernel {
    /// Call when a thread has run.
    pub fn beat(&self) {
        Heartbeat::beat();
        // With many processes this is done less often, so that its cost does not grow.
        if BEATS.load(Relaxed).is_multiple_of(1 + self.processes.count() as u64 / FEW_PROCESSES) {
            self.publish_dispositions();
        }
        if UNANSWERED.load(Relaxed) != 0 {
            // Taking them first keeps one that comes in between.
            let mut signals = SigSet(UNANSWERED.swap(0, SeqCst));
            if !self.world.has_signal() {
                let pending = self.processes.values().map(|it| it.signals.pending.set());
                signals = signals & pending.fold(SigSet::EMPTY, |all, set| all | set);
            }
            UNANSWERED.fetch_or(signals.0, SeqCst);
        }
    }

    /// What the signals would do to the first process, or to the oldest once that is gone. One for the
    /// whole group may reach any other, so every handler counts.
    fn publish_dispositions(&self) {
        let Some((pid, process)) = self.processes.iter().next() else { return };
        let mut deferred =
            self.processes.first_thread(pid).map_or(SigSet::EMPTY, |it| it.signals.mask);
        let mut ignored = SigSet::EMPTY;
        for signal in ENDING {
            if process.signals.action(signal).is_ignore() {
                ignored = ignored | signal.into();
            } else if self.processes.values().any(|it| it.signals.action(signal).is_handler()) {
                deferred = deferred | signal.into();
            }
        }
        DEFERRED.store(deferred.0, Relaxed);
        IGNORED.store(ignored.0, Relaxed);
    }
}
