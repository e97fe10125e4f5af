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
use hindsight_vmm::{Mark, ReplayError, ReplaySnapshot};
use rustix::process::{Resource, getrlimit};

use crate::seek::Filter;
use crate::session::{Checkpoint, ReplaySession};
use crate::{NEAR, Purpose};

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
pub type Held = RefCell<Option<Rc<Checkpoint>>>;

pub struct Checkpoints {
    /// The first is the start of the recording, and stays.
    all: BTreeMap<Moment, Rc<Checkpoint>>,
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
    pub fn new(start: Checkpoint, purpose: Purpose) -> Self {
        let (mark, now) = (start.mark, Instant::now());
        let all = BTreeMap::from([(mark.moment, Rc::new(start))]);
        let (pinned, cost) = (BTreeSet::from([mark.moment]), Duration::ZERO);
        let memory = rustix::system::sysinfo();
        let mut checkpoints = Self {
            all,
            pinned,
            held: Vec::new(),
            purpose,
            cost,
            began: now,
            due: now,
            since: mark.moment,
            cap: MOST_BYTES.min(memory.totalram.saturating_mul(memory.mem_unit.into()) / 4),
            bound: 0,
            inspection: None,
        };
        checkpoints.start_interval(mark);
        checkpoints
    }

    pub fn due(&self) -> Instant {
        self.inspection.map_or(self.due, |inspection| inspection.min(self.due))
    }

    /// The pages that a fork has shared cost many times the fork to copy again.
    pub fn start_interval(&mut self, here: Mark) {
        let interval = match self.purpose {
            Purpose::Debugging => Duration::from_millis(100).max(40 * self.cost),
            Purpose::Replaying => Duration::from_secs(1).max(200 * self.cost),
        };
        (self.began, self.since) = (Instant::now(), here.moment);
        self.due = self.began + interval;
    }

    pub fn first(&self) -> &Rc<Checkpoint> {
        self.all.values().next().expect("the first checkpoint stays")
    }

    /// Those that are not after `target`, latest first.
    pub fn before(&self, target: Moment) -> impl Iterator<Item = &Rc<Checkpoint>> {
        let earlier = self.all.range(..=target).rev().map(|(_, checkpoint)| checkpoint);
        earlier.filter(|checkpoint| checkpoint.snapshot.is_intact())
    }

    pub fn latest(&self, target: Moment, filter: Filter<'_>) -> Rc<Checkpoint> {
        self.before(target)
            .find(|checkpoint| filter(&checkpoint.history))
            .unwrap_or(self.first())
            .clone()
    }

    /// Takes none on a stretch that has one already.
    pub fn take_periodic(&mut self, session: &mut ReplaySession) -> Option<Rc<Checkpoint>> {
        if self.inspection.is_some_and(|inspection| inspection < self.due) {
            self.inspect(session);
            return None;
        }
        if self.latest(session.moment(), &|_| true).mark.moment > self.since {
            self.start_interval(session.mark());
            return None;
        }
        let share = if self.purpose == Purpose::Debugging { 4 } else { 20 };
        self.due = self.began + share * session.snapshot_penalty();
        let checkpoint = (Instant::now() >= self.due).then(|| self.take(session, false))?;
        while self.purpose == Purpose::Replaying
            && self.all.len() > MOST_IN_PASSING
            && self.drop_one(session.mark()).is_some()
        {}
        checkpoint
    }

    /// A checkpoint that the host has no room for is done without.
    pub fn take(&mut self, session: &mut ReplaySession, is_pinned: bool) -> Option<Rc<Checkpoint>> {
        let (start, here) = (Instant::now(), session.mark());
        // A search that began later in a moment would miss the stops at its start.
        let checkpoint = (!session.has_arrived() && (is_pinned || self.may_fit(session)))
            .then(|| self.save(session).ok())
            .flatten();
        self.cost = start.elapsed();
        if let Some(checkpoint) = &checkpoint {
            self.all.insert(here.moment, checkpoint.clone());
            self.pinned.extend(is_pinned.then_some(here.moment));
        }
        self.fit(session);
        self.thin(here);
        self.start_interval(here);
        checkpoint
    }

