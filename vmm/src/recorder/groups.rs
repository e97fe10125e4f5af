//! Which threads must not run at the same time, and stopping those that something is about to concern.
//!
//! Two are in one **group** if they have one address space or one table of descriptors, or if one can store to an object
//! that the other maps, unless that is [lent](super::leases).

use std::collections::BTreeSet;

use hindsight_replay_log::{Backing, Effect, ObjectId, SpaceId, ThreadId};

use super::Recorder;
use super::leases::Claim;
use crate::error::VmmError;
use crate::space::Memory;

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

    /// Whether their threads are in one group, whatever descriptors those have.
    pub fn are_connected(&self, first: SpaceId, second: SpaceId) -> bool {
        let shares = |first, second| {
            self.leases.reaches(first, second) || self.leases.reaches(second, first)
        };
        first == second
            || matches!((self.regions(first), self.regions(second)), (Ok(a), Ok(b)) if shares(a, b))
    }

    /// Ends the runs that could change what the space holds, or see it change. A snapshot gets what it is owed of the space.
    pub fn halt(&mut self, space: SpaceId) {
        self.halt_where(|recorder, run| recorder.are_connected(space, run.space));
        self.capture_if_owed(space);
    }

    /// The same for the thread's registers.
    pub(super) fn halt_thread(&mut self, thread: ThreadId) {
        let space = self.machine.thread(thread).ok().map(|it| it.info.space);
        self.halt_where(|_, run| Some(run.space) == space);
    }

    /// The same for an object.
    pub(super) fn halt_users(&mut self, object: ObjectId) {
        self.halt_where(|recorder, run| match recorder.leases.get(object) {
            Some(lease) => lease.holder == Some(run.space) && !run.may_go_direct,
            None => recorder.regions(run.space).is_ok_and(|regions| regions.shows(object)),
        });
    }

    /// Ends the runs that the change would concern.
    pub(super) fn make_way_for(&mut self, effect: &Effect) -> Result<(), VmmError> {
        if let Effect::Map { backing: Backing::Private { object, .. }, .. } = *effect {
            self.share_for_good(object)?;
        }
        self.owed_before(effect).into_iter().for_each(|space| self.halt(space));
        if !self.runs.is_empty() {
            effect.thread().into_iter().for_each(|thread| self.halt_thread(thread));
            effect.spaces().for_each(|space| self.halt(space));
            effect.changed_object().into_iter().for_each(|object| self.halt_users(object));
        }
        Ok(())
    }

    /// The space is about to use the object, so no other may if that is lent.
    pub(super) fn borrow(&mut self, space: SpaceId, object: ObjectId) -> Result<(), VmmError> {
        let holder = match self.leases.claim(object, space) {
            Claim::Nothing => return Ok(()),
            Claim::TakeFrom(holder) => holder,
            Claim::ShareFor(time) => {
                return self.share_for_good(object).map(|()| self.leases.share_for(object, time));
            }
        };
        self.halt_users(object);
        holder.map_or(Ok(()), |holder| self.withhold(holder, object))?;
        self.leases.hand_over(object, space);
        self.note(Effect::Lend { object, to: Some(space) })
    }

    /// A space that has no route may be running.
    fn withhold(&mut self, space: SpaceId, object: ObjectId) -> Result<(), VmmError> {
        if self.machine.memory(space).is_ok_and(Memory::has_routes) {
            self.machine.memory_mut(space)?.withhold(object);
        }
        Ok(())
    }

    /// Borrows all that the space maps.
    pub(super) fn borrow_all(&mut self, space: SpaceId) -> Result<(), VmmError> {
        let regions = self.regions(space)?;
        let shown = self.leases.objects().filter(|&object| regions.shows(object));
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
        for (object, time) in self.leases.take_due() {
            self.halt_users(object);
            let users = BTreeSet::from_iter(self.machine.views(object).map(|(space, _)| space));
            for &space in &users {
                self.withhold(space, object)?;
            }
            self.leases.renew(object, time);
            users.first().map_or(Ok(()), |&space| self.borrow(space, object))?;
        }
        Ok(())
    }
}
