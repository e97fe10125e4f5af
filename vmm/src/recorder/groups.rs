//! Which threads must not run at the same time, and stopping those that something is about to concern.
//!
//! Two are in one **group** if they have one address space or one table of descriptors, or if one can store to an object
//! that the other maps. A shadow is often no more than a lock that is seldom taken, and each use of it is relayed
//! anyway. So it is **lent** to one space at a time instead, unless it changes hands too often for that to pay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hindsight_replay_log::{Backing, Effect, ObjectId, SpaceId, ThreadId};

use super::Recorder;
use crate::error::VmmError;
use crate::regions::RegionMap;

/// An object that changes hands more often than this in a period is shared for a while, and each time for twice as long.
const MOST_HANDOVERS: u32 = 200;
const PERIOD: Duration = Duration::from_millis(50);
const SHORTEST_SHARING: Duration = Duration::from_millis(100);
const LONGEST_SHARING: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Leases {
    /// Groups run at the same time.
    are_wanted: bool,
    lent: BTreeMap<ObjectId, Lease>,
    /// The objects that are shared for a while, each with the end and the length of that.
    shared: BTreeMap<ObjectId, (Instant, Duration)>,
}

struct Lease {
    holder: Option<SpaceId>,
    handovers: u32,
    since: Instant,
    /// For how long it would be shared.
    sharing: Duration,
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

    fn forget(&mut self, object: ObjectId) -> Option<Lease> {
        self.shared.remove(&object);
        self.lent.remove(&object)
    }

    /// Whether the first can store to an object that the second can see meanwhile.
    fn reaches(&self, first: &RegionMap, second: &RegionMap) -> bool {
        first.stored_to().any(|object| second.shows(object) && !self.lent.contains_key(&object))
    }
}

impl Recorder {
    /// Call before any guest runs. Says whether groups can run at the same time here.
    pub fn allow_parallel_runs(&mut self) -> bool {
        self.leases.are_wanted = self.machine.can_patch_cache();
        self.leases.are_wanted
    }

    pub fn are_in_one_group(&self, first: ThreadId, second: ThreadId) -> bool {
        let (Ok(first), Ok(second)) = (self.machine.thread(first), self.machine.thread(second))
        else {
            return false;
        };
        let mut tasks = first.task.iter().zip(&second.task);
        self.are_connected(first.info.space, second.info.space)
            || tasks.any(|(first, second)| first.shares_table(second))
    }

    fn are_connected(&self, first: SpaceId, second: SpaceId) -> bool {
        let shares = |first, second| {
            self.leases.reaches(first, second) || self.leases.reaches(second, first)
        };
        first == second
            || matches!((self.regions(first), self.regions(second)), (Ok(a), Ok(b)) if shares(a, b))
    }

    /// Ends the runs that could change what the space holds, or see it change.
    pub fn halt(&mut self, space: SpaceId) {
        self.halt_where(|recorder, run| recorder.are_connected(space, run.space));
    }

    /// The same for the thread's registers.
    pub(super) fn halt_thread(&mut self, thread: ThreadId) {
        let space = self.machine.thread(thread).ok().map(|it| it.info.space);
        self.halt_where(|_, run| Some(run.space) == space);
    }

    /// The same for an object.
    pub(super) fn halt_users(&mut self, object: ObjectId) {
        self.halt_where(|recorder, run| match recorder.leases.lent.get(&object) {
            Some(lease) => lease.holder == Some(run.space),
            None => recorder.regions(run.space).is_ok_and(|regions| regions.shows(object)),
        });
    }

    /// Ends the runs that the change would concern.
    pub(super) fn make_way_for(&mut self, effect: &Effect) -> Result<(), VmmError> {
        if let Effect::Map { backing: Backing::Private { object, .. }, .. } = *effect {
            self.share_for_good(object)?;
        }
        if !self.runs.is_empty() {
            effect.thread().into_iter().for_each(|thread| self.halt_thread(thread));
            effect.spaces().for_each(|space| self.halt(space));
            effect.changed_object().into_iter().for_each(|object| self.halt_users(object));
        }
        Ok(())
    }

    /// The space is about to use the object, so no other may if that is lent.
    pub(super) fn borrow(&mut self, space: SpaceId, object: ObjectId) -> Result<(), VmmError> {
        let lease = self.leases.lent.get_mut(&object).filter(|it| it.holder != Some(space));
        let Some(lease) = lease else { return Ok(()) };
        let (now, holder) = (Instant::now(), lease.holder);
        if now > lease.since + PERIOD {
            (lease.since, lease.handovers) = (now, 0);
        }
        lease.handovers += 1;
        if lease.handovers > MOST_HANDOVERS {
            let time = lease.sharing;
            self.share_for_good(object)?;
            self.leases.shared.insert(object, (now + time, time));
            return Ok(());
        }
        self.halt_users(object);
        if let Some(holder) = holder.filter(|&it| self.machine.memory(it).is_ok()) {
            self.machine.memory_mut(holder)?.withhold(object);
        }
        self.leases.lent.entry(object).and_modify(|lease| lease.holder = Some(space));
        self.note(Effect::Lend { object, to: Some(space) })
    }

    /// The same for all that it maps.
    pub(super) fn borrow_all(&mut self, space: SpaceId) -> Result<(), VmmError> {
        let regions = self.regions(space)?;
        let shown = self.leases.lent.keys().copied().filter(|&object| regions.shows(object));
        Vec::from_iter(shown).into_iter().try_for_each(|object| self.borrow(space, object))
    }

    /// From now on the object is used in ways that are not relayed.
    pub(super) fn share_for_good(&mut self, object: ObjectId) -> Result<(), VmmError> {
        let Some(lease) = self.leases.forget(object) else { return Ok(()) };
        self.halt_users(object);
        lease.holder.map_or(Ok(()), |_| self.note(Effect::Lend { object, to: None }))
    }

    /// The object has been released, or has lost a mapping.
    pub(super) fn end_lease_if_gone(&mut self, object: ObjectId) {
        if self.machine.objects.get(object).is_err() {
            self.leases.forget(object);
        }
    }

    /// Lends the objects again that have been shared for long enough.
    pub(super) fn renew_leases(&mut self) -> Result<(), VmmError> {
        let now = std::cell::LazyCell::new(Instant::now);
        let due = self.leases.shared.extract_if(.., |_, (end, _)| *end <= *now);
        for (object, (_, time)) in Vec::from_iter(due) {
            self.halt_users(object);
            let users = BTreeSet::from_iter(self.machine.views(object).map(|(space, _)| space));
            for &space in &users {
                self.machine.memory_mut(space)?.withhold(object);
            }
            self.leases.lent.insert(object, Lease::new(LONGEST_SHARING.min(2 * time)));
            users.first().map_or(Ok(()), |&space| self.borrow(space, object))?;
        }
        Ok(())
    }
}
