//! The queue to the compressor's thread. It counts chunks, since references name them by number.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use crate::budget::Budget;
use crate::chunk::Chunk;
use crate::error::LogError;
use crate::records::Records;
use crate::references::BULK_BYTES;

/// A chunk ends with the event that brings it to this size, counting the bytes in its runs.
pub(crate) const TARGET_BYTES: usize = 1 << 20;

const _: () = assert!(TARGET_BYTES.is_multiple_of(BULK_BYTES));

pub(crate) enum Parcel {
    Chunk(Chunk),
    /// The content of bulk chunks, all full but the last.
    Bulk {
        first_event: u64,
        bytes: Vec<u8>,
    },
    Records {
        first_event: u64,
        records: Records,
    },
    /// `written` hears once all that came before is in the log. What follows goes to the `segment`, if there is one.
    Barrier {
        segment: Option<u64>,
        written: Sender<()>,
    },
}

impl Parcel {
    pub fn len(&self) -> u64 {
        (match self {
            Self::Chunk(Chunk { content: bytes, .. }) | Self::Bulk { bytes, .. } => bytes.len(),
            Self::Records { records, .. } => records.records.len() + records.checks.len(),
            Self::Barrier { .. } => 0,
        }) as u64
    }
}

pub(crate) struct Outbox {
    queue: Sender<Parcel>,
    /// Buffers that the compressor has done with.
    spares: Receiver<Vec<u8>>,
    budget: Arc<Budget>,
    next_chunk: u64,
    /// The number of events that end in the chunks that have been sent.
    pub first_event: u64,
}

impl Outbox {
    pub fn new(
        queue: Sender<Parcel>,
        spares: Receiver<Vec<u8>>,
        budget: Arc<Budget>,
        next_chunk: u64,
    ) -> Self {
        Self { queue, spares, budget, next_chunk, first_event: 0 }
    }

    pub fn next_chunk(&self) -> u64 {
        self.next_chunk
    }

    /// An empty buffer, with room if possible.
    pub fn spare(&self) -> Vec<u8> {
        let mut buffer = self.spares.try_recv().unwrap_or_default();
        buffer.clear();
        buffer
    }

    pub fn send_bulk(&mut self, bytes: Vec<u8>) -> Result<(), LogError> {
        self.send(Parcel::Bulk { first_event: self.first_event, bytes })
    }

    pub fn send(&mut self, parcel: Parcel) -> Result<(), LogError> {
        self.next_chunk += match &parcel {
            Parcel::Bulk { bytes, .. } => bytes.len().div_ceil(BULK_BYTES) as u64,
            Parcel::Chunk(_) | Parcel::Records { .. } => 1,
            Parcel::Barrier { .. } => 0,
        };
        self.budget.enqueue(parcel.len());
        self.queue.send(parcel).map_err(|_| LogError::Stopped)
    }
}
