//! Makes runs side by side, with the result that making them in order would give.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hindsight_kernel::Plan;
use hindsight_vmm::pin_to_core;

use crate::error::{Result, SearchError};
use crate::runner::JobContext;
use crate::{Search, Settings, Trial};

impl Search {
    /// Of the runs numbered below `count`, the first that `is_sought` picks. That sees every run
    /// before it, in any order, and may see some after it. After an interruption it is the first
    /// so far.
    pub(crate) fn find(
        &self,
        count: u64,
        plan: impl Fn(u64) -> Plan + Sync,
        is_sought: impl FnMut(u64, &Trial) -> bool + Send,
    ) -> Result<Option<(u64, Trial)>> {
        let (Settings { jobs, scratch, .. }, frontend) = (self.settings(), &self.runner.frontend);
        let (next, end) = (AtomicU64::new(0), AtomicU64::new(count));
        let (is_sought, found) = (Mutex::new(is_sought), Mutex::new(Vec::new()));
        let work = |job: usize| {
            pin_to_core(job, *jobs);
            let (path, stock) = (scratch.join(job.to_string()), self.stock.clone());
            let (start_up, machines) = Default::default();
            let context = JobContext { path, start_up, stock, machines };
            loop {
                let number = next.fetch_add(1, Relaxed);
                let is_unwanted = || number >= end.load(Relaxed) || frontend.is_interrupted();
                if is_unwanted() {
                    return;
                }
                let trial = self.runner.try_plan(&plan(number), &context, &is_unwanted);
                let mut is_sought = is_sought.lock().expect("no run panics");
                if !is_unwanted() && trial.as_ref().map_or(true, |trial| is_sought(number, trial)) {
                    end.fetch_min(number, Relaxed);
                    found.lock().expect("no run panics").push((number, trial));
                }
            }
        };
        std::thread::scope(|scope| {
            (0..(*jobs).min(usize::try_from(count).unwrap_or(usize::MAX))).try_for_each(|job| {
                let spawned = std::thread::Builder::new()
                    .stack_size(8 << 20)
                    .spawn_scoped(scope, move || work(job));
                spawned
                    .map(drop)
                    .inspect_err(|_| end.store(0, Relaxed))
                    .map_err(SearchError::StartJob)
            })
        })?;
        let first = found.into_inner().expect("no run panics").into_iter().min_by_key(|it| it.0);
        if first.is_none() && frontend.is_interrupted() {
            return Err(SearchError::Interrupted);
        }
        first.map(|(number, trial)| Ok((number, trial?))).transpose()
    }
}
