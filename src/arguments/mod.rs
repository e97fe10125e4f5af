//! The command line, with one file for each verb's options. `docs/commands.md` is its reference.

mod checks;
mod debug;
mod detectors;
mod dump;
mod explore;
mod extract;
mod info;
mod kernel;
mod merge;
mod pack;
mod platform;
mod quantities;
mod record;
mod recording;
mod replay;
mod run;
mod shard;
mod stored;

use clap::{Parser, Subcommand};

pub use checks::*;
pub use debug::*;
pub use dump::*;
pub use explore::*;
pub use extract::*;
pub use info::*;
pub use kernel::*;
pub use merge::*;
pub use pack::*;
pub use platform::*;
pub use quantities::*;
pub use record::*;
pub use recording::*;
pub use replay::*;
pub use run::*;
pub use shard::*;
pub use stored::*;

/// Record a Linux program, then replay it with assertions and in gdb
#[derive(Parser)]
#[command(name = "hindsight", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Run a program and record it
    Record(RecordArguments),
    /// Keep what a running recorder has now, and let it go on
    Save(SaveArguments),
    /// Replay a recording: print its output again and evaluate its assertions
    Replay(ReplayArguments),
    /// Join the reports of `replay --shard` into one
    Merge(MergeArguments),
    /// Start gdb on a replay
    Debug(DebugArguments),
    /// Run a program in a model of the world, where a seed decides everything, and record it
    #[command(visible_alias = "simulate")]
    Run(RunArguments),
    /// Try seeds until a run fails, and keep that run's recording
    Explore(ExploreArguments),
    /// Get a file as a simulated run left it
    Extract(ExtractArguments),
    /// Summarise a recording
    Info(InfoArguments),
    /// Show a recording's processes as a tree
    Ps(InfoArguments),
    /// Print a recording's events in the style of strace
    Dump(DumpArguments),
    /// List recordings
    Ls(LsArguments),
    /// Remove recordings, and nothing else
    Rm(RmArguments),
    /// Check a recording for damage, without replaying it
    Verify(RecordingChoice),
    /// Put a recording into one file, which every command accepts as REC
    Pack(PackArguments),
    /// Turn a pack back into a directory, or as much of it as is intact
    Unpack(UnpackArguments),
    /// Show what this machine supports, and whether it can replay a recording
    Doctor(DoctorArguments),
    /// Print the compiler flag that finds vassert.h
    Cflags,
    /// Write the Rust crate vassert-guest into a project, to be committed with it
    Vendor {
        /// The directory to make; it must not exist
        #[arg(value_name = "DIR", default_value = "vendor/vassert-guest")]
        directory: std::path::PathBuf,
    },
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
}
