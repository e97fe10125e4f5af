//! The thread that compresses chunks and writes them to the log.
//!
//! Chunks stay in order because only the batch sends them, under its lock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::Event;
use crate::batch::{Barrier, Batch, CallSink};
use crate::budget::Budget;
use crate::chunk::{ChunkWriter, Kind};
use crate::directory::{Directory, segment_name};
use crate::error::LogError;
use crate::outbox::{Outbox, Parcel, TARGET_BYTES};
use crate::pace::Pace;
use crate::records::RecordWriter;
use crate::references::{BULK_BYTES, RunWriter};
use crate::signal_mask::spawn_with_signals_blocked;

/// With this many parcels waiting, the recorder waits too. An empty queue must hold a flush.
const QUEUE_PARCELS: usize = 8;
const SPARE_BUFFERS: usize = 12;
/// Well under the second that a crash may lose, which leaves time to compress and write.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct Compressor {
    shared: Arc<Shared>,
    files: Arc<Directory>,
    /// `None` once it has been joined.
    thread: Option<JoinHandle<Result<(), LogError>>>,
}

struct Shared {
    /// `None` once the log is closed or the thread has failed. Dropping the batch ends the thread.
    batch: Mutex<Option<Batch>>,
    keeps_up: AtomicBool,
}

pub(crate) struct Log {
    pub chunks: ChunkWriter,
    pub root: Arc<Directory>,
}

impl Compressor {
    pub fn start(log: Log, files: Arc<Directory>, budget: Arc<Budget>) -> std::io::Result<Self> {
        let (queue, parcels) = crossbeam_channel::bounded(QUEUE_PARCELS);
        let (used, spares) = crossbeam_channel::bounded(SPARE_BUFFERS);
        let outbox = Outbox::new(queue, spares, Arc::clone(&budget), log.chunks.next_chunk());
        let batch = Batch::new(RecordWriter::new(RunWriter::new(Arc::clone(&files))), outbox);
        let shared = Arc::new(Shared { batch: Mutex::new(Some(batch)), keeps_up: false.into() });
        let theirs = Arc::clone(&shared);
        let thread = spawn_with_signals_blocked("hindsight-log", move || {
            // `write_parcels` drops the receiver, which frees a recorder that waits with the lock.
            write_parcels(log, parcels, &used, &theirs, &budget).inspect_err(|error| {
                *theirs.batch() = None;
                budget.report_stop(error);
            })
        })?;
        Ok(Self { shared, files, thread: Some(thread) })
    }

    pub fn keep_up(&self) {
        self.shared.keeps_up.store(true, Relaxed);
    }

    /// After an error the log ends with the events before, and every later call fails.
    pub fn append(&mut self, event: &Event) -> Result<(), LogError> {
        self.with_batch(|batch| batch?.push(event))
    }

    /// The same. It runs `fill` even if the log has ended.
    pub fn append_calls(&mut self, fill: impl FnOnce(&mut CallSink<'_>)) -> Result<(), LogError> {
        self.with_batch(|batch| {
            let mut sink = CallSink { batch, is_used: false };
            fill(&mut sink);
            sink.batch.map(drop)
        })
    }

    pub fn append_chunk(&mut self, kind: Kind, content: Vec<u8>) -> Result<(), LogError> {
        self.with_batch(|batch| batch?.push_chunk(kind, content))
    }

    /// What follows goes to the `segment`, if there is one.
    pub fn barrier(&mut self, segment: Option<u64>) -> Result<Barrier, LogError> {
        let next =
            segment.map(|it| (it, RecordWriter::new(RunWriter::new(Arc::clone(&self.files)))));
        self.with_batch(|batch| batch?.push_barrier(next))
    }

    fn with_batch<T>(
        &mut self,
        work: impl FnOnce(Result<&mut Batch, LogError>) -> Result<T, LogError>,
    ) -> Result<T, LogError> {
        let done = work(self.shared.batch().as_mut().ok_or(LogError::Stopped));
        // If the thread failed, it knows why.
        done.or_else(|error| self.close(None).and(Err(error)))
    }

    /// Writes the waiting events and then the encoded trailer, and ends the thread.
    pub fn close(&mut self, trailer: Option<Vec<u8>>) -> Result<(), LogError> {
        let thread = self.thread.take().ok_or(LogError::Stopped)?;
        let batch = self.shared.batch().take();
        let sent = batch.map_or(Ok(()), |mut batch| match trailer {
            Some(content) => batch.push_chunk(Kind::Trailer, content),
            None => batch.flush(),
        });
        thread.join().unwrap_or(Err(LogError::Stopped)).and(sent)
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        let _ = self.close(None);
    }
}

impl Shared {
    fn batch(&self) -> MutexGuard<'_, Option<Batch>> {
        self.batch.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn write_parcels(
    mut log: Log,
    parcels: Receiver<Parcel>,
    used: &Sender<Vec<u8>>,
    shared: &Shared,
    budget: &Budget,
) -> Result<(), LogError> {
    let mut patience = FLUSH_INTERVAL;
    loop {
        let start = Instant::now();
        let received = parcels.recv_timeout(patience);
        if shared.keeps_up.load(Relaxed) {
            let cores = || std::thread::available_parallelism().map_or(1, usize::from);
            log.chunks.pace.get_or_insert_with(|| Pace::new(cores())).waited(start.elapsed());
        }
        patience = FLUSH_INTERVAL;
        match received {
            Ok(parcel) => {
                let len = parcel.len();
                write_parcel(&mut log, parcel, used).map(|()| budget.dequeue(len))?
            }
            Err(RecvTimeoutError::Disconnected) => return log.chunks.check(),
            // Waiting for the lock could deadlock with a recorder that is filling the queue.
            Err(RecvTimeoutError::Timeout) => match shared.batch.try_lock() {
                Ok(mut batch) if parcels.is_empty() => {
                    batch.as_mut().map_or(Ok(()), Batch::flush)?
                }
                _ => patience = RETRY_INTERVAL,
            },
        }
    }
}

fn write_parcel(
    Log { chunks, root }: &mut Log,
    parcel: Parcel,
    used: &Sender<Vec<u8>>,
) -> Result<(), LogError> {
    let give_back = |buffer: Vec<u8>| {
        if (1..=2 * TARGET_BYTES).contains(&buffer.capacity()) {
            let _ = used.try_send(buffer);
        }
    };
    match parcel {
        Parcel::Chunk(chunk) => chunks.write(chunk.kind, chunk.first_event, &chunk.content)?,
        Parcel::Bulk { first_event, bytes } => {
            bytes
                .chunks(BULK_BYTES)
                .try_for_each(|it| chunks.write(Kind::Bulk, first_event, it))?;
            give_back(bytes);
        }
        Parcel::Records { first_event, mut records } => {
            records.sources.iter_mut().for_each(|source| chunks.make_relative(source));
            records.join();
            chunks.write(Kind::Records, first_event, &records.records)?;
            give_back(records.records);
            give_back(records.checks);
        }
        Parcel::Barrier { segment, written } => {
            if let Some(name) = segment.map(segment_name) {
                chunks.go_on_in(root.create_file(&name)?, root.path_of(&name))?;
            }
            let _ = written.send(());
        }
    }
    Ok(())
}
