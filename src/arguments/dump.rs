//! The options of `dump`.

use clap::Args;

use super::{PlatformChoice, RecordingChoice};

#[derive(Args)]
pub struct DumpArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    #[command(flatten)]
    pub platform: PlatformChoice,
    /// Print each event's effects below it
    #[arg(long)]
    pub effects: bool,
}
