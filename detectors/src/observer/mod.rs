//! What a search learns from one run: the code that it reached, where its threads met, and what it compared.
//!
//! An observation follows from the recording alone. So nothing here may depend on where batches of records end.

mod comparisons;
mod conflicts;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash};

use hindsight_abi::trace::{Kind, Record};
use hindsight_replay_log::{Effect, Event};
use hindsight_vmm::{Accesses, AimSite, ObjectInfo, Replay, ThreadId, TracePlan, Tracing, Turn};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub use self::comparisons::Comparison;
use self::comparisons::Comparisons;
pub use self::conflicts::Conflict;
use self::conflicts::Conflicts;
use crate::{Tool, ToolError};

/// The rest of a longer run is left out.
const MOST_RECORDS: u64 = 1 << 27;

/// What is traced besides branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interests {
    pub conflicts: bool,
    pub comparisons: bool,
}

impl TracePlan for Interests {
    fn at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Tracing {
        if place.is_some_and(|(object, _)| hindsight_symbols::is_loader(object.name)) {
            return Tracing::default();
        }
        let accesses = if self.conflicts { Accesses::OffStack } else { Accesses::None };
        Tracing { accesses, branches: true, comparisons: self.comparisons, ..Tracing::default() }
    }
}

#[derive(Default)]
pub struct Observation {
    /// A hash for each edge between two branches with about how often it was taken, and for each count of equal operands.
    pub code: BTreeSet<u64>,
    /// A hash for each two instructions of which the second has met what the first did in another thread.
    pub orders: BTreeSet<u64>,
    /// Those instructions.
    pub conflicts: BTreeMap<AimSite, Conflict>,
    /// Those with unequal operands, in the order in which they last happened.
    pub comparisons: Vec<Comparison>,
    /// Constant strings that were passed to functions, in the same order.
    pub tokens: Vec<Vec<u8>>,
}

#[derive(Default)]
pub struct Observer {
    last_branches: FxHashMap<ThreadId, u64>,
    edges: FxHashMap<(u64, u64), u32>,
    /// `None` until there have been two threads at a time, from when passes are counted.
    conflicts: Option<Conflicts>,
    comparisons: Comparisons,
    records: u64,
}

fn feature(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl Observer {
    /// Whether it would ignore all further records.
    pub fn has_enough(&self) -> bool {
        self.records >= MOST_RECORDS
    }

    pub fn finish(self) -> Observation {
        let bucket = |count: u32| if count < 4 { count } else { 2 + count.ilog2().min(7) };
        let code = self.edges.into_iter().map(|(edge, count)| feature((edge, bucket(count))));
        let mut observation = Observation { code: code.collect(), ..Observation::default() };
        self.conflicts.into_iter().for_each(|it| it.finish(&mut observation));
        self.comparisons.finish(&mut observation);
        observation
    }
}

impl Tool for Observer {
    fn take(&mut self, replay: &Replay, turn: &Turn, first: u64, records: &[[u64; 2]]) {
        let last_branch = self.last_branches.entry(turn.thread).or_default();
        self.conflicts.iter_mut().for_each(|it| it.enter(replay, turn));
        for (index, number) in (0..records.len()).zip(first..MOST_RECORDS) {
            let record = Record(records[index]);
            match (record.kind(), &mut self.conflicts) {
                (Kind::Mark, _) => {
                    let edge = (std::mem::replace(last_branch, record.rip()), record.rip());
                    *self.edges.entry(edge).or_default() += 1;
                }
                (Kind::Compared, _) => {
                    let other = records.get(index + 1).map_or(0, |it| it[0]);
                    self.comparisons.see(replay, turn.space, number, record, other);
                }
                (_, Some(conflicts)) if record.is_access() => conflicts.see(turn.thread, record),
                _ => {}
            }
        }
        self.records = first + records.len() as u64;
    }

    fn after(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        let makes_thread = event.effects.iter().any(|it| matches!(it, Effect::CreateThread { .. }));
        if makes_thread && self.conflicts.is_none() && replay.threads().len() > 1 {
            self.conflicts.get_or_insert_default();
        }
        self.conflicts
            .iter_mut()
            .for_each(|it| event.effects.iter().for_each(|effect| it.note(effect)));
        Ok(())
    }
}
