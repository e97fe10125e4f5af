//! The bytes of the log: a preamble, a length, then numbered, checksummed, compressed chunks.
//!
//! A chunk's head has a checksum of its own. Without it, a flipped bit in a length would look like
//! the torn end that a crash leaves. The length is filled in after the trailer, so that a finished
//! log which loses its end does not look like that either.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::FORMAT_VERSION;
use crate::budget::Budget;
use crate::error::{Damage, FileDamage, LogError};
use crate::limits::Limit;

const MAGIC: [u8; 12] = *b"HINDSIGHTLOG";
/// The fastest of zstd's ordinary levels: the compressor may share a core with the guest.
const ZSTD_LEVEL: i32 = 1;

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
}

impl Kind {
    const ALL: [Self; 6] =
        [Self::Header, Self::Events, Self::Piece, Self::LastPiece, Self::Trailer, Self::Label];
}

#[derive(Debug)]
pub(crate) struct Chunk {
    pub kind: Kind,
    /// The number of events that end in earlier chunks.
    pub first_event: u64,
    pub content: Vec<u8>,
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

pub(crate) struct ChunkWriter {
    file: File,
    path: PathBuf,
    number: u64,
    len: u64,
    budget: Arc<Budget>,
    zstd: zstd::bulk::Compressor<'static>,
}

impl ChunkWriter {
    /// Writes the preamble.
    pub fn new(mut file: File, path: PathBuf, budget: Arc<Budget>) -> Result<Self, LogError> {
        let preamble = Sealed::new(Preamble { magic: MAGIC, version: FORMAT_VERSION.into() });
        budget.take(FIRST_OFFSET)?;
        let written =
            file.write_all(&[preamble.as_bytes(), Sealed::new(U64::ZERO).as_bytes()].concat());
        match written.and_then(|()| zstd::bulk::Compressor::new(ZSTD_LEVEL)) {
            Ok(zstd) => Ok(Self { file, path, number: 0, len: FIRST_OFFSET, budget, zstd }),
            Err(cause) => Err(LogError::io("write", path, cause)),
        }
    }

    pub fn write(&mut self, chunk: &Chunk) -> Result<(), LogError> {
        let failed = |cause| LogError::io("write", self.path.clone(), cause);
        let content_len = length(&chunk.content, Limit::Chunk)?;
        let stored = self.zstd.compress(&chunk.content).map_err(failed)?;
        let head = Sealed::new(Head {
            number: self.number.into(),
            first_event: chunk.first_event.into(),
            kind: (chunk.kind as u32).into(),
            content_len,
            stored_len: length(&stored, Limit::StoredChunk)?,
            stored_checksum: xxh3_64(&stored).into(),
        });
        let len = HEAD_BYTES + stored.len() as u64;
        self.budget.take(len)?;
        self.file.write_all(head.as_bytes()).map_err(failed)?;
        self.file.write_all(&stored).map_err(failed)?;
        (self.number, self.len) = (self.number + 1, self.len + len);
        if chunk.kind == Kind::Trailer {
            // The log is complete without it.
            let _ =
                self.file.write_all_at(Sealed::new(U64::new(self.len)).as_bytes(), LENGTH_OFFSET);
        }
        Ok(())
    }
}

fn length(bytes: &[u8], limit: Limit) -> Result<U32, LogError> {
    match u32::try_from(bytes.len()) {
        Ok(len) if bytes.len() <= limit.bytes() => Ok(len.into()),
        _ => Err(LogError::TooLarge(limit)),
    }
}

/// A position in a log. Clones move independently.
#[derive(Clone, Debug)]
pub(crate) struct ChunkReader {
    file: Arc<File>,
    path: PathBuf,
    pub version: u32,
    /// The length at which the log was finished, or 0 if it had not been when it was opened.
    finished_len: u64,
    /// The chunk that was read last, which damage is blamed on.
    current: Place,
    next: Place,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    chunk: u64,
    offset: u64,
}

impl ChunkReader {
    /// Checks the preamble.
    pub fn new(file: File, path: PathBuf) -> Result<Self, LogError> {
        let first = Place { chunk: 0, offset: FIRST_OFFSET };
        let reader = Self {
            file: Arc::new(file),
            path,
            version: 0,
            finished_len: 0,
            current: first,
            next: first,
        };
        let mut sealed = Sealed::<Preamble>::new_zeroed();
        let whole = reader.fill(sealed.as_mut_bytes(), 0)?;
        let preamble = sealed.open().filter(|preamble| whole && preamble.magic == MAGIC);
        match preamble.map(|preamble| preamble.version.get()) {
            Some(version @ 1..=FORMAT_VERSION) => Self { version, ..reader }.with_length(),
            Some(found) => Err(LogError::Version { path: reader.path, found }),
            None => Err(LogError::DamagedFile { path: reader.path, damage: FileDamage::Preamble }),
        }
    }

