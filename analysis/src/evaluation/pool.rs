//! Threads that evaluate pieces at the same time, and whose messages are read in order.
//!
//! A piece is a run of the [partition](super::partition)'s cuts.
//!
//! Nobody knows beforehand where assertions are dear, so pieces grow while
//! they are quick, and a job gives back the rest of one that is slow. A job always claims the earliest
//! free piece, so the one that the reader waits for is never left behind jobs that wait for room.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hindsight_replay_log::Recording;
use hindsight_vmm::{Moment, ReplayOptions, pin_to_core};

use super::job::{Ending, Job, STRETCH, Stretch};
use super::output::{Output, Relay};
use crate::error::{AnalysisError, Result};

/// Messages that wait for their turn may take this much memory, and then their jobs wait.
const MOST_BYTES: usize = 64 << 20;
/// A piece should take about this long.
const AIM: Range<Duration> = Duration::from_millis(100)..Duration::from_millis(400);

pub enum Message {
    Output(Output),
    Stretch(Stretch),
    /// The job could not get to its piece.
    Error(AnalysisError),
}

impl Message {
    /// Roughly the memory that it takes.
    fn bytes(&self) -> usize {
        match self {
            Self::Output(output) => size_of::<Self>() + output.size(),
            Self::Stretch(Stretch { ending: Ending::Failure(found), tallies, .. }) => {
                1024 + found.failure.message.len() + 128 * tallies.len()
            }
            _ => 1024,
        }
    }
}

/// The unread messages of one piece.
#[derive(Default)]
struct Inbox {
    messages: Vec<Message>,
    /// Set when the piece is done.
    next_piece: Option<usize>,
}

/// What the jobs and the reader share.
#[derive(Default)]
struct Queue {
    /// The runs of cuts that nobody has claimed, as start and end.
    free: BTreeMap<usize, usize>,
    /// The length of the next piece.
    stride: usize,
    /// By the start of the piece.
    inboxes: BTreeMap<usize, Inbox>,
    bytes: usize,
    /// The piece that the reader is at.
    head: usize,
}

pub struct JobPool {
    cuts: Vec<Moment>,
    pub jobs: usize,
    keeps_going: bool,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The pieces from this one on are not wanted.
    horizon: AtomicUsize,
}

/// Ends all work when the reader leaves, or when a job panics.
pub struct CancelGuard<'a>(pub &'a JobPool);

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        self.0.cancel_from(0);
    }
}

impl JobPool {
    /// There are at least two `cuts`, in order.
    pub fn new(cuts: Vec<Moment>, jobs: usize, keeps_going: bool) -> Arc<Self> {
        let last = cuts.len() - 1;
        let queue = Mutex::new(Queue { free: [(0, last)].into(), stride: 1, ..Queue::default() });
        let (jobs, changed, horizon) = (jobs.min(last), Condvar::new(), last.into());
        Arc::new(Self { cuts, jobs, keeps_going, queue, changed, horizon })
    }

    /// The next messages in order, or none after a short wait. `None` once there can be no more.
    pub fn read(&self) -> Option<Vec<Message>> {
        let is_quiet = |queue: &mut Queue| !queue.inboxes.contains_key(&queue.head);
        let waited = self.changed.wait_timeout_while(self.lock(), STRETCH, is_quiet);
        let queue = &mut *waited.unwrap_or_else(PoisonError::into_inner).0;
        let Some(Inbox { messages, next_piece }) = queue.inboxes.remove(&queue.head) else {
            return self.wants(queue.head).then(Vec::new);
        };
        queue.head = next_piece.unwrap_or(queue.head);
        queue.bytes -= messages.iter().map(Message::bytes).sum::<usize>();
        self.changed.notify_all();
        Some(messages)
    }

