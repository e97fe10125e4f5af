//! Stored files: each is kept once, under the hash of its content.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::budget::Budget;
use crate::directory::Directory;
use crate::error::{FileDamage, LogError};
use crate::limits::Limit;
use crate::{FileHash, Writer};

/// Where a copy lies until its hash is known.
pub(crate) const INCOMING: &str = "incoming";
/// The same for the pages of a snapshot, which another thread writes.
pub(crate) const INCOMING_PAGES: &str = "incoming-pages";
const BLOCK_BYTES: usize = 256 << 10;
/// What a descriptor opened with `O_DIRECT` asks of a buffer.
const ALIGNMENT: usize = 4096;
/// The largest file that is copied to memory once the recording has stopped.
const MOST_IN_MEMORY: u64 = 256 << 20;

#[derive(Debug)]
pub struct StoredFile {
    pub hash: FileHash,
    pub len: u64,
    /// Absolute.
    pub path: PathBuf,
    /// The stored copy, read-only.
    pub file: File,
}

impl FileHash {
    pub fn of(content: &[u8]) -> Self {
        Self(blake3::hash(content).into())
    }

    /// That of the stored file that has this name.
    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        let hash = blake3::Hash::from_hex(name).ok()?;
        (name == hash.to_hex().as_bytes()).then(|| Self(hash.into()))
    }
}

/// Copies `source` into `files`. The copy is hashed as it is made, so its name is true even if
/// the source changes meanwhile. `visit` sees each block, if a copy is made.
pub(crate) fn put(
    files: &Directory,
    source: &File,
    budget: &Budget,
    visit: impl FnMut(u64, &[u8]),
) -> Result<StoredFile, LogError> {
    let failed = |cause| failure(files, cause);
    let len = source.metadata().map_err(failed)?.len();
    Limit::File.admit(len).map_err(|_| LogError::TooLarge(Limit::File))?;
    if let Err(full) = budget.take(len) {
        // It needs no room if it is stored already.
        let (hash, _) = hash_blocks(source, len, |_, _| Ok(())).map_err(failed)?;
        return open(files, hash).map_err(|_| full);
    }
    let incoming = files.create_file(INCOMING)?;
    let copied = copy(source, len, &incoming, visit);
    let hash =
        copied.and_then(|hash| Writer::close_file(incoming).map(|()| hash)).map_err(|cause| {
            let _ = files.remove_file(INCOMING);
            failed(cause)
        })?;
    let name = hash.to_string();
    if files.has(&name) {
        files.remove_file(INCOMING)?;
        budget.give_back(len);
    } else {
        files.rename(INCOMING, &name)?;
    }
    open(files, hash)
}

pub(crate) fn failure(files: &Directory, cause: io::Error) -> LogError {
    LogError::io("copy a mapped file into", files.path().into(), cause)
}

/// What the machine maps in place of a stored copy once the recording has stopped: a copy in
/// memory or, if there is no room for one, the file itself.
pub(crate) fn stand_in(source: &File) -> io::Result<StoredFile> {
    let path_of = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let len = source.metadata()?.len();
    let in_memory = || {
        let file = File::from(memfd_create("hindsight-file", MemfdFlags::CLOEXEC).ok()?);
        Some((copy(source, len, &file, |_, _| ()).ok()?, file))
    };
    let (hash, file) = match (len <= MOST_IN_MEMORY).then(in_memory).flatten() {
        Some(copied) => copied,
        // Opened anew, so as not to keep the guest's locks alive.
        None => (hash_blocks(source, len, |_, _| Ok(()))?.0, File::open(path_of(source))?),
    };
    Ok(StoredFile { hash, len: file.metadata()?.len(), path: path_of(&file), file })
}

pub(crate) fn open(files: &Directory, hash: FileHash) -> Result<StoredFile, LogError> {
    let name = hash.to_string();
    let (file, len) = files.open_file(&name)?;
    Ok(StoredFile { hash, len, path: files.path_of(&name), file })
}

/// Opens a stored file and checks its content.
pub(crate) fn get(files: &Directory, hash: FileHash) -> Result<StoredFile, LogError> {
    let name = hash.to_string();
    let (file, len) = files.open_file(&name)?;
    let path = files.path_of(&name);
    Limit::File.admit(len).map_err(|_| files.damaged(&name, FileDamage::TooLarge))?;
    match hash_blocks(&file, len, |_, _| Ok(())) {
        Ok(found) if found == (hash, len) => Ok(StoredFile { hash, len, path, file }),
        Ok(_) => Err(files.damaged(&name, FileDamage::Hash)),
        Err(cause) => Err(LogError::io("read", path, cause)),
    }
}

/// `visit` sees each block.
pub(crate) fn copy(
    source: &File,
    len: u64,
    target: &File,
    mut visit: impl FnMut(u64, &[u8]),
) -> io::Result<FileHash> {
    let (hash, len) = hash_blocks(source, len, |offset, block| {
        visit(offset, block);
        write_block(target, offset, block)
    })?;
    target.set_len(len)?;
    Ok(hash)
}

pub(crate) fn copy_part(source: &File, bytes: Range<u64>, target: &File) -> io::Result<()> {
    each_block(source, bytes, |offset, block| write_block(target, offset, block)).map(drop)
}

/// Leaves a hole for zeros, so that a sparse file stays small.
pub(crate) fn write_block(target: &File, offset: u64, block: &[u8]) -> io::Result<()> {
    if block.iter().all(|&byte| byte == 0) { Ok(()) } else { target.write_all_at(block, offset) }
}

/// Shows `visit` up to `len` bytes, and gives their hash and count.
fn hash_blocks(
    file: &File,
    len: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<(FileHash, u64)> {
    let mut hasher = blake3::Hasher::new();
    let end = each_block(file, 0..len, |offset, block| {
        hasher.update(block);
        visit(offset, block)
    })?;
    Ok((FileHash(hasher.finalize().into()), end))
}

/// Shows `visit` as many of the bytes as the file has, and says where those end. The file's offset stays put.
fn each_block(
    file: &File,
    Range { start: mut offset, end }: Range<u64>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    let mut buffer = vec![0; BLOCK_BYTES + ALIGNMENT];
    let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let buffer = &mut buffer[start..][..BLOCK_BYTES];
    while offset < end {
        let count = match file.read_at(buffer, offset) {
            Ok(0) => break,
            Ok(count) => count.min(usize::try_from(end - offset).unwrap_or(usize::MAX)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        visit(offset, &buffer[..count])?;
        offset += count as u64;
    }
    Ok(offset)
}
