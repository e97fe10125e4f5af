//! The options of `explore`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::Args;

use super::{ModelOptions, ShardChoice};

#[derive(Args)]
pub struct ExploreArguments {
    /// How many runs to try [default: 1000, or with --exhaustive 1000000]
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
    /// Instead of seeds, try every schedule with up to this many preemptions, before system calls and
    /// atomic instructions
    #[arg(long, value_name = "PREEMPTIONS")]
    pub exhaustive: Option<u32>,
    #[command(flatten)]
    pub model: ModelOptions,
}
