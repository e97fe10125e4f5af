//! The exit statuses of every verb but `record`.

use std::process::ExitCode;

use hindsight_gdb_bridge::BridgeError;
use hindsight_replay_log::LogError;
use hindsight_vmm::{ReplayError, VmmError};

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
        match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
            (Some(BridgeError::Replay(error)), ..) | (_, Some(error), _) => Self::of_replay(error),
            (.., Some(error)) => Self::of_log(error),
            _ => Self::CannotStart,
        }
    }

    fn of_replay(error: &ReplayError) -> Self {
        match error {
            ReplayError::Diverged(_) => Self::Diverged,
            ReplayError::Invalid { .. } => Self::Damaged,
            ReplayError::Log(error) | ReplayError::Machine(VmmError::Log(error)) => {
                Self::of_log(error)
            }
            ReplayError::Machine(_) => Self::CannotStart,
        }
    }

    fn of_log(error: &LogError) -> Self {
        if error.is_damage() { Self::Damaged } else { Self::CannotStart }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}
