//! Whether a replay has passed.

use std::error::Error;

use hindsight_replay_log::LogError;
use hindsight_vmm::{ReplayError, VmmError};
use serde::{Deserialize, Serialize};

use super::{Counts, Divergence, Report, Sometimes, assertions};

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    Diverged,
    Damaged,
    /// Nothing has failed, but the recording stops before the program's end.
    Incomplete,
    /// It is unfinished, and nothing has failed so far.
    #[default]
    Interrupted,
}

impl Verdict {
    /// What an error, or one of its sources, says of the recording. Most say nothing.
    pub fn of_error(error: &(dyn Error + 'static)) -> Option<Self> {
        let of_log = |error: &LogError| error.is_damage().then_some(Self::Damaged);
        match find_source(error) {
            Some(ReplayError::Diverged(_)) => Some(Self::Diverged),
            Some(ReplayError::Invalid { .. }) => Some(Self::Damaged),
            Some(ReplayError::Log(error) | ReplayError::Machine(VmmError::Log(error))) => {
                of_log(error)
            }
            Some(ReplayError::Machine(_)) => None,
            None => of_log(find_source(error)?),
        }
    }
}

fn find_source<'a, E: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a E> {
    std::iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref())
}

impl Report {
    /// Makes a divergence or damage the result. Says false for any other error.
    pub fn note_error(&mut self, error: &(dyn Error + 'static)) -> bool {
        let Some(verdict) = Verdict::of_error(error) else { return false };
        (self.result, self.error) = (verdict, Some(error.to_string()));
        if let Some(ReplayError::Diverged(divergence)) = find_source(error) {
            let hindsight_vmm::Divergence { at, expected, actual, last_good, likely_causes } =
                (**divergence).clone();
            let moment = at.to_string();
            self.divergence =
                Some(Divergence { moment, expected, actual, last_good, likely_causes });
        }
        true
    }

    /// Sets the result. `is_cut_short` says that the replay stopped at its first failure.
    pub(crate) fn judge(&mut self, is_strict: bool, is_cut_short: bool) {
        self.strict.clear();
        if self.error.is_some() {
            return;
        }
        if is_strict && self.unfinished.is_none() {
            let Counts { evaluated, skipped, .. } = self.assertions;
            let mut object =
                |applies: bool, text: String| self.strict.extend(applies.then_some(text));
            object(!self.complete, "the recording is incomplete".into());
            object(skipped > 0, format!("{} skipped", assertions(skipped)));
            self.detected
                .iter()
                .flat_map(|it| &it.unchecked)
                .for_each(|it| object(true, it.clone()));
            // What one part lacks, another may have.
            if self.shard.is_none() && !is_cut_short {
                object(evaluated == 0 && self.detected.is_none(), "no assertion ran".into());
                for Sometimes { name, held } in &self.sometimes {
                    object(*held == 0, format!("VASSERT_SOMETIMES \"{name}\" never held"));
                }
            }
        }
        self.result = match self.failures.is_empty() && self.strict.is_empty() {
            true if self.unfinished.is_some() => Verdict::Interrupted,
            true if !self.complete => Verdict::Incomplete,
            true => Verdict::Passed,
            false => Verdict::Failed,
        };
    }
}
