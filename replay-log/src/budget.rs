//! How much a recording may still grow, and who hears when it stops. The recorder's thread and the
//! compressor's share one.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::LogError;

/// Hears why the recording stopped, on either thread.
pub type OnStop = Box<dyn FnOnce(&LogError) + Send>;

#[derive(Default)]
pub(crate) struct Budget(Mutex<State>);

#[derive(Default)]
struct State {
    used: u64,
    /// What has ever been taken for the log and the files that it names, which leaves out snapshots.
    grown: u64,
    /// About what is on its way to the log, before compression.
    queued: u64,
    max_bytes: Option<u64>,
    on_stop: Option<OnStop>,
}

/// The fields of the same names.
pub(crate) struct Reading {
    pub used: u64,
    pub grown: u64,
    pub queued: u64,
    pub max_bytes: Option<u64>,
}

impl State {
    fn take(&mut self, bytes: u64, growth: u64) -> Result<(), LogError> {
        let used = self.used.saturating_add(bytes);
        if let Some(max_bytes) = self.max_bytes.filter(|&max_bytes| used > max_bytes) {
            return Err(LogError::Full { max_bytes });
        }
        (self.used, self.grown) = (used, self.grown.saturating_add(growth));
        Ok(())
    }
}

impl Budget {
    pub fn set(&self, max_bytes: Option<u64>, on_stop: OnStop) {
        let mut state = self.state();
        (state.max_bytes, state.on_stop) = (max_bytes, Some(on_stop));
    }

    /// Call before writing the bytes.
    pub fn take(&self, bytes: u64) -> Result<(), LogError> {
        self.state().take(bytes, bytes)
    }

    pub fn take_for_snapshot(&self, bytes: u64) -> Result<(), LogError> {
        self.state().take(bytes, 0)
    }

    /// They have been taken, and were not needed.
    pub fn give_back(&self, bytes: u64) {
        let mut state = self.state();
        (state.used, state.grown) = (state.used.saturating_sub(bytes), state.grown - bytes);
    }

    /// A file of this length has been removed.
    pub fn free(&self, bytes: u64) {
        let mut state = self.state();
        state.used = state.used.saturating_sub(bytes);
    }

    pub fn enqueue(&self, bytes: u64) {
        self.state().queued += bytes;
    }

    pub fn dequeue(&self, bytes: u64) {
        self.state().queued -= bytes;
    }

    pub fn reading(&self) -> Reading {
        let State { used, grown, queued, max_bytes, .. } = *self.state();
        Reading { used, grown, queued, max_bytes }
    }

    /// Only the first reason is told.
    pub fn report_stop(&self, reason: &LogError) {
        let on_stop = self.state().on_stop.take();
        if let Some(on_stop) = on_stop {
            on_stop(reason);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
