//! Makes runs side by side, with the result that making them in order would give.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use hindsight_kernel::Plan;
use hindsight_replay_log::Stock;
use hindsight_vmm::{StartUp, Worker};

use super::trial::{Bench, Laboratory, Trial};
use crate::interrupt;

pub struct Pool<'a> {
    pub laboratory: Laboratory<'a>,
    pub jobs: usize,
    /// Where the recordings lie while they are looked at.
    pub scratch: &'a Path,
    pub stock: Arc<Stock>,
}

impl Pool<'_> {
    /// Of the runs numbered below `count`, the first that `is_sought` picks. That sees every run
    /// before it, in any order, and may see some after it. After a signal it is the first so far.
    pub fn find(
        &self,
        count: u64,
        plan: impl Fn(u64) -> Plan + Sync,
        is_sought: impl FnMut(u64, &Trial) -> bool + Send,
    ) -> Result<Option<(u64, Trial)>> {
        let (next, end) = (AtomicU64::new(0), AtomicU64::new(count));
        let (is_sought, found) = (Mutex::new(is_sought), Mutex::new(Vec::new()));
        let work = |job: usize| {
            let _worker = Worker::start(job, self.jobs);
            let (path, stock) = (self.scratch.join(job.to_string()), self.stock.clone());
            let bench = Bench { path, start_up: StartUp::default(), stock };
            loop {
                let number = next.fetch_add(1, Relaxed);
                let is_unwanted = || number >= end.load(Relaxed) || interrupt::signal().is_some();
                if is_unwanted() {
                    return;
                }
                let trial = self.laboratory.try_plan(&plan(number), &bench, &is_unwanted);
                let mut is_sought = is_sought.lock().expect("no run panics");
                if !is_unwanted() && trial.as_ref().map_or(true, |trial| is_sought(number, trial)) {
                    end.fetch_min(number, Relaxed);
                    found.lock().expect("no run panics").push((number, trial));
                }
            }
        };
        std::thread::scope(|scope| {
            (0..self.jobs.min(usize::try_from(count).unwrap_or(usize::MAX))).try_for_each(|job| {
                let spawned = std::thread::Builder::new()
                    .stack_size(8 << 20)
                    .spawn_scoped(scope, move || work(job));
                spawned
                    .map(drop)
                    .inspect_err(|_| end.store(0, Relaxed))
                    .context("cannot start a job")
            })
        })?;
        let first = found.into_inner().expect("no run panics").into_iter().min_by_key(|it| it.0);
        ensure!(interrupt::signal().is_none() || first.is_some(), "the search was interrupted");
        first.map(|(number, trial)| Ok((number, trial?))).transpose()
    }
}
