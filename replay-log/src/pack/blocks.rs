//! The bytes of a pack: a preamble, then compressed blocks.
//!
//! Each checksum is seeded with the one before, so no block can be moved, dropped or repeated.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::encryption;
use crate::chunk::Preamble;
use crate::error::{Damage, LogError};
use crate::limits::{Limit, MOST_EXPANSION};

/// That of the pack's own layout. The log inside it has its own.
const VERSION: u32 = 1;
const MAGIC: [u8; 12] = *b"HINDSIGHTPAK";
const ZSTD_LEVEL: i32 = 3;
/// Starts a frame that zstd passes over (RFC 8878, 3.1.2).
const SKIPPABLE_FRAME: u32 = 0x184d_2a50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Outline,
    Entry,
    Data,
    End,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    kind: U32,
    content_len: U32,
    stored_len: U32,
}

fn chain(previous: u64, head: &Head, stored: &[u8]) -> u64 {
    xxh3_64_with_seed(stored, xxh3_64_with_seed(head.as_bytes(), previous))
}

/// Gives it with its first bytes. `None` unless it is a regular file. Does not wait on a FIFO.
fn open(path: &Path) -> io::Result<Option<(File, [u8; 64])>> {
    if !path.metadata()?.is_file() {
        return Ok(None);
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let (file, mut start) = (File::from(rustix::fs::open(path, flags, Mode::empty())?), [0; 64]);
    Ok(file.read_at(&mut start, 0).is_ok().then_some((file, start)))
}

pub fn is_pack(path: &Path) -> bool {
    matches!(open(path), Ok(Some((_, start))) if start.starts_with(&MAGIC) || encryption::is_marked(&start))
}

/// That of the file's own bytes, encrypted or not.
pub(super) fn file_hash(path: &Path) -> io::Result<blake3::Hash> {
    let (file, _) = open(path)?.ok_or(io::ErrorKind::InvalidInput)?;
    Ok(blake3::Hasher::new().update_reader(file)?.finalize())
}

pub(super) struct BlockWriter<W: Write> {
    out: BufWriter<W>,
    checksum: u64,
    zstd: zstd::bulk::Compressor<'static>,
}

impl<W: Write> BlockWriter<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let preamble = Preamble { magic: MAGIC, version: VERSION.into() };
        let (mut out, checksum) = (BufWriter::new(out), xxh3_64(preamble.as_bytes()));
        out.write_all(preamble.as_bytes())?;
        out.write_all(&checksum.to_le_bytes())?;
        Ok(Self { out, checksum, zstd: zstd::bulk::Compressor::new(ZSTD_LEVEL)? })
    }

    /// Pads what compresses better than a reader allows.
    pub fn write(&mut self, kind: Kind, content: &[u8]) -> io::Result<()> {
        let mut stored = self.zstd.compress(content)?;
        let padding = content.len().div_ceil(MOST_EXPANSION).saturating_sub(stored.len());
        if padding > 0 {
            stored.extend(SKIPPABLE_FRAME.to_le_bytes());
            stored.extend(length(padding)?.as_bytes());
            stored.resize(stored.len() + padding, 0);
        }
        self.write_stored(kind, content.len(), &stored)
    }

    pub fn write_stored(&mut self, kind: Kind, len: usize, stored: &[u8]) -> io::Result<()> {
        let (content_len, stored_len) = (length(len)?, length(stored.len())?);
        let head = Head { kind: (kind as u32).into(), content_len, stored_len };
        self.checksum = chain(self.checksum, &head, stored);
        [head.as_bytes(), stored, &self.checksum.to_le_bytes()]
            .into_iter()
            .try_for_each(|bytes| self.out.write_all(bytes))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write(Kind::End, &[])?;
        self.out.flush()
    }
}

fn length(len: usize) -> io::Result<U32> {
    Ok(u32::try_from(len).map_err(io::Error::other)?.into())
}

/// A block whose checksum matches.
pub(super) struct Block {
    pub kind: Kind,
    pub content_len: usize,
    stored: Vec<u8>,
}

