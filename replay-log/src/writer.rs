//! Makes a recording.

mod closing;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::budget::{Budget, OnStop};
use crate::chunk::{Chunk, ChunkWriter, Kind};
use crate::compressor::{Compressor, Log};
use crate::directory::{Directory, FILES, LOG};
use crate::error::LogError;
use crate::stock::Stock;
use crate::store::{self, StoredFile};
use crate::{Event, Header, Trailer};

/// Dropping a writer flushes it and leaves an incomplete recording. If it was given no event, there
/// is nothing to replay, and it leaves nothing.
pub struct Writer {
    compressor: Compressor,
    files: Directory,
    unused: RemoveOnDrop,
    budget: Arc<Budget>,
    mode: Mode,
    stock: Option<Arc<Stock>>,
    observer: Option<Observer>,
}

type Observer = Box<dyn FnMut(&Event) + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Failures are the caller's.
    Strict,
    /// A failure will stop the recording, and not the caller.
    Tolerant,
    Stopped,
}

struct RemoveOnDrop(Option<PathBuf>);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            let _ = std::fs::remove_dir_all(path);
        }
    }
}

impl Writer {
    /// Makes the directory, private to the user. Never overwrites.
    pub fn create(path: &Path, header: &Header) -> Result<Self, LogError> {
        let root = Directory::create(path)?;
        let unused = RemoveOnDrop(Some(root.path().into()));
        let file = root.create_file(LOG)?;
        // Only tells others that the recording is being made.
        let _ = file.lock();
        let budget = Arc::<Budget>::default();
        let failed = |cause| LogError::io("write", root.path_of(LOG), cause);
        let [early, last] = [(); 2].map(|()| file.try_clone().map_err(failed));
        let mut log = ChunkWriter::new(file, root.path_of(LOG), Arc::clone(&budget))?;
        log.write(&Chunk { kind: Kind::Header, first_event: 0, content: encode(header) })?;
        Self::close_file(early?).map_err(failed)?;
        let files = root.create_child(FILES)?;
        let log = Log { chunks: log, file: last?, path: root.path_of(LOG) };
        let compressor = Compressor::start(log, Arc::clone(&budget)).map_err(|cause| {
            LogError::io("start the thread that writes", root.path_of(LOG), cause)
        })?;
        Ok(Self {
            compressor,
            files,
            unused,
            budget,
            mode: Mode::Strict,
            stock: None,
            observer: None,
        })
    }

    /// From now on a failure to write, or a size past `max_bytes`, only stops the recording:
    /// `on_stop` hears why, what was written stays as an incomplete recording, and later calls
    /// succeed and keep nothing.
    pub fn stop_on_failure(&mut self, max_bytes: Option<u64>, on_stop: OnStop) {
        self.budget.set(max_bytes, on_stop);
        self.mode = Mode::Tolerant;
    }

    pub fn use_stock(&mut self, stock: Arc<Stock>) {
        self.stock = Some(stock);
    }

    /// From now on `observer` sees every event, even once the recording has stopped.
    pub fn observe(&mut self, observer: impl FnMut(&Event) + Send + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// Call at most once, before the first event.
    pub fn set_label(&mut self, label: &str) -> Result<(), LogError> {
        let chunk = Chunk { kind: Kind::Label, first_event: 0, content: encode(&label) };
        self.compressor.prepend(chunk).or_else(|error| self.stop(error))
    }

    /// The event reaches the file within a second. An error ends the log: it stays usable as an
    /// incomplete recording, and every later call fails.
    pub fn append(&mut self, event: &Event) -> Result<(), LogError> {
        if let Some(observer) = &mut self.observer {
            observer(event);
        }
        if self.mode != Mode::Stopped {
            self.compressor.append(event).or_else(|error| self.stop(error))?;
        }
        self.unused.0 = None;
        Ok(())
    }

    /// Copies the file in, once by content. Its offset is untouched.
    pub fn store_file(&mut self, source: &File) -> Result<StoredFile, LogError> {
        if self.mode != Mode::Stopped {
            let copy = || store::put(&self.files, source, &self.budget);
            match self.stock.as_ref().map_or_else(copy, |it| it.put(&self.files, source, copy)) {
                Ok(stored) => return Ok(stored),
                Err(error) => self.stop(error)?,
            }
        }
        let failed = |cause| LogError::io("read a file for", self.files.path().into(), cause);
        store::stand_in(source).map_err(failed)
    }

    pub fn finish(mut self, trailer: Trailer) -> Result<(), LogError> {
        self.unused.0 = None;
        self.compressor.close(Some(encode(&trailer))).or_else(|error| self.stop(error))
    }

    /// For a process that must end while its writer may be in the middle of storing a file.
    pub fn remove_partial_copy(recording: &Path) {
        let _ = std::fs::remove_file(recording.join(FILES).join(store::INCOMING));
    }

    fn stop(&mut self, reason: LogError) -> Result<(), LogError> {
        if self.mode == Mode::Strict {
            return Err(reason);
        }
        self.mode = Mode::Stopped;
        self.budget.report_stop(&reason);
        // The events that wait are kept if they fit.
        let _ = self.compressor.close(None);
        Ok(())
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("postcard can encode every type of the schema")
}
