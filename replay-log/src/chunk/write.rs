//! Compresses chunks and appends them to the log.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use super::{End, FIRST_OFFSET, HEAD_BYTES, Head, Kind, MAGIC, Preamble, RAW, Sealed, seal};
use crate::FORMAT_VERSION;
use crate::budget::Budget;
use crate::error::LogError;
use crate::limits::Limit;
use crate::pace::{Pace, USUAL_LEVEL};
use crate::references::{REACH_CHUNKS, Source};

/// A chunk below this size costs so little to compress that the pace does not count it.
const FEWEST_PACED_BYTES: usize = 16 << 10;

pub(crate) struct ChunkWriter {
    file: File,
    path: PathBuf,
    /// The file is not the first of its log.
    is_segment: bool,
    number: u64,
    len: u64,
    budget: Arc<Budget>,
    zstd: zstd::bulk::Compressor<'static>,
    compressed: Vec<u8>,
    /// Where the chunks start that a reference can still reach.
    offsets: VecDeque<u64>,
    /// With none, the same chunks always give the same bytes.
    pub pace: Option<Pace>,
}

impl ChunkWriter {
    /// Writes the preamble.
    pub fn new(mut file: File, path: PathBuf, budget: Arc<Budget>) -> Result<Self, LogError> {
        let preamble = Sealed::new(Preamble { magic: MAGIC, version: FORMAT_VERSION.into() });
        budget.take(FIRST_OFFSET)?;
        let start = [preamble.as_bytes(), Sealed::new(U64::ZERO).as_bytes()].concat();
        file.write_all(&start).map_err(|cause| LogError::io("write", path.clone(), cause))?;
        Self::at(End { len: FIRST_OFFSET, number: 0 }, file, path, budget)
    }

    /// The file's offset is at that end.
    pub fn at(
        End { len, number }: End,
        file: File,
        path: PathBuf,
        budget: Arc<Budget>,
    ) -> Result<Self, LogError> {
        let zstd = zstd::bulk::Compressor::new(USUAL_LEVEL);
        let zstd = zstd.map_err(|cause| LogError::io("write", path.clone(), cause))?;
        let (compressed, offsets, pace, is_segment) = Default::default();
        Ok(Self { file, path, is_segment, number, len, budget, zstd, compressed, offsets, pace })
    }

    /// The chunks from now on have numbers that are so much higher, with wrapping.
    pub fn shift(&mut self, chunks: u64) {
        self.number = self.number.wrapping_add(chunks);
    }

    /// Goes on in a segment, which is an empty file.
    pub fn go_on_in(&mut self, file: File, path: PathBuf) -> Result<(), LogError> {
        self.check()?;
        (self.file, self.path, self.is_segment) = (file, path, true);
        Ok(())
    }

    /// Fails if a file server has not taken all that was written.
    pub fn check(&self) -> Result<(), LogError> {
        let closed = self.file.try_clone().and_then(crate::Writer::close_file);
        closed.map_err(|cause| LogError::io("write", self.path.clone(), cause))
    }

    pub fn next_chunk(&self) -> u64 {
        self.number
    }

    /// Turns a bulk chunk's number into its distance from the chunk that is written next.
    pub fn make_relative(&self, source: &mut Source) {
        if let Source::Bulk { chunks, bytes } = source {
            *chunks = self.number - *chunks;
            let position = usize::try_from(*chunks - 1).ok();
            let offset = position.and_then(|it| self.offsets.get(it));
            *bytes = self.len - offset.expect("the writer refers to nothing out of reach");
        }
    }

    pub fn write(&mut self, kind: Kind, first_event: u64, content: &[u8]) -> Result<(), LogError> {
        let content_len = length(content, Limit::Chunk)?;
        let has_shrunk = self.compress(content);
        let failed = |cause| LogError::io("write", self.path.clone(), cause);
        let (stored, raw) =
            if has_shrunk.map_err(failed)? { (&self.compressed[..], 0) } else { (content, RAW) };
        let head = Sealed::new(Head {
            number: self.number.into(),
            first_event: first_event.into(),
            kind: (kind as u32 | raw).into(),
            content_len,
            stored_len: length(stored, Limit::StoredChunk)?,
            stored_checksum: xxh3_64(stored).into(),
        });
        let len = HEAD_BYTES + stored.len() as u64;
        self.budget.take(len)?;
        let start = Instant::now();
        write_both(&self.file, head.as_bytes(), stored).map_err(failed)?;
        if let Some(pace) = &mut self.pace {
            pace.wrote(stored.len(), start.elapsed());
        }
        if self.offsets.len() as u64 == REACH_CHUNKS {
            self.offsets.pop_back();
        }
        self.offsets.push_front(self.len);
        (self.number, self.len) = (self.number.wrapping_add(1), self.len + len);
        if kind == Kind::Trailer && !self.is_segment {
            seal(&self.file, self.len);
        }
        Ok(())
    }

    /// Says whether `compressed` now holds the content, in fewer bytes.
    fn compress(&mut self, content: &[u8]) -> io::Result<bool> {
        let mut pace = self.pace.as_mut().filter(|_| content.len() >= FEWEST_PACED_BYTES);
        let Some(level) = pace.as_mut().map_or(Some(USUAL_LEVEL), |pace| pace.level()) else {
            return Ok(false);
        };
        let start = Instant::now();
        self.compressed.clear();
        self.compressed.reserve(zstd::zstd_safe::compress_bound(content.len()));
        self.zstd.set_parameter(zstd::zstd_safe::CParameter::CompressionLevel(level))?;
        let has_shrunk =
            self.zstd.compress_to_buffer(content, &mut self.compressed)? < content.len();
        if let Some(pace) = pace {
            pace.compressed(has_shrunk, start.elapsed());
        }
        Ok(has_shrunk)
    }
}

fn write_both(mut file: &File, head: &[u8], body: &[u8]) -> io::Result<()> {
    let written = match file.write_vectored(&[head, body].map(IoSlice::new)) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
        written => written?,
    };
    file.write_all(&head[written.min(head.len())..])?;
    file.write_all(&body[written.saturating_sub(head.len())..])
}

fn length(bytes: &[u8], limit: Limit) -> Result<U32, LogError> {
    match u32::try_from(bytes.len()) {
        Ok(len) if bytes.len() <= limit.bytes() => Ok(len.into()),
        _ => Err(LogError::TooLarge(limit)),
    }
}