    fn with_length(mut self) -> Result<Self, LogError> {
        self.current.offset = LENGTH_OFFSET;
        // The first reading may overlap the recorder's one write.
        for _ in 0..2 {
            let mut sealed = Sealed::<U64>::new_zeroed();
            if !self.fill(sealed.as_mut_bytes(), LENGTH_OFFSET)? {
                return Err(self.damaged(Damage::NoHeader));
            }
            if let Some(len) = sealed.open() {
                return Ok(Self { finished_len: len.get(), ..self });
            }
        }
        Err(self.damaged(Damage::HeadChecksum))
    }

    /// The next chunk, or `None` if no whole one is left.
    pub fn read(&mut self) -> Result<Option<Chunk>, LogError> {
        let Some((kind, head)) = self.read_head()? else { return Ok(None) };
        let content_len = self.within(head.content_len, Limit::Chunk)?;
        let mut stored = vec![0; self.within(head.stored_len, Limit::StoredChunk)?];
        if !self.fill(&mut stored, self.current.offset + HEAD_BYTES)? {
            return Ok(None);
        }
        if xxh3_64(&stored) != head.stored_checksum.get() {
            return Err(self.damaged(Damage::ContentChecksum));
        }
        // One-shot decompression allocates no window, and stops where the buffer does.
        match zstd::bulk::decompress(&stored, content_len) {
            Ok(content) if content.len() == content_len => {
                Ok(Some(Chunk { kind, first_event: head.first_event.get(), content }))
            }
            _ => Err(self.damaged(Damage::Compression)),
        }
    }

    /// The next chunk of this kind, found by reading only the heads of the others.
    pub fn find(&mut self, wanted: Kind) -> Result<Option<Chunk>, LogError> {
        while let Some((kind, _)) = self.read_head()? {
            if kind == wanted {
                self.next = self.current;
                return self.read();
            }
        }
        Ok(None)
    }

    /// Moves to the chunk in which that event starts, or as near as the heads can be read. Gives the
    /// number of its first event.
    pub fn skip_to_event(&mut self, number: u64) -> u64 {
        let (mut place, mut first) = (self.next, 0);
        while first < number
            && let Ok(Some((_, head))) = self.read_head()
            && head.first_event.get() <= number
        {
            if head.first_event.get() > first {
                (place, first) = (self.current, head.first_event.get());
            }
        }
        self.next = place;
        first
    }

    fn read_head(&mut self) -> Result<Option<(Kind, Head)>, LogError> {
        self.current = self.next;
        let Place { chunk, offset } = self.current;
        let mut sealed = Sealed::<Head>::new_zeroed();
        if !self.fill(sealed.as_mut_bytes(), offset)? {
            return Ok(None);
        }
        let head = sealed.open().ok_or_else(|| self.damaged(Damage::HeadChecksum))?;
        if head.number.get() != chunk {
            return Err(self.damaged(Damage::Sequence));
        }
        let kind = Kind::ALL.into_iter().find(|&kind| kind as u32 == head.kind.get());
        let kind = kind.ok_or_else(|| self.damaged(Damage::Encoding))?;
        let len = HEAD_BYTES + u64::from(head.stored_len.get());
        self.next = Place { chunk: chunk + 1, offset: offset + len };
        Ok(Some((kind, head)))
    }

    /// Fails if anything follows the chunk that was read last.
    pub fn expect_end(&mut self) -> Result<(), LogError> {
        self.current = self.next;
        if self.fill(&mut [0], self.current.offset)? {
            return Err(self.damaged(Damage::AfterTrailer));
        }
        Ok(())
    }

    /// A hash of both ends of the first `len` bytes.
    pub fn hash_ends(&self, len: u64) -> Result<u128, LogError> {
        const SAMPLE_BYTES: u64 = 1 << 16;
        let sample_len = usize::try_from(len.min(SAMPLE_BYTES)).expect("64 KiB fits");
        let (mut hash, mut sample) = (Xxh3::with_seed(len), vec![0; sample_len]);
        for offset in [0, len.saturating_sub(SAMPLE_BYTES)] {
            self.fill(&mut sample, offset)?;
            hash.update(&sample);
        }
        Ok(hash.digest128())
    }

    pub fn damaged(&self, damage: Damage) -> LogError {
        let Place { chunk, offset } = self.current;
        LogError::DamagedLog { path: self.path.clone(), chunk, offset, damage }
    }

    pub fn failed(&self, cause: io::Error) -> LogError {
        LogError::io("read", self.path.clone(), cause)
    }

    fn within(&self, len: U32, limit: Limit) -> Result<usize, LogError> {
        let len = usize::try_from(len.get()).ok().filter(|&len| len <= limit.bytes());
        len.ok_or_else(|| self.damaged(Damage::TooLarge(limit)))
    }

    /// False if the file ends first, unless it once went on.
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Result<bool, LogError> {
        match self.file.read_exact_at(buffer, offset) {
            Ok(()) => Ok(true),
            Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Err(self.failed(cause)),
            Err(_) if offset < self.finished_len => Err(self.damaged(Damage::CutShort)),
            Err(_) => Ok(false),
        }
    }
}
