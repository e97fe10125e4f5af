//! Recording and replaying trees of processes.

use std::fs;

use anyhow::{Context, Result};

use crate::bench::{Bench, Job, NATIVE, PROCESS};
use crate::child::LONGEST_RUN;
use crate::comparison::Comparison;
use crate::cores::{self, Cores};
use crate::inputs::{text, word, write_program};
use crate::results::{Figure, TIMES, Table};
use crate::samples::median;
use crate::workload::{Run, Workload};

/// Work of which each core gets as much as one process alone has.
pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    prepare: for<'a> fn(&'a Bench, usize) -> Result<Workload<'a>>,
}

pub static SIDE_BY_SIDE: [Row; 3] = [
    Row { name: "gzips", title: "gzip on every core", prepare: gzips },
    Row { name: "pool", title: "a multiprocessing pool", prepare: pool },
    Row { name: "xdist", title: "pytest-xdist", prepare: xdist },
];
pub const SHELL: &str = "shell";
pub const FORK: &str = "fork";
pub const SHELL_TITLE: &str = "600 short programs";
pub const FORK_TITLE: &str = "fork and exit with 400 MB";

const SIDE_BY_SIDE_TARGET: f64 = 1.1;
const START_TARGET: f64 = 2.0;
/// 1.7 times as fast, on two cores.
const REPLAY_TARGET: f64 = 0.59;

pub fn measure(bench: &Bench) -> Result<()> {
    for row in SIDE_BY_SIDE.iter().filter(|row| bench.options.is_chosen(row.name)) {
        bench.attempt(row.name, || side_by_side(bench, row));
    }
    let starts =
        [(SHELL, SHELL_TITLE, shell as fn(&Bench) -> Result<Workload>), (FORK, FORK_TITLE, fork)];
    for (name, title, prepare) in starts.into_iter().filter(|row| bench.options.is_chosen(row.0)) {
        let comparison = Comparison::of_computing(bench, title, START_TARGET);
        bench.attempt(name, || comparison.measure(bench, &prepare(bench)?).map(drop));
    }
    Ok(())
}

fn side_by_side(bench: &Bench, row: &Row) -> Result<()> {
    let all = cores::available()?;
    let workloads = [(row.prepare)(bench, 1)?, (row.prepare)(bench, all)?];
    let sides = [(NATIVE, 0), (PROCESS, 0), (NATIVE, 1), (PROCESS, 1)];
    let samples = bench.take_turns(&sides, |(place, index)| {
        Ok((workloads[index].run)(place, LONGEST_RUN)?.seconds)
    })?;
    let [alone, together] = [(0, "one process"), (1, PROCESS)].map(|(index, column)| {
        let [native, recorded] = [NATIVE, PROCESS].map(|place| samples.of((place, index)));
        Figure::ratio(Table::Trees, row.title, column, &recorded, &native)
    });
    let growth =
        Figure::new(Table::Trees, row.title, "against one", together.value / alone.value, TIMES);
    [together, alone, growth.at_most(SIDE_BY_SIDE_TARGET)]
        .into_iter()
        .try_for_each(|it| bench.results.add(it))?;
    compare_replays(bench, row.title, &workloads[1])
}

/// Replays one recording on all cores and on one.
pub fn compare_replays(bench: &Bench, title: &str, workload: &Workload) -> Result<()> {
    if bench.options.no_replay {
        return Ok(());
    }
    (workload.run)(PROCESS, LONGEST_RUN)?;
    let replay = |cores: Cores| cores.pin(|| Ok(bench.replay(PROCESS, &[])?.0.seconds));
    let samples = bench.take_turns(&[Cores::All, Cores::One], replay)?;
    let [all, one] = [Cores::All, Cores::One].map(|cores| samples.of(cores));
    bench
        .results
        .add(Figure::ratio(Table::TreeReplay, title, PROCESS, &all, &one).at_most(REPLAY_TARGET))
}

/// The recorder's first thread is its kernel's.
pub fn weigh_kernel(bench: &Bench, name: &str, workload: &Workload, target: f64) -> Result<()> {
    let share = |place| {
        Ok(100.0
            * (workload.run)(place, LONGEST_RUN)?.whole.first_threads_share.context("no share")?)
    };
    let shares = bench.take_turns(&[PROCESS], share)?.of(PROCESS);
    bench
        .results
        .add(Figure::new(Table::Footprint, name, PROCESS, median(&shares), "%").at_most(target))
}

fn gzips(bench: &Bench, count: usize) -> Result<Workload<'_>> {
    fs::write(bench.path("text"), text(bench.size(24_000) as usize * 1024))?;
    let script = "gzip -6 <text >/dev/null & ".repeat(count) + "wait; echo done";
    Ok(Workload::printing(bench, Job::new(&["sh", "-c", &script])))
}

fn pool(bench: &Bench, count: usize) -> Result<Workload<'_>> {
    write_program(bench, "pool.py", &[])?;
    let [count, size] = [count.to_string(), bench.size(1_000_000).to_string()];
    Ok(Workload::printing(bench, Job::new(&["python3", "pool.py", &count, &size])))
}

fn xdist(bench: &Bench, count: usize) -> Result<Workload<'_>> {
    write_program(bench, "test_sums.py", &[])?;
    let [workers, size] = [format!("WORKERS={count}"), format!("SIZE={}", bench.size(1_000_000))];
    let pytest =
        ["pytest", "-q", "-p", "no:cacheprovider", "-n", &count.to_string(), "test_sums.py"];
    let job =
        Job::new(&[&["env", &workers, &size, "/usr/bin/python3", "-m"][..], &pytest].concat());
    Ok(Workload::new(move |place, deadline| {
        Ok(Run { outcome: Vec::new(), ..Run::of(bench, place, &job, deadline)? })
    }))
}

fn shell(bench: &Bench) -> Result<Workload<'_>> {
    let script = format!(
        "for i in $(seq {}); do basename /a/$i; expr $i + 1; cat /dev/null; done",
        bench.size(200)
    );
    Ok(Workload::printing(bench, Job::new(&["sh", "-c", &script])))
}

/// A run's time is that of one fork and exit, by the program's own clock.
fn fork(bench: &Bench) -> Result<Workload<'_>> {
    write_program(bench, "fork.c", &[])?;
    bench.run(NATIVE, &Job::new(&["gcc", "-O2", "-o", "fork", "fork.c"]))?;
    let job = Job::new(&[&word(&bench.path("fork"))?, &bench.size(400).to_string()]);
    Ok(Workload::new(move |place, deadline| {
        let run = Run::of(bench, place, &job, deadline)?;
        let seconds = str::from_utf8(&run.outcome)?.trim().parse().context("it printed no time")?;
        Ok(Run { seconds, outcome: Vec::new(), ..run })
    }))
}
