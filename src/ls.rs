//! `hindsight ls`: the recordings and packs in a directory, oldest first.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use hindsight_kernel::signal_name;
use hindsight_replay_log::{ExitStatus, FILES, LOG, LogError, Outline, is_being_recorded};
use serde_json::{Value, json};

use crate::arguments::LsArguments;
use crate::status::Status;
use crate::text::{self, printable, shell_word};
use crate::{data_directory, terminal};

const MAX_COMMAND_CHARS: usize = 100;

pub fn run(arguments: &LsArguments) -> Result<Status> {
    let directory = arguments.directory.clone().map_or_else(data_directory::path, Ok)?;
    let entries = std::path::absolute(&directory).and_then(fs::read_dir);
    let entries: Vec<_> = match entries.and_then(Iterator::collect) {
        Err(error) if error.kind() == ErrorKind::NotFound && arguments.directory.is_none() => {
            Vec::new()
        }
        entries => entries.with_context(|| format!("cannot read {}", directory.display()))?,
    };
    let mut items: Vec<_> = entries.iter().filter_map(|entry| Item::read(entry.path())).collect();
    items.sort_by_cached_key(|item| (item.time(), item.path.clone()));
    if arguments.json {
        terminal::answer(hindsight_analysis::json::text(items.iter().map(Item::json).collect()))?;
    } else if !items.is_empty() {
        terminal::answer(table(&items))?;
    }
    Ok(Status::Passed)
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
            Ok(Outline { status: Some(_), .. }) => "complete",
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
        let Outline { command, label, started, status } = &self.outline;
        let (exit_status, signal) = text::code_and_signal(*status);
        json!({
            "name": self.name(),
            "path": self.path.to_string_lossy(),
            "label": label,
            "command": command.iter().map(|word| String::from_utf8_lossy(word)).collect::<Value>(),
            "started": started.map(text::time),
            "state": self.state,
            "complete": status.is_some(),
            "exit_status": exit_status,
            "signal": signal,
            "bytes": self.bytes,
            "packed": self.path.is_file(),
            "error": self.error,
        })
    }

    fn row(&self) -> [String; 6] {
        let Outline { command, label, started, status } = &self.outline;
        let ended = match *status {
            Some(ExitStatus::Exited(code)) => format!("exit {code}"),
            Some(ExitStatus::Killed(signal)) => signal_name(signal).to_string(),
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
    let parts = stored.map(|entry| entry.path()).chain([path.join(LOG), path.into()]);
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
