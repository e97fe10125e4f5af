//! Leaves out all that a failure does not need, of its faults, preemptions, choices and input: delta debugging.

use hindsight_kernel::{Ending, Plan};

use crate::error::{Result, SearchError};
use crate::{OnTrial, Search, Trial};

/// Each kind of thing gets about this many runs, and is then left as it is.
const MOST_RUNS: u64 = 400;

struct Shrinking<'a, 'b> {
    search: &'a Search,
    found: &'a Trial,
    smallest: Option<Trial>,
    on_trial: OnTrial<'b>,
}

impl Search {
    /// A run that fails as `found` does, and needs all that it has to. `None` if that is `found`. When time is up it
    /// is the smallest so far.
    pub fn shrink(&self, found: &Trial, on_trial: OnTrial<'_>) -> Result<Option<Trial>> {
        let mut shrinking = Shrinking { search: self, found, smallest: None, on_trial };
        match shrinking.reduce_all() {
            Ok(()) | Err(SearchError::OutOfTime) => Ok(shrinking.smallest),
            Err(error) => Err(error),
        }
    }
}

impl Shrinking<'_, '_> {
    fn reduce_all(&mut self) -> Result<()> {
        self.reduce(Trial::decisions, |plan, only| plan.only = Some(only.into_iter().collect()))?;
        self.reduce(
            |it| it.outcome.aims.clone(),
            |plan, aims| plan.aims = aims.into_iter().collect(),
        )?;
        self.reduce(
            |it| Vec::from_iter(it.plan.branches.clone()),
            |plan, all| plan.branches = all.into_iter().collect(),
        )?;
        self.reduce(
            |it| Vec::from_iter(it.plan.choices.clone()),
            |plan, all| plan.choices = all.into_iter().collect(),
        )?;
        self.reduce(
            |it| it.plan.input.as_deref().unwrap_or_default().to_vec(),
            |plan, bytes| plan.input = Some(bytes.into()),
        )
    }

    /// Leaves out what it can of the things that `list` gives. `keep` makes a plan have only some.
    fn reduce<T: Clone + Sync>(
        &mut self,
        list: fn(&Trial) -> Vec<T>,
        keep: fn(&mut Plan, Vec<T>),
    ) -> Result<()> {
        let (mut parts, mut runs_left) = (1, MOST_RUNS);
        loop {
            let trial = self.smallest.as_ref().unwrap_or(self.found);
            let all = list(trial);
            // Each try at a hang takes the whole time limit.
            if all.is_empty() || runs_left == 0 || trial.outcome.ending == Ending::Hang {
                return Ok(());
            }
            let len = all.len().div_ceil(parts);
            let without_part = |part, _: &dyn Fn() -> bool| {
                let kept = (0..).zip(all.chunks(len)).filter(|&(number, _)| number != part);
                let mut plan = trial.plan.clone();
                keep(&mut plan, kept.flat_map(|(_, it)| it).cloned().collect());
                Some(plan.into())
            };
            let (count, on_trial) =
                (runs_left.min(all.len().div_ceil(len) as u64), &mut *self.on_trial);
            let found = self.search.find(0..count, without_part, |_, other| {
                on_trial(other);
                other.failure == trial.failure
            })?;
            runs_left -= found.as_ref().map_or(count, |(part, _)| part + 1);
            match found {
                Some((_, smaller)) => (self.smallest, parts) = (Some(smaller), (parts - 1).max(2)),
                None if len == 1 => return Ok(()),
                None => parts *= 2,
            }
        }
    }
}
