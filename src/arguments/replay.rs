//! The options of `replay`, some of which `debug` shares.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use hindsight_vmm::{DEFAULT_ASSERTION_LIMIT, ReplayOptions, Ticks};

use super::{PlatformChoice, RecordingChoice, ShardChoice};
use crate::debug_info::DebugInfoArguments;
use crate::place::Place;

#[derive(Args)]
pub struct ReplayArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    #[command(flatten)]
    pub settings: ReplaySettings,
    #[command(flatten)]
    pub debug_info: DebugInfoArguments,
    /// What to do at a failure [default: gdb on a terminal, otherwise report]
    #[arg(long, value_enum, value_name = "ACTION")]
    pub on_failure: Option<OnFailure>,
    /// Write the result to this file as JSON
    #[arg(long, value_name = "FILE.json")]
    pub report: Option<PathBuf>,
    /// Write the result to this file as JUnit XML
    #[arg(long, value_name = "FILE.xml")]
    pub junit: Option<PathBuf>,
    /// Write the result to this file as a page, with the program's output
    #[arg(long, value_name = "FILE.html")]
    pub html: Option<PathBuf>,
    /// Write the lines and functions that ran to this file, in lcov's format
    #[arg(long, value_name = "FILE.info")]
    pub coverage: Option<PathBuf>,
    /// Go on after a failure, and count the failures of each site
    #[arg(long)]
    pub keep_going: bool,
    /// Also fail if the recording is incomplete, no assertion ran, one was skipped, or a
    /// VASSERT_SOMETIMES never held
    #[arg(long)]
    pub strict: bool,
    /// Start each line of output with the time at which it was recorded
    #[arg(long)]
    pub timestamps: bool,
    /// Start each line of output with its process and the moment at which it was written
    #[arg(long)]
    pub origins: bool,
    /// Start each line of a simulated run's output with its node, and show the faults among them
    #[arg(long)]
    pub nodes: bool,
    /// How `explore` has found the run to fail, where a replay cannot tell
    #[arg(long, hide = true)]
    pub verdict: Option<String>,
    /// Print and evaluate nothing before this: failure[:N], blame[:N], crash[:N], output:REGEX,
    /// time:HH:MM:SS or a moment
    #[arg(long, value_name = "WHERE", default_value = "start")]
    pub from: Place,
    /// Print and evaluate nothing after this, which is written as for --from
    #[arg(long, value_name = "WHERE", default_value = "end")]
    pub to: Place,
    /// Evaluate this many pieces of the recording at a time
    #[arg(
        short,
        long,
        value_name = "N",
        default_value_t = 1,
        value_parser = clap::value_parser!(u16).range(1..=1024),
    )]
    pub jobs: u16,
    /// Evaluate only the Ith of N parts; `auto` asks Slurm or GitLab, and `auto/N` Kubernetes too
    #[arg(long, value_name = "I/N")]
    pub shard: Option<ShardChoice>,
    /// Go on from where the same command was interrupted, if it was
    #[arg(long)]
    pub resume: bool,
    /// Do not show how far the replay has got
    #[arg(long)]
    pub no_progress: bool,
}

#[derive(Args)]
pub struct ReplaySettings {
    #[command(flatten)]
    platform: PlatformChoice,
    /// Do not evaluate assertions
    #[arg(long)]
    no_asserts: bool,
    /// Ticks after which an assertion counts as never ending
    #[arg(
        long,
        value_name = "TICKS",
        default_value_t = DEFAULT_ASSERTION_LIMIT.0,
        value_parser = clap::value_parser!(u64).range(1..),
    )]
    assert_limit: u64,
    /// The gdb to run: a path, or a name to look for on PATH
    #[arg(long, value_name = "PROGRAM", default_value = "gdb")]
    pub gdb: PathBuf,
    #[command(flatten)]
    pub checks: super::CheckArguments,
    #[command(flatten)]
    pub detectors: super::detectors::DetectorArguments,
}

impl ReplaySettings {
    /// Without the checks, which [`super::CheckArguments::link`] makes for one recording.
    pub fn options(&self) -> Result<ReplayOptions> {
        Ok(ReplayOptions {
            platform: self.platform.resolve()?,
            assertions: !self.no_asserts,
            assertion_limit: Ticks(self.assert_limit),
            checks: None,
        })
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OnFailure {
    Gdb,
    Wait,
    Report,
}
