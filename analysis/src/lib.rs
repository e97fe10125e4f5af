//! What a replay shows: the results of assertions, checks and detectors, and what is to blame for a failure.
//!
//! [`Evaluation`] replays a recording, with any number of jobs or as one [`Shard`] of several, into a
//! [`report::Report`]. Nothing here prints: what cannot wait for the result goes to a [`Listener`].

mod backtrace;
mod blame;
mod catalog;
mod checks;
mod crashes;
mod error;
mod evaluation;
mod failure;
mod findings;
pub mod json;
mod origin;
mod printed;
pub mod report;
mod shard;
mod writers;

pub use backtrace::{backtrace, file_mappings};
pub use blame::{Blame, blame};
pub use catalog::Catalog;
pub use checks::{CheckAt, CheckRequest, LibraryError, LinkError, LinkWarning, link_checks};
pub use crashes::{CrashSearch, Vocabulary};
pub use error::AnalysisError;
pub use evaluation::{Conclusion, Evaluation, Listener, Settings, open_timeline};
pub use failure::{DescribeWriter, FailureDetails, WriterText};
pub use findings::{
    Detection, SuppressionError, Suppressions, ToolRun, coverage, has_guest_kernel,
};
pub use origin::origin;
pub use printed::{EventWalker, Regex, find_line};
pub use shard::{NoSuchShard, Shard};
