//! The entries of a recording's directory: which belong there, and how to remove them.

use std::fs::{self, DirEntry, TryLockError};
use std::path::{Path, PathBuf};

use crate::directory::{CHECKPOINTS, DEBUG, Directory, FILES, LOG, SOURCES, is_log_part};
use crate::error::{FileDamage, LogError};
use crate::pack::{forget, is_pack};
use crate::store::{INCOMING, INCOMING_PAGES};
use crate::{FileHash, Recording};

/// The directories of debug files and of sources that a pack brought, if it did.
#[derive(Debug)]
pub struct Attachments {
    pub debug: Option<PathBuf>,
    pub sources: Option<PathBuf>,
}

impl Recording {
    /// Anything in them but files and directories is damage, since a link could lead anywhere.
    pub fn attachments(&self) -> Result<Attachments, LogError> {
        let checked = |name| {
            let top = self.path().join(name);
            let Ok(found) = top.symlink_metadata() else { return Ok(None) };
            let mut waiting = vec![(top.clone(), found.file_type())];
            while let Some((path, kind)) = waiting.pop() {
                if kind.is_dir() {
                    let entries = list(&path)?.into_iter();
                    waiting
                        .extend(entries.filter_map(|it| Some((it.path(), it.file_type().ok()?))));
                } else if !kind.is_file() {
                    return Err(LogError::DamagedFile { path, damage: FileDamage::WrongType });
                }
            }
            Ok(found.is_dir().then_some(top))
        };
        Ok(Attachments { debug: checked(DEBUG)?, sources: checked(SOURCES)? })
    }

    /// The files that are stored, whether or not an event names them.
    pub fn stored_files(&self) -> Result<Vec<FileHash>, LogError> {
        Directory::open(self.path())?.open_child(FILES)?.hashes()
    }
}

/// Whether it holds a file that is named as only a recording's are.
pub(crate) fn has_stored_files(root: &Directory) -> bool {
    root.open_child(FILES).and_then(|files| files.hashes()).is_ok_and(|it| !it.is_empty())
}

/// Whether a recorder is writing it now.
pub fn is_being_recorded(path: &Path) -> bool {
    let root = path.is_dir().then(|| Directory::open(path).ok()).flatten();
    let log = root.and_then(|root| root.open_file(LOG).ok());
    log.is_some_and(|(log, _)| matches!(log.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Removes a recording or a pack, damaged or not. Refuses anything else, a link to one, one that
/// is being made, and a directory in which someone has put other things.
pub fn remove(path: &Path) -> Result<(), LogError> {
    let failed = |cause| LogError::io("remove", path.into(), cause);
    let refused = |reason: String| Err(LogError::Kept { path: path.into(), reason });
    // A final slash would make a link look like its target.
    let bare: PathBuf = path.components().collect();
    if bare.symlink_metadata().map_err(failed)?.is_symlink() {
        return refused("it is a symbolic link".into());
    }
    if is_pack(path) {
        forget(path);
        return fs::remove_file(path).map_err(failed);
    }
    let files = bare.join(FILES);
    let is_directory = files.symlink_metadata().is_ok_and(|it| it.is_dir());
    let stored = if is_directory { list(&files)? } else { Vec::new() };
    match Recording::open(path) {
        Ok(_) | Err(LogError::Version { .. }) => {}
        Err(error) if error.is_damage() => {}
        Err(error) => return Err(error),
    }
    let entries = list(path)?;
    let named = |entry: &DirEntry, names: &[&str]| names.iter().any(|it| entry.file_name() == *it);
    let above = entries.iter().filter(|it| {
        !is_log_part(&it.file_name()) && !named(it, &[FILES, CHECKPOINTS, DEBUG, SOURCES])
    });
    let below = stored.iter().filter(|it| {
        FileHash::named(it.file_name().as_encoded_bytes()).is_none()
            && !named(it, &[INCOMING, INCOMING_PAGES])
    });
    if let Some(foreign) = above.chain(below).next() {
        return refused(format!("{} is no part of a recording", foreign.path().display()));
    }
    if is_being_recorded(path) {
        return refused("it is still being recorded".into());
    }
    path.canonicalize().and_then(fs::remove_dir_all).map_err(failed)
}

fn list(directory: &Path) -> Result<Vec<DirEntry>, LogError> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect);
    entries.map_err(|cause| LogError::io("read", directory.into(), cause))
}
