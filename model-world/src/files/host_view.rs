//! The host's files as the model first sees them: read when they are first named, and stripped of
//! all that differs between two copies of the same tree.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hindsight_kernel::world::{ErrnoResult, Kind, Stat};

use super::data::{Data, Usage};
use super::inode::{Body, Directory, Inode};
use super::{DISK, Tree};

/// 2024-01-01T00:00:00Z, a year before every run.
pub const HOST_FILE_TIME: [i64; 2] = [1_704_067_200, 0];

/// An inode number that depends on the path alone, and lies above those of new files. It is exact
/// as a double, which is what some languages keep it in.
fn inode_number(path: &[u8]) -> u64 {
    let fnv = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = path.iter().fold(0xcbf2_9ce4_8422_2325, fnv);
    (1 << 52) + (hash ^ (hash >> 52)) % (1 << 52)
}

/// Python checks a compiled module against its source's time, and would compile its whole library
/// in every run.
fn keeps_its_time(path: &[u8]) -> bool {
    const LIBRARY: &[u8] = b"/lib/python";
    path.ends_with(b".py") && path.windows(LIBRARY.len()).any(|part| part == LIBRARY)
}

pub fn load(path: PathBuf, usage: &Usage) -> ErrnoResult<Option<Rc<Inode>>> {
    let metadata = match fs::symlink_metadata(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    let (bytes, mut status) = (path.as_os_str().as_bytes(), Stat::default());
    (status.device, status.inode, status.links) = (DISK, inode_number(bytes), 1);
    (status.mode, status.uid, status.gid) = (metadata.mode(), metadata.uid(), metadata.gid());
    status.special_device = metadata.rdev();
    (status.accessed, status.changed) = (HOST_FILE_TIME, HOST_FILE_TIME);
    status.modified = if keeps_its_time(bytes) { [metadata.mtime(), 0] } else { HOST_FILE_TIME };
    let body = match status.kind() {
        Kind::Regular => Body::Regular(RefCell::new(Data::over(path, metadata.len(), usage))),
        Kind::Directory => {
            Body::Directory(RefCell::new(Directory { host: Some(path), ..Directory::default() }))
        }
        Kind::Symlink => Body::Symlink(fs::read_link(path)?.into_os_string().into_vec()),
        _ => Body::Special,
    };
    Ok(Some(Inode::new(status, body)))
}

impl Tree {
    /// The entry `name`, which is neither `.` nor `..`.
    pub fn entry(&self, parent: &Rc<Inode>, name: &[u8]) -> ErrnoResult<Option<Rc<Inode>>> {
        let mut directory = parent.directory()?.borrow_mut();
        let inode = match (directory.entries.get(name), &directory.host) {
            (Some(known), _) => known.clone(),
            (None, None) => directory.wildcard.clone(),
            (None, Some(host)) => {
                let inode = self.load_entry(host, name)?;
                directory.entries.insert(name.to_vec(), inode.clone());
                inode
            }
        };
        if let Some(inode) = &inode {
            inode.place.replace((Rc::downgrade(parent), name.to_vec()));
        }
        Ok(inode)
    }

    fn load_entry(&self, host: &Path, name: &[u8]) -> ErrnoResult<Option<Rc<Inode>>> {
        let path = host.join(OsStr::from_bytes(name));
        if self.hidden.contains(&path) { Ok(None) } else { load(path, &self.usage) }
    }

    /// All the entries but `.` and `..`, in the order of their bytes.
    pub fn entries(&self, parent: &Rc<Inode>) -> ErrnoResult<Vec<(Vec<u8>, Rc<Inode>)>> {
        let directory = parent.directory()?;
        let host = directory.borrow().host.clone();
        for entry in host.map(fs::read_dir).transpose()?.into_iter().flatten() {
            self.entry(parent, entry?.file_name().as_bytes())?;
        }
        let mut directory = directory.borrow_mut();
        directory.host = None;
        directory.entries.retain(|_, inode| inode.is_some());
        let entries = directory.entries.iter();
        Ok(entries.filter_map(|(name, inode)| Some((name.clone(), inode.clone()?))).collect())
    }
}
