//! What all parts share: the options, a scratch directory, and how to run, record and replay.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::Options;
use crate::child::{Finished, LONGEST_RUN, find, run, run_within, search_path};
use crate::results::Results;
use crate::samples::Samples;

/// Where a program runs: [`NATIVE`], or recorded on one of the [`PLATFORMS`].
pub type Place = &'static str;

pub const NATIVE: Place = "native";
pub const PROCESS: Place = "process";
/// On [`PROCESS`], with `--counted`.
pub const COUNTED: Place = "counted";
pub const PLATFORMS: [Place; 2] = ["kvm", PROCESS];

const ROUNDS: u16 = 3;
const QUICK_DIVISOR: u32 = 100;
const RECORDING: &str = "recording";
const CHECKPOINTS: &str = "recording/checkpoints";
const CACHE: &str = "cache";

pub struct Bench {
    pub options: Options,
    pub platforms: Vec<Place>,
    pub results: Results,
    hindsight: String,
    scratch: TempDir,
    failed: Cell<bool>,
}

/// A command line, to be run in the scratch directory.
pub struct Job {
    pub words: Vec<String>,
}

impl Job {
    pub fn new(words: &[&str]) -> Self {
        Self { words: words.iter().map(ToString::to_string).collect() }
    }
}

impl Bench {
    pub fn new(options: Options) -> Result<Self> {
        let hindsight = fs::canonicalize(&options.hindsight)
            .with_context(|| format!("cannot find {}", options.hindsight.display()))?;
        let mut bench = Self {
            results: Results::open(options.quick)?,
            options,
            platforms: Vec::new(),
            hindsight: hindsight.to_str().context("the binary's path is not UTF-8")?.to_owned(),
            scratch: tempfile::Builder::new().prefix("hindsight-bench-").tempdir()?,
            failed: Cell::new(false),
        };
        bench.platforms = bench.usable_platforms()?;
        Ok(bench)
    }

    fn usable_platforms(&self) -> Result<Vec<Place>> {
        let chosen = &self.options.platform;
        let mut usable = Vec::new();
        for platform in PLATFORMS {
            if chosen.is_empty() || chosen.iter().any(|name| name == platform) {
                match self.run(platform, &Job::new(&["true"])) {
                    Ok(_) => usable.push(platform),
                    Err(error) if chosen.is_empty() => println!("{platform}: skipped: {error:#}"),
                    Err(error) => return Err(error),
                }
            }
        }
        ensure!(!usable.is_empty(), "no platform works here");
        Ok(usable)
    }

    /// Where a row is recorded: on kvm only if that was asked for.
    pub fn call_platforms(&self) -> &[Place] {
        if self.options.platform.is_empty() { &[PROCESS] } else { &self.platforms }
    }

    pub fn replay_platforms(&self) -> &[Place] {
        if self.options.no_replay { &[] } else { &self.platforms }
    }

    pub fn places(&self) -> Vec<Place> {
        [&[NATIVE], &self.platforms[..]].concat()
    }

    pub fn size(&self, full: u32) -> u32 {
        if self.options.quick { full.div_ceil(QUICK_DIVISOR) } else { full }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Removes a file or folder of the scratch directory, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        match self.path(name) {
            path if path.is_dir() => Ok(fs::remove_dir_all(path)?),
            path if path.exists() => Ok(fs::remove_file(path)?),
            _ => Ok(()),
        }
    }

    pub fn remove_recording(&self) -> Result<()> {
        self.remove(RECORDING)
    }

    /// One failure does not cost the other figures.
    pub fn attempt(&self, name: &str, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = work() {
            println!("{name}: FAILED: {error:#}");
            self.failed.set(true);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }

    pub fn take_turns<Side: Copy + PartialEq, T>(
        &self,
        sides: &[Side],
        measure: impl FnMut(Side) -> Result<T>,
    ) -> Result<Samples<Side, T>> {
        let default = if self.options.quick { 1 } else { ROUNDS };
        Samples::take(self.options.rounds.unwrap_or(default), sides, measure)
    }

    /// Has an environment of its own, so that neither cargo's nor the user's caches count.
    pub fn command(&self, program: impl AsRef<Path>) -> Result<Command> {
        let program = program.as_ref();
        let found = find(program).with_context(|| format!("{program:?} is not installed"))?;
        let mut command = Command::new(found);
        command.current_dir(self.scratch.path()).env_clear().env("PATH", search_path());
        command.env("HOME", self.scratch.path()).env("LC_ALL", "C");
        command.env("XDG_CACHE_HOME", self.path(CACHE));
        Ok(command)
    }

    /// The words that put a program in its place. A recording gets room, and an empty cache.
    pub fn wrapper(&self, place: Place) -> Result<Vec<String>> {
        if place == NATIVE {
            return Ok(Vec::new());
        }
        self.remove_recording()?;
        self.remove(CACHE)?;
        let how: &[&str] = match place {
            COUNTED => &["--platform", PROCESS, "--counted"],
            _ => &["--platform", place],
        };
        Ok(Job::new(&[&[&self.hindsight, "record"], how, &["-o", RECORDING, "--"]].concat()).words)
    }

    pub fn prepare(&self, place: Place, job: &Job) -> Result<Command> {
        let mut words = self.wrapper(place)?;
        words.extend_from_slice(&job.words);
        let mut command = self.command(&words[0])?;
        command.args(&words[1..]);
        Ok(command)
    }

    pub fn run(&self, place: Place, job: &Job) -> Result<Finished> {
        run(&mut self.prepare(place, job)?)
    }

    /// Describes the latest recording.
    pub fn info(&self) -> Result<Value> {
        let info = run(self.command(&self.hindsight)?.args(["info", "--json", RECORDING]))?;
        Ok(serde_json::from_slice(&info.stdout)?)
    }

    /// The replay finds nothing that the recording or an earlier replay has saved.
    pub fn prepare_replay(&self, platform: Place) -> Result<Command> {
        self.remove(CACHE)?;
        self.remove(CHECKPOINTS)?;
        let mut command = self.command(&self.hindsight)?;
        command.args(["replay", RECORDING, "--platform", platform]);
        Ok(command)
    }

    /// Replays the latest recording to its end, and counts the assertions that were evaluated.
    pub fn replay(&self, platform: Place, options: &[&str]) -> Result<(Finished, u64)> {
        self.replay_within(platform, options, LONGEST_RUN)
    }

    pub fn replay_within(
        &self,
        platform: Place,
        options: &[&str],
        deadline: Duration,
    ) -> Result<(Finished, u64)> {
        let (path, mut command) = (self.path("report.json"), self.prepare_replay(platform)?);
        let finished = run_within(command.args(options).arg("--report").arg(&path), deadline)?;
        let report: Value = serde_json::from_slice(&fs::read(&path)?)?;
        fs::remove_file(path)?;
        let is_whole = report["complete"] == true && report["digest"] == self.info()?["digest"];
        ensure!(is_whole && report["assertions"]["skipped"] == 0, "a partial replay: {report}");
        Ok((finished, report["assertions"]["evaluated"].as_u64().context("no count")?))
    }
}

pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
