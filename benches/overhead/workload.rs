//! Work that can be done again and again, natively or recorded.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::bench::{Bench, Job, Place};
use crate::child::{Finished, run_within};

pub struct Workload<'a> {
    /// Does the work once, or fails with [`crate::child::Overdue`] at the deadline.
    pub run: Box<dyn Fn(Place, Duration) -> Result<Run> + 'a>,
    pub footprint: Option<Footprint>,
}

pub struct Run {
    /// The time that is compared with other runs'.
    pub seconds: f64,
    /// The time that a replay is compared with, and the output that it must repeat.
    pub whole: Finished,
    /// What all runs must agree on.
    pub outcome: Vec<u8>,
}

/// How a recording's size is reported.
pub struct Footprint {
    pub name: &'static str,
    /// The fields of `info --json` that are added up.
    pub fields: &'static [&'static str],
    pub divisor: f64,
    pub unit: &'static str,
    pub target: f64,
}

impl<'a> Workload<'a> {
    pub fn new(run: impl Fn(Place, Duration) -> Result<Run> + 'a) -> Self {
        Self { run: Box::new(run), footprint: None }
    }

    /// A command that prints the same at every run.
    pub fn printing(bench: &'a Bench, job: Job) -> Self {
        Self::new(move |place, deadline| {
            let run = Run::of(bench, place, &job, deadline)?;
            ensure!(!run.outcome.is_empty(), "it printed nothing");
            Ok(run)
        })
    }

    pub fn with_footprint(self, footprint: Footprint) -> Self {
        Self { footprint: Some(footprint), ..self }
    }
}

impl Run {
    /// Times a command from start to end. The outcome is its output.
    pub fn of(bench: &Bench, place: Place, job: &Job, deadline: Duration) -> Result<Self> {
        let whole = run_within(&mut bench.prepare(place, job)?, deadline)?;
        Ok(Self { seconds: whole.seconds, outcome: whole.stdout.clone(), whole })
    }
}
