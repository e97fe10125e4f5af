//! What can go wrong with a recording.

use std::io;
use std::path::PathBuf;

use crate::FORMAT_VERSION;
use crate::limits::{Limit, MOST_ENTRIES, MOST_EXPANSION};

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("{} already exists, and a recording never overwrites", path.display())]
    Exists { path: PathBuf },
    #[error("{} is not a recording", path.display())]
    NotARecording { path: PathBuf },
    #[error(
        "{} is in format {found}, and this release reads formats 1 to {FORMAT_VERSION}",
        path.display()
    )]
    Version { path: PathBuf, found: u32 },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot record this: it exceeds {0}")]
    TooLarge(Limit),
    #[error("it has reached its size limit of {max_bytes} bytes")]
    Full { max_bytes: u64 },
    #[error("{} was changed while a guest mapped it, before its copy was made", path.display())]
    ChangedWhileStored { path: PathBuf },
    #[error("the guests' memory cannot be read: {0}")]
    Snapshot(String),
    #[error("{} has no event yet", path.display())]
    Empty { path: PathBuf },
    #[error("{} is encrypted; give the private key with --identity FILE", path.display())]
    Encrypted { path: PathBuf },
    #[error("{} is not encrypted to the key that was given", path.display())]
    WrongKey { path: PathBuf },
    #[error("cannot write to the log after an earlier failure")]
    Stopped,
    #[error("{} is damaged at byte {offset} (chunk {chunk}): {damage}", path.display())]
    DamagedLog { path: PathBuf, chunk: u64, offset: u64, damage: Damage },
    #[error("{} is damaged at byte {offset} ({part}): {damage}", path.display())]
    DamagedPack { path: PathBuf, offset: u64, part: String, damage: Damage },
    #[error("cannot pack {}: {damage}", name.display())]
    Unpackable { name: PathBuf, damage: Damage },
    #[error("will not remove {}: {reason}", path.display())]
    Kept { path: PathBuf, reason: String },
    #[error("the recording is damaged: {} {damage}", path.display())]
    DamagedFile { path: PathBuf, damage: FileDamage },
}

impl LogError {
    /// True for damage, and false where the recording cannot be opened or written at all.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::DamagedLog { .. } | Self::DamagedPack { .. } | Self::DamagedFile { .. }
        )
    }

    pub(crate) fn io(action: &'static str, path: PathBuf, cause: impl Into<io::Error>) -> Self {
        Self::Io { action, path, cause: cause.into() }
    }
}

/// What is wrong with one chunk of the log, or one block of a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("the checksum of its head does not match")]
    HeadChecksum,
    #[error("the checksum of its content does not match")]
    ContentChecksum,
    #[error("it is out of sequence")]
    Sequence,
    #[error("it exceeds {0}")]
    TooLarge(Limit),
    #[error("it does not decompress to its stated size")]
    Compression,
    #[error("its content cannot be decoded")]
    Encoding,
    #[error("it refers to bytes that are not there, or to too many")]
    Reference,
    #[error("the log ends before its header does")]
    NoHeader,
    #[error("the log goes on after its trailer")]
    AfterTrailer,
    #[error("the file has been cut short")]
    CutShort,
    #[error("it does not decrypt")]
    Encryption,
    #[error("the pack goes on after its end")]
    AfterEnd,
    #[error("it exceeds the limit of {MOST_EXPANSION} times its stored size")]
    Expansion,
    #[error("it exceeds the limit of {MOST_ENTRIES} entries in a pack")]
    TooMany,
    #[error("its name is not allowed, or is taken")]
    Name,
}

/// Why a record cannot be read.
pub(crate) enum Fault {
    /// Damage to its own chunk.
    Here(Damage),
    /// An error in what it refers to.
    Elsewhere(Box<LogError>),
}

impl From<Damage> for Fault {
    fn from(damage: Damage) -> Self {
        Self::Here(damage)
    }
}

impl From<LogError> for Fault {
    fn from(error: LogError) -> Self {
        Self::Elsewhere(Box::new(error))
    }
}

/// What is wrong with a whole file of a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileDamage {
    #[error("is missing")]
    Missing,
    #[error("is the wrong type of file")]
    WrongType,
    #[error("does not begin as a log does, at byte 0")]
    Preamble,
    #[error("does not have the content that its name stands for")]
    Hash,
    #[error("exceeds {}", Limit::File)]
    TooLarge,
}
