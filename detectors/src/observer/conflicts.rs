//! Finding the instructions at which threads meet: two accesses to one word by different threads, of which one writes.
//!
//! Unlike a race, a conflict may be ordered by a lock. The order could still be another, and the lock's word conflicts too.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hindsight_abi::trace::{Kind, Record};
use hindsight_replay_log::{Backing, Effect};
use hindsight_vmm::{Aim, AimSite, Region, Replay, SpaceId, ThreadId, Turn};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Observation, feature};

/// So many of each instruction's first conflicts are kept.
const MOST_PASSES_KEPT: usize = 16;
/// No further words are followed.
const MOST_WORDS: usize = 1 << 21;

/// What is known of one instruction.
#[derive(Clone)]
pub struct Conflict {
    /// How often it had run before some of the times at which it met another thread.
    pub passes: BTreeSet<u64>,
    /// It is neither the program's own nor made at run time.
    pub is_in_library: bool,
}

#[derive(Clone, Copy)]
struct Access {
    thread: ThreadId,
    rip: u64,
    /// As in its [`Aim`].
    since: u32,
    passes: u32,
}

/// How often an instruction has run: in all, and since the last thread that had been made when it last ran.
#[derive(Default)]
struct Passes {
    all: u32,
    since: u32,
    recent: u32,
}

impl Passes {
    /// Counts one more, and says from when and as which it is best aimed at.
    fn add(&mut self, latest: u32) -> (u32, u32) {
        if std::mem::replace(&mut self.since, latest) != latest {
            self.recent = 0;
        }
        let aim = if u64::from(self.all) < Aim::MOST_PASSES {
            (0, self.all)
        } else {
            (latest, self.recent)
        };
        (self.all, self.recent) = (self.all + 1, self.recent + 1);
        aim
    }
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
    passes: FxHashMap<u64, Passes>,
    /// The number of the last thread that has been made.
    latest: u32,
    found: BTreeMap<AimSite, Conflict>,
    orders: FxHashSet<(u64, u64)>,
    /// The space whose records come, and its shared mappings with the places at which they start.
    space: Option<SpaceId>,
    shared: Vec<(Range<u64>, Place)>,
    /// Where it has the code of shared libraries.
    libraries: Vec<Range<u64>>,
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
            let program = replay.program(turn.space).map(|it| it.object);
            let is_library = |it: &Region| matches!(it.backing, Backing::Private { object, .. } if it.protection.execute && Some(object) != program);
            let regions = replay.regions(turn.space).into_iter().flat_map(|it| it.iter());
            self.libraries = Vec::from_iter(
                regions.filter(is_library).map(|it| it.range.start.0..it.range.end.0),
            );
        }
    }

    pub fn note(&mut self, effect: &Effect) {
        match effect {
            Effect::Map { .. } | Effect::Unmap { .. } | Effect::Move { .. } => self.space = None,
            Effect::CreateThread { thread, .. } => self.latest = thread.0,
            _ => {}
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
        let (since, passes) = self.passes.entry(record.rip()).or_default().add(self.latest);
        let access = Access { thread, rip: record.rip(), since, passes };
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
            for Access { rip, since, passes, .. } in [other, access] {
                if u64::from(passes) < Aim::MOST_PASSES {
                    let new = || Conflict {
                        passes: BTreeSet::new(),
                        is_in_library: self.libraries.iter().any(|it| it.contains(&rip)),
                    };
                    let known = &mut self
                        .found
                        .entry(AimSite { address: rip, since })
                        .or_insert_with(new)
                        .passes;
                    known.extend((known.len() < MOST_PASSES_KEPT).then_some(u64::from(passes)));
                }
            }
        }
    }

    pub fn finish(self, observation: &mut Observation) {
        observation.orders.extend(self.orders.into_iter().map(feature));
        observation.conflicts.extend(self.found);
    }
}
