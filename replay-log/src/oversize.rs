//! Writes an event that is too large for a record into chunks of its own, and never copies it whole.

use std::mem;

use postcard::ser_flavors::Flavor;

use crate::chunk::{Chunk, Kind};
use crate::error::LogError;
use crate::limits::Limit;
use crate::outbox::{Outbox, Parcel};
use crate::{Effect, Event, Fact};

/// An event past a limit leaves nothing behind.
pub(crate) fn send(event: &Event, outbox: &mut Outbox) -> Result<(), LogError> {
    check_size(event)?;
    let mut splitter = Splitter { outbox, content: Vec::new(), last: Kind::Events };
    // Only sending can fail.
    postcard::serialize_with_flavor(event, &mut splitter).map_err(|_| LogError::Stopped)?;
    splitter.send(splitter.last)
}

struct Splitter<'a> {
    outbox: &'a mut Outbox,
    content: Vec<u8>,
    /// The kind of the chunk that ends the event.
    last: Kind,
}

impl Splitter<'_> {
    fn send(&mut self, kind: Kind) -> Result<(), LogError> {
        let (first_event, content) = (self.outbox.first_event, mem::take(&mut self.content));
        self.outbox.send(Parcel::Chunk(Chunk { kind, first_event, content }))
    }
}

impl Flavor for &mut Splitter<'_> {
    type Output = ();

    fn try_extend(&mut self, mut bytes: &[u8]) -> postcard::Result<()> {
        loop {
            let now;
            (now, bytes) =
                bytes.split_at(bytes.len().min(Limit::Chunk.bytes() - self.content.len()));
            self.content.extend_from_slice(now);
            if bytes.is_empty() {
                return Ok(());
            }
            self.last = Kind::LastPiece;
            self.send(Kind::Piece).map_err(|_| postcard::Error::SerializeBufferFull)?;
        }
    }

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

pub(crate) fn check_size(event: &Event) -> Result<(), LogError> {
    let size = postcard::ser_flavors::Size::default();
    let total: usize = postcard::serialize_with_flavor(event, size).unwrap_or(usize::MAX);
    let strings: usize = event.effects.iter().map(Effect::byte_len).sum();
    for (size, limit) in [(total, Limit::Event), (total - strings, Limit::EventStructure)] {
        if size > limit.bytes() {
            return Err(LogError::TooLarge(limit));
        }
    }
    Ok(())
}

impl Effect {
    /// The length of the strings of bytes that it holds.
    pub fn byte_len(&self) -> usize {
        match self {
            Effect::VectorState { image: bytes, .. }
            | Effect::Write { bytes, .. }
            | Effect::CreateObject { name: bytes, .. }
            | Effect::WriteObject { bytes, .. }
            | Effect::WriteTail { bytes, .. }
            | Effect::OutsideWrite { bytes, .. }
            | Effect::NameThread { name: bytes, .. }
            | Effect::OutputBytes { bytes, .. }
            | Effect::SignalInfo { bytes }
            | Effect::Text { bytes, .. } => bytes.len(),
            Effect::Exec { path, arguments, .. } => path.len() + arguments.len(),
            Effect::Pages { parts, .. } => parts.iter().map(|(_, runs)| runs.len()).sum(),
            Effect::Simulated(fact) => match &**fact {
                Fact::End { messages, .. } => messages.iter().map(|it| it.start.len()).sum(),
                Fact::Files { files, .. } => files.iter().map(|it| it.path.len()).sum(),
                _ => 0,
            },
            Effect::Anchor(anchor) => {
                let pages = anchor.pages.as_ref().map_or(0, |it| it.len());
                anchor.vector.len() + pages + size_of_val(&anchor.shadows[..])
            }
            _ => 0,
        }
    }
}
