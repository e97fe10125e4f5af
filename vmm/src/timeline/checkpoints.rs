//! The checkpoints in memory: when to take one, and which to give up.
//!
//! Their number and their memory are capped. The one that goes is the one whose loss leaves the
//! smallest gap for its distance from the present, so they are dense nearby and sparse far away.
//!
//! A new checkpoint shares all its pages with the replay, and comes to hold them alone as they are
//! written. So the cap is applied to what checkpoints may come to hold. If the program alone is larger
//! than that, one checkpoint is kept for as long as what it does hold fits.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use hindsight_replay_log::Moment;
use rustix::process::{Resource, getrlimit};

use super::seek::Filter;
use super::{NEAR, Purpose};
use crate::replay::{Replay, ReplayError, Saved, Spot, Stage};
use crate::space::Memory;

/// The most memory that checkpoints hold, unless that is more than a quarter of the machine's.
const MOST_BYTES: u64 = 2 << 30;
/// The most frozen processes, and the number of checkpoints that are kept if at all possible.
const MOST_HELPERS: usize = 1024;
const FEWEST: usize = 2;
const MOST_WHEN_DEBUGGING: usize = 64;
const MOST_WHEN_REPLAYING: usize = 16;
/// While it only goes forward a replay keeps this many, and leaves the distant past to the disk.
const MOST_IN_PASSING: usize = 4;
/// With more than this many, room is made for several at a time, as measuring them all is slow.
const MANY: usize = 8;
/// No program makes the host copy its pages faster than this.
const MOST_COPIED_PER_MILLISECOND: u64 = 4 << 20;

/// A state that its holder needs. It counts against the cap.
pub type Held = RefCell<Option<Rc<Saved>>>;

pub struct Checkpoints {
    /// The first is the start of the recording, and stays.
    all: BTreeMap<Moment, Rc<Saved>>,
    pinned: BTreeSet<Moment>,
    held: Vec<Weak<Held>>,
    purpose: Purpose,
    /// What the last one took to make.
    cost: Duration,
    began: Instant,
    due: Instant,
    /// Where the replay was when the present interval began.
    since: Moment,
    pub cap: u64,
    /// At least the memory that they may come to hold.
    bound: u64,
    /// When to measure what they do hold, if `bound` is past the cap.
    inspection: Option<Instant>,
}

impl Checkpoints {
    pub fn new(start: Saved, purpose: Purpose) -> Self {
        let (spot, now) = (start.spot, Instant::now());
        let all = BTreeMap::from([(spot.moment, Rc::new(start))]);
        let (pinned, cost) = (BTreeSet::from([spot.moment]), Duration::ZERO);
        let memory = rustix::system::sysinfo();
        let mut checkpoints = Self {
            all,
            pinned,
            held: Vec::new(),
            purpose,
            cost,
            began: now,
            due: now,
            since: spot.moment,
            cap: MOST_BYTES.min(memory.totalram.saturating_mul(memory.mem_unit.into()) / 4),
            bound: 0,
            inspection: None,
        };
        checkpoints.start_interval(spot);
        checkpoints
    }

    pub fn due(&self) -> Instant {
        self.inspection.map_or(self.due, |inspection| inspection.min(self.due))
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
        if self.inspection.is_some_and(|inspection| inspection < self.due) {
            self.inspect(replay);
            return None;
        }
        if self.latest(replay.moment(), &|_| true).spot.moment > self.since {
            self.start_interval(replay.spot());
            return None;
        }
        let share = if self.purpose == Purpose::Debugging { 4 } else { 20 };
        self.due = self.began + share * replay.machine.snapshot_penalty();
        let saved = (Instant::now() >= self.due).then(|| self.take(replay, false))?;
        while self.purpose == Purpose::Replaying
            && self.all.len() > MOST_IN_PASSING
            && self.drop_one(replay.spot()).is_some()
        {}
        saved
    }

