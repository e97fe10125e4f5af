//! The options of `ls`, `rm`, `save` and `doctor`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};

use super::{parse_duration, parse_size};
use crate::debug_info::DebugInfoArguments;
use crate::keys::Identities;

#[derive(Args)]
pub struct LsArguments {
    /// The directory that holds them [default: $XDG_DATA_HOME/hindsight]
    #[arg(value_name = "DIR")]
    pub directory: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub identities: Identities,
}

#[derive(Args)]
#[command(group = ArgGroup::new("limit").multiple(true).conflicts_with("recordings"))]
pub struct RmArguments {
    /// Recordings or packs, or their names in `hindsight ls` [default: the latest]
    #[arg(value_name = "REC")]
    pub recordings: Vec<PathBuf>,
    /// Remove those that were last written longer ago than this (12h, 7d)
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, group = "limit")]
    pub older_than: Option<Duration>,
    /// Remove the oldest until the rest take no more than this (500M, 20G)
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "limit")]
    pub keep_size: Option<u64>,
    /// The directory that those two apply to [default: $XDG_DATA_HOME/hindsight]
    #[arg(long = "in", value_name = "DIR", requires = "limit")]
    pub directory: Option<PathBuf>,
    #[command(flatten)]
    pub identities: Identities,
}

#[derive(Args)]
pub struct SaveArguments {
    /// A running `hindsight record`, or any process that it records
    #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: u32,
    /// The directory to make; it must not exist [default: under $XDG_DATA_HOME/hindsight]
    #[arg(short, long, value_name = "REC")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct DoctorArguments {
    /// A recording or pack to examine too
    #[arg(value_name = "REC")]
    pub recording: Option<PathBuf>,
    #[command(flatten)]
    pub debug_info: DebugInfoArguments,
    #[command(flatten)]
    pub identities: Identities,
}
