//! `hindsight save`. It only reads the recorder's files, so it cannot disturb the program.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use hindsight_replay_log::{LogError, Recording, is_being_recorded, is_log_part};

use crate::arguments::SaveArguments;
use crate::status::Status;
use crate::{data_directory, terminal};

/// What has happened is in the log after this long.
const LOG_DELAY: Duration = Duration::from_secs(1);

pub fn run(arguments: &SaveArguments) -> Result<Status> {
    if let Some(path) = arguments.output.clone().filter(|it| it.symlink_metadata().is_ok()) {
        return Err(LogError::Exists { path }.into());
    }
    let source = recording_of(arguments.pid)?;
    let recording = Recording::open(&source)?.follow(LOG_DELAY)?;
    let program =
        recording.header().command.first().map_or(OsStr::new(""), |it| OsStr::from_bytes(it));
    loop {
        let path =
            arguments.output.clone().map_or_else(|| data_directory::next_recording(program), Ok)?;
        match recording.save_as(&path) {
            // A recorder took the name.
            Err(LogError::Exists { .. }) if arguments.output.is_none() => continue,
            saved => saved?,
        }
        data_directory::share_files(&path);
        terminal::say(format_args!("saved {}", path.display()));
        return Ok(Status::Passed);
    }
}

/// The one that the process is making or, failing that, the nearest of its ancestors.
fn recording_of(pid: u32) -> Result<PathBuf> {
    let about = |cause: std::io::Error| match cause.kind() {
        std::io::ErrorKind::NotFound => anyhow::anyhow!("there is no process {pid}"),
        _ => anyhow::Error::from(cause).context(format!("cannot look at process {pid}")),
    };
    let own = made_by(pid).map_err(about);
    let mut ancestors = std::iter::successors(parent_of(pid), |&pid| parent_of(pid));
    let found = own
        .as_ref()
        .ok()
        .cloned()
        .flatten()
        .or_else(|| ancestors.find_map(|pid| made_by(pid).ok()?));
    found
        .map(|it| Ok(Some(it)))
        .unwrap_or(own)?
        .with_context(|| format!("process {pid} is no recorder, and is not being recorded"))
}

fn made_by(pid: u32) -> std::io::Result<Option<PathBuf>> {
    let is_recorder = fs::read(format!("/proc/{pid}/cmdline"))?.split(|&byte| byte == 0).nth(1)
        == Some(b"record");
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?
        .flatten()
        .filter_map(|it| fs::read_link(it.path()).ok());
    let logs = open.filter(|path| is_recorder && path.file_name().is_some_and(is_log_part));
    Ok(logs
        .filter_map(|log| log.parent().map(Path::to_owned))
        .find(|it| is_being_recorded(it) && Recording::open(it).is_ok()))
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| line.strip_prefix("PPid:"))?
        .trim()
        .parse()
        .ok()
        .filter(|&it| it != 0)
}
