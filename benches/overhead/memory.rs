//! The memory that Hindsight adds to a program's, and whether it grows with the length of the run.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::bench::{Bench, Job, NATIVE};
use crate::child::watch;
use crate::inputs::write_program;
use crate::results::{Figure, TIMES, Table};

const STEPS: u32 = 300;
const LONGER: u32 = 10;
const TARGET_MB: f64 = 100.0;
const GROWTH_TARGET: f64 = 1.1;
const INTERVAL: Duration = Duration::from_millis(10);

pub fn measure(bench: &Bench) -> Result<()> {
    write_program(bench, "busy.pl", &[])?;
    let steps = bench.size(STEPS);
    let jobs =
        [steps, steps * LONGER].map(|steps| Job::new(&["perl", "busy.pl", &steps.to_string()]));
    let mut natives = Vec::new();
    for job in &jobs {
        natives.push(peak(bench.prepare(NATIVE, job)?)?);
    }
    let program = natives.iter().map(|native| native.0).fold(0.0, f64::max);
    for &platform in &bench.platforms {
        let (mut recording, mut replaying) = (Vec::new(), Vec::new());
        for (job, (_, expected)) in jobs.iter().zip(&natives) {
            let own = |command| {
                let (megabytes, stdout) = peak(command)?;
                ensure!(stdout == *expected, "{platform}: the output is not the native run's");
                Ok(megabytes - program)
            };
            recording.push(own(bench.prepare(platform, job)?)?);
            replaying.push(own(bench.prepare_replay(platform)?)?);
        }
        for (verb, own) in [("recording", recording), ("replaying", replaying)] {
            let name = format!("own memory {verb}, with the code cache");
            let figure = Figure::new(Table::Footprint, &name, platform, own[1], " MB");
            bench.results.add(figure.at_most(TARGET_MB))?;
            let name = format!("own memory {verb}, over a run {LONGER} times as long");
            let figure = Figure::new(Table::Footprint, &name, platform, own[1] / own[0], TIMES);
            let detail = format!("{:.1} MB against {:.1} MB", own[1], own[0]);
            bench.results.add(figure.at_most(GROWTH_TARGET).detail(detail))?;
        }
    }
    Ok(())
}

/// The most megabytes that the command's processes were seen to hold together, and its output.
fn peak(mut command: Command) -> Result<(f64, Vec<u8>)> {
    let mut most = 0.0_f64;
    let finished = watch(&mut command, INTERVAL, || {
        most = most.max(descendants().into_iter().filter_map(kibibytes).sum());
    })?;
    Ok((most * 1024.0 / 1e6, finished.stdout))
}

fn descendants() -> Vec<u32> {
    let with_parent = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        Some((pid, field::<u32>(pid, "status", "PPid:")?))
    };
    let all = Vec::from_iter(
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent),
    );
    let (mut parents, mut found) = (vec![std::process::id()], Vec::new());
    while let Some(parent) = parents.pop() {
        for &(child, _) in all.iter().filter(|process| process.1 == parent) {
            parents.push(child);
            found.push(child);
        }
    }
    found
}

/// The proportional set counts a shared page once. Where it is private, the resident set has to do.
fn kibibytes(pid: u32) -> Option<f64> {
    field(pid, "smaps_rollup", "Pss:").or_else(|| field(pid, "status", "VmRSS:"))
}

fn field<T: std::str::FromStr>(pid: u32, file: &str, name: &str) -> Option<T> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
