//! When a snapshot is due, and the thread that writes it.
//!
//! One is taken whenever the last is as old as the window is to be long, and the window then starts from that last one.
//! So it is between once and twice that long, and there are at most two snapshots on the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::snapshot::Series;
use super::{Recipe, Snapshot, Start};
use crate::batch::Barrier;
use crate::budget::Reading;
use crate::error::LogError;
use crate::{Crash, spawn_with_signals_blocked};

/// After a failure, in parts of the window's length.
const RETRIES: u32 = 4;

/// Hears why a snapshot has failed, if the last one did not.
pub type OnTrouble = Box<dyn FnMut(&LogError) + Send>;

pub struct WindowOptions {
    /// How much of the end is kept at least, unless the size is limited.
    pub last: Duration,
    pub on_trouble: OnTrouble,
    /// Hears of each crash, with the place in the log just after it.
    pub on_crash: Box<dyn FnMut(Crash, Barrier) + Send>,
}

type Outcome = (Box<Series>, Result<(), LogError>);

pub(crate) struct Window {
    pub options: WindowOptions,
    /// The one that is being written.
    pub segment: u64,
    /// An event has been logged since the last cut.
    pub has_news: bool,
    /// `None` while a snapshot has it.
    series: Option<Box<Series>>,
    thread: Option<JoinHandle<Option<Outcome>>>,
    is_cancelled: Arc<AtomicBool>,
    due: Instant,
    /// The recording's growth at the last cut.
    grown: u64,
    /// The room that the last snapshot takes, and that the next is likely to add.
    snapshot_bytes: Option<u64>,
    is_troubled: bool,
}

impl Window {
    pub fn new(options: WindowOptions, start: Start) -> Self {
        let series = Some(Box::new(Series { start, next_start: None, table: Default::default() }));
        let (segment, has_news, thread, is_cancelled, grown, snapshot_bytes, is_troubled) =
            Default::default();
        let due = after(options.last);
        Self {
            options,
            segment,
            has_news,
            series,
            thread,
            is_cancelled,
            due,
            grown,
            snapshot_bytes,
            is_troubled,
        }
    }

    pub fn is_time(&self) -> bool {
        self.has_news
            && Instant::now() >= self.due
            && self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Whether the segment has its share of a limited size, with so many bytes more. Two segments and two snapshots
    /// must fit, with a fifth of the room to spare for what is logged before the recorder looks again.
    pub fn is_full(&mut self, reading: &Reading, more: u64) -> bool {
        let Some(most) = reading.max_bytes.filter(|_| self.has_news) else { return false };
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait();
        }
        let share =
            self.snapshot_bytes.map_or(most / 4, |taken| most.saturating_sub(taken) / 5 * 2);
        let growth = reading.grown.saturating_sub(self.grown) + more;
        growth >= share.max(most / 50) || growth >= most / 50 && reading.used + more >= most / 8 * 7
    }

    /// Waits for the snapshot that is being written. Says false if there can be no more.
    pub fn wait(&mut self) -> bool {
        if let Some(outcome) = self.thread.take().and_then(|thread| thread.join().ok()?) {
            self.take_in(outcome);
        }
        self.series.is_some()
    }

    /// The log has been cut for it, after [`Self::wait`].
    pub fn begin(&mut self, cut: Barrier, reading: &Reading) -> Option<Snapshot> {
        (self.segment, self.has_news) = (self.segment + 1, false);
        (self.due, self.grown) = (after(self.options.last), reading.grown);
        Some(Snapshot::new(self.series.take()?, self.segment, cut, Arc::clone(&self.is_cancelled)))
    }

    /// `fill` adds the rest of its pages, on another thread if one can be had.
    pub fn complete(
        &mut self,
        mut snapshot: Snapshot,
        fill: impl FnOnce(&mut Snapshot) -> Result<Recipe, LogError> + Send + 'static,
    ) {
        let work = move || {
            let result = fill(&mut snapshot).and_then(|recipe| snapshot.finish(recipe));
            (snapshot.into_series(), result)
        };
        let (give, given) = channel::<Box<dyn FnOnce() -> Outcome + Send>>();
        self.thread = spawn_with_signals_blocked("hindsight-snap", move || {
            given.recv().ok().map(|work| work())
        })
        .ok();
        if let Err(refused) = give.send(Box::new(work)) {
            self.take_in(refused.0());
        }
    }

    fn take_in(&mut self, (series, result): Outcome) {
        match &result {
            Ok(()) => {
                self.snapshot_bytes = series.next_start.as_ref().map(|it| it.len + it.written)
            }
            Err(error) => {
                self.due = self.due.min(after(self.options.last / RETRIES));
                if !self.is_troubled && !matches!(error, LogError::Stopped) {
                    (self.options.on_trouble)(error);
                }
            }
        }
        self.is_troubled =
            result.is_err_and(|error| self.is_troubled || !matches!(error, LogError::Stopped));
        self.series = Some(series);
    }

    /// The log has its trailer.
    pub fn finish(mut self) {
        self.is_cancelled.store(true, Relaxed);
        self.wait();
        let Some(Series { start, next_start, .. }) = self.series.as_deref_mut() else { return };
        if let Some(snapshot) = next_start.take_if(|it| it.taken.elapsed() >= self.options.last) {
            // Failing that, it only keeps more.
            let _ = start.move_to(&snapshot);
        }
        start.collect();
        start.seal(self.segment);
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Relaxed);
        self.wait();
    }
}

fn after(time: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    Instant::now() + time.min(CENTURY)
}
