//! The thread that compresses chunks and writes them to the log.
//!
//! Chunks stay in order because the recorder sends them only while it holds the batch's lock, and
//! this thread takes the batch only while it holds that lock and the queue is empty.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::batch::{Batch, send};
use crate::budget::Budget;
use crate::chunk::{Chunk, ChunkWriter, Kind};
use crate::error::LogError;
use crate::signal_mask::spawn_with_signals_blocked;
use crate::{Event, Writer};

/// With this many chunks waiting, the recorder waits too.
const QUEUE_CHUNKS: usize = 4;
/// Well under the second that a crash may lose, which leaves time to compress and write.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct Compressor {
    /// `None` once the thread has failed.
    batch: Arc<Mutex<Option<Batch>>>,
    /// `None` once the thread has been joined.
    running: Option<Running>,
}

pub(crate) struct Log {
    pub chunks: ChunkWriter,
    /// Another descriptor of its file, whose closing tells whether all was written.
    pub file: File,
    pub path: PathBuf,
}

struct Running {
    queue: Sender<Chunk>,
    thread: JoinHandle<Result<(), LogError>>,
}

impl Compressor {
    pub fn start(log: Log, budget: Arc<Budget>) -> std::io::Result<Self> {
        let batch = Arc::new(Mutex::new(Some(Batch::default())));
        let (queue, chunks) = crossbeam_channel::bounded(QUEUE_CHUNKS);
        let shared = Arc::clone(&batch);
        let thread = spawn_with_signals_blocked("hindsight-log", move || {
            // `write_chunks` drops the receiver, which frees a recorder that waits with the lock.
            write_chunks(log, chunks, &shared).inspect_err(|error| {
                *lock(&shared) = None;
                budget.report_stop(error);
            })
        })?;
        Ok(Self { batch, running: Some(Running { queue, thread }) })
    }

    /// After an error the log ends with the events before, and every later call fails.
    pub fn append(&mut self, event: &Event) -> Result<(), LogError> {
        let pushed = match (&mut *lock(&self.batch), &self.running) {
            (Some(batch), Some(running)) => batch.push(event, &running.queue),
            _ => Err(LogError::Stopped),
        };
        // If the thread failed, it knows why.
        pushed.or_else(|error| self.close(None).and(Err(error)))
    }

    /// Queues a chunk that comes before all events.
    pub fn prepend(&mut self, chunk: Chunk) -> Result<(), LogError> {
        send(&self.running.as_ref().ok_or(LogError::Stopped)?.queue, chunk)
    }

    /// Writes the waiting events and then the encoded trailer, and ends the thread.
    pub fn close(&mut self, trailer: Option<Vec<u8>>) -> Result<(), LogError> {
        let Running { queue, thread } = self.running.take().ok_or(LogError::Stopped)?;
        let sent = lock(&self.batch).as_mut().map_or(Ok(()), |batch| {
            let first_event = batch.events();
            let trailer =
                trailer.map(|content| Chunk { kind: Kind::Trailer, first_event, content });
            batch.take().into_iter().chain(trailer).try_for_each(|chunk| send(&queue, chunk))
        });
        drop(queue);
        thread.join().unwrap_or(Err(LogError::Stopped)).and(sent)
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        let _ = self.close(None);
    }
}

fn lock(batch: &Mutex<Option<Batch>>) -> MutexGuard<'_, Option<Batch>> {
    batch.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_chunks(
    mut log: Log,
    chunks: Receiver<Chunk>,
    batch: &Mutex<Option<Batch>>,
) -> Result<(), LogError> {
    let mut patience = FLUSH_INTERVAL;
    loop {
        let chunk = match chunks.recv_timeout(patience) {
            Ok(chunk) => Some(chunk),
            Err(RecvTimeoutError::Disconnected) => {
                let closed = Writer::close_file(log.file);
                return closed.map_err(|cause| LogError::io("write", log.path, cause));
            }
            // Waiting for the lock could deadlock with a recorder that is filling the queue.
            Err(RecvTimeoutError::Timeout) => match batch.try_lock() {
                Ok(mut batch) if chunks.is_empty() => batch.as_mut().and_then(Batch::take),
                _ => {
                    patience = RETRY_INTERVAL;
                    continue;
                }
            },
        };
        patience = FLUSH_INTERVAL;
        if let Some(chunk) = chunk {
            log.chunks.write(&chunk)?;
        }
    }
}
