//! Encodes events into chunks, on the recorder's thread.

use std::mem;

use crossbeam_channel::Sender;
use postcard::ser_flavors::Flavor;

use crate::chunk::{Chunk, Kind};
use crate::error::LogError;
use crate::limits::Limit;
use crate::{Effect, Event};

/// A chunk ends with the event that brings it to this size.
const TARGET_BYTES: usize = 1 << 20;

/// The events that are in no chunk yet. Between calls it holds whole events only.
#[derive(Default)]
pub(crate) struct Batch {
    bytes: Vec<u8>,
    /// The number of the first event in `bytes`.
    first_event: u64,
    next_event: u64,
}

impl Batch {
    /// Sends the chunks that the event fills. An event that is too large leaves nothing behind.
    pub fn push(&mut self, event: &Event, queue: &Sender<Chunk>) -> Result<(), LogError> {
        let mut encoder = Encoder {
            start: self.bytes.len(),
            batch: self,
            queue,
            event,
            sent: 0,
            error: LogError::Stopped,
        };
        let encoded = postcard::serialize_with_flavor(event, &mut encoder);
        let Encoder { start, sent, error, .. } = encoder;
        if encoded.is_err() {
            self.bytes.truncate(start);
            return Err(error);
        }
        self.next_event += 1;
        if sent > 0 {
            send(queue, self.cut(Kind::LastPiece))
        } else if self.bytes.len() >= TARGET_BYTES {
            send(queue, self.cut(Kind::Events))
        } else {
            Ok(())
        }
    }

    /// The events so far, if there are any.
    pub fn take(&mut self) -> Option<Chunk> {
        (!self.bytes.is_empty()).then(|| self.cut(Kind::Events))
    }

    pub fn events(&self) -> u64 {
        self.next_event
    }

    fn cut(&mut self, kind: Kind) -> Chunk {
        let first_event = mem::replace(&mut self.first_event, self.next_event);
        Chunk { kind, first_event, content: mem::take(&mut self.bytes) }
    }
}

pub(crate) fn send(queue: &Sender<Chunk>, chunk: Chunk) -> Result<(), LogError> {
    queue.send(chunk).map_err(|_| LogError::Stopped)
}

/// Takes one event's bytes from postcard, so that a huge event is never copied whole.
struct Encoder<'a> {
    batch: &'a mut Batch,
    queue: &'a Sender<Chunk>,
    event: &'a Event,
    /// Where the event starts in the batch.
    start: usize,
    /// How much of it has gone out in pieces.
    sent: usize,
    /// The reason behind postcard's error, which has no room for one.
    error: LogError,
}

impl Encoder<'_> {
    #[cold]
    fn spill(&mut self, mut bytes: &[u8]) -> Result<(), LogError> {
        if self.sent == 0 {
            check_size(self.event)?;
        }
        if self.start > 0 {
            let begun = self.batch.bytes.split_off(mem::take(&mut self.start));
            send(self.queue, self.batch.cut(Kind::Events))?;
            self.batch.bytes = begun;
        }
        loop {
            let room = Limit::Chunk.bytes() - self.batch.bytes.len();
            let (now, rest) = bytes.split_at(room.min(bytes.len()));
            self.batch.bytes.extend_from_slice(now);
            if rest.is_empty() {
                return Ok(());
            }
            self.sent += self.batch.bytes.len();
            send(self.queue, self.batch.cut(Kind::Piece))?;
            bytes = rest;
        }
    }
}

impl Flavor for &mut Encoder<'_> {
    type Output = ();

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        if bytes.len() <= Limit::Chunk.bytes() - self.batch.bytes.len() {
            self.batch.bytes.extend_from_slice(bytes);
            return Ok(());
        }
        self.spill(bytes).map_err(|error| {
            self.error = error;
            postcard::Error::SerializeBufferFull
        })
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

// So only an event that overflows a chunk needs checking.
const _: () = assert!(Limit::Chunk.bytes() <= Limit::EventStructure.bytes());

fn check_size(event: &Event) -> Result<(), LogError> {
    let size = postcard::ser_flavors::Size::default();
    let total: usize = postcard::serialize_with_flavor(event, size).unwrap_or(usize::MAX);
    let strings: usize = event.effects.iter().map(byte_string_len).sum();
    for (size, limit) in [(total, Limit::Event), (total - strings, Limit::EventStructure)] {
        if size > limit.bytes() {
            return Err(LogError::TooLarge(limit));
        }
    }
    Ok(())
}

fn byte_string_len(effect: &Effect) -> usize {
    match effect {
        Effect::VectorState { image: bytes, .. }
        | Effect::Write { bytes, .. }
        | Effect::CreateObject { name: bytes, .. }
        | Effect::WriteObject { bytes, .. }
        | Effect::WriteTail { bytes, .. }
        | Effect::NameThread { name: bytes, .. }
        | Effect::OutputBytes { bytes, .. }
        | Effect::SignalInfo { bytes }
        | Effect::Text { bytes, .. } => bytes.len(),
        Effect::Exec { path, arguments, .. } => path.len() + arguments.len(),
        _ => 0,
    }
}
