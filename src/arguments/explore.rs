//! The options of `explore`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{ModelOptions, ShardChoice, parse_duration};

#[derive(Args)]
pub struct ExploreArguments {
    /// How many runs to try [default: 1000; with --exhaustive 1000000; with --time-limit no limit]
    #[arg(long, value_name = "N")]
    pub runs: Option<NonZeroU64>,
    /// The first seed
    #[arg(long, value_name = "FIRST", default_value_t = 1)]
    pub seed: u64,
    /// Where to keep a failing run; it must not exist [default: under $XDG_DATA_HOME/hindsight]
    #[arg(short, long, value_name = "REC")]
    pub output: Option<PathBuf>,
    /// How many runs to make at a time [default: one for each processor]
    #[arg(short, long, value_name = "N")]
    pub jobs: Option<NonZeroUsize>,
    /// Try only every Nth seed, from the Ith on; `auto` and `auto/N` are as for replay
    #[arg(long, value_name = "I/N", conflicts_with = "exhaustive")]
    pub shard: Option<ShardChoice>,
    /// Write the result to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Write the first failure to this file as a page, with a lane for each node
    #[arg(long, value_name = "FILE.html")]
    pub html: Option<PathBuf>,
    /// Change the bytes of this file too, which the host's keeps; `-` is the standard input
    #[arg(long, value_name = "PATH", conflicts_with_all = ["exhaustive", "unguided"])]
    pub vary_input: Option<PathBuf>,
    /// Stop searching and shrinking after this much real time
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub time_limit: Option<Duration>,
    /// Go on after a failure, and keep one run for each way of failing
    #[arg(long, conflicts_with = "exhaustive")]
    pub keep_going: bool,
    /// Only try seeds, and learn nothing from their runs
    #[arg(long, conflicts_with = "exhaustive")]
    pub unguided: bool,
    #[command(flatten)]
    pub detectors: super::detectors::DetectorArguments,
    /// Instead of seeds, try every schedule with up to this many preemptions, before system calls and
    /// atomic instructions
    #[arg(long, value_name = "PREEMPTIONS")]
    pub exhaustive: Option<u32>,
    #[command(flatten)]
    pub model: ModelOptions,
}
