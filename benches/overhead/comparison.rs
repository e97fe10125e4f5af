//! One row of a table: recording against native, and replay against that recording.

use anyhow::Result;

use crate::bench::{Bench, NATIVE, PROCESS, Place};
use crate::cores::Cores;
use crate::results::{Figure, Table};
use crate::series::Series;
use crate::workload::Workload;

pub const REPLAY_TARGET: f64 = 1.0;

pub struct Comparison<'a> {
    table: Table,
    name: &'a str,
    target: f64,
    platforms: &'a [Place],
    cores: Cores,
    is_replayed: bool,
}

impl<'a> Comparison<'a> {
    /// For work that mostly computes: on every platform, with all cores.
    pub fn of_computing(bench: &'a Bench, name: &'a str, target: f64) -> Self {
        let (table, platforms) = (Table::Recording, &bench.platforms[..]);
        Self { table, name, target, platforms, cores: Cores::All, is_replayed: false }
    }

    /// For work that is mostly system calls.
    pub fn of_calls(bench: &'a Bench, name: &'a str, target: f64, cores: Cores) -> Self {
        let (table, platforms) = (Table::Calls, bench.call_platforms());
        Self { table, name, target: cores.target(target), platforms, cores, is_replayed: true }
    }

    /// For work that is mostly starting processes.
    pub fn of_tree(bench: &'a Bench, name: &'a str, target: f64) -> Self {
        Self { platforms: bench.call_platforms(), ..Self::of_computing(bench, name, target) }
    }

    pub fn replayed(self, is_replayed: bool) -> Self {
        Self { is_replayed, ..self }
    }

    /// Adds the figures, and returns recording against native for each platform.
    pub fn measure(&self, bench: &Bench, workload: &Workload) -> Result<Vec<Figure>> {
        let is_replayed = self.is_replayed && self.platforms.contains(&PROCESS);
        self.cores.pin(|| {
            let mut series = Series::start(bench, workload, is_replayed)?;
            let places = [&[NATIVE], self.platforms].concat();
            let samples = bench.take_turns(&places, |place| series.run(place))?;
            let (native, mut figures) = (samples.of(NATIVE), Vec::new());
            for &platform in self.platforms {
                let (column, recorded) = (self.cores.column(platform), samples.of(platform));
                let figure = series.ratio(self.table, self.name, &column, &recorded, &native);
                bench.results.add(figure.clone().at_most(self.target))?;
                figures.push(figure);
                if self.cores == Cores::All {
                    series.report_footprint(platform)?;
                }
            }
            series.report_replays(self.name, self.cores, REPLAY_TARGET)?;
            Ok(figures)
        })
    }
}
