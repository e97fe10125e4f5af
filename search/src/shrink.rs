//! Leaves out all the faults and preemptions that a failure does not need: delta debugging.

use hindsight_kernel::{Ending, Plan};

use crate::error::Result;
use crate::{Search, Trial};

/// The shrinking stops after about this many runs, with what it has by then.
const MOST_RUNS: u64 = 400;

impl Search {
    /// A run that fails as `found` does, and needs each of its decisions to. `None` if that is `found`.
    pub fn shrink(&self, found: &Trial) -> Result<Option<Trial>> {
        let (mut smallest, mut parts, mut runs_left) = (None, 1, MOST_RUNS);
        loop {
            let trial = smallest.as_ref().unwrap_or(found);
            let decisions = trial.decisions();
            // Each try at a hang takes the whole time limit.
            if decisions.is_empty() || runs_left == 0 || trial.outcome.ending == Ending::Hang {
                return Ok(smallest);
            }
            let len = decisions.len().div_ceil(parts);
            let without_part = |part| {
                let kept = (0..).zip(decisions.chunks(len)).filter(|&(number, _)| number != part);
                Plan {
                    only: Some(kept.flat_map(|(_, it)| it).copied().collect()),
                    ..trial.plan.clone()
                }
            };
            let count = decisions.len().div_ceil(len) as u64;
            let found =
                self.find(count, without_part, |_, other| other.failure == trial.failure)?;
            runs_left =
                runs_left.saturating_sub(found.as_ref().map_or(count, |(part, _)| part + 1));
            match found {
                Some((_, smaller)) => (smallest, parts) = (Some(smaller), (parts - 1).max(2)),
                None if len == 1 => return Ok(smallest),
                None => parts *= 2,
            }
        }
    }
}
