//! A folder of cached files, each a run of compressed, checksummed frames.
//!
//! A frame is its stored length, its length and its checksum, as 64-bit words, and then zstd. The
//! checksum is seeded with the recording's identity. A file ends with the offset of its last frame.
//! The folder may come from a stranger, so no link is followed.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use hindsight_replay_log::{CHECKPOINTS, Recording};
use rustix::fs::{Access, AtFlags, Dir, Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};
use zerocopy::IntoBytes;

use super::invalid;
use crate::index;
use crate::user_cache::{has_room, user_cache};

pub const MOST_FRAME_BYTES: u64 = 256 << 20;
const MOST_FILES: usize = 1 << 14;
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Frame(pub u64);

pub struct Folder {
    path: PathBuf,
    directory: Option<OwnedFd>,
    seed: u64,
}

pub fn unique() -> String {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    format!("{:016x}", u64::from_le_bytes(bytes))
}

/// Where checkpoints go, whatever their release and checks, if the recording cannot take them.
pub fn cached_checkpoints(recording: &Recording) -> Option<PathBuf> {
    let first = recording.events().ok()?.next()?.ok()?;
    let name = xxh3_128(&postcard::to_stdvec(&(recording.header(), first)).ok()?);
    Some(user_cache()?.join(format!("checkpoints/{name:032x}")))
}

fn open_directory(path: &Path) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok()
}

impl Folder {
    pub fn of(recording: &Recording, identity: u128) -> Vec<Self> {
        let fallback = cached_checkpoints(recording).map(|it| it.join(format!("{identity:032x}")));
        let seed = (identity >> 64) as u64;
        let paths = [recording.path().join(CHECKPOINTS)].into_iter().chain(fallback);
        paths.map(|path| Self { directory: open_directory(&path), path, seed }).collect()
    }

    pub fn make_writable(&mut self) -> bool {
        if self.directory.is_none() {
            let _ = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
            self.directory = open_directory(&self.path);
        }
        let may_write =
            |it| rustix::fs::accessat(it, ".", Access::WRITE_OK, AtFlags::EACCESS).is_ok();
        self.directory.as_ref().is_some_and(may_write)
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.directory.iter().filter_map(|it| Dir::read_from(it).ok()).flatten();
        let names = entries.map_while(Result::ok).take(MOST_FILES);
        names.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned)).collect()
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<(&OwnedFd, File)> {
        let directory = self.directory.as_ref().filter(|_| !name.contains('/'));
        let directory = directory.ok_or(io::ErrorKind::NotFound)?;
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
        if file.metadata()?.is_file() { Ok((directory, file)) } else { Err(invalid("not a file")) }
    }

    pub fn open(&self, name: &str) -> io::Result<Reader> {
        Ok(Reader { file: self.open_file(name, OFlags::RDONLY)?.1, seed: self.seed })
    }

    /// The file gets its name when it is finished.
    pub fn create<'a>(&'a self, name: &'a str) -> io::Result<Writer<'a>> {
        let temporary = format!("{}.unfinished", unique());
        let (directory, file) =
            self.open_file(&temporary, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        Ok(Writer { directory, file, temporary, name, len: 0, seed: self.seed })
    }
}

pub struct Reader {
    file: File,
    seed: u64,
}

impl Reader {
    pub fn bytes(&self, frame: Frame) -> io::Result<Vec<u8>> {
        self.bytes_within(frame, &mut { MOST_FRAME_BYTES })
    }

    /// Takes the frame's length from `budget`.
    fn bytes_within(&self, Frame(offset): Frame, budget: &mut u64) -> io::Result<Vec<u8>> {
        let mut head = [0u64; 3];
        self.file.read_exact_at(head.as_mut_bytes(), offset)?;
        let [stored_len, len, checksum] = head;
        if stored_len.max(len) > *budget || stored_len > self.file.metadata()?.len() {
            return Err(invalid("a frame is too large"));
        }
        *budget -= stored_len.max(len);
        let mut stored = vec![0; index(stored_len)];
        self.file.read_exact_at(&mut stored, offset + size_of_val(&head) as u64)?;
        if xxh3_64_with_seed(&stored, self.seed) != checksum {
            return Err(invalid("a frame is damaged"));
        }
        zstd::bulk::decompress(&stored, index(len))
    }

    pub fn value<T: DeserializeOwned>(&self, frame: Frame) -> io::Result<T> {
        postcard::from_bytes(&self.bytes(frame)?).map_err(invalid)
    }

    pub fn last<T: DeserializeOwned>(&self, budget: &mut u64) -> io::Result<T> {
        let mut offset = [0; 8];
        self.file.read_exact_at(&mut offset, self.file.metadata()?.len().saturating_sub(8))?;
        let bytes = self.bytes_within(Frame(u64::from_le_bytes(offset)), budget)?;
        postcard::from_bytes(&bytes).map_err(invalid)
    }
}

pub struct Writer<'a> {
    directory: &'a OwnedFd,
    file: File,
    temporary: String,
    name: &'a str,
    len: u64,
    seed: u64,
}

impl Writer<'_> {
    pub fn next_frame(&self) -> Frame {
        Frame(self.len)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<Frame> {
        if !has_room(&self.file)? {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (frame, stored) = (self.next_frame(), zstd::bulk::compress(bytes, ZSTD_LEVEL)?);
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

    pub fn finish(mut self, last: &impl Serialize) -> io::Result<()> {
        let Frame(offset) = self.value(last)?;
        self.file.write_all(&offset.to_le_bytes())?;
        Ok(rustix::fs::renameat(self.directory, &self.temporary, self.directory, self.name)?)
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.directory, &self.temporary, AtFlags::empty());
    }
}
