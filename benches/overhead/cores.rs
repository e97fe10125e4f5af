//! The cores that a comparison may use.

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::bench::Place;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Cores {
    All,
    One,
}

impl Cores {
    /// Holds the benchmark to these cores during `work`, and so every command that it starts.
    pub fn pin<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self == Self::All {
            return work();
        }
        let allowed = sched_getaffinity(None)?;
        let mut one = CpuSet::new();
        one.set((0..CpuSet::MAX_CPU).rfind(|core| allowed.is_set(*core)).context("no core")?);
        sched_setaffinity(None, &one)?;
        let result = work();
        sched_setaffinity(None, &allowed)?;
        result
    }

    pub fn column(self, place: Place) -> String {
        match self {
            Self::All => place.to_owned(),
            Self::One => format!("{place}, one core"),
        }
    }

    /// Recording on one core may cost a third more than the target for all of them.
    pub fn target(self, on_all: f64) -> f64 {
        match self {
            Self::All => on_all,
            Self::One => (on_all * 4.0 / 3.0 * 100.0).round() / 100.0,
        }
    }
}

/// How many a command that is started now may use.
pub fn available() -> Result<usize> {
    Ok(std::thread::available_parallelism()?.get())
}
