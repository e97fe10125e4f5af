//! The bytes of the log: a preamble, a length, then numbered, checksummed, compressed chunks.
//!
//! A chunk's head has a checksum of its own. Without it, a flipped bit in a length would look like
//! the torn end that a crash leaves. The length is filled in after the trailer, so that a finished
//! log which loses its end does not look like that either.

mod log_file;
mod read;
mod write;

pub(crate) use log_file::LogFile;
pub(crate) use read::{ChunkReader, Decompressor, Place};
pub(crate) use write::ChunkWriter;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 12] = *b"HINDSIGHTLOG";
/// Added to a kind, it says that the stored bytes are the content itself.
const RAW: u32 = 1 << 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Header,
    /// Whole events.
    Events,
    /// The start or a middle part of an event that is too large for one chunk.
    Piece,
    /// The rest of that event.
    LastPiece,
    Trailer,
    /// Straight after the header, if at all.
    Label,
    /// Whole events, as records.
    Records,
    /// Bytes that later records refer to.
    Bulk,
    /// Straight after the header and the label, if at all.
    Window,
}

impl Kind {
    const FIRST: [Self; 6] =
        [Self::Header, Self::Events, Self::Piece, Self::LastPiece, Self::Trailer, Self::Label];

    fn of(field: u32, version: u32) -> Option<Self> {
        let (added, field): (&[Self], _) = if version > 1 {
            (&[Self::Records, Self::Bulk, Self::Window], field & !RAW)
        } else {
            (&[], field)
        };
        Self::FIRST.iter().chain(added).copied().find(|&kind| kind as u32 == field)
    }
}

#[derive(Debug)]
pub(crate) struct Chunk {
    pub kind: Kind,
    /// The number of events that end in earlier chunks.
    pub first_event: u64,
    pub content: Vec<u8>,
}

/// By how much the numbers in the heads of chunks exceed the true ones, with wrapping. A log that has lost its start keeps
/// the heads that it was written with.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Shift {
    pub chunks: u64,
    pub events: u64,
}

/// The end of a log, at which more can be written.
pub(crate) struct End {
    pub len: u64,
    /// As the head of the next chunk has it.
    pub number: u64,
}

/// Marks a log as finished at this length. It is complete without that.
pub(crate) fn seal(log: &std::fs::File, len: u64) {
    use std::os::unix::fs::FileExt;
    let _ = log.write_all_at(Sealed::new(U64::new(len)).as_bytes(), LENGTH_OFFSET);
}

/// A value followed by its checksum.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Sealed<T> {
    value: T,
    checksum: U64,
}

impl<T: IntoBytes + Immutable> Sealed<T> {
    fn new(value: T) -> Self {
        Self { checksum: xxh3_64(value.as_bytes()).into(), value }
    }

    fn open(self) -> Option<T> {
        let Self { value, checksum } = self;
        (checksum.get() == xxh3_64(value.as_bytes())).then_some(value)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Preamble {
    pub magic: [u8; 12],
    pub version: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    number: U64,
    first_event: U64,
    kind: U32,
    content_len: U32,
    stored_len: U32,
    stored_checksum: U64,
}

const LENGTH_OFFSET: u64 = size_of::<Sealed<Preamble>>() as u64;
const FIRST_OFFSET: u64 = LENGTH_OFFSET + size_of::<Sealed<U64>>() as u64;
const HEAD_BYTES: u64 = size_of::<Sealed<Head>>() as u64;
