//! The options of `record`.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use glob::Pattern;
use hindsight_vmm::CpuLevel;

use super::{KernelChoice, PlatformChoice, parse_duration, parse_size};

#[derive(Args)]
pub struct RecordArguments {
    /// The directory to make; it must not exist [default: under $XDG_DATA_HOME/hindsight]
    #[arg(short, long, value_name = "REC")]
    pub output: Option<PathBuf>,
    /// Make the recording in this directory, under a name that no other has
    #[arg(long, value_name = "DIR", conflicts_with = "output")]
    pub output_dir: Option<PathBuf>,
    /// Which recordings to keep; `failed` means that the status is not 0
    #[arg(long, value_enum, default_value_t = Keep::All)]
    pub keep: Keep,
    /// What to call the recording [default: $HINDSIGHT_LABEL, or the test runner's name for the test]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// After this long (90, 500ms, 5m), print every thread's stack, kill the program and end with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Keep only the end, and at least this much of it (60s, 5m)
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub last: Option<Duration>,
    /// Stop recording at this size (500M, 2G), and let the program run on; with --last, keep less instead
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_size: Option<u64>,
    /// Keep the variables that match, such as '*_TOKEN', from the program (repeatable)
    #[arg(long, value_name = "GLOB", value_parser = Pattern::new)]
    pub unset_env: Vec<Pattern>,
    #[command(flatten)]
    pub kernel: KernelChoice,
    #[command(flatten)]
    pub platform: PlatformChoice,
    /// The most that the program sees of this machine's CPU; replay needs as much
    #[arg(long, value_enum, default_value_t = Cpu::V3)]
    pub cpu: Cpu,
    /// The most processes that run at a time [default: all that share no memory; with --chaos, 1]
    #[arg(long, value_name = "N")]
    pub cores: Option<NonZero<usize>>,
    /// Translate all code and count every tick, which is slower; never run code directly
    #[arg(long)]
    pub counted: bool,
    /// Schedule threads unfairly, to bring out rare interleavings [default seed: a random one]
    #[arg(long, value_name = "SEED", num_args = 0..=1, require_equals = true)]
    pub chaos: Option<Option<u64>>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Keep {
    All,
    Failed,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Cpu {
    #[value(name = "x86-64-v2")]
    V2,
    #[value(name = "x86-64-v3")]
    V3,
    Host,
}

impl From<Cpu> for CpuLevel {
    fn from(cpu: Cpu) -> Self {
        match cpu {
            Cpu::V2 => Self::V2,
            Cpu::V3 => Self::V3,
            Cpu::Host => Self::Host,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::arguments::{Arguments, Verb};

    #[test]
    fn options_after_the_program_are_the_programs() {
        let parsed = Arguments::try_parse_from(["hindsight", "record", "ls", "-o", "--", "--help"]);
        let Verb::Record(record) = parsed.unwrap().verb else { panic!("another verb") };
        assert_eq!(record.command, ["ls", "-o", "--", "--help"]);
        assert_eq!(record.output, None);
    }
}
