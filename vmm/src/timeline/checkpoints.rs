//! The checkpoints in memory: when to take one, and which to give up.
//!
//! Their number and their memory are capped. The one that goes is the one whose loss leaves the
//! smallest gap for its distance from the present, so they are dense nearby and sparse far away.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hindsight_replay_log::Moment;
use rustix::process::{Resource, getrlimit};

use super::seek::Filter;
use super::{NEAR, Purpose};
use crate::replay::{Replay, Saved, Spot, Stage};

/// The most memory that checkpoints hold, unless that is more than a quarter of the machine's.
pub const MOST_BYTES: u64 = 2 << 30;
/// The most frozen processes, and the number of checkpoints that are kept whatever they cost.
const MOST_HELPERS: usize = 1024;
const FEWEST: usize = 2;
const MOST_WHEN_DEBUGGING: usize = 64;
const MOST_WHEN_REPLAYING: usize = 16;
/// While it only goes forward a replay keeps this many, and leaves the distant past to the disk.
const MOST_IN_PASSING: usize = 4;
/// Measuring their memory may take one part in so many of the time.
const MEASURING_SHARE: u32 = 20;

pub struct Checkpoints {
    /// The first is the start of the recording, and stays.
    all: BTreeMap<Moment, Rc<Saved>>,
    pinned: BTreeSet<Moment>,
    purpose: Purpose,
    /// What the last one took to make.
    cost: Duration,
    began: Instant,
    due: Instant,
    /// Where the replay was when the present interval began.
    since: Moment,
    next_measurement: Instant,
}

impl Checkpoints {
    pub fn new(start: Saved, purpose: Purpose) -> Self {
        let (spot, now) = (start.spot, Instant::now());
        let all = BTreeMap::from([(spot.moment, Rc::new(start))]);
        let (pinned, cost) = (BTreeSet::from([spot.moment]), Duration::ZERO);
        let mut checkpoints = Self {
            all,
            pinned,
            purpose,
            cost,
            began: now,
            due: now,
            since: spot.moment,
            next_measurement: now,
        };
        checkpoints.start_interval(spot);
        checkpoints
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// The pages that a fork has shared cost many times the fork to copy again.
    pub fn start_interval(&mut self, here: Spot) {
        let interval = match self.purpose {
            Purpose::Debugging => Duration::from_millis(100).max(40 * self.cost),
            Purpose::Replaying => Duration::from_secs(1).max(200 * self.cost),
        };
        (self.began, self.since) = (Instant::now(), here.moment);
        self.due = self.began + interval;
    }

    pub fn first(&self) -> &Rc<Saved> {
        self.all.values().next().expect("the first checkpoint stays")
    }

    /// Those that are not after `target`, latest first.
    pub fn before(&self, target: Moment) -> impl Iterator<Item = &Rc<Saved>> {
        let earlier = self.all.range(..=target).rev().map(|(_, saved)| saved);
        earlier.filter(|saved| saved.machine.objects.is_intact())
    }

    pub fn latest(&self, target: Moment, filter: Filter<'_>) -> Rc<Saved> {
        self.before(target).find(|saved| filter(&saved.place)).unwrap_or(self.first()).clone()
    }

    /// Takes none on a stretch that has one already.
    pub fn take_periodic(&mut self, replay: &mut Replay) -> Option<Rc<Saved>> {
        if self.latest(replay.moment(), &|_| true).spot.moment > self.since {
            self.start_interval(replay.spot());
            return None;
        }
        let share = if self.purpose == Purpose::Debugging { 4 } else { 20 };
        self.due = self.began + share * replay.machine.snapshot_penalty();
        let saved = (Instant::now() >= self.due).then(|| self.take(replay, false))?;
        while self.purpose == Purpose::Replaying
            && self.all.len() > MOST_IN_PASSING
            && self.drop_one(replay.spot())
        {}
        saved
    }

    /// A checkpoint that the host has no room for is done without.
    pub fn take(&mut self, replay: &mut Replay, is_pinned: bool) -> Option<Rc<Saved>> {
        let (start, here) = (Instant::now(), replay.spot());
        // A search that began later in a moment would miss the pauses at its start.
        let saved = (replay.place.stage < Stage::Arrived).then(|| replay.save().ok()).flatten();
        self.cost = start.elapsed();
        let saved = saved.map(Rc::new);
        if let Some(saved) = &saved {
            self.all.insert(here.moment, saved.clone());
            self.pinned.extend(is_pinned.then_some(here.moment));
        }
        self.thin(here);
        self.start_interval(here);
        saved
    }

    fn thin(&mut self, here: Spot) {
        self.all.retain(|_, saved| saved.machine.objects.is_intact());
        let most = match self.purpose {
            Purpose::Debugging => MOST_WHEN_DEBUGGING,
            Purpose::Replaying => MOST_WHEN_REPLAYING,
        };
        // Each holds a descriptor.
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, crate::index);
        let most_helpers = MOST_HELPERS.min(descriptors / 4);
        while (self.all.len() > most || self.memories().len() > most_helpers) && self.drop_one(here)
        {
        }
        let start = Instant::now();
        if start >= self.next_measurement {
            let memory = rustix::system::sysinfo();
            let cap = MOST_BYTES.min(memory.totalram.saturating_mul(memory.mem_unit.into()) / 4);
            while self.footprint() > cap && self.drop_one(here) {}
            self.next_measurement = Instant::now() + MEASURING_SHARE * start.elapsed();
        }
    }

    /// Each frozen space, once.
    fn memories(&self) -> BTreeMap<usize, &crate::space::Memory> {
        let spaces = self.all.values().flat_map(|saved| saved.machine.spaces.values());
        spaces.map(|(memory, _)| (Rc::as_ptr(memory).addr(), &**memory)).collect()
    }

    fn footprint(&self) -> u64 {
        let private: u64 = self.memories().values().map(|memory| memory.footprint()).sum();
        private + self.all.values().map(|saved| saved.machine.objects.footprint()).sum::<u64>()
    }

    fn drop_one(&mut self, here: Spot) -> bool {
        let spots: Vec<Spot> = self.all.values().map(|saved| saved.spot).collect();
        let loss = |index: usize| {
            let next = spots.get(index + 1).map_or(u64::MAX, |next| next.work);
            let gap = u128::from(next.saturating_sub(spots[index - 1].work));
            (gap << 16) / (u128::from(spots[index].work.abs_diff(here.work)) + u128::from(NEAR))
        };
        let least = (1..spots.len())
            .filter(|&index| spots[index] != here && !self.pinned.contains(&spots[index].moment))
            .min_by_key(|&index| loss(index))
            .filter(|_| spots.len() > FEWEST);
        least.and_then(|index| self.all.remove(&spots[index].moment)).is_some()
    }
}
