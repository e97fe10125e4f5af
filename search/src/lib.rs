//! Searches simulated runs for one that fails, and shrinks what it finds.
//!
//! A [`Search`] only varies the kernel's [`Plan`], and reads each run's recording for its verdict. Its
//! results do not depend on the number of jobs. Nothing here prints.

mod error;
mod exhaustive;
mod guide;
mod input;
mod pool;
mod properties;
mod runner;
mod shrink;
mod trial;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use hindsight_analysis::Detection;
use hindsight_kernel::{LiveThread, Plan, Scenario};
use hindsight_replay_log::Stock;
use hindsight_vmm::{CpuLevel, PlatformKind, Recorder};

use self::error::Result;
pub use self::error::SearchError;
pub use self::guide::Seeds;
pub use self::properties::Properties;
use self::runner::Runner;
pub use self::trial::{Failure, Trial};

pub struct Settings {
    /// Its plan is the one that the search varies.
    pub scenario: Scenario,
    pub platform: PlatformKind,
    pub cpu: CpuLevel,
    pub jobs: usize,
    /// An empty directory, for the recordings while they are looked at.
    pub scratch: PathBuf,
    /// Whether the plan's input is the standard input, besides any file.
    pub varies_stdin: bool,
    /// What looks at every run.
    pub detection: Option<Detection>,
    /// From then on no run is made but [`Search::run_afresh`]'s.
    pub deadline: Option<Instant>,
}

/// What a search needs from the program around it. Every job's thread calls it.
pub trait Frontend: Send + Sync {
    /// Is asked often. Once it says true, the search ends as soon as it can.
    fn is_interrupted(&self) -> bool;

    /// Fills `buf` with more of the guests' standard input, unless that ends or `gives_up` says so
    /// first, and says how much it got.
    fn read_input(&self, buf: &mut [u8], gives_up: &dyn Fn() -> bool) -> usize;

    /// Takes each of the kernel's warnings once.
    fn warn(&self, text: &str);

    /// Says where the threads of a hung or deadlocked run stand.
    fn describe_threads(&self, machine: &mut Recorder, threads: &[LiveThread]) -> Vec<String>;
}

/// Sees each run as it ends, in any order, and may see some after the one that fails.
pub type OnTrial<'a> = &'a mut (dyn FnMut(&Trial) + Send);

pub struct Explored {
    /// How many runs one job would have made.
    pub runs: u64,
    /// The first that fails.
    pub failing: Option<Trial>,
    /// Whether every schedule within the bound was tried, and none failed.
    pub is_exhausted: bool,
}

pub struct Search {
    runner: Runner,
    /// The stored files that the runs' recordings share.
    stock: Arc<Stock>,
}

impl Search {
    pub fn new(settings: Settings, frontend: Arc<dyn Frontend>) -> Result<Self> {
        let stock = Arc::new(Stock::create(&settings.scratch.join("files"))?);
        Ok(Self { runner: Runner::new(settings, frontend), stock })
    }

    pub fn settings(&self) -> &Settings {
        &self.runner.settings
    }

    /// Makes one run from nothing, with no short cut, so that its recording can be kept.
    pub fn run_afresh(&self, plan: Plan) -> Result<Trial> {
        self.runner.run_afresh(plan, &self.settings().scratch.join("again"))
    }
}
