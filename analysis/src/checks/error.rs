//! What is wrong with the checks that were asked for, or may surprise their author.

use std::path::PathBuf;
use std::{fmt, io};

use hindsight_vmm::{CHECK_LIBRARIES, MOST_CHECK_SYMBOLS, MOST_CHECKS};

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("there can be at most {MOST_CHECKS} of --check-at")]
    TooManyChecks,
    #[error("the checks need more than {MOST_CHECK_SYMBOLS} symbols")]
    TooManySymbols,
    #[error(
        "the recording starts from a snapshot, so a model in a --check-lib would lack the earlier calls; \
         give --stateless-checks if it keeps none"
    )]
    LacksHistory,
    #[error("cannot use the check library {}", path.display())]
    Library { path: PathBuf, source: LibraryError },
    #[error(
        "cannot check at {0:?}: the recorded programs have no such function; was it inlined, or are \
         their symbols stripped?"
    )]
    NoFunction(String),
    #[error(
        "cannot check at {0:?}: the C library chooses its code at load time, so name the version \
         that it chose"
    )]
    IndirectFunction(String),
    #[error("cannot find the check {0:?} in the recorded programs or in any --check-lib")]
    NoCheck(String),
}

#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a file")]
    NotAFile,
    #[error("{0}")]
    Unreadable(String),
    #[error("it does not fit in {} MiB", CHECK_LIBRARIES.len() >> 20)]
    TooLarge,
    #[error("it is damaged: a segment is smaller than its content")]
    SegmentTooSmall,
    #[error("it relocates read-only memory; build it with -fPIC")]
    TextRelocation,
    #[error("no recorded program or library defines {}", quoted(.0))]
    Undefined(Vec<String>),
}

fn quoted(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("{name:?}"))).join(", ")
}

#[derive(Clone, Copy, Debug)]
pub enum LinkWarning<'a> {
    /// The compiler has made a specialised copy of the function, with other arguments.
    UncheckedClone {
        function: &'a str,
        clone: &'a str,
    },
    LoopsToStart {
        function: &'a str,
    },
    /// A program's `static` comes before a library's global of the same name.
    HiddenGlobal {
        name: &'a str,
    },
}

impl fmt::Display for LinkWarning<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UncheckedClone { function, clone } => write!(
                f,
                "calls of {function:?} that go to the compiler's copy {clone:?} are not checked"
            ),
            Self::LoopsToStart { function } => write!(
                f,
                "a loop starts at the first instruction of {function:?}, so each turn counts as an entry"
            ),
            Self::HiddenGlobal { name } => {
                write!(f, "checks get the program's static {name:?}, and not a library's")
            }
        }
    }
}