    /// Runs job `number` on this thread, until no piece is wanted.
    pub fn work(self: &Arc<Self>, number: usize, recording: &Recording, options: ReplayOptions) {
        let cancel_guard = CancelGuard(self);
        pin_to_core(number, self.jobs);
        let current = Rc::new(Cell::new(0));
        let (pool, piece) = (self.clone(), current.clone());
        let relay = Relay::new(move |output| pool.post(piece.get(), Message::Output(output)));
        let mut job = Job::open(recording, options, Box::new(relay));
        // Every job passes the same places, so one's checkpoints are enough.
        job.iter_mut().filter(|_| number > 0).for_each(|job| job.timeline.stop_saving());
        while let Some(piece) = self.claim() {
            let start = piece.start;
            current.set(start);
            match job.and_then(|mut job| self.evaluate(&mut job, piece).map(|()| job)) {
                Ok(same) => job = Ok(same),
                Err(error) => {
                    self.post(start, Message::Error(error));
                    self.cancel_from(start + 1);
                    break;
                }
            }
        }
        std::mem::forget(cancel_guard);
    }

    fn evaluate(&self, job: &mut Job, piece: Range<usize>) -> Result<()> {
        let Range { start, mut end } = piece;
        tracing::debug!(from = %self.cuts[start], to = %self.cuts[end], "evaluating a piece");
        if !job.go_to(self.cuts[start], &|| !self.wants(start))? {
            return Ok(());
        }
        let began = Instant::now();
        while self.wants(start) {
            let mut stretch = job.evaluate(self.cuts[end], &|| !self.wants(start));
            let reached = stretch.reached;
            let (is_done, is_final) = match stretch.ending {
                Ending::Paused => (false, false),
                Ending::Failure(_) => (false, !self.keeps_going),
                Ending::Arrived => (true, end + 1 == self.cuts.len()),
                Ending::End(_) | Ending::Error(_) => (true, true),
            };
            if is_done && !is_final {
                stretch.ending = Ending::Paused;
            }
            self.post(start, Message::Stretch(stretch));
            if is_final {
                self.cancel_from(start + 1);
                break;
            }
            let (queue, elapsed) = (&mut *self.lock(), began.elapsed());
            if is_done {
                queue.stride = ((end - start) << u8::from(elapsed < AIM.start)).max(1);
                queue.inboxes.entry(start).or_default().next_piece = Some(end);
                self.changed.notify_all();
                break;
            }
            let next = self.cuts.partition_point(|&cut| cut <= reached).max(start + 1);
            if elapsed > AIM.end && next < end {
                queue.free.insert(next, end);
                (end, queue.stride) = (next, 1);
                self.changed.notify_all();
            }
        }
        Ok(())
    }

    /// Takes the earliest free piece. It waits while there is none, as another job may give one back.
    fn claim(&self) -> Option<Range<usize>> {
        let mut queue = self.wait_while(|queue| {
            self.wants(0) && queue.free.first_key_value().is_none_or(|(&it, _)| !self.wants(it))
        });
        let (start, limit) = queue.free.pop_first().filter(|&(start, _)| self.wants(start))?;
        // Pieces shrink toward the end, so that the jobs finish together.
        let end = start + queue.stride.min((limit - start).div_ceil(2 * self.jobs));
        queue.free.extend((end < limit).then_some((end, limit)));
        Some(start..end)
    }

    fn post(&self, piece: usize, message: Message) {
        let mut queue = self.wait_while(|queue| {
            let is_awaited = piece == queue.head && !queue.inboxes.contains_key(&piece);
            queue.bytes > MOST_BYTES && !is_awaited && self.wants(piece)
        });
        if self.wants(piece) {
            queue.bytes += message.bytes();
            queue.inboxes.entry(piece).or_default().messages.push(message);
            if piece == queue.head {
                self.changed.notify_all();
            }
        }
    }

    fn wants(&self, piece: usize) -> bool {
        piece < self.horizon.load(Relaxed)
    }

    fn cancel_from(&self, piece: usize) {
        let _queue = self.lock();
        self.horizon.fetch_min(piece, Relaxed);
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, condition: impl FnMut(&mut Queue) -> bool) -> MutexGuard<'_, Queue> {
        self.changed.wait_while(self.lock(), condition).unwrap_or_else(PoisonError::into_inner)
    }
}