    /// A checkpoint that the host has no room for is done without.
    pub fn take(&mut self, replay: &mut Replay, is_pinned: bool) -> Option<Rc<Saved>> {
        let (start, here) = (Instant::now(), replay.spot());
        // A search that began later in a moment would miss the pauses at its start.
        let saved = (replay.place.stage < Stage::Arrived && (is_pinned || self.may_fit(replay)))
            .then(|| self.save(replay).ok())
            .flatten();
        self.cost = start.elapsed();
        if let Some(saved) = &saved {
            self.all.insert(here.moment, saved.clone());
            self.pinned.extend(is_pinned.then_some(here.moment));
        }
        self.fit(replay);
        self.thin(here);
        self.start_interval(here);
        saved
    }

    pub fn hold(&mut self, replay: &mut Replay) -> Result<Rc<Held>, ReplayError> {
        let held =
            Rc::new(RefCell::new(self.may_fit(replay).then(|| self.save(replay)).transpose()?));
        self.held.retain(|held| held.strong_count() != 0);
        self.held.push(Rc::downgrade(&held));
        self.fit(replay);
        Ok(held)
    }

    /// Shared memory is copied at once, and not as it changes.
    fn may_fit(&self, replay: &Replay) -> bool {
        replay.machine.objects.changeable_bytes() <= self.cap
    }

    fn save(&mut self, replay: &mut Replay) -> Result<Rc<Saved>, ReplayError> {
        self.bound += replay.machine.unsaved_bytes();
        let saved = replay.save()?;
        self.bound += saved.machine.objects.footprint();
        Ok(Rc::new(saved))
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
        while (self.all.len() > most || self.memories().len() > most_helpers)
            && self.drop_one(here).is_some()
        {}
    }

    /// Gives up checkpoints until what the rest may come to hold fits.
    fn fit(&mut self, replay: &Replay) {
        if self.bound <= self.cap {
            return;
        }
        self.bound = self.footprint() + replay.machine.usage().proportional;
        while self.bound > if self.all.len() > MANY { self.cap / 4 * 3 } else { self.cap }
            && let Some(saved) = self.drop_one(replay.spot())
        {
            let spaces = saved.machine.spaces.values().map(|(memory, _)| memory);
            let freed =
                spaces.filter(|it| Rc::strong_count(it) == 1).map(|it| it.usage().exclusive);
            self.bound = self
                .bound
                .saturating_sub(freed.sum::<u64>() + saved.machine.objects.exclusive_bytes());
        }
        self.inspection = (self.bound > self.cap).then(Instant::now);
    }

    /// Gives up the last checkpoints too, before what they hold passes the cap.
    fn inspect(&mut self, replay: &Replay) {
        let live = replay.machine.usage();
        let held = (self.footprint() + live.proportional).saturating_sub(live.whole);
        let room = self.cap.saturating_sub(held);
        self.inspection =
            Some(Instant::now() + Duration::from_millis(room / MOST_COPIED_PER_MILLISECOND));
        if room < self.cap / 8 {
            self.all.retain(|moment, _| self.pinned.contains(moment));
            self.held
                .drain(..)
                .filter_map(|held| held.upgrade())
                .for_each(|held| drop(held.take()));
            self.inspection = None;
        }
    }

    fn states(&self) -> impl Iterator<Item = Rc<Saved>> {
        let held = self.held.iter().filter_map(|held| held.upgrade()?.borrow().clone());
        self.all.values().cloned().chain(held)
    }

    /// Each frozen space, once.
    fn memories(&self) -> BTreeMap<usize, Rc<Memory>> {
        let spaces = self.states().flat_map(|saved| saved.machine.spaces.clone().into_values());
        spaces.map(|(memory, _)| (Rc::as_ptr(&memory).addr(), memory)).collect()
    }

    fn footprint(&self) -> u64 {
        let private: u64 = self.memories().values().map(|it| it.usage().proportional).sum();
        private + self.states().map(|saved| saved.machine.objects.footprint()).sum::<u64>()
    }

    fn drop_one(&mut self, here: Spot) -> Option<Rc<Saved>> {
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
        least.and_then(|index| self.all.remove(&spots[index].moment))
    }
}
