//! Why a tool has no result.

use hindsight_vmm::{ReplayError, VmmError};

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    // It is not transparent, so that a divergence is found among the sources.
    #[error("{0}")]
    Replay(#[from] ReplayError),
    #[error(transparent)]
    Machine(#[from] VmmError),
    #[error("a second replay did not come to access {0} of the first")]
    NotRepeated(u64),
    #[error("races cannot be found among more than {0} threads that exist at one time")]
    TooManyThreads(usize),
    #[error("races cannot be found in more than {0} accesses; choose an earlier end with --to")]
    TooLong(u64),
    #[error("at most {0} functions can be named with --allocator")]
    TooManyAllocators(usize),
}
