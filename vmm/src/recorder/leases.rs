//! Which space may use each shadow.
//!
//! A shadow is often no more than a lock that is seldom taken, and each use of it is relayed anyway. So it joins
//! no groups, and is **lent** to one space at a time, unless it changes hands too often for that to pay.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hindsight_replay_log::{ObjectId, SpaceId};

use crate::regions::RegionMap;

/// An object that changes hands more often than this in a period is shared for a while, and each time for twice as long.
const MOST_HANDOVERS: u32 = 200;
const PERIOD: Duration = Duration::from_millis(50);
const SHORTEST_SHARING: Duration = Duration::from_millis(100);
const LONGEST_SHARING: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Leases {
    /// Groups run at the same time.
    pub are_wanted: bool,
    lent: BTreeMap<ObjectId, Lease>,
    /// The objects that are shared for a while, each with the end and the length of that.
    shared: BTreeMap<ObjectId, (Instant, Duration)>,
}

pub(super) struct Lease {
    pub holder: Option<SpaceId>,
    handovers: u32,
    since: Instant,
    /// For how long it would be shared.
    sharing: Duration,
}

/// What must happen before a space can use an object.
pub(super) enum Claim {
    Nothing,
    TakeFrom(Option<SpaceId>),
    ShareFor(Duration),
}

impl Lease {
    fn new(sharing: Duration) -> Self {
        Self { holder: None, handovers: 0, since: Instant::now(), sharing }
    }
}

impl Leases {
    /// A new shadow, which nobody maps yet.
    pub fn add(&mut self, object: ObjectId) {
        self.lent.extend(self.are_wanted.then(|| (object, Lease::new(SHORTEST_SHARING))));
    }

    pub fn get(&self, object: ObjectId) -> Option<&Lease> {
        self.lent.get(&object)
    }

    pub fn objects(&self) -> impl Iterator<Item = ObjectId> {
        self.lent.keys().copied()
    }

    pub fn forget(&mut self, object: ObjectId) -> Option<Lease> {
        self.shared.remove(&object);
        self.lent.remove(&object)
    }

    /// Whether the first can store to an object that the second can see meanwhile.
    pub fn reaches(&self, first: &RegionMap, second: &RegionMap) -> bool {
        first.stored_to().any(|object| !self.lent.contains_key(&object) && second.shows(object))
    }

    pub fn claim(&mut self, object: ObjectId, space: SpaceId) -> Claim {
        let lease = self.lent.get_mut(&object).filter(|it| it.holder != Some(space));
        let Some(lease) = lease else { return Claim::Nothing };
        let now = Instant::now();
        if now > lease.since + PERIOD {
            (lease.since, lease.handovers) = (now, 0);
        }
        lease.handovers += 1;
        match lease.handovers > MOST_HANDOVERS {
            true => Claim::ShareFor(lease.sharing),
            false => Claim::TakeFrom(lease.holder),
        }
    }

    pub fn hand_over(&mut self, object: ObjectId, space: SpaceId) {
        self.lent.entry(object).and_modify(|lease| lease.holder = Some(space));
    }

    /// The object's lease has just been forgotten.
    pub fn share_for(&mut self, object: ObjectId, time: Duration) {
        self.shared.insert(object, (Instant::now() + time, time));
    }

    /// The objects that have been shared for long enough, and how long that was.
    pub fn take_due(&mut self) -> Vec<(ObjectId, Duration)> {
        let now = LazyCell::new(Instant::now);
        let due = self.shared.extract_if(.., |_, (end, _)| *end <= *now);
        due.map(|(object, (_, time))| (object, time)).collect()
    }

    pub fn renew(&mut self, object: ObjectId, shared_for: Duration) {
        self.lent.insert(object, Lease::new(LONGEST_SHARING.min(2 * shared_for)));
    }
}
