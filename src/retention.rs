//! Which recordings `rm --older-than` and `--keep-size` remove.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use hindsight_replay_log::{LogError, Recording, is_being_recorded, is_log_part, is_pack};

use crate::arguments::RmArguments;
use crate::ls;

/// The oldest first. One that is being made takes room, but is never among them.
pub fn expired(arguments: &RmArguments) -> Result<Vec<PathBuf>> {
    let entries = ls::entries_of(arguments.directory.as_deref())?.into_iter();
    let mut all = Vec::from_iter(
        entries.filter_map(|path| Some((is_being_recorded(&path), last_written(&path)?, path))),
    );
    all.sort();
    let (mut counted, mut bytes, mut expired) = (BTreeSet::new(), 0_u64, Vec::new());
    for (is_running, written, path) in all.into_iter().rev() {
        let is_old =
            arguments.older_than.is_some_and(|most| written.elapsed().is_ok_and(|age| age > most));
        // A stored file that several have takes its room once.
        for file in files_below(&path).iter().filter(|it| counted.insert((it.dev(), it.ino()))) {
            bytes = bytes.saturating_add(file.len().min(file.blocks() * 512));
        }
        if !is_running && (is_old || arguments.keep_size.is_some_and(|most| bytes > most)) {
            expired.push(path);
        }
    }
    expired.reverse();
    Ok(expired)
}

/// `None` unless it is a recording or a pack, and no link to one.
fn last_written(path: &Path) -> Option<SystemTime> {
    let status = path.symlink_metadata().ok()?;
    if !status.is_dir() {
        return status.modified().ok().filter(|_| status.is_file() && is_pack(path));
    }
    Recording::open(path)
        .err()
        .is_none_or(|it| it.is_damage() || matches!(it, LogError::Version { .. }))
        .then_some(())?;
    let log = fs::read_dir(path).ok()?.flatten().filter(|it| is_log_part(&it.file_name()));
    log.filter_map(|it| it.metadata().ok()?.modified().ok()).max().or(status.modified().ok())
}

fn files_below(top: &Path) -> Vec<Metadata> {
    let (mut waiting, mut files) = (vec![top.to_owned()], Vec::new());
    while let Some(path) = waiting.pop() {
        match path.symlink_metadata() {
            Ok(status) if status.is_dir() => waiting
                .extend(fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path())),
            status => files.extend(status),
        }
    }
    files
}
