//! The options of `pack` and `unpack`.

use std::path::PathBuf;

use clap::Args;

use super::RecordingChoice;
use crate::debug_info::DebugInfoArguments;
use crate::keys::Identities;

#[derive(Args)]
pub struct PackArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// The file to make; it must not exist
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Encrypt it to this age or SSH public key, or to each key in this file (repeatable)
    #[arg(long, value_name = "RECIPIENT")]
    pub encrypt_to: Vec<String>,
    /// Add the separate debug files of the programs and libraries
    #[arg(long)]
    pub debug_info: bool,
    /// Add the source files that their debug information names
    #[arg(long)]
    pub sources: bool,
    #[command(flatten)]
    pub places: DebugInfoArguments,
    /// List the files that are added, and the sources that are missing
    #[arg(short, long)]
    pub verbose: bool,
}

#[derive(Args)]
pub struct UnpackArguments {
    /// The pack
    #[arg(value_name = "FILE")]
    pub pack: PathBuf,
    /// The directory to make; it must not exist
    #[arg(short, long, value_name = "REC")]
    pub output: PathBuf,
    #[command(flatten)]
    pub identities: Identities,
}