pub(super) struct BlockReader {
    file: Box<dyn Read>,
    pub is_encrypted: bool,
    path: PathBuf,
    /// Where the last block began, and where the next does.
    current: u64,
    next: u64,
    checksum: u64,
    /// Of all the bytes so far.
    hasher: blake3::Hasher,
    /// What damage is blamed on.
    pub part: String,
}

impl BlockReader {
    /// Checks the preamble.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        let file = open(path).map_err(|cause| LogError::io("open", path.into(), cause))?;
        let stranger = || LogError::NotARecording { path: path.into() };
        let (file, start) = file.ok_or_else(stranger)?;
        let is_encrypted = start.starts_with(encryption::AGE_START);
        let file: Box<dyn Read> = match is_encrypted {
            true => Box::new(encryption::decrypt(file, path)?),
            false if start.starts_with(&MAGIC) => Box::new(BufReader::new(file)),
            false => return Err(stranger()),
        };
        let (hasher, part) = (blake3::Hasher::new(), "its start".to_owned());
        let mut reader = Self {
            file,
            is_encrypted,
            path: path.into(),
            current: 0,
            next: 0,
            checksum: 0,
            hasher,
            part,
        };
        let mut preamble = Preamble::new_zeroed();
        reader.fill(preamble.as_mut_bytes())?;
        if preamble.magic != MAGIC {
            return Err(stranger());
        }
        reader.check(xxh3_64(preamble.as_bytes()))?;
        match preamble.version.get() {
            VERSION => Ok(reader),
            found => Err(LogError::Version { path: reader.path, found }),
        }
    }

    pub fn read(&mut self) -> Result<Block, LogError> {
        self.current = self.next;
        let mut head = Head::new_zeroed();
        self.fill(head.as_mut_bytes())?;
        let mut stored = vec![0; self.within(head.stored_len, Limit::StoredChunk)?];
        self.fill(&mut stored)?;
        self.check(chain(self.checksum, &head, &stored))?;
        let content_len = self.within(head.content_len, Limit::Chunk)?;
        if content_len > stored.len() * MOST_EXPANSION {
            return Err(self.damaged(Damage::Expansion));
        }
        let mut kinds = [Kind::Outline, Kind::Entry, Kind::Data, Kind::End].into_iter();
        let kind = kinds.find(|&kind| kind as u32 == head.kind.get());
        Ok(Block { kind: kind.ok_or_else(|| self.damaged(Damage::Encoding))?, content_len, stored })
    }

    pub fn expand(&self, block: &Block) -> Result<Vec<u8>, LogError> {
        let content = zstd::bulk::decompress(&block.stored, block.content_len).ok();
        let content = content.filter(|content| content.len() == block.content_len);
        content.ok_or_else(|| self.damaged(Damage::Compression))
    }

    /// Fails if anything follows the block that was read last.
    pub fn expect_end(&mut self) -> Result<(), LogError> {
        self.current = self.next;
        match self.fill(&mut [0]) {
            Ok(()) => Err(self.damaged(Damage::AfterEnd)),
            Err(LogError::DamagedPack { damage: Damage::CutShort, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn hash(&self) -> blake3::Hash {
        self.hasher.finalize()
    }

    pub fn damaged(&self, damage: Damage) -> LogError {
        let (path, part) = (self.path.clone(), self.part.clone());
        LogError::DamagedPack { path, offset: self.current, part, damage }
    }

    fn within(&self, len: U32, limit: Limit) -> Result<usize, LogError> {
        limit.admit(len.get()).map_err(|damage| self.damaged(damage))
    }

    fn check(&mut self, expected: u64) -> Result<(), LogError> {
        let mut found = U64::ZERO;
        self.fill(found.as_mut_bytes())?;
        self.checksum = expected;
        if found == expected { Ok(()) } else { Err(self.damaged(Damage::ContentChecksum)) }
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<(), LogError> {
        self.file.read_exact(buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged(Damage::CutShort),
            io::ErrorKind::InvalidData if self.is_encrypted => self.damaged(Damage::Encryption),
            _ => LogError::io("read", self.path.clone(), cause),
        })?;
        self.hasher.update(buffer);
        self.next += buffer.len() as u64;
        Ok(())
    }
}
