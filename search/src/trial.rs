//! One run of a search, and whether it failed.

use std::path::{Path, PathBuf};

use hindsight_analysis::report::Site;
use hindsight_kernel::{Decision, Outcome, Plan};
use hindsight_vmm::{ExitStatus, Pid, UserAddr};
use tempfile::TempDir;

use crate::error::Result;

/// How a run failed. Two runs that fail alike have equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Assertion(UserAddr),
    Exit(u8),
    Signal(u8),
    NodeExit(ExitStatus),
    Deadlock,
    Hang,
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
        let (victim, sites, assertion, home) = Default::default();
        Self { plan, outcome, failure, victim, sites, stacks, assertion, home }
    }

    /// Its faults and preemptions.
    pub fn decisions(&self) -> Vec<Decision> {
        let faults = self.outcome.faults.iter().map(|fault| fault.decision);
        faults.chain(self.outcome.preemptions.iter().copied()).collect()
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
