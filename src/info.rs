//! `hindsight info`: a summary from the log alone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use hindsight_replay_log::{
    Content, DigestChain, Effect, Event, FileHash, Pid, Recording, Trailer,
};
use serde_json::{Value, json};

use crate::arguments::InfoArguments;
use crate::status::Status;
use crate::terminal;
use crate::text::{self, printable, shell_word};

pub fn run(arguments: &InfoArguments) -> Result<Status> {
    let recording = arguments.recording.open()?;
    let mut totals = Totals::default();
    let mut events = recording.events()?;
    for event in &mut events {
        totals.add(&event?);
    }
    let summary = Summary { recording, totals, trailer: events.trailer() };
    terminal::answer(if arguments.json {
        crate::json::text(summary.json())
    } else {
        summary.text()
    })?;
    Ok(Status::Passed)
}

#[derive(Default)]
struct Totals {
    events: u64,
    ticks: u64,
    processes: u64,
    threads: u64,
    living: BTreeSet<Pid>,
    files: BTreeMap<FileHash, u64>,
    digests: DigestChain,
    started: Option<u64>,
}

impl Totals {
    fn add(&mut self, event: &Event) {
        self.events += 1;
        self.ticks = self.ticks.saturating_add(event.ticks.0);
        for effect in &event.effects {
            match *effect {
                Effect::CreateThread { pid, parent, .. } => {
                    let new_process = self.living.insert(pid);
                    self.processes += u64::from(new_process);
                    // Exec replaces the machine's thread, but the guest's goes on.
                    self.threads += u64::from(new_process || parent.is_some());
                }
                Effect::EndProcess { pid, .. } => drop(self.living.remove(&pid)),
                Effect::CreateObject {
                    len,
                    content: Content::Fixed(hash) | Content::Copy(hash),
                    ..
                } => drop(self.files.insert(hash, len)),
                Effect::FillObject { hash, ref runs, .. } => {
                    self.files
                        .insert(hash, runs.iter().fold(0, |sum, run| sum.saturating_add(run.1)));
                }
                Effect::Digest { digest, .. } | Effect::EndSpace { digest, .. } => {
                    self.digests.add(digest);
                }
                Effect::Clock { unix_nanos } => drop(self.started.get_or_insert(unix_nanos)),
                _ => {}
            }
        }
    }

    fn file_bytes(&self) -> u64 {
        self.files.values().fold(0, |sum, &len| sum.saturating_add(len))
    }
}

struct Summary {
    recording: Recording,
    totals: Totals,
    trailer: Option<Trailer>,
}

impl Summary {
    fn digest(&self) -> String {
        self.trailer.map_or(self.totals.digests.value(), |trailer| trailer.digest).to_string()
    }

    /// The names are a public contract: add, but do not rename.
    fn json(&self) -> Value {
        let (header, totals) = (self.recording.header(), &self.totals);
        let (exit_status, signal) = text::code_and_signal(self.trailer.map(|it| it.status));
        let command = header.command.iter().map(|word| String::from_utf8_lossy(word));
        json!({
            "format": self.recording.format(),
            "command": command.collect::<Value>(),
            "platform": header.platform,
            "complete": self.trailer.is_some(),
            "exit_status": exit_status,
            "signal": signal,
            "events": totals.events,
            "ticks": totals.ticks,
            "processes": totals.processes,
            "threads": totals.threads,
            "log_bytes": self.recording.log_bytes(),
            "file_bytes": totals.file_bytes(),
            "digest": self.digest(),
            "path": self.recording.origin().to_string_lossy(),
            "label": self.recording.label(),
            "release": header.release,
            "directory": String::from_utf8_lossy(&header.directory),
            "started": totals.started.map(text::time),
            "cpu": header.cpu,
        })
    }

    fn text(&self) -> String {
        let (header, totals) = (self.recording.header(), &self.totals);
        let command: Vec<_> = header.command.iter().map(|word| shell_word(word)).collect();
        let ending = match self.trailer {
            Some(trailer) => format!("the program {}", text::ending(trailer.status)),
            None => "unknown: the recording is incomplete".to_owned(),
        };
        terminal::table(&[
            ("recording", self.recording.origin().display().to_string()),
            (
                "format",
                format!("{}, written by hindsight {}", self.recording.format(), header.release),
            ),
            ("label", self.recording.label().unwrap_or("none").to_owned()),
            ("command", command.join(" ")),
            ("directory", printable(&header.directory)),
            ("started", totals.started.map_or_else(|| "unknown".to_owned(), text::time)),
            ("ending", ending),
            ("platform", header.platform.clone()),
            ("cpu", format!("{} ({})", header.cpu.brand, header.cpu.vendor)),
            ("features", header.cpu.features.join(" ")),
            ("events", totals.events.to_string()),
            ("ticks", totals.ticks.to_string()),
            ("processes", totals.processes.to_string()),
            ("threads", totals.threads.to_string()),
            ("log", format!("{} bytes", self.recording.log_bytes())),
            ("files", format!("{} bytes in {}", totals.file_bytes(), totals.files.len())),
            ("digest", self.digest()),
        ])
    }
}
