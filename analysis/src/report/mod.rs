//! The result of a replay. Its JSON is a public contract: add, but do not rename.
//!
//! It is all that `--resume` and `merge` read, so it holds nothing that depends on how the work was
//! divided, apart from `shard` and `unfinished`, which a whole report lacks.

mod crashes;
mod detected;
mod merge;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};

use hindsight_timeline::Found;
use hindsight_vmm::{ExitStatus, Moment, Tally};
use serde::{Deserialize, Serialize};

pub use self::crashes::{Crash, CrashKind, Hop, MOST_CRASHES, MOST_ORIGINS};
pub use self::detected::{Detected, Related, Role};
pub use self::merge::{Merged, merge};
pub use self::verdict::Verdict;
use crate::Shard;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub result: Verdict,
    pub platform: String,
    pub digest: String,
    /// Whether the recording goes on to the program's end.
    pub complete: bool,
    pub exit_status: Option<u8>,
    pub signal: Option<u8>,
    pub assertions: Counts,
    pub sometimes: Vec<Sometimes>,
    pub failures: Vec<Failure>,
    #[serde(default)]
    pub crashes: Vec<Crash>,
    pub sites: Vec<Site>,
    /// It is there once the detectors have run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detected: Option<Detected>,
    /// What `--strict` objects to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub strict: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub divergence: Option<Divergence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardNote>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<Unfinished>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts {
    pub evaluated: u64,
    pub failed: u64,
    pub skipped: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sometimes {
    pub name: String,
    pub held: u64,
}

/// One assertion in the source, however many copies the compiler made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    /// The same in every report of the recording.
    pub id: String,
    pub kind: SiteKind,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub expression: Option<String>,
    #[serde(flatten)]
    pub counts: Counts,
    /// How often a `VASSERT_SOMETIMES` was true.
    pub held: u64,
    #[serde(deserialize_with = "crate::json::integers")]
    pub ticks: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SiteKind {
    Assertion,
    /// Or a block.
    Log,
    Sometimes,
}

/// The first failure of a site, which is an assertion or a place at which a detector objects.
#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub count: u64,
    pub site: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub expression: Option<String>,
    pub message: String,
    #[serde(flatten)]
    pub scene: Scene,
    pub blame: Vec<Blame>,
    #[serde(default)]
    pub related: Vec<Related>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureKind {
    False,
    AssertionCrashed,
    AssertionTimeout,
    HeapOverflow,
    UseAfterFree,
    InvalidFree,
    Leak,
    DataRace,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Blame {
    pub address: String,
    pub size: u64,
    pub syscall: Option<String>,
    /// What wrote, unless it was an instruction.
    pub by: Option<String>,
    /// The assertion holds with that write undone.
    #[serde(default)]
    pub confirmed: bool,
    #[serde(flatten)]
    pub scene: Scene,
}

/// When and where something happened.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scene {
    pub moment: String,
    pub time: String,
    pub pid: i32,
    pub tid: i32,
    pub thread: String,
    pub backtrace: Vec<Frame>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub address: String,
    pub module: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Divergence {
    pub moment: String,
    pub expected: String,
    pub actual: String,
    pub last_good: String,
    pub likely_causes: Vec<String>,
}

/// All that decides a replay's result. Only parts of one task can be joined.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub release: String,
    /// Tells the recording from others, wherever it is.
    pub recording: String,
    pub assertions: bool,
    #[serde(deserialize_with = "crate::json::integers")]
    pub assert_limit: u64,
    pub keep_going: bool,
    /// Tells the checks of `--check-at` from any others.
    pub checks: Option<String>,
    /// Tells the detectors, allocators and suppressions from any others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detection: Option<String>,
    #[serde(deserialize_with = "crate::json::integers")]
    pub from: Moment,
    #[serde(deserialize_with = "crate::json::integers")]
    pub to: Moment,
}

