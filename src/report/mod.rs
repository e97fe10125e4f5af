//! A report as the terminal shows it, and as files.

pub mod crash;
pub mod diagnostic;
mod file;
mod junit;
pub mod merge;
pub mod page;
mod summary;

pub use self::file::{Output, Outputs, read_report, replace, to_json};
pub use self::summary::{DebugCommand, summarise, tell_ways_to_gdb};
