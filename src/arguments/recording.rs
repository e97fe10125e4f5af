//! REC, which every verb that reads a recording takes.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use hindsight_replay_log::Recording;

use crate::keys::Identities;
use crate::{data_directory, terminal};

#[derive(Args)]
pub struct RecordingChoice {
    /// The recording or pack, or its name in `hindsight ls` [default: the latest under $XDG_DATA_HOME/hindsight]
    #[arg(value_name = "REC")]
    path: Option<PathBuf>,
    #[command(flatten)]
    pub identities: Identities,
}

impl RecordingChoice {
    /// Whether the user named none.
    pub fn is_latest(&self) -> bool {
        self.path.is_none()
    }

    pub fn open(&self) -> Result<Recording> {
        Ok(Recording::open(&self.resolve()?)?)
    }

    pub fn resolve(&self) -> Result<PathBuf> {
        self.identities.load()?;
        if let Some(path) = &self.path {
            return Ok(data_directory::locate(path));
        }
        let latest = data_directory::latest_recording()?;
        terminal::say(format_args!("using {}", latest.display()));
        Ok(latest)
    }
}