impl Task {
    /// Completes "it was made …".
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        [
            (self.recording != other.recording, "from a different recording"),
            (self.release != other.release, "by a different release of Hindsight"),
            (self.assertions != other.assertions, "with a different choice of --no-asserts"),
            (self.assert_limit != other.assert_limit, "with a different --assert-limit"),
            (self.checks != other.checks, "with a different --check-at or --check-lib"),
            (
                self.detection != other.detection,
                "with a different --detect, --allocator or --suppress",
            ),
            (self.keep_going != other.keep_going, "with a different choice of --keep-going"),
            ((self.from, self.to) != (other.from, other.to), "with a different --from or --to"),
            (self != other, "with different options"),
        ]
        .into_iter()
        .find_map(|(differs, how)| differs.then_some(how))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ShardNote {
    #[serde(flatten)]
    pub shard: Shard,
    pub task: Task,
    pub strict: bool,
    /// Where that machine had the recording.
    pub path: String,
    /// What `debug` needs to find the same failures.
    pub debug_options: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Unfinished {
    pub task: Task,
    /// The report covers all that comes before this.
    #[serde(deserialize_with = "crate::json::integers")]
    pub reached: Moment,
    /// The last failure, if the search for its blame was not over.
    #[serde(default, deserialize_with = "crate::json::integers")]
    pub examining: Option<Found>,
    /// The first failure, if it was.
    #[serde(default, deserialize_with = "crate::json::integers")]
    pub first: Option<Found>,
    /// The events so far whose text may tell of a crash.
    #[serde(default)]
    pub alarms: BTreeSet<u64>,
}

impl From<hindsight_vmm::FailureKind> for FailureKind {
    fn from(kind: hindsight_vmm::FailureKind) -> Self {
        match kind {
            hindsight_vmm::FailureKind::False => Self::False,
            hindsight_vmm::FailureKind::Crashed => Self::AssertionCrashed,
            hindsight_vmm::FailureKind::Timeout => Self::AssertionTimeout,
        }
    }
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.evaluated = self.evaluated.saturating_add(other.evaluated);
        self.failed = self.failed.saturating_add(other.failed);
        self.skipped = self.skipped.saturating_add(other.skipped);
    }
}

impl Site {
    pub fn with_tally(self, Tally { evaluated, happened, ticks, failed, skipped }: Tally) -> Self {
        Self { counts: Counts { evaluated, failed, skipped }, held: happened, ticks, ..self }
    }

    pub fn place(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}"),
            _ => self.id.clone(),
        }
    }

    pub fn title(&self) -> String {
        self.expression.as_ref().map_or(self.place(), |text| format!("{}: {text}", self.place()))
    }
}

impl Report {
    /// Adds their counts to those of the same sites, and brings all that follows from them up to date.
    pub fn add_sites(&mut self, more: impl IntoIterator<Item = Site>) {
        let mut sites = BTreeMap::new();
        for site in self.sites.drain(..).chain(more) {
            let Site { counts, held, ticks, .. } = site;
            let sum = sites.entry(site.id.clone()).or_insert(site.with_tally(Tally::default()));
            sum.counts.add(counts);
            (sum.held, sum.ticks) =
                (sum.held.saturating_add(held), sum.ticks.saturating_add(ticks));
        }
        for failure in self.failures.iter_mut().filter(|it| !it.kind.is_finding()) {
            failure.count = sites.get(&failure.site).map_or(1, |site| site.counts.failed);
        }
        self.sites = sites.into_values().collect();
        self.sites.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));

        let mut names = BTreeMap::new();
        self.assertions = Counts::default();
        for site in &self.sites {
            self.assertions.add(site.counts);
            if site.kind == SiteKind::Sometimes {
                let held = names.entry(site.expression.clone().unwrap_or_default()).or_default();
                *held = site.held.saturating_add(*held);
            }
        }
        self.sometimes = names.into_iter().map(|(name, held)| Sometimes { name, held }).collect();
    }

    pub fn ending(&self) -> Option<ExitStatus> {
        self.exit_status.map(ExitStatus::Exited).or(self.signal.map(ExitStatus::Killed))
    }
}

/// RFC 3339, in UTC.
pub fn time(unix_nanos: u64) -> String {
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_nanos(unix_nanos);
    humantime::format_rfc3339_millis(time).to_string()
}

/// The fields `exit_status` and `signal` of JSON output.
pub fn code_and_signal(status: Option<ExitStatus>) -> (Option<u8>, Option<u8>) {
    match status {
        Some(ExitStatus::Exited(code)) => (Some(code), None),
        Some(ExitStatus::Killed(signal)) => (None, Some(signal)),
        None => (None, None),
    }
}

/// The count with its noun.
pub fn assertions(count: u64) -> String {
    format!("{count} assertion{}", if count == 1 { "" } else { "s" })
}
