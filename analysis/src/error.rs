//! Why an analysis has no result.

use std::io;

use hindsight_detectors::ToolError;
use hindsight_replay_log::{LogError, Moment};
use hindsight_vmm::{ReplayError, VmmError};

use crate::LinkError;

pub(crate) type Result<T, E = AnalysisError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum AnalysisError {
    // These two are not transparent, so that `Verdict::of_error` finds them among the sources.
    #[error("{0}")]
    Replay(#[from] ReplayError),
    #[error("{0}")]
    Log(#[from] LogError),
    #[error(transparent)]
    Machine(#[from] VmmError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{0}")]
    Tool(#[from] ToolError),
    #[error("no code that runs in this recording has a function {0}, which --allocator names")]
    NoSuchAllocator(String),
    #[error("there is no heap to check: {0}")]
    NoHeap(String),
    #[error("the detectors cannot see into the programs inside a guest kernel")]
    GuestKernel,
    #[error("this recording has no moment {0}")]
    NoSuchMoment(Moment),
    #[error("no thread is at the failed assertion")]
    NoThreadAtFailure,
    #[error("the assertion that failed at {0} does not fail again")]
    FailureNotRepeated(Moment),
    #[error("interrupted")]
    Interrupted,
    #[error("cannot start a thread")]
    StartThread(#[source] io::Error),
    #[error("cannot start a job")]
    StartJob(#[source] io::Error),
    #[error("a job has ended without a result")]
    JobLost,
}
