//! Keeping each stored file once for all the recordings in a folder.
//!
//! A finished recording trades each of its files for a neighbour's older copy. So there is no pool to lock or to collect,
//! recorders that run at once agree on the oldest, and the data goes with the last recording that has it.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Stat, ioctl_ficlone};
use rustix::process::geteuid;

use crate::directory::{Directory, FILES};
use crate::error::LogError;
use crate::store::{self, INCOMING};
use crate::{FileHash, Recording};

/// A folder with more has the rest left out, and always the same ones.
const MOST_NEIGHBOURS: usize = 4096;
/// So many older copies of a file are looked at for the oldest.
const MOST_COMPARED: usize = 64;

/// Call once the recording is finished. It stays whole whatever happens. Gives the damage that it has found in others.
pub fn share_files(recording: &Path) -> Vec<LogError> {
    let open = || {
        let root = Directory::open(recording).ok()?;
        let folder = Directory::open(root.path().parent()?).ok()?;
        Some((neighbours(&folder, root.path()), folder, root.open_child(FILES).ok()?))
    };
    let Some((neighbours, folder, files)) = open().filter(|it| !it.0.is_empty()) else {
        return Vec::new();
    };
    let (mut damage, mut refused) = (Vec::new(), BTreeSet::new());
    for hash in files.hashes().unwrap_or_default() {
        // Others may have come to share this very copy.
        let Some(own) = files.status_of(&hash.to_string()).filter(|it| it.st_nlink == 1) else {
            continue;
        };
        let older = neighbours.iter().filter_map(|neighbour| {
            let found = folder.status_of(&format!("{neighbour}/{FILES}/{hash}"))?;
            (age(&found) < age(&own) && !refused.contains(&found.st_ino))
                .then(|| (age(&found), neighbour))
        });
        // The first may be that of a recorder which is yet to trade it.
        for ((.., inode), neighbour) in BTreeSet::from_iter(older.take(MOST_COMPARED)) {
            if refused.contains(&inode) {
                continue;
            }
            match trade(&files, &folder.path_of(neighbour), hash) {
                Ok(true) => break,
                Ok(false) => {}
                Err(error) => damage.push(error),
            }
            refused.insert(inode);
        }
    }
    damage
}

fn age(file: &Stat) -> (i64, u64, u64) {
    (file.st_mtime, file.st_mtime_nsec, file.st_ino)
}

/// The names of the entries that may be recordings which only this user can change, the oldest first.
fn neighbours(folder: &Directory, own: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder.path()).into_iter().flatten().flatten();
    let directories =
        entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()) && it.path() != own);
    let private = directories.take(MOST_NEIGHBOURS).filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let files = folder.status_of(&format!("{name}/{FILES}"))?;
        (files.st_uid == geteuid().as_raw() && files.st_mode & 0o022 == 0)
            .then(|| (age(&files), name))
    });
    BTreeSet::from_iter(private).into_iter().map(|(_, name)| name).collect()
}

/// Says whether `files` now has the neighbour's copy. It fails only if that is damaged.
fn trade(files: &Directory, neighbour: &Path, hash: FileHash) -> Result<bool, LogError> {
    let Ok(recording) = Recording::open(neighbour) else { return Ok(false) };
    let stored = match recording.root.open_child(FILES).and_then(|it| store::get(&it, hash)) {
        Err(error @ LogError::DamagedFile { damage: crate::FileDamage::Hash, .. }) => {
            return Err(error);
        }
        Err(_) => return Ok(false),
        Ok(stored) => stored,
    };
    let is_traded =
        share(&stored.file, files, INCOMING) && files.rename(INCOMING, &hash.to_string()).is_ok();
    let _ = files.remove_file(INCOMING);
    Ok(is_traded)
}

/// Gives `directory` a reflink of a stored file, or else a hard link that nobody can write. Says whether either worked.
pub(crate) fn share(stored: &File, directory: &Directory, name: &str) -> bool {
    let Ok(status) = stored.metadata() else { return false };
    if let Some(clone) = directory.create_unnamed().filter(|it| ioctl_ficlone(it, stored).is_ok()) {
        let _ = status.modified().and_then(|time| clone.set_modified(time));
        return directory.name_file(&clone, name).unwrap_or(false);
    }
    status.uid() == geteuid().as_raw()
        && stored.set_permissions(Permissions::from_mode(0o400)).is_ok()
        && directory.link_file(stored, name).unwrap_or(false)
}
