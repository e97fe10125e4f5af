//! The exit statuses of every verb but `record`.

use std::process::ExitCode;

use hindsight_analysis::report::Verdict;
use hindsight_gdb_bridge::BridgeError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Passed = 0,
    Failed = 1,
    /// Wrong usage too.
    CannotStart = 2,
    Diverged = 3,
    Damaged = 4,
    /// Nothing failed, but the recording stops before the program's end.
    Incomplete = 5,
}

impl Status {
    /// The status that goes with an error.
    pub fn of(error: &anyhow::Error) -> Self {
        let verdict = match error.downcast_ref() {
            Some(BridgeError::Replay(error)) => Verdict::of_error(error),
            _ => Verdict::of_error(error.as_ref()),
        };
        verdict.map_or(Self::CannotStart, Self::from)
    }
}

impl From<Verdict> for Status {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Passed,
            Verdict::Failed => Self::Failed,
            Verdict::Diverged => Self::Diverged,
            Verdict::Damaged => Self::Damaged,
            Verdict::Incomplete => Self::Incomplete,
            Verdict::Interrupted => Self::CannotStart,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}
