//! A file that a thread of its own stores, while its readers use the original.
//!
//! They and the copy have the same bytes only if the original stays as it is. The caller must know that any change would
//! show in the file's times.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::budget::Budget;
use crate::directory::Directory;
use crate::error::LogError;
use crate::limits::Limit;
use crate::store::{self, StoredFile};
use crate::{FileHash, Writer, spawn_with_signals_blocked};

pub struct Incoming {
    original: Arc<File>,
    /// It has no name until it is known to be right, so a crash leaves nothing behind.
    copy: Arc<File>,
    before: Stamp,
    thread: JoinHandle<io::Result<FileHash>>,
}

/// One whose copy is whole, or has failed.
pub struct Arrived {
    original: Arc<File>,
    copy: Arc<File>,
    before: Stamp,
    hash: io::Result<FileHash>,
}

#[derive(PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: [i64; 2],
    changed: [i64; 2],
    /// All else that sets that time.
    links: u64,
    access: [u32; 3],
    path: PathBuf,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let status = file.metadata()?;
        Ok(Self {
            len: status.len(),
            modified: [status.mtime(), status.mtime_nsec()],
            changed: [status.ctime(), status.ctime_nsec()],
            links: status.nlink(),
            access: [status.mode(), status.uid(), status.gid()],
            path: std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?,
        })
    }

    /// A writer can put back the time of modification, but not that of the change.
    fn has_content_of(&self, old: &Self) -> bool {
        let is_explained =
            (self.links, self.access, &self.path) != (old.links, old.access, &old.path);
        (self.len, self.modified) == (old.len, old.modified)
            && (self.changed == old.changed || is_explained)
    }
}

impl Incoming {
    /// `visit` sees each block. Gives `None` if the file must be stored in the ordinary way.
    pub(crate) fn begin(
        files: &Directory,
        original: &File,
        budget: &Budget,
        visit: impl FnMut(u64, &[u8]) + Send + 'static,
    ) -> Option<Self> {
        let (original, before) = (Arc::new(original.try_clone().ok()?), Stamp::of(original).ok()?);
        let (copy, len) = (Arc::new(files.create_unnamed()?), before.len);
        Limit::File.admit(len).ok().and_then(|_| copy.set_len(len).ok())?;
        budget.take(len).ok()?;
        let (from, to) = (original.clone(), copy.clone());
        let work = move || {
            let hash = store::copy(&from, len, &to, visit)?;
            Writer::close_file(to.try_clone()?).map(|()| hash)
        };
        let thread = spawn_with_signals_blocked("hindsight-store", work);
        Some(Self {
            original,
            copy,
            before,
            thread: thread.inspect_err(|_| budget.give_back(len)).ok()?,
        })
    }

    pub fn file_len(&self) -> u64 {
        self.before.len
    }

    /// It has the file's length already, and zeros where the thread has not been.
    pub fn copy(&self) -> &File {
        &self.copy
    }

    /// Copies these bytes now.
    pub fn hasten(&self, bytes: Range<u64>) -> io::Result<()> {
        store::copy_part(&self.original, bytes.start..bytes.end.min(self.before.len), &self.copy)
    }

    pub fn is_over(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn wait(self) -> Arrived {
        let Self { original, copy, before, thread } = self;
        let hash = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Arrived { original, copy, before, hash }
    }
}

impl Arrived {
    /// Whether the copy can take the original's place.
    pub fn is_usable(&self) -> bool {
        self.hash.is_ok() && self.is_unchanged()
    }

    fn is_unchanged(&self) -> bool {
        Stamp::of(&self.original).is_ok_and(|now| now.has_content_of(&self.before))
    }

    pub(crate) fn keep(self, files: &Directory, budget: &Budget) -> Result<StoredFile, LogError> {
        if !self.is_unchanged() {
            return Err(LogError::ChangedWhileStored { path: self.before.path });
        }
        let hash = self.hash.map_err(|cause| store::failure(files, cause))?;
        if !files.name_file(&self.copy, &hash.to_string())? {
            budget.give_back(self.before.len);
        }
        store::open(files, hash)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, FileTimes};
    use std::os::unix::fs::{FileExt, PermissionsExt};
    use std::path::Path;
    use std::time::Duration;

    use super::*;

    const CONTENT: &[u8] = &[7; 300_000];

    /// Gives the hash, and how many files are stored in the end.
    fn store_while(meddle: impl FnOnce(&Path)) -> (Result<FileHash, LogError>, usize) {
        let home = tempfile::tempdir().unwrap();
        let (path, budget) = (home.path().join("original"), Budget::default());
        let files = Directory::create(&home.path().join("files")).unwrap();
        fs::write(&path, CONTENT).unwrap();
        // The times of files are coarse.
        std::thread::sleep(Duration::from_millis(30));
        let incoming = Incoming::begin(&files, &File::open(&path).unwrap(), &budget, |_, _| ());
        meddle(&path);
        let stored = incoming.unwrap().wait().keep(&files, &budget);
        stored.iter().for_each(|it| assert_eq!(fs::read(&it.path).unwrap(), CONTENT));
        (stored.map(|it| it.hash), fs::read_dir(files.path()).unwrap().count())
    }

    #[test]
    fn a_file_that_only_changes_its_name_or_mode_is_stored() {
        let meddlers: [fn(&Path); 4] = [
            |_| (),
            |path| fs::remove_file(path).unwrap(),
            |path| fs::rename(path, path.with_extension("old")).unwrap(),
            |path| fs::set_permissions(path, PermissionsExt::from_mode(0o700)).unwrap(),
        ];
        for (hash, count) in meddlers.map(store_while) {
            assert_eq!((hash.unwrap(), count), (FileHash::of(CONTENT), 1));
        }
    }

    #[test]
    fn a_file_that_is_written_meanwhile_is_not_stored() {
        fn open(path: &Path) -> File {
            File::options().write(true).open(path).unwrap()
        }
        let meddlers: [fn(&Path); 3] = [
            |path| open(path).write_all_at(b"new", 299_000).unwrap(),
            |path| open(path).set_len(100).unwrap(),
            |path| {
                let (file, old) = (open(path), fs::metadata(path).unwrap().modified().unwrap());
                file.write_all_at(b"new", 0).unwrap();
                file.set_times(FileTimes::new().set_modified(old)).unwrap();
            },
        ];
        for (hash, count) in meddlers.map(store_while) {
            assert!(matches!(hash, Err(LogError::ChangedWhileStored { .. })) && count == 0);
        }
    }
}
