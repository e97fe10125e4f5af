//! Ends Hindsight when its time is up, or a signal asks it to end, and it is too busy to notice.
//!
//! The log's own thread has by then written every finished event, and the helpers die with this
//! process. So the recording is incomplete but sound, as after `SIGKILL`, and loses only the step that
//! never ended.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{Builder, sleep};
use std::time::{Duration, Instant};

use hindsight_kernel::{EndRequest, Heartbeat, signal_name};
use rustix::time::{ClockId, clock_gettime};

use crate::{interrupt, record, signal_exit, terminal};

/// Time is counted in rounds, so that none passes while the process is stopped.
const ROUND: Duration = Duration::from_millis(100);
/// How long one step may last once the end is due.
const GRACE: Duration = Duration::from_secs(3);
/// The same for a `SIGTERM` that the program would handle, and should get the chance to.
const HANDLER_GRACE: Duration = Duration::from_secs(10);
/// The same while the step is reading symbols, and is not blocked.
const SYMBOLS_GRACE: Duration = Duration::from_secs(30);
/// The last words may go to the very file that has stopped answering.
const FAREWELL_GRACE: Duration = Duration::from_secs(2);
const STACK_BYTES: usize = 256 << 10;

static IS_END_DUE: AtomicBool = AtomicBool::new(false);
static SYMBOL_READERS: AtomicUsize = AtomicUsize::new(0);
static CLEAN_UP: Mutex<Option<CleanUp>> = Mutex::new(None);

type CleanUp = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
enum Reason {
    Timeout(Duration),
    Signal(EndRequest),
}

/// Watches until the process ends. `limit` is real time from now.
pub fn start(limit: Option<Duration>) {
    let thread = Builder::new().name("hindsight-watch".into()).stack_size(STACK_BYTES);
    let started = Instant::now();
    // Where no thread can be had, the kernel still sees the end between its steps.
    let _ = interrupt::with_signals_blocked(|| thread.spawn(move || watch(started, limit)));
}

/// `clean_up` runs on another thread, if the watchdog ends the process.
pub fn before_giving_up(clean_up: impl FnOnce() + Send + 'static) {
    *clean_up_slot() = Some(Box::new(clean_up));
}

/// Has the watchdog tidy this recording and say where it is.
pub fn look_after(recording: PathBuf) {
    before_giving_up(move || {
        hindsight_replay_log::Writer::remove_partial_copy(&recording);
        terminal::say(format_args!("kept {} as far as it goes", recording.display()));
    });
}

/// Whether the time is up, or a signal has asked for the end.
pub fn is_end_due() -> bool {
    IS_END_DUE.load(Relaxed)
}

/// Gives `read` longer than other steps, for as long as it computes.
pub fn reading_symbols<T>(read: impl FnOnce() -> T) -> T {
    SYMBOL_READERS.fetch_add(1, Relaxed);
    let result = read();
    SYMBOL_READERS.fetch_sub(1, Relaxed);
    Heartbeat::beat();
    result
}

fn clean_up_slot() -> MutexGuard<'static, Option<CleanUp>> {
    CLEAN_UP.lock().unwrap_or_else(PoisonError::into_inner)
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn watch(started: Instant, limit: Option<Duration>) {
    // How long the step has lasted since the end fell due, and how much of that was not for symbols.
    let (mut lasted, mut stalled) = (Duration::ZERO, Duration::ZERO);
    loop {
        let (before, used) = (Heartbeat::read(), processor_time());
        sleep(ROUND);
        let (reason, now) = (reason(started, limit), Heartbeat::read());
        IS_END_DUE.store(reason.is_some(), Relaxed);
        let Some(reason) = reason.filter(|_| now.beats == before.beats && !now.is_waiting) else {
            (lasted, stalled) = (Duration::ZERO, Duration::ZERO);
            continue;
        };
        lasted += ROUND;
        if SYMBOL_READERS.load(Relaxed) == 0 || processor_time() < used + ROUND / 100 {
            stalled += ROUND;
        }
        let grace = match reason {
            Reason::Signal(EndRequest { is_fatal: false, .. }) => HANDLER_GRACE,
            _ => GRACE,
        };
        if stalled >= grace || lasted >= SYMBOLS_GRACE {
            give_up(reason, lasted);
        }
    }
}

fn reason(started: Instant, limit: Option<Duration>) -> Option<Reason> {
    if let Some(limit) = limit.filter(|&limit| started.elapsed() >= limit) {
        return Some(Reason::Timeout(limit));
    }
    let noted = interrupt::signal().map(|signal| EndRequest { signal, is_fatal: true });
    // A program that handles the others may take them for "reload" or "cancel this line".
    let ends = |it: &EndRequest| it.is_fatal || i32::from(it.signal) == libc::SIGTERM;
    noted.or_else(|| Heartbeat::end_request(interrupt::is_pending)).filter(ends).map(Reason::Signal)
}

fn give_up(reason: Reason, lasted: Duration) -> ! {
    let (done, when_done) = mpsc::channel::<()>();
    let farewell = move || {
        let why = match reason {
            Reason::Timeout(limit) => {
                format!("timed out after {}", humantime::format_duration(limit))
            }
            Reason::Signal(request) => format!("got {}", signal_name(request.signal)),
        };
        let seconds = lasted.as_secs();
        terminal::say(format_args!("{why}; giving up on a step that has not ended in {seconds} s"));
        clean_up_slot().take().into_iter().for_each(|clean_up| clean_up());
        drop(done);
    };
    if Builder::new().stack_size(STACK_BYTES).spawn(farewell).is_ok() {
        let _ = when_done.recv_timeout(FAREWELL_GRACE);
    }
    signal_exit::at_once(match reason {
        Reason::Timeout(_) => record::TIMED_OUT,
        Reason::Signal(EndRequest { signal, .. }) => {
            signal_exit::die_of(signal);
            signal + 128
        }
    })
}
