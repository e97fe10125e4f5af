//! Makes a recording.

mod closing;
mod snapshots;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::batch::CallSink;
use crate::budget::{Budget, OnStop};
use crate::chunk::{ChunkWriter, Kind};
use crate::compressor::{Compressor, Log};
use crate::directory::{Directory, FILES, LOG};
use crate::error::LogError;
use crate::incoming::{Arrived, Incoming};
use crate::stock::Stock;
use crate::store::{self, StoredFile};
use crate::twin::Twin;
use crate::window::{FileUses, Preface, Window};
use crate::{Event, Header, Trailer};

/// Dropping a writer flushes it and leaves an incomplete recording. If it was given no event, there
/// is nothing to replay, and it leaves nothing.
pub struct Writer {
    compressor: Compressor,
    window: Option<Window>,
    root: Arc<Directory>,
    /// The first file of the log and its chunks so far, for a window to start with.
    preface: Option<(File, Preface)>,
    uses: Arc<FileUses>,
    files: Arc<Directory>,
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
        let root = Arc::new(Directory::create(path)?);
        let unused = RemoveOnDrop(Some(root.path().into()));
        let file = root.create_file(LOG)?;
        // Only tells others that the recording is being made.
        let _ = file.lock();
        let budget = Arc::<Budget>::default();
        let failed = |cause| LogError::io("write", root.path_of(LOG), cause);
        let first = file.try_clone().map_err(failed)?;
        let mut log = ChunkWriter::new(file, root.path_of(LOG), Arc::clone(&budget))?;
        let header = encode(header);
        log.write(Kind::Header, 0, &header).and_then(|()| log.check())?;
        let files = Arc::new(root.create_child(FILES)?);
        let log = Log { chunks: log, root: Arc::clone(&root) };
        let compressor = Compressor::start(log, Arc::clone(&files), Arc::clone(&budget));
        let compressor = compressor.map_err(|cause| {
            LogError::io("start the thread that writes", root.path_of(LOG), cause)
        })?;
        Ok(Self {
            compressor,
            window: None,
            root,
            preface: Some((first, vec![(Kind::Header, header)])),
            uses: Arc::default(),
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

    /// From now on chunks are compressed less, or not at all, when compression would hold the caller
    /// up. The log's bytes then depend on the machine's load.
    pub fn keep_up(&mut self) {
        self.compressor.keep_up();
    }

    pub fn use_stock(&mut self, stock: Arc<Stock>) {
        self.stock = Some(stock);
    }

    /// From now on `observer` sees every event that [`Self::append`] gets, even once the recording has stopped.
    pub fn observe(&mut self, observer: impl FnMut(&Event) + Send + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// Call at most once, before the first event.
    pub fn set_label(&mut self, label: &str) -> Result<(), LogError> {
        self.preface.iter_mut().for_each(|(_, chunks)| chunks.push((Kind::Label, encode(&label))));
        self.compressor.append_chunk(Kind::Label, encode(&label)).or_else(|error| self.stop(error))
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
        self.tell_window(event)
    }

    /// Appends the calls that `fill` pushes, under one lock. It is always run, and must not wait for
    /// long, since nothing is flushed meanwhile. The observer does not see these.
    pub fn append_calls(&mut self, fill: impl FnOnce(&mut CallSink<'_>)) -> Result<(), LogError> {
        let mut is_used = false;
        let appended = self.compressor.append_calls(|sink| {
            fill(sink);
            is_used = sink.is_used;
        });
        if self.mode != Mode::Stopped {
            appended.or_else(|error| self.stop(error))?;
        }
        self.unused.0.take_if(|_| is_used);
        self.window.iter_mut().for_each(|window| window.has_news |= is_used);
        Ok(())
    }

    /// Copies the file in, once by content. Its offset is untouched.
    pub fn store_file(&mut self, source: &File) -> Result<StoredFile, LogError> {
        self.store_seeing(source, |_, _| ())
    }

    /// Does that, and meanwhile makes the same copy in `target`, which has only zeros. Says whether that worked.
    pub fn store_file_twice(
        &mut self,
        source: &File,
        target: &File,
    ) -> Result<(StoredFile, bool), LogError> {
        let Ok(twin) = Twin::begin(target) else { return Ok((self.store_file(source)?, false)) };
        let stored = self.store_seeing(source, |offset, block| twin.add(offset, block));
        let (copied, stored) = (twin.finish(), stored?);
        // A stand-in comes from another reading of the source.
        let is_same = self.mode != Mode::Stopped && copied.is_ok_and(|len| len == stored.len);
        Ok((stored, is_same))
    }

    fn store_seeing(
        &mut self,
        source: &File,
        visit: impl FnMut(u64, &[u8]),
    ) -> Result<StoredFile, LogError> {
        if self.mode != Mode::Stopped {
            let copy = || store::put(&self.files, source, &self.budget, visit);
            let stored = self.entering(|| match &self.stock {
                Some(stock) => stock.put(&self.files, source, copy),
                None => copy(),
            });
            match stored {
                Ok(stored) => return Ok(stored),
                Err(error) => self.stop(error)?,
            }
        }
        let failed = |cause| LogError::io("read a file for", self.files.path().into(), cause);
        store::stand_in(source).map_err(failed)
    }

    /// Starts to do that in the background, if it can. `visit` sees each block there.
    pub fn begin_storing(
        &self,
        source: &File,
        visit: impl FnMut(u64, &[u8]) + Send + 'static,
    ) -> Option<Incoming> {
        let is_open = self.mode != Mode::Stopped;
        is_open.then(|| Incoming::begin(&self.files, source, &self.budget, visit)).flatten()
    }

    /// Call once nobody reads the original any more. Gives `None` if the recording has stopped.
    pub fn finish_storing(&mut self, arrived: Arrived) -> Result<Option<StoredFile>, LogError> {
        if self.mode == Mode::Stopped {
            return Ok(None);
        }
        let kept = self.entering(|| arrived.keep(&self.files, &self.budget));
        kept.map(Some).or_else(|error| self.stop(error).map(|()| None))
    }

    /// An empty file on the recording's disk that is no part of it, if one can be had.
    pub fn scratch_file(&self) -> Option<File> {
        self.files.create_unnamed()
    }

    pub fn finish(mut self, trailer: Trailer) -> Result<(), LogError> {
        self.unused.0 = None;
        match self.compressor.close(Some(encode(&trailer))) {
            Ok(()) => self.window.take().into_iter().for_each(Window::finish),
            Err(error) => self.stop(error)?,
        }
        Ok(())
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
