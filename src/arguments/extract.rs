//! The options of `extract`.

use std::path::PathBuf;

use clap::Args;

use super::RecordingChoice;

#[derive(Args)]
pub struct ExtractArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// The file, as the run named it. Without it, all that the run has written are listed
    #[arg(value_name = "PATH")]
    pub file: Option<PathBuf>,
    /// The file to make; it must not exist [default: the standard output]
    #[arg(short, long, value_name = "FILE", requires = "file")]
    pub output: Option<PathBuf>,
}
