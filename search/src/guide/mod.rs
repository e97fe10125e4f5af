//! A search that learns from its runs.
//!
//! The plan of each run follows from the lessons of those that lie a fixed distance before it. So jobs can work ahead,
//! and the result does not depend on their number.

mod aims;
mod corpus;
mod mutation;

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use hindsight_analysis::Shard;
use hindsight_kernel::Plan;

use self::corpus::{Corpus, Lesson};
use crate::error::Result;
use crate::pool::Task;
use crate::{Explored, Failure, OnTrial, Search, Trial};

/// How often a job that waits for lessons looks whether it is still wanted.
const PATIENCE: Duration = Duration::from_millis(10);

/// The greatest distance between a run and the last that it learns from.
const MOST_AHEAD: u64 = 256;

/// A search through seeds, and through the runs that branch from them.
pub struct Seeds<'a> {
    search: &'a Search,
    shard: Shard,
    count: u64,
    /// The run after the last failure.
    start: u64,
    state: Mutex<State>,
    has_learnt: Condvar,
}

struct State {
    /// `None` if the search is unguided.
    corpus: Option<Corpus>,
    /// Those up to `planned` that may have to be made again, when the search goes on after a failure.
    tasks: BTreeMap<u64, Task>,
    lessons: BTreeMap<u64, Lesson>,
    absorbed: u64,
    planned: u64,
}

impl Search {
    /// This shard's share of `runs`, whose seeds count up from the scenario's.
    pub fn seeds(&self, runs: u64, shard: Shard, is_guided: bool) -> Seeds<'_> {
        let (tasks, lessons, absorbed, planned) = Default::default();
        let corpus = is_guided.then(Corpus::default);
        Seeds {
            search: self,
            shard,
            count: runs.saturating_sub(shard.index - 1).div_ceil(shard.count),
            start: 0,
            state: Mutex::new(State { corpus, tasks, lessons, absorbed, planned }),
            has_learnt: Condvar::new(),
        }
    }
}

impl Seeds<'_> {
    /// Goes on to the next run that fails in none of the `known` ways.
    pub fn next_failure(&mut self, known: &[Failure], on_trial: OnTrial<'_>) -> Result<Explored> {
        let task = |number, is_unwanted: &dyn Fn() -> bool| self.task(number, is_unwanted);
        let found = self.search.find(self.start..self.count, task, |number, trial| {
            if self.learn(number, trial) {
                on_trial(trial);
            }
            trial.failure.is_some_and(|it| !known.contains(&it))
        })?;
        self.start = found.as_ref().map_or(self.count, |(number, _)| number + 1);
        Ok(Explored {
            runs: self.start,
            failing: found.map(|(_, trial)| trial),
            is_exhausted: false,
        })
    }

    fn seeded(&self, number: u64) -> Plan {
        let first = &self.search.settings().scenario.plan;
        let offset = number.wrapping_mul(self.shard.count).wrapping_add(self.shard.index - 1);
        Plan { seed: first.seed.wrapping_add(offset), ..first.clone() }
    }

    /// How many runs must have been absorbed before this one is planned. The first shows how faults are to be timed.
    fn needed_for(&self, number: u64) -> u64 {
        let has_faults = !self.search.settings().scenario.plan.faults.is_empty();
        number
            .saturating_sub((number / 16).clamp(8, MOST_AHEAD))
            .max(u64::from(has_faults && number != 0))
    }

    fn task(&self, number: u64, is_unwanted: &dyn Fn() -> bool) -> Option<Task> {
        let mut guard = self.state.lock().expect("no run panics");
        loop {
            let State { corpus, tasks, lessons, absorbed, planned } = &mut *guard;
            let Some(corpus) = corpus else { return Some(self.seeded(number).into()) };
            if number < *planned {
                return tasks.get(&number).cloned();
            } else if *absorbed == self.needed_for(*planned) {
                tasks.insert(*planned, corpus.plan(*planned, self.seeded(*planned)));
                *planned += 1;
            } else if let Some(lesson) = lessons.remove(absorbed) {
                corpus.absorb(lesson);
                tasks.remove(&absorbed.wrapping_sub(MOST_AHEAD));
                *absorbed += 1;
            } else if is_unwanted() {
                return None;
            } else {
                guard = self.has_learnt.wait_timeout(guard, PATIENCE).expect("no run panics").0;
            }
        }
    }

    /// Says false if the run has been made before, by a job that was ahead of the last failure.
    fn learn(&self, number: u64, trial: &mut Trial) -> bool {
        let mut state = self.state.lock().expect("no run panics");
        self.has_learnt.notify_all();
        state.corpus.is_none()
            || number >= state.absorbed && state.lessons.insert(number, Lesson::of(trial)).is_none()
    }
}
