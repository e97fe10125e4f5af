//! Finding the instructions at which threads meet: two accesses to one word by different threads, of which one writes.
//!
//! Unlike a race, a conflict may be ordered by a lock. The order could still be another, and the lock's word conflicts too.

use std::collections::BTreeSet;
use std::ops::Range;

use hindsight_abi::trace::{Kind, Record};
use hindsight_replay_log::{Backing, Effect};
use hindsight_vmm::{Replay, SpaceId, ThreadId, Turn};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Observation, feature};

/// So many of each instruction's first conflicts are kept.
const MOST_PASSES_KEPT: usize = 16;
/// No further words are followed.
const MOST_WORDS: usize = 1 << 21;

#[derive(Clone, Copy)]
struct Access {
    thread: ThreadId,
    rip: u64,
    passes: u32,
}

#[derive(Default)]
struct Word {
    write: Option<Access>,
    /// The last since that.
    read: Option<Access>,
}

/// A space's private memory, or a shared object, and a word's number there.
type Place = (u64, u64);

#[derive(Default)]
pub struct Conflicts {
    words: FxHashMap<Place, Word>,
    passes: FxHashMap<u64, u32>,
    found: FxHashMap<u64, BTreeSet<u64>>,
    orders: FxHashSet<(u64, u64)>,
    /// The space whose records come, and its shared mappings with the places at which they start.
    space: Option<SpaceId>,
    shared: Vec<(Range<u64>, Place)>,
}

impl Conflicts {
    pub fn enter(&mut self, replay: &Replay, turn: &Turn) {
        if self.space.replace(turn.space) != Some(turn.space) {
            let regions = replay.regions(turn.space).into_iter().flat_map(|it| it.iter());
            self.shared = Vec::from_iter(regions.filter_map(|it| match it.backing {
                Backing::Shared { object, offset } => Some((
                    it.range.start.0..it.range.end.0,
                    (1 << 32 | u64::from(object.0), offset),
                )),
                _ => None,
            }));
        }
    }

    pub fn note(&mut self, effect: &Effect) {
        if matches!(effect, Effect::Map { .. } | Effect::Unmap { .. } | Effect::Move { .. }) {
            self.space = None;
        }
    }

    fn place_of(&self, address: u64) -> Place {
        let next = self.shared.get(self.shared.partition_point(|it| it.0.end <= address));
        match next.filter(|it| it.0.contains(&address)) {
            Some((range, (object, offset))) => (*object, (offset + (address - range.start)) / 8),
            None => (self.space.map_or(0, |it| it.0.into()), address / 8),
        }
    }

    pub fn see(&mut self, thread: ThreadId, record: Record) {
        let passes = self.passes.entry(record.rip()).or_default();
        let access = Access { thread, rip: record.rip(), passes: *passes };
        *passes += 1;
        let place = self.place_of(record.value());
        if self.words.len() == MOST_WORDS && !self.words.contains_key(&place) {
            return;
        }
        let word = self.words.entry(place).or_default();
        let earlier = match record.kind() {
            Kind::Load => {
                word.read = Some(access);
                [word.write, None]
            }
            _ => [word.write.replace(access), word.read.take()],
        };
        for other in earlier.into_iter().flatten().filter(|it| it.thread != thread) {
            self.orders.insert((other.rip, access.rip));
            for Access { rip, passes, .. } in [other, access] {
                let known = self.found.entry(rip).or_default();
                known.extend((known.len() < MOST_PASSES_KEPT).then_some(u64::from(passes)));
            }
        }
    }

    pub fn finish(self, observation: &mut Observation) {
        observation.orders.extend(self.orders.into_iter().map(feature));
        observation.conflicts.extend(self.found);
    }
}
