//! Recording programs that only compute: compiled ones, interpreters and JIT compilers.

use anyhow::Result;

use crate::bench::{Bench, PROCESS};
use crate::comparison::Comparison;
use crate::programs::{CPU_BOUND, JITS, Program};
use crate::results::{Figure, TIMES, Table};
use crate::samples::geometric_mean;
use crate::workload::Workload;

pub const MEAN: &str = "geometric mean of the above";

const EACH_TARGET: f64 = 1.2;
const MEAN_TARGET: f64 = 1.08;
const TRANSLATED_MEAN_TARGET: f64 = 1.35;
const JIT_TARGET: f64 = 2.0;
const REPLAYED: [&str; 3] = ["gzip", "sqlite3", "python3"];

pub fn cpu_bound(bench: &Bench) -> Result<()> {
    let rows = compare(bench, &CPU_BOUND, EACH_TARGET);
    // A mean over some of them would pass for the mean over all.
    if rows.len() == CPU_BOUND.len() {
        for (index, Figure { column, .. }) in rows[0].iter().enumerate() {
            let mean = geometric_mean(&Vec::from_iter(rows.iter().map(|row| row[index].value)));
            let mut figure = Figure::new(Table::Recording, MEAN, column, mean, TIMES);
            figure.is_lower_bound = rows.iter().any(|row| row[index].is_lower_bound);
            let target = if column == PROCESS { MEAN_TARGET } else { TRANSLATED_MEAN_TARGET };
            bench.results.add(figure.at_most(target))?;
        }
    }
    Ok(())
}

pub fn jits(bench: &Bench) -> Result<()> {
    compare(bench, &JITS, JIT_TARGET);
    Ok(())
}

/// Returns a row for each program that was chosen and did not fail.
fn compare(bench: &Bench, programs: &[Program], target: f64) -> Vec<Vec<Figure>> {
    let mut rows = Vec::new();
    for program in programs.iter().filter(|program| bench.options.is_chosen(program.name)) {
        bench.attempt(program.name, || {
            let comparison = Comparison::of_computing(bench, program.name, target)
                .replayed(REPLAYED.contains(&program.name));
            rows.push(comparison.measure(bench, &Workload::printing(bench, program.job(bench)?))?);
            Ok(())
        });
    }
    rows
}
