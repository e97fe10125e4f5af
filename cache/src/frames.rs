//! A cached file: a run of checksummed frames, and then a tail.
//!
//! A frame is its stored length, its length and its checksum, as 64-bit words, and then its bytes. The tail is the offset
//! of the last frame, and a checksum of that and of its own offset.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::IntoBytes;

use crate::folder::Draft;

pub const MOST_FRAME_BYTES: u64 = 256 << 20;
const HEAD_BYTES: u64 = 24;
const TAIL_BYTES: u64 = 16;
/// A cache leaves this much of a disk to others.
const SPARED_BYTES: u64 = 256 << 20;
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Zstd,
}

/// Where a frame starts in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame(u64);

impl Frame {
    pub const FIRST: Self = Self(0);
}

pub(crate) fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

/// Whatever a file is cut short at does not pass for this.
fn tail(last: u64, offset: u64, seed: u64) -> [u64; 2] {
    [last, xxh3_64_with_seed([last, offset].as_bytes(), seed)]
}

pub struct Reader {
    file: File,
    metadata: Metadata,
    seed: u64,
    compression: Compression,
}

impl Reader {
    pub(crate) fn new(file: File, seed: u64, compression: Compression) -> io::Result<Self> {
        Ok(Self { metadata: file.metadata()?, file, seed, compression })
    }

    /// Whether the file is this user's, and closed to all others.
    pub fn is_private(&self) -> bool {
        self.metadata.uid() == rustix::process::geteuid().as_raw()
            && self.metadata.mode() & 0o077 == 0
    }

    /// Replaces `bytes` with the frame's, and gives the frame that follows.
    pub fn read(&self, frame: Frame, bytes: &mut Vec<u8>) -> io::Result<Frame> {
        self.read_within(frame, bytes, &mut { MOST_FRAME_BYTES })
    }

    pub fn value<T: DeserializeOwned>(&self, frame: Frame) -> io::Result<T> {
        self.value_within(frame, &mut { MOST_FRAME_BYTES })
    }

    /// Takes the frame's length from `budget`, which several reads can share.
    pub fn value_within<T: DeserializeOwned>(
        &self,
        frame: Frame,
        budget: &mut u64,
    ) -> io::Result<T> {
        let mut bytes = Vec::new();
        self.read_within(frame, &mut bytes, budget)?;
        postcard::from_bytes(&bytes).map_err(invalid)
    }

    /// The frame that was given to [`Writer::finish`].
    pub fn last_frame(&self) -> io::Result<Frame> {
        let (mut found, offset) = ([0u64; 2], self.metadata.len().saturating_sub(TAIL_BYTES));
        self.file.read_exact_at(found.as_mut_bytes(), offset)?;
        match found == tail(found[0], offset, self.seed) {
            true => Ok(Frame(found[0])),
            false => Err(invalid("the file's end is damaged")),
        }
    }

    fn read_within(
        &self,
        Frame(offset): Frame,
        bytes: &mut Vec<u8>,
        budget: &mut u64,
    ) -> io::Result<Frame> {
        let mut head = [0u64; 3];
        self.file.read_exact_at(head.as_mut_bytes(), offset)?;
        let [stored_len, len, checksum] = head;
        if stored_len.max(len) > *budget || stored_len > self.metadata.len() {
            return Err(invalid("a frame is too large"));
        }
        *budget -= stored_len.max(len);
        bytes.resize(usize::try_from(stored_len).map_err(invalid)?, 0);
        self.file.read_exact_at(bytes, offset + HEAD_BYTES)?;
        if xxh3_64_with_seed(bytes, self.seed) != checksum {
            return Err(invalid("a frame is damaged"));
        }
        if self.compression == Compression::Zstd {
            *bytes = zstd::bulk::decompress(bytes, usize::try_from(len).map_err(invalid)?)?;
        }
        match bytes.len() as u64 == len {
            true => Ok(Frame(offset + HEAD_BYTES + stored_len)),
            false => Err(invalid("a frame has the wrong length")),
        }
    }
}

pub struct Writer<'a> {
    file: File,
    draft: Draft<'a>,
    len: u64,
    seed: u64,
    compression: Compression,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(file: File, draft: Draft<'a>, seed: u64, compression: Compression) -> Self {
        Self { file, draft, len: 0, seed, compression }
    }

    pub fn next_frame(&self) -> Frame {
        Frame(self.len)
    }

    /// Fails if the disk is nearly full.
    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<Frame> {
        let disk = rustix::fs::fstatvfs(&self.file)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < SPARED_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let stored: Cow<'_, [u8]> = match self.compression {
            Compression::None => bytes.into(),
            Compression::Zstd => zstd::bulk::compress(bytes, ZSTD_LEVEL)?.into(),
        };
        let frame = self.next_frame();
        let head = [stored.len() as u64, bytes.len() as u64, xxh3_64_with_seed(&stored, self.seed)];
        for part in [head.as_bytes(), &stored] {
            self.file.write_all(part)?;
            self.len += part.len() as u64;
        }
        Ok(frame)
    }

    pub fn value(&mut self, value: &impl Serialize) -> io::Result<Frame> {
        self.bytes(&postcard::to_stdvec(value).map_err(invalid)?)
    }

    /// Gives the file its name. `last` is the frame from which a reader starts.
    pub fn finish(mut self, Frame(last): Frame) -> io::Result<()> {
        self.file.write_all(tail(last, self.len, self.seed).as_bytes())?;
        self.draft.publish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Folder;

    fn read_all(folder: &Folder) -> io::Result<(Vec<u8>, String)> {
        let (file, mut bytes) = (folder.open("file")?, Vec::new());
        file.read(Frame::FIRST, &mut bytes)?;
        Ok((bytes, file.value(file.last_frame()?)?))
    }

    #[test]
    fn a_file_reads_back_only_while_it_is_whole_and_has_the_same_identity() {
        for compression in [Compression::None, Compression::Zstd] {
            let home = tempfile::tempdir().unwrap();
            let at = |identity| Folder::new(home.path().into(), identity, compression);
            let (folder, path) = (at(1 << 64), home.path().join("file"));
            drop(folder.create("unfinished").unwrap());
            let mut file = folder.create("file").unwrap();
            file.bytes(b"first").unwrap();
            let last = file.value(&"last").unwrap();
            file.finish(last).unwrap();

            assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 1);
            assert_eq!(read_all(&folder).unwrap(), (b"first".to_vec(), "last".to_owned()));
            assert!(read_all(&at(2 << 64)).is_err());
            let whole = std::fs::read(&path).unwrap();
            for offset in 0..whole.len() {
                let mut damaged = whole.clone();
                damaged[offset] ^= 0x40;
                std::fs::write(&path, damaged).unwrap();
                assert!(read_all(&folder).is_err(), "a flipped bit at {offset}");
            }
        }
    }

    #[test]
    fn zeros_at_which_a_file_is_cut_do_not_name_its_first_frame_as_the_last() {
        let home = tempfile::tempdir().unwrap();
        let folder = Folder::new(home.path().into(), 1, Compression::None);
        let mut file = folder.create("file").unwrap();
        file.value(&"first").unwrap();
        let last = file.bytes(&[0; 64]).unwrap();
        file.finish(last).unwrap();
        let file = File::options().write(true).open(home.path().join("file")).unwrap();
        for len in (0..file.metadata().unwrap().len()).rev() {
            file.set_len(len).unwrap();
            assert!(read_all(&folder).is_err(), "cut at {len}");
        }
    }
}
