//! One snapshot, from the cut in the log until it is whole on the disk.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Start;
use super::pages::{PageTable, PageWriter};
use crate::batch::Barrier;
use crate::error::LogError;
use crate::writer::encode;
use crate::{Cause, Content, Effect, Event, FileHash, PageOwner, oversize};

/// How to make a machine again: the effects of `before`, then its pages, then those of `after`.
#[derive(Default, Serialize, Deserialize)]
pub struct Recipe {
    pub before: Vec<Effect>,
    pub after: Vec<Effect>,
}

pub(super) struct WholeSnapshot {
    /// The segment that follows it, and how many events and chunks the earlier ones have.
    pub segment: u64,
    pub events: u64,
    pub chunks: u64,
    /// The event that starts a recording from it, encoded.
    pub event: Vec<u8>,
    pub files: BTreeSet<FileHash>,
    pub taken: Instant,
    /// The bytes of those files, and of those among them that are new with it.
    pub len: u64,
    pub written: u64,
}

/// What one snapshot hands on to the next.
pub(super) struct Series {
    pub start: Start,
    /// The last snapshot, until the window starts from it.
    pub next_start: Option<WholeSnapshot>,
    pub table: PageTable,
}

/// It can be filled on any thread.
pub struct Snapshot {
    series: Box<Series>,
    segment: u64,
    cut: Barrier,
    taken: Instant,
    /// `None` until the window has been moved.
    pages: Option<PageWriter>,
    is_cancelled: Arc<AtomicBool>,
}

impl Snapshot {
    pub(super) fn new(
        series: Box<Series>,
        segment: u64,
        cut: Barrier,
        is_cancelled: Arc<AtomicBool>,
    ) -> Self {
        Self { series, segment, cut, taken: Instant::now(), pages: None, is_cancelled }
    }

    /// The last snapshot is old enough by now to start the window, which makes room for this one.
    fn make_room(&mut self) -> Result<(&mut PageWriter, &Series), LogError> {
        let Series { start, next_start, table } = &mut *self.series;
        if self.pages.is_none() {
            self.cut.wait()?;
            next_start.as_ref().map(|snapshot| start.move_to(snapshot)).transpose()?;
            *next_start = None;
            start.collect();
            self.pages = Some(PageWriter::after(table));
        }
        let pages = self.pages.as_mut().filter(|_| !self.is_cancelled.load(Relaxed));
        Ok((pages.ok_or(LogError::Stopped)?, &self.series))
    }

    /// `start` is the page's address in a space, or its offset in an object.
    pub fn add_page(&mut self, owner: PageOwner, start: u64, page: &[u8]) -> Result<(), LogError> {
        let (pages, series) = self.make_room()?;
        pages.add((&series.table, &series.start), owner, start, page)
    }

    pub(super) fn finish(&mut self, Recipe { before, after }: Recipe) -> Result<(), LogError> {
        let (pages, series) = self.make_room()?;
        let ((filling, table), written) = (pages.finish(&series.start)?, pages.written);
        let effects = Vec::from_iter([before, filling, after].into_iter().flatten());
        let named = effects.iter().filter_map(|effect| match *effect {
            Effect::CreateObject {
                content: Content::Fixed(hash) | Content::Copy(hash),
                len,
                ..
            }
            | Effect::Pages { hash, len, .. } => Some((hash, len)),
            _ => None,
        });
        let named = BTreeSet::from_iter(named);
        let (thread, ticks, rip, check) = Default::default();
        let event = Event { thread, ticks, rip, cause: Cause::Start, check, effects };
        oversize::check_size(&event)?;
        self.series.table = table;
        self.series.next_start = Some(WholeSnapshot {
            segment: self.segment,
            events: self.cut.events,
            chunks: self.cut.chunks,
            event: encode(&event),
            files: named.iter().map(|it| it.0).collect(),
            taken: self.taken,
            len: named.iter().map(|it| it.1).sum(),
            written,
        });
        Ok(())
    }

    /// If it has not been finished, what it has written goes.
    pub(super) fn into_series(mut self) -> Box<Series> {
        let Series { start, next_start, .. } = &mut *self.series;
        if self.pages.is_some() && next_start.is_none() {
            start.collect();
        }
        self.series
    }
}
