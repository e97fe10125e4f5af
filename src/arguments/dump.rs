//! The options of `dump`.

use clap::Args;

use super::RecordingChoice;

#[derive(Args)]
pub struct DumpArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// Print each event's effects below it
    #[arg(long)]
    pub effects: bool,
}