    pub fn hold(&mut self, session: &mut ReplaySession) -> Result<Rc<Held>, ReplayError> {
        let held =
            Rc::new(RefCell::new(self.may_fit(session).then(|| self.save(session)).transpose()?));
        self.held.retain(|held| held.strong_count() != 0);
        self.held.push(Rc::downgrade(&held));
        self.fit(session);
        Ok(held)
    }

    /// Shared memory is copied at once, and not as it changes.
    fn may_fit(&self, session: &ReplaySession) -> bool {
        session.shared_bytes() <= self.cap
    }

    fn save(&mut self, session: &mut ReplaySession) -> Result<Rc<Checkpoint>, ReplayError> {
        self.bound += session.unsaved_bytes();
        let checkpoint = session.save()?;
        self.bound += checkpoint.snapshot.object_bytes();
        Ok(Rc::new(checkpoint))
    }

    fn thin(&mut self, here: Mark) {
        self.all.retain(|_, checkpoint| checkpoint.snapshot.is_intact());
        let most = match self.purpose {
            Purpose::Debugging => MOST_WHEN_DEBUGGING,
            Purpose::Replaying => MOST_WHEN_REPLAYING,
        };
        // Each holds a descriptor.
        let descriptors = getrlimit(Resource::Nofile)
            .current
            .and_then(|it| it.try_into().ok())
            .unwrap_or(usize::MAX);
        let most_helpers = MOST_HELPERS.min(descriptors / 4);
        while (self.all.len() > most || self.measure(ReplaySnapshot::helper_count) > most_helpers)
            && self.drop_one(here).is_some()
        {}
    }

    /// Gives up checkpoints until what the rest may come to hold fits.
    fn fit(&mut self, session: &ReplaySession) {
        if self.bound <= self.cap {
            return;
        }
        self.bound = self.measure(ReplaySnapshot::footprint) + session.usage().proportional;
        while self.bound > if self.all.len() > MANY { self.cap / 4 * 3 } else { self.cap }
            && let Some(checkpoint) = self.drop_one(session.mark())
        {
            self.bound = self.bound.saturating_sub(checkpoint.snapshot.exclusive_bytes());
        }
        self.inspection = (self.bound > self.cap).then(Instant::now);
    }

    /// Gives up the last checkpoints too, before what they hold passes the cap.
    fn inspect(&mut self, session: &ReplaySession) {
        let live = session.usage();
        let held = (self.measure(ReplaySnapshot::footprint) + live.proportional)
            .saturating_sub(live.whole);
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

    /// Applies `measure` to the snapshots of all checkpoints and bookmarks.
    fn measure<T>(&self, measure: fn(&[&ReplaySnapshot]) -> T) -> T {
        let held: Vec<_> =
            self.held.iter().filter_map(|held| held.upgrade()?.borrow().clone()).collect();
        measure(&self.all.values().chain(&held).map(|it| &it.snapshot).collect::<Vec<_>>())
    }

    fn drop_one(&mut self, here: Mark) -> Option<Rc<Checkpoint>> {
        let marks: Vec<Mark> = self.all.values().map(|checkpoint| checkpoint.mark).collect();
        let loss = |index: usize| {
            let next = marks.get(index + 1).map_or(u64::MAX, |next| next.work);
            let gap = u128::from(next.saturating_sub(marks[index - 1].work));
            (gap << 16) / (u128::from(marks[index].work.abs_diff(here.work)) + u128::from(NEAR))
        };
        let least = (1..marks.len())
            .filter(|&index| marks[index] != here && !self.pinned.contains(&marks[index].moment))
            .min_by_key(|&index| loss(index))
            .filter(|_| marks.len() > FEWEST);
        least.and_then(|index| self.all.remove(&marks[index].moment))
    }
}
