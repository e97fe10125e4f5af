//! Finds chunks in a log, checks them and decompresses them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    Chunk, End, FIRST_OFFSET, HEAD_BYTES, Head, Kind, LENGTH_OFFSET, LogFile, MAGIC, Preamble, RAW,
    Sealed, Shift,
};
use crate::FORMAT_VERSION;
use crate::error::{Damage, FileDamage, LogError};
use crate::limits::Limit;
use crate::references::BULK_BYTES;

/// The least number of chunks between two places that seeks remember.
const LANDMARK_CHUNKS: u64 = 256;

/// A position in a log. Clones move independently.
#[derive(Clone, Debug)]
pub(crate) struct ChunkReader {
    pub file: Arc<LogFile>,
    pub shift: Shift,
    pub version: u32,
    /// The length at which the log was finished, or 0 if it had not been when it was opened.
    finished_len: u64,
    /// The chunk that was read last, which damage is blamed on.
    current: Place,
    next: Place,
    /// Some of the chunks that seeks have passed, in order, each with the event that it starts.
    landmarks: Arc<Mutex<Vec<(u64, Place)>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub chunk: u64,
    offset: u64,
}

/// What reading a chunk needs, and can use again for the next.
#[derive(Default)]
pub(crate) struct Decompressor {
    stored: Vec<u8>,
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl ChunkReader {
    /// Checks the preamble.
    pub fn new(file: File, path: PathBuf) -> Result<Self, LogError> {
        let failed = |cause| LogError::io("read", path.clone(), cause);
        let mut sealed = Sealed::<Preamble>::new_zeroed();
        let whole = fill_from(&file, sealed.as_mut_bytes(), 0).map_err(failed)?;
        let preamble = sealed.open().filter(|preamble| whole && preamble.magic == MAGIC);
        let version = match preamble.map(|preamble| preamble.version.get()) {
            Some(version @ 1..=FORMAT_VERSION) => version,
            Some(found) => return Err(LogError::Version { path, found }),
            None => return Err(LogError::DamagedFile { path, damage: FileDamage::Preamble }),
        };
        // The log may be finished at any time, so its size is taken after this.
        let finished_len = read_length(&file).map_err(failed)?;
        let damaged = |damage| LogError::DamagedLog {
            path: path.clone(),
            chunk: 0,
            offset: LENGTH_OFFSET,
            damage,
        };
        let (finished_len, mut parts) = (finished_len.map_err(damaged)?, LogFile::default());
        parts.push(file, path)?;
        let (first, (shift, landmarks)) =
            (Place { chunk: 0, offset: FIRST_OFFSET }, Default::default());
        Ok(Self {
            file: parts.into(),
            shift,
            version,
            finished_len,
            current: first,
            next: first,
            landmarks,
        })
    }

    /// All that comes before the next chunk.
    pub fn end(&self) -> End {
        End { len: self.next.offset, number: self.next.chunk.wrapping_add(self.shift.chunks) }
    }

    /// The next chunk, or `None` if no whole one is left. Bulk is left to [`Self::read_bulk`].
    pub fn read(&mut self) -> Result<Option<Chunk>, LogError> {
        let Some((kind, head)) = self.read_head()? else { return Ok(None) };
        let mut content = Vec::new();
        let is_whole = kind == Kind::Bulk
            || self.read_content(&head, &mut Decompressor::default(), &mut content)?;
        Ok(is_whole.then_some(Chunk { kind, first_event: head.first_event.get(), content }))
    }

    /// The same, but it reads only the head of any other kind.
    pub fn read_if(&mut self, wanted: Kind) -> Option<Chunk> {
        self.clone().read_head().ok()?.filter(|(kind, _)| *kind == wanted)?;
        self.read().ok()?
    }

    /// The place that lies so far before the chunk that was read last.
    pub fn place_before(&self, chunks: u64, bytes: u64) -> Option<Place> {
        let Place { chunk, offset } = self.current;
        let place = Place { chunk: chunk.checked_sub(chunks)?, offset: offset.checked_sub(bytes)? };
        (chunks > 0 && bytes > 0).then_some(place)
    }

    /// False unless a bulk chunk lies there, wholly before the chunk that was read last.
    pub fn read_bulk(
        &self,
        place: Place,
        decompressor: &mut Decompressor,
        content: &mut Vec<u8>,
    ) -> Result<bool, LogError> {
        let mut there = Self { next: place, ..self.clone() };
        match there.read_head()? {
            Some((Kind::Bulk, head))
                if there.next.offset <= self.current.offset
                    && head.content_len.get() as usize <= BULK_BYTES
                    && head.stored_len.get() <= head.content_len.get() =>
            {
                there.read_content(&head, decompressor, content)
            }
            _ => Ok(false),
        }
    }

    /// False if the file ends first.
    fn read_content(
        &self,
        head: &Head,
        Decompressor { stored, zstd }: &mut Decompressor,
        content: &mut Vec<u8>,
    ) -> Result<bool, LogError> {
        let content_len = self.within(head.content_len, Limit::Chunk)?;
        let is_raw = head.kind.get() & RAW != 0;
        let target = if is_raw { &mut *content } else { &mut *stored };
        target.resize(self.within(head.stored_len, Limit::StoredChunk)?, 0);
        if !self.fill(target, self.current.offset + HEAD_BYTES)? {
            return Ok(false);
        }
        if xxh3_64(target) != head.stored_checksum.get() {
            return Err(self.damaged(Damage::ContentChecksum));
        }
        let len = if is_raw {
            Some(content.len())
        } else {
            content.resize(content_len, 0);
            // One-shot decompression allocates no window, and stops where the buffer does.
            zstd.get_or_insert_default().decompress_to_buffer(stored, &mut content[..]).ok()
        };
        if len == Some(content_len) { Ok(true) } else { Err(self.damaged(Damage::Compression)) }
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
        let landmarks = Arc::clone(&self.landmarks);
        let mut landmarks = landmarks.lock().unwrap_or_else(PoisonError::into_inner);
        let before = &landmarks[..landmarks.partition_point(|&(first, _)| first <= number)];
        let (mut first, mut place) = before.last().copied().unwrap_or((0, self.next));
        self.next = place;
        while first < number
            && let Ok(Some((_, head))) = self.read_head()
            && head.first_event.get() <= number
        {
            if head.first_event.get() > first {
                (place, first) = (self.current, head.first_event.get());
                if place.chunk >= landmarks.last().map_or(0, |it| it.1.chunk) + LANDMARK_CHUNKS {
                    landmarks.push((first, place));
                }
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
        let mut head = sealed.open().ok_or_else(|| self.damaged(Damage::HeadChecksum))?;
        head.first_event.set(head.first_event.get().wrapping_sub(self.shift.events));
        if head.number.get().wrapping_sub(self.shift.chunks) != chunk {
            return Err(self.damaged(Damage::Sequence));
        }
        let kind = Kind::of(head.kind.get(), self.version);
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
        let (path, offset) = self.file.locate(self.current.offset);
        LogError::DamagedLog { path: path.into(), chunk: self.current.chunk, offset, damage }
    }

    pub fn failed(&self, cause: io::Error) -> LogError {
        LogError::io("read", self.file.locate(self.current.offset).0.into(), cause)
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

/// False if the file ends first.
fn fill_from(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<bool> {
    match file.read_exact_at(buffer, offset) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    }
}

fn read_length(file: &File) -> io::Result<Result<u64, Damage>> {
    // The first reading may overlap the recorder's one write.
    for _ in 0..2 {
        let mut sealed = Sealed::<U64>::new_zeroed();
        if !fill_from(file, sealed.as_mut_bytes(), LENGTH_OFFSET)? {
            return Ok(Err(Damage::NoHeader));
        }
        if let Some(len) = sealed.open() {
            return Ok(Ok(len.get()));
        }
    }
    Ok(Err(Damage::HeadChecksum))
}
