//! `hindsight info`: a summary from the log alone.

use anyhow::Result;
use hindsight_replay_log::{Ending, Index, Recording, Story};
use serde_json::{Value, json};

use crate::arguments::InfoArguments;
use crate::status::Status;
use crate::text::{self, printable, shell_word};
use crate::{story, terminal};

pub fn run(arguments: &InfoArguments) -> Result<Status> {
    let recording = arguments.recording.open()?;
    let summary = Summary { index: recording.indexer()?.with_processes().read_all()?, recording };
    terminal::answer(if arguments.json {
        hindsight_analysis::json::text(summary.json())
    } else {
        summary.text()
    })?;
    Ok(Status::Passed)
}

struct Summary {
    recording: Recording,
    index: Index,
}

impl Summary {
    fn digest(&self) -> String {
        self.index.trailer().map_or(self.index.digest(), |trailer| trailer.digest).to_string()
    }

    fn threads(&self) -> u64 {
        self.index.processes().iter().map(|process| process.threads).sum()
    }

    fn file_bytes(&self) -> u64 {
        self.index.files().iter().fold(0, |sum, file| sum.saturating_add(file.len))
    }

    fn started(&self) -> Option<String> {
        self.index.clock().map(|clock| text::time(clock.first))
    }

    /// The names are a public contract: add, but do not rename.
    fn json(&self) -> Value {
        let (header, index) = (self.recording.header(), &self.index);
        let (exit_status, signal) =
            text::code_and_signal(index.trailer().and_then(|it| it.ending.status()));
        let command = header.command.iter().map(|word| String::from_utf8_lossy(word));
        json!({
            "format": self.recording.format(),
            "command": command.collect::<Value>(),
            "platform": header.platform,
            "complete": index.trailer().is_some(),
            "timed_out": matches!(index.trailer().map(|it| it.ending), Some(Ending::TimedOut(_))),
            "from_snapshot": self.recording.events_dropped().is_some(),
            "exit_status": exit_status,
            "signal": signal,
            "events": index.events(),
            "ticks": index.ticks(),
            "processes": index.processes().len(),
            "threads": self.threads(),
            "log_bytes": self.recording.log_bytes(),
            "file_bytes": self.file_bytes(),
            "digest": self.digest(),
            "path": self.recording.origin().to_string_lossy(),
            "label": self.recording.label(),
            "release": header.release,
            "directory": String::from_utf8_lossy(&header.directory),
            "started": self.started(),
            "ended": index.clock().map(|clock| text::time(clock.latest)),
            "cpu": header.cpu,
            "seed": index.story().map(|it| it.seed),
            "nodes": index.story().map(|it| &it.nodes),
            "allowed_faults": index.story().map(|it| &it.allowed),
            "faults": index.story().map(story::faults_json),
        })
    }

    fn text(&self) -> String {
        let (header, index) = (self.recording.header(), &self.index);
        let command: Vec<_> = header.command.iter().map(|word| shell_word(word)).collect();
        let ending = match index.trailer().map(|it| (it.ending, it.ending.status())) {
            Some((Ending::TimedOut(_), Some(status))) => {
                format!("the program timed out, and {}", text::ending(status))
            }
            Some((_, Some(status))) => format!("the program {}", text::ending(status)),
            Some((_, None)) => "it was saved while the program ran on".to_owned(),
            None => "unknown: the recording is incomplete".to_owned(),
        };
        let snapshot = self
            .recording
            .events_dropped()
            .map(|it| format!(", from a snapshot after {it} events"));
        let rows = [
            ("recording", self.recording.origin().display().to_string()),
            (
                "format",
                format!("{}, written by hindsight {}", self.recording.format(), header.release),
            ),
            ("label", self.recording.label().unwrap_or("none").to_owned()),
            ("command", command.join(" ")),
            ("directory", printable(&header.directory)),
            (
                "started",
                self.started().unwrap_or_else(|| "unknown".to_owned())
                    + &snapshot.unwrap_or_default(),
            ),
            ("ending", ending),
            ("platform", header.platform.clone()),
            ("cpu", format!("{} ({})", header.cpu.brand, header.cpu.vendor)),
            ("features", header.cpu.features.join(" ")),
            ("events", index.events().to_string()),
            ("ticks", index.ticks().to_string()),
            ("processes", index.processes().len().to_string()),
            ("threads", self.threads().to_string()),
            ("log", format!("{} bytes", self.recording.log_bytes())),
            ("files", format!("{} bytes in {}", self.file_bytes(), index.files().len())),
            ("digest", self.digest()),
        ];
        let Some(story) = index.story() else { return terminal::table(&rows) };
        let faults = story::fault_lines(story).map(|line| printable(line) + "\n");
        terminal::table(&[&rows[..], &simulation_rows(story)].concat())
            + &faults.collect::<String>()
    }
}

fn simulation_rows(story: &Story) -> [(&'static str, String); 3] {
    let faults = match &story.allowed[..] {
        [] => "none allowed".to_owned(),
        kinds => format!("{}, of the kinds {}", story.faults.len(), kinds.join(",")),
    };
    [("seed", story.seed.to_string()), ("nodes", story.nodes.join(" ")), ("faults", faults)]
}
