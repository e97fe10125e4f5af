//! `hindsight rm`.

use std::path::Path;

use anyhow::Result;
use hindsight_replay_log::{LogError, Recording};

use crate::arguments::RmArguments;
use crate::status::Status;
use crate::{data_directory, retention, terminal};

pub fn run(arguments: &RmArguments) -> Result<Status> {
    arguments.identities.load()?;
    let paths = match &arguments.recordings[..] {
        [] if arguments.older_than.is_some() || arguments.keep_size.is_some() => {
            retention::expired(arguments)?
        }
        [] => vec![data_directory::latest_recording()?],
        named => named.iter().map(|name| data_directory::locate(name)).collect(),
    };
    let mut status = Status::Passed;
    for path in paths {
        match remove(&path) {
            Ok(()) if arguments.recordings.contains(&path) => {}
            Ok(()) => terminal::say(format_args!("removed {}", path.display())),
            Err(error) => {
                terminal::say(error);
                status = Status::CannotStart;
            }
        }
    }
    Ok(status)
}

/// Checkpoints hold the program's memory, so those in the user's cache go too. A pack's are in its
/// unpacked copy, which goes with it.
fn remove(path: &Path) -> Result<(), LogError> {
    let recording = path.is_dir().then(|| Recording::open(path).ok()).flatten();
    let cached = recording.and_then(|recording| hindsight_timeline::cached_checkpoints(&recording));
    hindsight_replay_log::remove(path)?;
    let _ = cached.map(std::fs::remove_dir_all);
    Ok(())
}
