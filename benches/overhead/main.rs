//! What Hindsight costs, side by side with native runs. docs/performance.md gives the method.

mod assertion;
mod bench;
mod calls;
mod chart;
mod child;
mod comparison;
mod compute;
mod cores;
mod grid;
mod idle;
mod inputs;
mod loops;
mod make;
mod memory;
mod parallel;
mod peers;
mod programs;
mod qemu;
mod results;
mod samples;
mod series;
mod server;
mod servers;
mod sharing;
mod short;
mod start;
mod svg;
mod threads;
mod trees;
mod vmware;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use bench::Bench;
use cores::Cores;

/// Measures Hindsight against native runs. Fails if a run does, but not for a missed target.
#[derive(Parser)]
struct Options {
    /// What to do; by default all but the chart
    parts: Vec<Part>,
    /// Repeatable; by default all that work here
    #[arg(long, value_parser = bench::PLATFORMS)]
    platform: Vec<String>,
    /// Measures only this row; repeatable
    #[arg(long, value_parser = Part::all_programs())]
    program: Vec<String>,
    /// Where calls, servers and threads run
    #[arg(long, value_delimiter = ',', default_value = "all,one")]
    cores: Vec<Cores>,
    /// Leaves out the replays that are compared with their recordings
    #[arg(long)]
    no_replay: bool,
    /// Stops a run that has taken this many times as long as the native one
    #[arg(long, value_name = "N", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    deadline: u16,
    /// How often each side runs [default: 3, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Tiny sizes, to try the benchmark itself; the results are kept apart
    #[arg(long)]
    quick: bool,
    /// The binary to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_hindsight"))]
    hindsight: PathBuf,
    /// The Linux kernel that QEMU boots [default: the running one, from /boot]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn is_chosen(&self, program: &str) -> bool {
        self.program.is_empty() || self.program.iter().any(|name| name == program)
    }

    /// The parts that were named, or else all that measure. `--program` narrows either.
    fn chosen_parts(&self) -> Result<Vec<Part>> {
        let mut parts = self.parts.clone();
        if parts.is_empty() {
            parts.extend(Part::value_variants().iter().filter(|part| **part != Part::Chart));
        }
        for name in &self.program {
            let is_there = parts.iter().any(|part| part.programs().contains(&name.as_str()));
            ensure!(is_there, "{name} is in none of the parts that were named");
        }
        if !self.program.is_empty() {
            let is_wanted = |part: Part| part.programs().iter().any(|name| self.is_chosen(name));
            parts.retain(|&part| part == Part::Chart || is_wanted(part));
        }
        Ok(parts)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Start,
    Cpu,
    Jit,
    Short,
    Make,
    Parallel,
    Calls,
    Servers,
    Threads,
    Sharing,
    Idle,
    Vmware,
    Assertion,
    Memory,
    Valgrind,
    Qemu,
    Chart,
}

impl Part {
    /// The rows that `--program` can choose.
    fn programs(self) -> Vec<&'static str> {
        match self {
            Self::Cpu => programs::CPU_BOUND.iter().map(|program| program.name).collect(),
            Self::Jit => programs::JITS.iter().map(|program| program.name).collect(),
            Self::Short => short::ROWS.iter().map(|row| row.name).collect(),
            Self::Make => vec![make::NAME],
            Self::Parallel => {
                let rows = parallel::SIDE_BY_SIDE.iter().map(|row| row.name);
                rows.chain([parallel::SHELL, parallel::FORK]).collect()
            }
            Self::Calls => calls::COMMANDS.iter().map(|row| row.name).collect(),
            Self::Servers => calls::SERVERS.iter().map(|row| row.name).collect(),
            Self::Threads => vec![threads::NAME],
            _ => Vec::new(),
        }
    }

    fn all_programs() -> Vec<&'static str> {
        Self::value_variants().iter().flat_map(|part| part.programs()).collect()
    }

    fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Start => start::measure(bench),
            Self::Cpu => compute::cpu_bound(bench),
            Self::Jit => compute::jits(bench),
            Self::Short => short::measure(bench),
            Self::Make => make::measure(bench),
            Self::Parallel => parallel::measure(bench),
            Self::Calls => calls::measure(bench, &calls::COMMANDS),
            Self::Servers => calls::measure(bench, &calls::SERVERS),
            Self::Threads => threads::measure(bench),
            Self::Sharing => sharing::measure(bench),
            Self::Idle => idle::measure(bench),
            Self::Vmware => vmware::measure(bench),
            Self::Assertion => assertion::measure(bench),
            Self::Memory => memory::measure(bench),
            Self::Valgrind => peers::valgrind(bench),
            Self::Qemu => peers::qemu(bench),
            Self::Chart => chart::publish(bench),
        }
    }
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let parts = options.chosen_parts()?;
    let bench = Bench::new(options)?;
    for part in parts {
        let name = part.to_possible_value().expect("no part is hidden");
        bench.attempt(name.get_name(), || part.run(&bench));
    }
    Ok(if bench.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
