//! Reads the events of a recording in order.
//!
//! No step that fails changes the position, so an error that `next_call` meets is met again by `next`.

use std::io;
use std::sync::Arc;

use crate::chunk::{ChunkReader, Kind};
use crate::error::{Damage, Fault, LogError};
use crate::limits::Limit;
use crate::records::{RecordReader, Scratch};
use crate::references::{RunReader, SourceCache};
use crate::{Call, Event, Piece, Trailer, decode};

/// The events of a recording. Nothing follows an error. Clones share all that is large.
#[derive(Clone)]
pub struct Events {
    log: ChunkReader,
    cache: Arc<SourceCache>,
    records: RecordReader,
    scratch: Scratch,
    /// The next event, if it has been decoded already. `records` stands after it.
    held: Option<Arc<Event>>,
    count: u64,
    ended: bool,
    trailer: Option<Trailer>,
    /// The size of an event past which it is refused.
    pub(crate) most_bytes: usize,
}

enum Ahead {
    /// It is held, or `records` is at it.
    Event,
    End(Option<Trailer>),
}

impl Iterator for Events {
    type Item = Result<Event, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let item = self.read().transpose();
        self.ended = !matches!(item, Some(Ok(_)));
        self.count += 1;
        item
    }
}

impl Events {
    /// `log` stands before the chunk in which event `count` starts.
    pub(crate) fn new(log: ChunkReader, count: u64, cache: Arc<SourceCache>) -> Self {
        let (records, scratch, held, ended, trailer) = Default::default();
        let most_bytes = Limit::Event.bytes();
        Self { log, cache, records, scratch, held, count, ended, trailer, most_bytes }
    }

    /// Once the iterator has given `None`: the trailer, unless the recording is incomplete.
    pub fn trailer(&self) -> Option<Trailer> {
        self.trailer
    }

    /// If the next event is a call and `take` returns true, moves past it and says true. Otherwise
    /// it stays where it is, and `next` gives that event or its error.
    #[inline]
    pub fn next_call(&mut self, take: impl FnOnce(&Call, &[Piece<'_>]) -> bool) -> bool {
        let is_at_call = self.held.is_none() && self.records.is_at_call();
        if self.ended
            || !(is_at_call || self.look_ahead().is_ok_and(|it| matches!(it, Ahead::Event)))
        {
            return false;
        }
        let is_taken = match &self.held {
            None => {
                let runs = RunReader {
                    log: &self.log,
                    cache: Some(&self.cache),
                    most_bytes: self.most_bytes,
                };
                self.records.call(&runs, &mut self.scratch, take).unwrap_or(false)
            }
            Some(event) => {
                let is_taken = Call::of(event).is_some_and(|(call, pieces)| take(&call, &pieces));
                self.held.take_if(|_| is_taken).is_some()
            }
        };
        self.count += u64::from(is_taken);
        is_taken
    }

    pub(crate) fn into_log(self) -> ChunkReader {
        self.log
    }

    /// Moves to that event or to the end, and fetches no bytes that are held by reference.
    pub(crate) fn skip_to(&mut self, number: u64) -> Result<(), LogError> {
        while self.count < number {
            if let Ahead::End(trailer) = self.find_event()? {
                (self.ended, self.trailer) = (true, trailer);
                break;
            }
            if self.held.take().is_none() {
                let runs = RunReader { log: &self.log, cache: None, most_bytes: self.most_bytes };
                let skipped = match self.records.is_at_call() {
                    true => self.records.call(&runs, &mut self.scratch, |_, _| true).map(drop),
                    false => self.records.event(&runs).map(drop),
                };
                skipped.map_err(|fault| self.located(fault))?;
            }
            self.count += 1;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Option<Event>, LogError> {
        if let Ahead::End(trailer) = self.find_event()? {
            self.trailer = trailer;
            return Ok(None);
        }
        match self.held.take() {
            Some(event) => Ok(Some(Arc::unwrap_or_clone(event))),
            None => self.read_record().map(Some),
        }
    }

    /// Leaves an event either held, or ahead as a call's record.
    fn look_ahead(&mut self) -> Result<Ahead, LogError> {
        let ahead = self.find_event()?;
        if matches!(ahead, Ahead::Event) && self.held.is_none() && !self.records.is_at_call() {
            self.held = Some(Arc::new(self.read_record()?));
        }
        Ok(ahead)
    }

    fn read_record(&mut self) -> Result<Event, LogError> {
        let runs =
            RunReader { log: &self.log, cache: Some(&self.cache), most_bytes: self.most_bytes };
        let read = if self.records.is_at_call() {
            let mut event = None;
            let called = self.records.call(&runs, &mut self.scratch, |call, pieces| {
                event = Some(call.to_event(pieces.iter().copied()));
                true
            });
            called.map(|_| event.expect("a call that decodes is shown"))
        } else {
            self.records.event(&runs).map(Event::upgraded)
        };
        read.map_err(|fault| self.located(fault))
    }

    #[inline]
    fn find_event(&mut self) -> Result<Ahead, LogError> {
        if self.held.is_some() || !self.records.is_at_end() {
            return Ok(Ahead::Event);
        }
        self.read_chunks()
    }

    fn read_chunks(&mut self) -> Result<Ahead, LogError> {
        let (mut log, mut pieces) = (self.log.clone(), Vec::new());
        while self.held.is_none() && self.records.is_at_end() {
            let Some(chunk) = log.read()? else { return Ok(Ahead::End(None)) };
            if chunk.first_event != self.count {
                return Err(log.damaged(Damage::Sequence));
            }
            match (chunk.kind, pieces.is_empty()) {
                (Kind::Bulk, true) => {}
                (Kind::Events, true) => self.records = RecordReader::of_events(chunk.content),
                (Kind::Records, true) => {
                    let records = RecordReader::of_records(chunk.content);
                    self.records = records.map_err(|it| log.damaged(it))?;
                }
                (Kind::Piece, _) => self.join(&log, &mut pieces, &chunk.content)?,
                (Kind::LastPiece, false) => {
                    self.join(&log, &mut pieces, &chunk.content)?;
                    let event: Event = decode::whole(&pieces).map_err(|it| log.damaged(it))?;
                    self.held = Some(Arc::new(event.upgraded()));
                }
                (Kind::Trailer, true) => {
                    let trailer = decode::whole(&chunk.content).map_err(|it| log.damaged(it))?;
                    log.expect_end()?;
                    return Ok(Ahead::End(Some(trailer)));
                }
                _ => return Err(log.damaged(Damage::Sequence)),
            }
        }
        self.log = log;
        Ok(Ahead::Event)
    }

    fn join(&self, log: &ChunkReader, pieces: &mut Vec<u8>, piece: &[u8]) -> Result<(), LogError> {
        if pieces.len() + piece.len() > self.most_bytes {
            return Err(log.damaged(Damage::TooLarge(Limit::Event)));
        }
        let reserved = pieces.try_reserve_exact(piece.len());
        reserved.map_err(|_| log.failed(io::ErrorKind::OutOfMemory.into()))?;
        pieces.extend_from_slice(piece);
        Ok(())
    }

    fn located(&self, fault: Fault) -> LogError {
        match fault {
            Fault::Here(damage) => self.log.damaged(damage),
            Fault::Elsewhere(error) => *error,
        }
    }
}
