//! Why a search has no result.

use std::io;
use std::time::Duration;

use hindsight_kernel::{LaunchError, RunError};
use hindsight_replay_log::LogError;
use hindsight_vmm::{ReplayError, VmmError};

pub(crate) type Result<T, E = SearchError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error("the search was interrupted")]
    Interrupted,
    #[error("--time-limit was up before any run had ended")]
    OutOfTime,
    #[error(
        "cannot judge seed {seed}: after {} of real time it has neither ended nor used up \
         --timeout; is it waiting for standard input?",
        humantime::format_duration(*waited)
    )]
    Undecided { seed: u64, waited: Duration },
    #[error("the program has written a line for Antithesis that is no JSON")]
    SdkLine(#[source] serde_json::Error),
    #[error("cannot start a job")]
    StartJob(#[source] io::Error),
    // These are not transparent, so that a divergence or damage is found among the sources.
    #[error("{0}")]
    Replay(#[from] ReplayError),
    #[error("{0}")]
    Log(#[from] LogError),
    #[error("{0}")]
    Tool(#[from] hindsight_detectors::ToolError),
    #[error("{0}")]
    Analysis(#[from] hindsight_analysis::AnalysisError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Run(#[from] RunError),
    #[error(transparent)]
    Machine(#[from] VmmError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
