//! The runs of one workload on the same cores, each checked and held to a deadline.
//!
//! A run that is stopped at the deadline has an infinite time. So have the later rounds of its
//! side, which are not run.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::bench::{Bench, NATIVE, PROCESS, Place};
use crate::child::{LONGEST_RUN, Overdue};
use crate::cores::Cores;
use crate::results::{Figure, Table};
use crate::samples::median;
use crate::workload::{Run, Workload};

/// A tiny native run says nothing of how long Hindsight needs to start.
const SHORTEST_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Run(Place),
    Replay(Place),
}

struct Replay {
    platform: Place,
    seconds: f64,
    recording_seconds: f64,
}

pub struct Series<'a> {
    bench: &'a Bench,
    workload: &'a Workload<'a>,
    /// Where each recording of the process platform is replayed.
    replay_platforms: &'a [Place],
    expected: Vec<u8>,
    deadline: Duration,
    overdue: Vec<Side>,
    replays: Vec<Replay>,
    footprints: Vec<(Place, f64)>,
}

impl<'a> Series<'a> {
    /// A first native run fills the page cache, and gives the deadline and the right outcome.
    pub fn start(bench: &'a Bench, workload: &'a Workload, is_replayed: bool) -> Result<Self> {
        let native = (workload.run)(NATIVE, LONGEST_RUN)?;
        let deadline = Duration::from_secs_f64(native.whole.seconds);
        Ok(Self {
            bench,
            workload,
            replay_platforms: if is_replayed { bench.replay_platforms() } else { &[] },
            expected: native.outcome,
            deadline: (deadline * bench.options.deadline.into()).max(SHORTEST_DEADLINE),
            overdue: Vec::new(),
            replays: Vec::new(),
            footprints: Vec::new(),
        })
    }

    /// Gives the run's seconds.
    pub fn run(&mut self, place: Place) -> Result<f64> {
        let work = &self.workload.run;
        // Every ratio needs a native time.
        let deadline = if place == NATIVE { LONGEST_RUN } else { self.deadline };
        let run = self.unless_overdue(Side::Run(place), || work(place, deadline))?;
        if let Some(run) = &run {
            ensure!(run.outcome == self.expected, "{place}: the result is not the native run's");
            if place != NATIVE {
                self.weigh(place)?;
            }
            if place == PROCESS {
                self.replay(run)?;
            }
        }
        // The next run must not share the machine with the writing back of a large log.
        self.bench.remove_recording()?;
        Ok(run.map_or(f64::INFINITY, |run| run.seconds))
    }

    fn unless_overdue<T>(
        &mut self,
        side: Side,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        if self.overdue.contains(&side) {
            return Ok(None);
        }
        match work() {
            Err(error) if error.is::<Overdue>() && side != Side::Run(NATIVE) => {
                self.overdue.push(side);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn weigh(&mut self, platform: Place) -> Result<()> {
        if let Some(footprint) = &self.workload.footprint {
            let info = self.bench.info()?;
            let bytes: Option<f64> = footprint.fields.iter().map(|name| info[name].as_f64()).sum();
            self.footprints.push((platform, bytes.context("no size")? / footprint.divisor));
        }
        Ok(())
    }

    fn replay(&mut self, recorded: &Run) -> Result<()> {
        let (bench, deadline) = (self.bench, self.deadline);
        for &platform in self.replay_platforms {
            let replayed = self.unless_overdue(Side::Replay(platform), || {
                let (replayed, _) = bench.replay_within(platform, &["--no-asserts"], deadline)?;
                let is_same = replayed.stdout == recorded.whole.stdout;
                ensure!(is_same, "{platform}: the replay printed something else");
                Ok(replayed.seconds)
            })?;
            let seconds = replayed.unwrap_or(f64::INFINITY);
            let recording_seconds = recorded.whole.seconds;
            self.replays.push(Replay { platform, seconds, recording_seconds });
        }
        Ok(())
    }

    /// [`Figure::ratio`], or the least that it can be if it depends on a run that was stopped.
    pub fn ratio(
        &self,
        table: Table,
        name: &str,
        column: &str,
        times: &[f64],
        base: &[f64],
    ) -> Figure {
        let figure = Figure::ratio(table, name, column, times, base);
        if figure.value.is_finite() {
            return figure;
        }
        let (deadline, base) = (self.deadline.as_secs_f64(), median(base));
        let detail = format!("stopped at {deadline:.1} s, against {base:.3} s");
        figure.over(deadline / base).detail(detail)
    }

    pub fn report_replays(&self, name: &str, cores: Cores, target: f64) -> Result<()> {
        for &platform in self.replay_platforms {
            let replays = self.replays.iter().filter(|replay| replay.platform == platform);
            let (times, base): (Vec<f64>, Vec<f64>) =
                replays.map(|replay| (replay.seconds, replay.recording_seconds)).unzip();
            let column = cores.column(platform);
            if times.is_empty() {
                println!("replay of {name}: {column}: skipped: no recording ended in time");
            } else {
                let figure = self.ratio(Table::Replay, name, &column, &times, &base);
                self.bench.results.add(figure.at_most(target))?;
            }
        }
        Ok(())
    }

    pub fn report_footprint(&self, platform: Place) -> Result<()> {
        let sizes = self.footprints.iter().filter(|size| size.0 == platform);
        let sizes = Vec::from_iter(sizes.map(|size| size.1));
        let Some(footprint) = self.workload.footprint.as_ref().filter(|_| !sizes.is_empty()) else {
            return Ok(());
        };
        let figure =
            Figure::new(Table::Footprint, footprint.name, platform, median(&sizes), footprint.unit);
        self.bench.results.add(figure.at_most(footprint.target))
    }
}
