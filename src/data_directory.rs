//! The user's data directory, and the recordings kept there.
//!
//! A recording is named `PROGRAM-N`, with N above that of every other. So the latest is found with
//! no clock and no link to keep true, and deleting any recording is safe.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hindsight_replay_log::Writer;

const MAX_NAME_CHARS: usize = 120;

/// `$XDG_DATA_HOME/hindsight`, which may not exist yet.
pub fn path() -> Result<PathBuf> {
    // The XDG Base Directory Specification says to ignore a relative path.
    let chosen = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from);
    let base = chosen
        .filter(|path| path.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
        .context("there is no data directory: set XDG_DATA_HOME or HOME")?;
    Ok(base.join("hindsight"))
}

/// Makes a directory and its parents, private to the user.
pub fn create(directory: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    created.with_context(|| format!("cannot create {}", directory.display()))
}

/// Keeps a file that the binary carries in a folder of the data directory, and gives its path.
pub fn install(folder: &str, name: &str, content: &[u8]) -> Result<PathBuf> {
    let directory = path()?.join(folder);
    let path = directory.join(name);
    // Rewriting a header every time would make every build stale.
    if !fs::read(&path).is_ok_and(|present| present == content) {
        create(&directory)?;
        // In one step, as a parallel build may be reading it.
        let written = tempfile::NamedTempFile::new_in(&directory).and_then(|mut file| {
            file.write_all(content)?;
            Writer::close_file(file.as_file().try_clone()?)?;
            Ok(file.persist(&path)?)
        });
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

/// A path for the next recording. Another recorder may take it first.
pub fn next_recording(program: &OsStr) -> Result<PathBuf> {
    let directory = path()?;
    create(&directory)?;
    let last = numbered_entries(&directory)?.into_iter().max().map_or(0, |(number, _)| number);
    let number = last.checked_add(1).context("the data directory has no number left: use -o")?;
    Ok(directory.join(format!("{}-{number}", program_name(program))))
}

/// The same in a directory of the user's choosing: `LABEL-N`, with N counted for each label.
pub fn next_in(directory: &Path, label: Option<&str>, program: &OsStr) -> Result<PathBuf> {
    create(directory)?;
    let stem = label.map(tidy).filter(|it| !it.is_empty()).unwrap_or_else(|| program_name(program));
    let named = |number: u64| directory.join(format!("{stem}-{number}"));
    let own = numbered_entries(directory)?.into_iter().filter(|(n, path)| *path == named(*n));
    let number = own.max().map_or(0, |(number, _)| number).checked_add(1);
    number.map(named).with_context(|| format!("{} has no number left", directory.display()))
}

/// Has a finished recording share its stored files with the others in its folder.
pub fn share_files(recording: &Path) {
    for damage in hindsight_replay_log::share_files(recording) {
        crate::terminal::warn(format_args!(
            "an older recording's copy of a file is not shared: {damage}"
        ));
    }
}

pub fn latest_recording() -> Result<PathBuf> {
    let directory = path()?;
    let latest = numbered_entries(&directory)?.into_iter().filter(|(_, path)| path.is_dir()).max();
    latest.map(|(_, path)| path).with_context(|| {
        format!("no recording was named, and there is none in {}", directory.display())
    })
}

/// A bare name that is no file here may be that of a recording in the data directory.
pub fn locate(name: &Path) -> PathBuf {
    let is_bare = name.file_name() == Some(name.as_os_str()) && name.symlink_metadata().is_err();
    let stored = path().ok().map(|directory| directory.join(name));
    stored.filter(|stored| is_bare && stored.exists()).unwrap_or_else(|| name.into())
}

fn numbered_entries(directory: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let entries = match fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.with_context(|| format!("cannot read {}", directory.display()))?,
    };
    let number = |name: &OsStr| name.to_str()?.rsplit_once('-')?.1.parse().ok();
    Ok(entries
        .iter()
        .filter_map(|entry| Some((number(&entry.file_name())?, entry.path())))
        .collect())
}

fn program_name(program: &OsStr) -> String {
    tidy(&Path::new(program).file_name().unwrap_or_default().to_string_lossy())
}

/// In characters that need no quoting, and that CI services allow in the name of an artifact.
fn tidy(name: &str) -> String {
    let parts = name.split(|c: char| !c.is_ascii_alphanumeric() && !"+-._".contains(c));
    let name = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("_");
    name.trim_start_matches(['.', '-']).chars().take(MAX_NAME_CHARS).collect()
}
