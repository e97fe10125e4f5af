//! Gathers events into chunks, on the recorder's thread.

use crate::chunk::{Chunk, Kind};
use crate::error::LogError;
use crate::outbox::{Outbox, Parcel};
use crate::records::RecordWriter;
use crate::{Call, Event, Piece, oversize};

/// The events that are in no chunk yet. Between calls it holds whole events only.
pub(crate) struct Batch {
    records: RecordWriter,
    outbox: Outbox,
    next_event: u64,
}

/// A place in the log that is being written.
pub struct Barrier {
    /// How many of each come before it.
    pub events: u64,
    pub(crate) chunks: u64,
    heard: crossbeam_channel::Receiver<()>,
}

impl Barrier {
    /// Returns once all that comes before it is in the log. Call it once.
    pub fn wait(&self) -> Result<(), LogError> {
        self.heard.recv().map_err(|_| LogError::Stopped)
    }
}

impl Batch {
    pub fn new(records: RecordWriter, outbox: Outbox) -> Self {
        Self { records, outbox, next_event: 0 }
    }

    /// Sends the chunks that the event fills. An event that is too large leaves nothing behind.
    pub fn push(&mut self, event: &Event) -> Result<(), LogError> {
        let is_put = match Call::exactly(event) {
            Some((call, pieces)) => self.records.put_call(&call, &pieces, &mut self.outbox)?,
            None => false,
        };
        match is_put || self.records.put_event(event, &mut self.outbox)? {
            true => self.count_record()?,
            false => self.push_oversize(event)?,
        }
        self.records.runs.learn_files(event);
        Ok(())
    }

    #[inline]
    fn push_call(&mut self, call: &Call, pieces: &[Piece<'_>]) -> Result<(), LogError> {
        match self.records.put_call(call, pieces, &mut self.outbox)? {
            true => self.count_record(),
            false => self.push(&call.to_event(pieces.iter().copied())),
        }
    }

    /// Sends a chunk that holds no event, after the events so far.
    pub fn push_chunk(&mut self, kind: Kind, content: Vec<u8>) -> Result<(), LogError> {
        self.flush()?;
        self.outbox.send(Parcel::Chunk(Chunk { kind, first_event: self.next_event, content }))
    }

    /// Sends the events so far. If a segment follows, it has a writer of its own, so that it refers to nothing before it.
    pub fn push_barrier(&mut self, next: Option<(u64, RecordWriter)>) -> Result<Barrier, LogError> {
        self.flush()?;
        let ((segment, records), (written, heard)) = (next.unzip(), crossbeam_channel::bounded(1));
        records.into_iter().for_each(|records| self.records = records);
        self.outbox.send(Parcel::Barrier { segment, written })?;
        Ok(Barrier { events: self.next_event, chunks: self.outbox.next_chunk(), heard })
    }

    /// Sends the events so far, in at most two parcels.
    pub fn flush(&mut self) -> Result<(), LogError> {
        let first_event = self.outbox.first_event;
        if first_event == self.next_event {
            return Ok(());
        }
        let records = self.records.cut(&mut self.outbox)?;
        self.outbox.first_event = self.next_event;
        self.outbox.send(Parcel::Records { first_event, records })
    }

    #[inline]
    fn count_record(&mut self) -> Result<(), LogError> {
        self.next_event += 1;
        if self.records.runs.fills_chunk(self.records.len()) { self.flush() } else { Ok(()) }
    }

    fn push_oversize(&mut self, event: &Event) -> Result<(), LogError> {
        self.flush()?;
        oversize::send(event, &mut self.outbox)?;
        self.next_event += 1;
        self.outbox.first_event = self.next_event;
        Ok(())
    }
}

/// Takes the calls of [`crate::Writer::append_calls`].
pub struct CallSink<'a> {
    /// After an error, calls are dropped.
    pub(crate) batch: Result<&'a mut Batch, LogError>,
    pub(crate) is_used: bool,
}

impl CallSink<'_> {
    /// An error is kept, and `append_calls` returns it.
    pub fn push(&mut self, call: &Call, pieces: &[Piece<'_>]) {
        self.is_used = true;
        if let Ok(batch) = &mut self.batch
            && let Err(error) = batch.push_call(call, pieces)
        {
            self.batch = Err(error);
        }
    }
}
