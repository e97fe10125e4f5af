//! The unpacked copies through which packs are used.
//!
//! A copy is named by the hash of its pack, which is read and checked in full at every use. Beside
//! it lies `NAME.lock`, which its users hold shared and whose time is that of its last use, and
//! which holds the copy's checksum. Copies are made and removed only under the cache's own `lock`.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hindsight_cache::user_cache;
use xxhash_rust::xxh3::Xxh3;

use super::blocks::file_hash;
use super::entries::{Entry, PackReader};
use super::unpack;
use crate::error::LogError;

const KEPT_COPIES: usize = 8;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The pack's directory, which stays for as long as the file is open.
pub(crate) fn unpacked(pack: &Path) -> Result<(PathBuf, File), LogError> {
    let (hash, own_hash, entries) = survey(pack)?;
    let cache = Cache::open()?;
    let copy = cache.path.join(name(own_hash));
    let failed = |cause| LogError::io("unpack into", cache.path.clone(), cause);
    let lease = open_lock(&copy.with_extension("lock")).map_err(failed)?;
    lease.lock_shared().and_then(|()| lease.set_modified(SystemTime::now())).map_err(failed)?;
    cache.trim();
    let mut noted = [0; 8];
    if lease.read_exact_at(&mut noted, 0).is_err() || checksum(&copy, &entries).ok() != Some(noted)
    {
        let incoming = cache.path.join("incoming");
        let _ = [&incoming, &copy].map(fs::remove_dir_all);
        let moved = unpack(pack, &incoming).and_then(|found| match hash == found {
            true => fs::rename(&incoming, &copy).map_err(failed),
            false => Err(failed(io::Error::other("the pack changed while it was read"))),
        });
        moved.inspect_err(|_| drop(fs::remove_dir_all(&incoming)))?;
        checksum(&copy, &entries).and_then(|sum| lease.write_all_at(&sum, 0)).map_err(failed)?;
    }
    Ok((copy, lease))
}

/// Removes the pack's copy, if it has one that is not in use.
pub(crate) fn forget(pack: &Path) {
    if let Ok(hash) = file_hash(pack)
        && let Ok(cache) = Cache::open()
    {
        evict(&cache.path.join(name(hash)).with_extension("lock"));
    }
}

fn name(hash: blake3::Hash) -> String {
    hash.to_hex()[..32].to_owned()
}

/// Checks every checksum, name and limit before anything is written. Gives the hashes of the pack after and before decryption.
fn survey(pack: &Path) -> Result<(blake3::Hash, blake3::Hash, Vec<Entry>), LogError> {
    let mut reader = PackReader::open(pack)?;
    let entries = std::iter::from_fn(|| reader.next_entry().transpose());
    let entries = entries.collect::<Result<_, _>>()?;
    let hash = reader.blocks.hash();
    let own = if reader.blocks.is_encrypted { file_hash(pack) } else { Ok(hash) };
    Ok((hash, own.map_err(|cause| LogError::io("read", pack.into(), cause))?, entries))
}

/// A cleaner of caches, or a crash of the machine, may have spoilt the copy.
fn checksum(copy: &Path, entries: &[Entry]) -> io::Result<[u8; 8]> {
    let mut hash = Xxh3::new();
    for place in BTreeSet::from_iter(entries.iter().map(|entry| entry.name.place())) {
        let path = copy.join(place);
        if path.symlink_metadata()?.is_file() {
            io::copy(&mut BufReader::with_capacity(1 << 16, File::open(path)?), &mut hash)?;
        }
    }
    Ok(hash.digest().to_le_bytes())
}

struct Cache {
    path: PathBuf,
    _lock: File,
}

impl Cache {
    /// In the user's cache directory or, if that is unusable, in the temporary one.
    fn open() -> Result<Self, LogError> {
        if let Some(cache) = user_cache().and_then(|it| Self::at(&it.join("packs")).ok()) {
            return Ok(cache);
        }
        let user = rustix::process::geteuid().as_raw();
        let spare = std::env::temp_dir().join(format!("hindsight-packs-{user}"));
        Self::at(&spare).map_err(|cause| LogError::io("unpack into", spare, cause))
    }

    fn at(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let (found, user) = (path.symlink_metadata()?, rustix::process::geteuid().as_raw());
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not a directory private to this user"));
        }
        let lock = open_lock(&path.join("lock"))?;
        lock.lock()?;
        Ok(Self { path: path.into(), _lock: lock })
    }

    fn trim(&self) {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let mut leases: Vec<_> = entries
            .filter(|entry| entry.path().extension().is_some_and(|it| it == "lock"))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        leases.sort();
        for (rank, (used, lease)) in leases.iter().rev().enumerate() {
            if rank >= KEPT_COPIES || used.elapsed().is_ok_and(|age| age > KEPT_FOR) {
                evict(lease);
            }
        }
    }
}

fn evict(lease: &Path) {
    if let Ok(file) = open_lock(lease)
        && file.try_lock().is_ok()
    {
        let _ = fs::remove_dir_all(lease.with_extension(""));
        let _ = fs::remove_file(lease);
    }
}

/// NFS locks only what is open for the matching access.
fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}
