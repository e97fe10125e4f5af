//! `hindsight ls`: the recordings and packs in a directory, oldest first.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use hindsight_kernel::signal_name;
use hindsight_replay_log::{
    Ending, FILES, LogError, Outline, is_being_recorded, is_log_part, is_pack,
};
use serde_json::{Value, json};

use crate::arguments::LsArguments;
use crate::status::Status;
use crate::text::{self, printable, shell_word};
use crate::{data_directory, terminal};

const MAX_COMMAND_CHARS: usize = 100;

pub fn run(arguments: &LsArguments) -> Result<Status> {
    arguments.identities.load()?;
    let mut items = Vec::from_iter(
        entries_of(arguments.directory.as_deref())?.into_iter().filter_map(Item::read),
    );
    items.sort_by_cached_key(|item| (item.time(), item.path.clone()));
    if arguments.json {
        terminal::answer(hindsight_analysis::json::text(items.iter().map(Item::json).collect()))?;
    } else if !items.is_empty() {
        terminal::answer(table(&items))?;
    }
    Ok(Status::Passed)
}

/// Those of the data directory, if none is named.
pub fn entries_of(named: Option<&Path>) -> Result<Vec<PathBuf>> {
    let directory = named.map_or_else(data_directory::path, |it| Ok(it.into()))?;
    let entries = std::path::absolute(&directory).and_then(fs::read_dir);
    match entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", directory.display())),
    }
}

struct Item {
    path: PathBuf,
    outline: Outline,
    state: &'static str,
    error: Option<String>,
    bytes: u64,
}

impl Item {
    fn read(path: PathBuf) -> Option<Self> {
        let read = Outline::read(&path);
        let state = match &read {
            Err(LogError::NotARecording { .. }) => return None,
            Err(_) if !path.exists() => return None,
            Ok(Outline { ending: Some(_), .. }) => "complete",
            Err(LogError::Encrypted { .. } | LogError::WrongKey { .. }) if !is_pack(&path) => {
                return None;
            }
            Err(LogError::Encrypted { .. } | LogError::WrongKey { .. }) => "encrypted",
            _ if is_being_recorded(&path) => "recording",
            Ok(_) => "incomplete",
            Err(error) if error.is_damage() => "damaged",
            Err(_) => "unreadable",
        };
        let error = read.as_ref().err().map(ToString::to_string);
        Some(Self { bytes: size(&path), path, outline: read.unwrap_or_default(), state, error })
    }

    /// When it started or, if it does not say, when it last changed.
    fn time(&self) -> Option<SystemTime> {
        let started = self.outline.started.map(|nanos| UNIX_EPOCH + Duration::from_nanos(nanos));
        started.or_else(|| self.path.metadata().ok()?.modified().ok())
    }

    fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The names are a public contract: add, but do not rename.
    fn json(&self) -> Value {
        let Outline { command, label, started, ending } = &self.outline;
        let (exit_status, signal) = text::code_and_signal(ending.and_then(Ending::status));
        json!({
            "name": self.name(),
            "path": self.path.to_string_lossy(),
            "label": label,
            "command": command.iter().map(|word| String::from_utf8_lossy(word)).collect::<Value>(),
            "started": started.map(text::time),
            "state": self.state,
            "complete": ending.is_some(),
            "timed_out": matches!(ending, Some(Ending::TimedOut(_))),
            "exit_status": exit_status,
            "signal": signal,
            "bytes": self.bytes,
            "packed": self.path.is_file(),
            "error": self.error,
        })
    }

    fn row(&self) -> [String; 6] {
        let Outline { command, label, started, ending } = &self.outline;
        let ended = match *ending {
            Some(Ending::Exited(code)) => format!("exit {code}"),
            Some(Ending::Killed(signal)) => signal_name(signal).to_string(),
            Some(Ending::TimedOut(_)) => "timed out".to_owned(),
            Some(Ending::Saved) => "saved".to_owned(),
            None => self.state.to_owned(),
        };
        let mut command = command.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ");
        if let Some((end, _)) = command.char_indices().nth(MAX_COMMAND_CHARS) {
            command.replace_range(end.., "…");
        }
        let started = started.map_or_else(|| "-".to_owned(), text::time);
        let label = printable(label.as_deref().unwrap_or("-"));
        [printable(self.name()), started, ended, text::size(self.bytes), label, command]
    }
}

/// Of a pack, or of a log and its stored files.
fn size(path: &Path) -> u64 {
    let stored = fs::read_dir(path.join(FILES)).into_iter().flatten().flatten();
    let log = fs::read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| is_log_part(&it.file_name()));
    let parts = stored.chain(log).map(|entry| entry.path()).chain([path.into()]);
    let files = parts.filter_map(|part| part.metadata().ok()).filter(fs::Metadata::is_file);
    files.fold(0, |sum, file| sum.saturating_add(file.len()))
}

fn table(items: &[Item]) -> String {
    let heading = ["NAME", "STARTED", "ENDED", "SIZE", "LABEL", "COMMAND"].map(str::to_owned);
    let rows: Vec<_> = [heading].into_iter().chain(items.iter().map(Item::row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 6] = std::array::from_fn(|column| width(column).unwrap_or(0).min(200));
    let line = |row: &[String; 6]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
