//! A folder of cached files. It may come from a stranger, so no link is followed.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Access, AtFlags, Dir, Mode, OFlags};

use crate::frames::{Compression, Reader, Writer, invalid};

const MOST_FILES: usize = 1 << 14;

pub struct Folder {
    path: PathBuf,
    directory: Option<OwnedFd>,
    seed: u64,
    compression: Compression,
}

/// Sixteen random hexadecimal digits.
pub fn unique_name() -> String {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    format!("{:016x}", u64::from_le_bytes(bytes))
}

fn open_directory(path: &Path) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok()
}

impl Folder {
    /// The folder need not exist. `identity` is a hash of all that its files depend on: it seeds
    /// their checksums, so a file that was written with another counts as damaged.
    pub fn new(path: PathBuf, identity: u128, compression: Compression) -> Self {
        Self { directory: open_directory(&path), path, seed: (identity >> 64) as u64, compression }
    }

    /// Makes the folder if need be, and says whether files can be created in it.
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

    pub fn open(&self, name: &str) -> io::Result<Reader> {
        Reader::new(self.open_file(name, OFlags::RDONLY)?.1, self.seed, self.compression)
    }

    /// The file gets its name when it is finished, and is removed if it never is.
    pub fn create<'a>(&'a self, name: &'a str) -> io::Result<Writer<'a>> {
        let temporary = format!("{}.unfinished", unique_name());
        let (directory, file) =
            self.open_file(&temporary, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        Ok(Writer::new(file, Draft { directory, temporary, name }, self.seed, self.compression))
    }

    pub fn remove(&self, name: &str) {
        if let Some(directory) = &self.directory {
            let _ = rustix::fs::unlinkat(directory, name, AtFlags::empty());
        }
    }

    /// Makes the file the last that [`Self::trim`] would remove.
    pub fn touch(&self, name: &str) {
        let file = self.open_file(name, OFlags::RDONLY);
        let _ = file.and_then(|(_, file)| file.set_modified(SystemTime::now()));
    }

    /// Removes the files that were written or touched longest ago, until the rest fit.
    pub fn trim(&self, most_bytes: u64) {
        let entries = self.directory.iter().flat_map(|_| fs::read_dir(&self.path)).flatten();
        let described = entries.flatten().filter_map(|it| Some((it.metadata().ok()?, it.path())));
        let mut files: Vec<_> =
            described.map(|(it, path)| (it.modified().ok(), it.len(), path)).collect();
        files.sort();
        let mut total = 0;
        for (_, len, path) in files.into_iter().rev() {
            total += len;
            if total > most_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<(&OwnedFd, File)> {
        let directory = self.directory.as_ref().filter(|_| !name.contains('/'));
        let directory = directory.ok_or(io::ErrorKind::NotFound)?;
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
        if file.metadata()?.is_file() { Ok((directory, file)) } else { Err(invalid("not a file")) }
    }
}

/// The name that a file has while it is written.
pub(crate) struct Draft<'a> {
    directory: &'a OwnedFd,
    temporary: String,
    name: &'a str,
}

impl Draft<'_> {
    pub fn publish(self) -> io::Result<()> {
        Ok(rustix::fs::renameat(self.directory, &self.temporary, self.directory, self.name)?)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.directory, &self.temporary, AtFlags::empty());
    }
}
