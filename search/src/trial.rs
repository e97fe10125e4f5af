//! One run of a search, and whether it failed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use hindsight_analysis::report::Site;
use hindsight_detectors::Observation;
use hindsight_kernel::{Decision, Outcome, Plan};
use hindsight_vmm::{ExitStatus, Pid, UserAddr};
use tempfile::TempDir;

use crate::error::Result;

/// How a run failed. Two runs that fail alike have equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Assertion(UserAddr),
    /// An SDK's assertion, and a detector's finding, each with a hash of its site.
    Property(u64),
    Finding(u64),
    Exit(u8),
    Signal(u8),
    NodeExit(ExitStatus),
    Deadlock,
    Hang,
}

/// The same in every process.
pub(crate) fn hash_of(site: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(site)
}

pub struct Trial {
    pub plan: Plan,
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    /// The process that a signal killed.
    pub victim: Option<Pid>,
    /// The assertions in its programs, with their counts.
    pub sites: Vec<Site>,
    /// Where the threads stood, if they were asked for and the run did not end by itself.
    pub stacks: Vec<String>,
    /// The assertion that failed, if one did.
    pub assertion: Option<(hindsight_vmm::Failure, Site)>,
    /// The same for an SDK's, with its message.
    pub property: Option<(Site, String)>,
    pub finding: Option<hindsight_analysis::report::Failure>,
    /// What a run that failed has read of its standard input.
    pub stdin: Vec<u8>,
    pub(crate) observation: Option<Observation>,
    /// Holds the recording of a run that failed.
    home: Option<TempDir>,
}

impl Trial {
    pub(crate) fn new(
        plan: Plan,
        outcome: Outcome,
        failure: Option<Failure>,
        stacks: Vec<String>,
    ) -> Self {
        let (victim, sites, assertion, home, property, finding, stdin, observation) =
            Default::default();
        Self {
            plan,
            outcome,
            failure,
            victim,
            sites,
            stacks,
            assertion,
            property,
            finding,
            stdin,
            observation,
            home,
        }
    }

    /// Its faults and preemptions.
    pub fn decisions(&self) -> Vec<Decision> {
        [&self.outcome.faults[..], &self.outcome.preemptions].concat()
    }

    /// Where a run that failed has its recording, until that is moved or the trial is dropped.
    pub fn recording(&self) -> Option<PathBuf> {
        self.home.as_ref().map(|home| home.path().join("recording"))
    }

    /// Takes the recording over, if the run failed.
    pub(crate) fn holding(mut self, recording: &Path) -> Result<Self> {
        if let Some(folder) = recording.parent().filter(|_| self.failure.is_some()) {
            self.home = Some(tempfile::tempdir_in(folder)?);
            self.recording().map(|place| std::fs::rename(recording, place)).transpose()?;
        }
        Ok(self)
    }
}
