//! What a writer does for a recording that [keeps only its end](crate::window).

use std::sync::Arc;

use super::{Mode, Writer, encode};
use crate::chunk::Kind;
use crate::error::LogError;
use crate::window::{Start, Window, WindowHead};
use crate::{Crash, Event, Recipe, Snapshot, StoredFile, WindowOptions};

impl Writer {
    /// Call at most once, after the label and before the first event.
    pub fn keep_window(&mut self, options: WindowOptions) -> Result<(), LogError> {
        let Some((first, preface)) = self.preface.take() else { return Ok(()) };
        let directories = (Arc::clone(&self.root), Arc::clone(&self.files));
        let start = Start::new(
            directories,
            (Arc::clone(&self.budget), Arc::clone(&self.uses)),
            preface,
            first,
        );
        self.window = Some(Window::new(options, start));
        let begun = self.compressor.append_chunk(Kind::Window, encode(&WindowHead::default()));
        begun
            .and_then(|()| self.compressor.barrier(Some(0)).map(drop))
            .or_else(|error| self.stop(error))
    }

    /// Ask often. If the size is limited, it may wait for the log.
    pub fn is_snapshot_due(&mut self) -> bool {
        let Some(window) = self.window.as_mut().filter(|_| self.mode != Mode::Stopped) else {
            return false;
        };
        let reading = self.budget.reading();
        if window.is_time() || window.is_full(&reading, 0) {
            return true;
        }
        window.is_full(&reading, reading.queued)
            && self.compressor.barrier(None).and_then(|it| it.wait()).is_ok()
            && window.is_full(&self.budget.reading(), 0)
    }

    /// Cuts the log, for a snapshot of the machine as the events so far have left it. [`Self::complete_snapshot`] must
    /// follow. There is none if the recording has stopped.
    pub fn begin_snapshot(&mut self) -> Result<Option<Snapshot>, LogError> {
        let Some(window) = &mut self.window else { return Ok(None) };
        let cut = match window.wait() {
            true => self.compressor.barrier(Some(window.segment + 1)),
            false => Err(LogError::Stopped),
        };
        match cut {
            Ok(cut) => Ok(window.begin(cut, &self.budget.reading())),
            Err(error) => self.stop(error).map(|()| None),
        }
    }

    /// `fill` adds the rest of the pages, in the background. If it fails, the window only moves later, and if with
    /// [`LogError::Stopped`], nobody is told.
    pub fn complete_snapshot(
        &mut self,
        snapshot: Snapshot,
        fill: impl FnOnce(&mut Snapshot) -> Result<Recipe, LogError> + Send + 'static,
    ) {
        if let Some(window) = &mut self.window {
            window.complete(snapshot, fill);
        }
    }

    /// The event has been appended.
    pub(super) fn tell_window(&mut self, event: &Event) -> Result<(), LogError> {
        let Some(window) = self.window.as_mut().filter(|_| self.mode != Mode::Stopped) else {
            return Ok(());
        };
        window.has_news = true;
        let Some(crash) = Crash::in_event(event) else { return Ok(()) };
        match self.compressor.barrier(None) {
            Ok(barrier) => (window.options.on_crash)(crash, barrier),
            Err(error) => self.stop(error)?,
        }
        Ok(())
    }

    /// Keeps the file that `store` gives for as long as the window has this segment.
    pub(super) fn entering(
        &self,
        store: impl FnOnce() -> Result<StoredFile, LogError>,
    ) -> Result<StoredFile, LogError> {
        let Some(window) = &self.window else { return store() };
        let mut uses = self.uses.lock();
        store().inspect(|stored| _ = uses.insert(stored.hash, window.segment))
    }
}
