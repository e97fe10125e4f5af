//! One row of a table: recording against native, and replay against that recording.

use anyhow::Result;

use crate::bench::{Bench, COUNTED, NATIVE, PROCESS, Place};
use crate::cores::Cores;
use crate::results::{Figure, Table};
use crate::series::Series;
use crate::workload::Workload;

pub const REPLAY_TARGET: f64 = 1.0;

pub struct Comparison<'a> {
    table: Table,
    name: &'a str,
    target: f64,
    platforms: Vec<Place>,
    cores: Cores,
    is_replayed: bool,
}

impl<'a> Comparison<'a> {
    /// For work that mostly computes: with all cores, and also with `--counted`.
    pub fn of_computing(bench: &'a Bench, name: &'a str, target: f64) -> Self {
        let (table, platforms) = (Table::Recording, [bench.call_platforms(), &[COUNTED]].concat());
        Self { table, name, target, platforms, cores: Cores::All, is_replayed: false }
    }

    /// For work that is mostly system calls.
    pub fn of_calls(bench: &'a Bench, name: &'a str, target: f64, cores: Cores) -> Self {
        let (table, mut platforms) = (Table::Calls, bench.call_platforms().to_vec());
        platforms.extend((cores == Cores::All).then_some(COUNTED));
        Self { table, name, target: cores.target(target), platforms, cores, is_replayed: true }
    }

    pub fn replayed(self, is_replayed: bool) -> Self {
        Self { is_replayed, ..self }
    }

    /// Adds the figures, and returns recording against native for each platform.
    pub fn measure(&self, bench: &Bench, workload: &Workload) -> Result<Vec<Figure>> {
        let is_replayed = self.is_replayed && self.platforms.contains(&PROCESS);
        self.cores.pin(|| {
            let mut series = Series::start(bench, workload, is_replayed)?;
            let places = [&[NATIVE], &self.platforms[..]].concat();
            let samples = bench.take_turns(&places, |place| series.run(place))?;
            let (native, mut figures) = (samples.of(NATIVE), Vec::new());
            for &platform in &self.platforms {
                let (column, recorded) = (self.cores.column(platform), samples.of(platform));
                let figure = series.ratio(self.table, self.name, &column, &recorded, &native);
                bench
                    .results
                    .add(figure.clone().at_most((platform == PROCESS).then_some(self.target)))?;
                figures.push(figure);
                if self.cores == Cores::All && platform != COUNTED {
                    series.report_footprint(platform)?;
                }
            }
            series.report_replays(self.name, self.cores, REPLAY_TARGET)?;
            Ok(figures)
        })
    }
}
