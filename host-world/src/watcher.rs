//! A thread that waits for descriptors of the recorder's, while the kernel's own waits for its guests.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hindsight_kernel::world::{Handle, Interest};
use hindsight_replay_log::spawn_with_signals_blocked;
use rustix::event::{EventfdFlags, eventfd};

use super::raw::{self, syscall};

/// Any signal would do, as the recorder passes on none that it has sent itself.
const WAKING: i32 = libc::SIGURG;

pub struct Watcher(Arc<Shared>);

struct Shared {
    /// The thread empties it when one is ready, and ends when there is no list.
    interests: Mutex<Option<Vec<Interest>>>,
    /// An eventfd that tells the thread of a new list.
    changed: OwnedFd,
    /// The thread has it while it may be polling a list that is not empty, which keeps those files open.
    polling: Mutex<()>,
}

impl Shared {
    fn with_list<T>(&self, change: impl FnOnce(&mut Option<Vec<Interest>>) -> T) -> T {
        change(&mut self.interests.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn lock_polling(&self) -> MutexGuard<'_, ()> {
        self.polling.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn replace(&self, new: Option<&[Interest]>) {
        if self.with_list(|list| std::mem::replace(list, new.map(Vec::from)).as_deref() != new) {
            let _ = rustix::io::write(&self.changed, &1u64.to_ne_bytes());
        }
    }

    fn serve(&self, pid: i32, kernel_thread: i32) {
        loop {
            let polling = self.lock_polling();
            let Some(asked) = self.with_list(|list| list.clone()) else { return };
            let polling = (!asked.is_empty()).then_some(polling);
            let mut set =
                [&[Interest::new(Handle(self.changed.as_raw_fd()), libc::POLLIN)], &asked[..]]
                    .concat();
            raw::poll(&mut set, None);
            drop(polling);
            let _ = rustix::io::read(&self.changed, &mut [0; 8]);
            if set[1..].iter().any(|interest| interest.ready != 0) {
                self.with_list(|list| {
                    list.iter_mut().filter(|list| **list == asked).for_each(Vec::clear)
                });
                // SAFETY: the call takes no pointers.
                let _ = unsafe { syscall!(SYS_tgkill, pid, kernel_thread, WAKING) };
            }
        }
    }
}

impl Watcher {
    /// It will signal the calling thread.
    pub fn start() -> io::Result<Self> {
        let changed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (interests, polling) = (Mutex::new(Some(Vec::new())), Mutex::new(()));
        let shared = Arc::new(Shared { interests, changed, polling });
        let [pid, tid] = [rustix::process::getpid(), rustix::thread::gettid()]
            .map(|id| id.as_raw_nonzero().get());
        let theirs = shared.clone();
        spawn_with_signals_blocked("watcher", move || theirs.serve(pid, tid))?;
        Ok(Self(shared))
    }

    pub fn watch(&self, interests: &[Interest]) {
        self.0.replace(Some(interests));
        if interests.is_empty() {
            drop(self.0.lock_polling());
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}
