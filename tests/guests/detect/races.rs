//! Data races in unsafe Rust. Nothing in the program orders a racing pair, whichever of the two
//! runs first.

use std::cell::UnsafeCell;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{mpsc, Arc, Mutex};
use std::thread;

#[macro_use]
mod cases;

/// A number that threads may share with no protection.
#[derive(Default)]
struct Unguarded(UnsafeCell<u64>);

unsafe impl Sync for Unguarded {}

impl Unguarded {
    fn get(&self) -> *mut u64 {
        black_box(self.0.get())
    }
}

fn skipped_mutex(bug: bool) {
    let shared = Arc::new((Mutex::new(()), Unguarded::default()));
    let other = shared.clone();
    let adder = thread::spawn(move || {
        let _guard = other.0.lock().unwrap();
        unsafe { *other.1.get() += 1 }; // FINDS data-race skipped_mutex
    });
    let guard = (!bug).then(|| shared.0.lock().unwrap());
    unsafe { *shared.1.get() += 2 }; // FINDS data-race skipped_mutex
    drop(guard);
    adder.join().unwrap();
}

fn sent_too_early(bug: bool) {
    let data = Arc::new(Unguarded::default());
    let (sender, receiver) = mpsc::channel();
    let consumer = thread::spawn(move || {
        let received: Arc<Unguarded> = receiver.recv().unwrap();
        black_box(unsafe { *received.get() }); // FINDS data-race sent_too_early
    });
    if bug {
        sender.send(data.clone()).unwrap();
    }
    unsafe { *data.get() = 1 }; // FINDS data-race sent_too_early
    if !bug {
        sender.send(data.clone()).unwrap();
    }
    consumer.join().unwrap();
}

/// On x86 the release and the acquire are plain moves.
fn released_too_early(bug: bool) {
    static READY: AtomicBool = AtomicBool::new(false);
    static DATA: Unguarded = Unguarded(UnsafeCell::new(0));
    let consumer = thread::spawn(|| {
        while !READY.load(Ordering::Acquire) {
            thread::yield_now();
        }
        black_box(unsafe { *DATA.get() }); // FINDS data-race released_too_early
    });
    if bug {
        READY.store(true, Ordering::Release);
    }
    unsafe { *DATA.get() = 1 }; // FINDS data-race released_too_early
    if !bug {
        READY.store(true, Ordering::Release);
    }
    consumer.join().unwrap();
}

/// Only the end of the scope waits for the thread.
fn read_inside_scope(bug: bool) {
    let data = Unguarded::default();
    thread::scope(|scope| {
        scope.spawn(|| {
            unsafe { *data.get() = 1 }; // FINDS data-race read_inside_scope
        });
        if bug {
            black_box(unsafe { *data.get() }); // FINDS data-race read_inside_scope
        }
    });
    black_box(unsafe { *data.get() });
}

fn main() {
    run_cases![skipped_mutex, sent_too_early, released_too_early, read_inside_scope];
}
