//! Tries every schedule, those with the fewest preemptions first, as CHESS does.

use std::collections::BTreeMap;

use hindsight_kernel::{Plan, Script};

use crate::error::Result;
use crate::{Explored, OnTrial, Search};

/// How many schedules are handed to the jobs at a time. It does not depend on their number, so
/// neither does the result.
const BATCH: usize = 64;

impl Search {
    /// Stops at the first schedule that fails, or after `most_runs`.
    pub fn try_schedules(
        &self,
        most_preemptions: u32,
        most_runs: u64,
        on_trial: OnTrial<'_>,
    ) -> Result<Explored> {
        // By their preemptions, and then in the order in which they were found.
        let mut untried = BTreeMap::from([((0, 0), Script::new())]);
        let (mut found, mut tried, mut is_whole) = (0u64, 0, true);
        while !untried.is_empty() {
            let batch: Vec<_> = std::iter::from_fn(|| untried.pop_first()).take(BATCH).collect();
            let plan = |number, _: &dyn Fn() -> bool| {
                let script =
                    usize::try_from(number).ok().map(|index: usize| batch[index].1.clone());
                Some(Plan { script, ..self.settings().scenario.plan.clone() }.into())
            };
            let mut forks = BTreeMap::new();
            let failed = self.find(0..batch.len() as u64, plan, |number, trial| {
                forks.insert(number, trial.outcome.forks.clone());
                on_trial(trial);
                trial.failure.is_some()
            })?;
            if let Some((number, trial)) = failed {
                return Ok(Explored {
                    runs: tried + number + 1,
                    failing: Some(trial),
                    is_exhausted: false,
                });
            }
            tried += batch.len() as u64;
            let room = usize::try_from(most_runs - tried).unwrap_or(usize::MAX);
            for (((preemptions, _), script), forks) in batch.iter().zip(forks.into_values()) {
                // Each schedule is found once, from the one that lacks only its last turning.
                let last = script.keys().next_back().copied();
                for (number, fork) in (0..).zip(forks).filter(|&(number, _)| Some(number) > last) {
                    let preemptions = preemptions + u32::from(fork.preempts);
                    let ways = 1..if preemptions <= most_preemptions { fork.ways } else { 0 };
                    for way in ways.take(room.saturating_add(1)) {
                        found += 1;
                        let mut script = script.clone();
                        script.insert(number, way);
                        untried.insert((preemptions, found), script);
                        while untried.len() > room {
                            untried.pop_last();
                            is_whole = false;
                        }
                    }
                }
            }
        }
        Ok(Explored { runs: tried, failing: None, is_exhausted: is_whole })
    }
}
