//! The ways in which a system call, or the whole run, can end without a value.

use hindsight_vmm::VmmError;

use crate::errno::Errno;
use crate::wait::Wait;

/// A failure of Hindsight itself, which ends the run.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Machine(#[from] VmmError),
    #[error("cannot {action}: {errno}")]
    World { action: &'static str, errno: Errno },
}

/// Why a system call has no value to return.
pub enum SysError {
    /// An ordinary answer.
    Guest(Errno),
    /// The call goes on when the wait is over.
    Block(Box<Wait>),
    /// The call does not return: its thread has ended, or has been given other registers.
    Diverted,
    Fatal(RunError),
}

pub type SysResult<T = u64> = Result<T, SysError>;

impl From<Errno> for SysError {
    fn from(errno: Errno) -> Self {
        Self::Guest(errno)
    }
}

impl From<std::io::Error> for SysError {
    fn from(error: std::io::Error) -> Self {
        Self::Guest(error.into())
    }
}

impl From<RunError> for SysError {
    fn from(error: RunError) -> Self {
        Self::Fatal(error)
    }
}

impl From<VmmError> for SysError {
    fn from(error: VmmError) -> Self {
        match error {
            VmmError::Refused(cause) => Self::Guest(cause.into()),
            error => Self::Fatal(error.into()),
        }
    }
}

/// Separates our own failures from what the guest brought on itself, which becomes `None`.
pub fn tolerate<T>(result: SysResult<T>) -> Result<Option<T>, RunError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(SysError::Fatal(error)) => Err(error),
        Err(_) => Ok(None),
    }
}
