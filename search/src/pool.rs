//! Makes runs side by side, with the result that making them in order would give.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use hindsight_kernel::Plan;
use hindsight_vmm::{StartUp, pin_to_core};

use crate::error::{Result, SearchError};
use crate::runner::JobContext;
use crate::{Search, Settings, Trial};

/// One run to make.
#[derive(Clone)]
pub struct Task {
    pub plan: Plan,
    /// Whether it is also replayed, to learn what it has reached.
    pub is_observed: bool,
}

impl From<Plan> for Task {
    fn from(plan: Plan) -> Self {
        Self { plan, is_observed: false }
    }
}

impl Search {
    /// Of the runs with these numbers, the first that `is_sought` picks. That sees every run
    /// before it, in any order, and may see some after it. After an interruption it is the first
    /// so far. `task` may wait, and gives up once the run is unwanted.
    pub(crate) fn find(
        &self,
        numbers: Range<u64>,
        task: impl Fn(u64, &dyn Fn() -> bool) -> Option<Task> + Sync,
        is_sought: impl FnMut(u64, &mut Trial) -> bool + Send,
    ) -> Result<Option<(u64, Trial)>> {
        let (Settings { jobs, scratch, .. }, frontend) = (self.settings(), &self.runner.frontend);
        let (next, end) = (AtomicU64::new(numbers.start), AtomicU64::new(numbers.end));
        let (count, is_late) = (numbers.end - numbers.start, || {
            self.settings().deadline.is_some_and(|it| Instant::now() >= it)
        });
        let made = AtomicU64::new(0);
        let (is_sought, found) = (Mutex::new(is_sought), Mutex::new(Vec::new()));
        let work = |job: usize| {
            pin_to_core(job, *jobs);
            let (path, stock) = (scratch.join(job.to_string()), self.stock.clone());
            let (machines, observers) = Default::default();
            let start_up = match self.settings().scenario.kernel {
                Some(_) => StartUp::of_guest_kernel(),
                None => StartUp::default(),
            };
            let context = JobContext { path, start_up, stock, machines, observers };
            loop {
                let number = next.fetch_add(1, Relaxed);
                let is_unwanted =
                    || number >= end.load(Relaxed) || frontend.is_interrupted() || is_late();
                let Some(task) = (!is_unwanted()).then(|| task(number, &is_unwanted)).flatten()
                else {
                    return;
                };
                let mut trial = self.runner.try_task(&task, &context, &is_unwanted);
                let mut is_sought = is_sought.lock().expect("no run panics");
                // A failure counts although time is up.
                let has_failed = trial.as_ref().is_ok_and(|it| it.failure.is_some());
                if is_unwanted()
                    && !(has_failed && number < end.load(Relaxed) && !frontend.is_interrupted())
                {
                    return;
                }
                made.fetch_add(1, Relaxed);
                if trial.as_mut().map_or(true, |trial| is_sought(number, trial)) {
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
        if first.is_none() && made.into_inner() < count {
            return Err(SearchError::OutOfTime);
        }
        first.map(|(number, trial)| Ok((number, trial?))).transpose()
    }
}
