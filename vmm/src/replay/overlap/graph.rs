//! Which of a window's tasks must come before which.
//!
//! A task waits for the last one of each group that it concerns, and for the last that has changed an object that it
//! uses. Spaces that join a group stay in it for the rest of the window.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::{AddrRange, Content, Effect, ObjectId, SpaceId, ThreadId, UserAddr};

use crate::machine::Machine;
use crate::regions::{Region, RegionMap, USER_RANGE};

#[derive(Default)]
pub struct Graph {
    threads: BTreeMap<ThreadId, SpaceId>,
    /// What each space maps of the objects that can change.
    views: BTreeMap<SpaceId, RegionMap>,
    fixed: BTreeSet<ObjectId>,
    lent: BTreeMap<ObjectId, SpaceId>,
    /// For a space that has joined another's group, that other.
    leaders: BTreeMap<SpaceId, SpaceId>,
    /// By the groups' leaders.
    last_in_group: BTreeMap<SpaceId, usize>,
    last_change: BTreeMap<ObjectId, usize>,
    /// The tasks that need each object to exist.
    users: BTreeMap<ObjectId, Vec<usize>>,
    /// The tasks that another waits for, although they are still the last of their groups.
    awaited: BTreeSet<usize>,
    /// The task that is being added, and those that it waits for.
    task: usize,
    waits: Vec<usize>,
}

impl Graph {
    pub fn new(machine: &Machine) -> Self {
        let fixed = machine.objects.iter().filter(|(_, object, _)| object.is_fixed());
        let mut graph = Self {
            threads: machine.threads().map(|it| (it.info.id, it.info.space)).collect(),
            fixed: fixed.map(|(id, ..)| id).collect(),
            lent: machine.objects.lent().clone(),
            ..Self::default()
        };
        for (space, memory) in
            machine.space_ids().filter_map(|it| Some((it, machine.memory(it).ok()?)))
        {
            let mut view = RegionMap::default();
            memory
                .regions()
                .iter()
                .filter(|it| graph.can_change(it))
                .for_each(|it| view.insert(it));
            graph.views.insert(space, view);
        }
        let stored_to = BTreeSet::from_iter(graph.views.values().flat_map(RegionMap::stored_to));
        stored_to.into_iter().for_each(|object| graph.connect(object));
        graph.last_in_group.clear();
        graph
    }

    pub fn space_of(&self, thread: ThreadId) -> Option<SpaceId> {
        self.threads.get(&thread).copied()
    }

    pub fn space_count(&self) -> usize {
        self.views.len()
    }

    pub fn last_in_group(&mut self, space: SpaceId) -> Option<usize> {
        let leader = self.leader(space);
        self.last_in_group.get(&leader).copied()
    }

    /// Whether no more may be added to a task that is the last of its group.
    pub fn is_awaited(&self, task: usize) -> bool {
        self.awaited.contains(&task)
    }

    /// A new task runs a thread of the space. Gives the task that it waits for.
    pub fn add_run(&mut self, task: usize, space: SpaceId) -> Option<usize> {
        let leader = self.leader(space);
        self.last_in_group.insert(leader, task)
    }

    /// The task then applies these effects. Gives those that it waits for before that.
    pub fn add_effects(&mut self, task: usize, effects: &[Effect]) -> Vec<usize> {
        (self.task, self.waits) = (task, Vec::new());
        effects.iter().for_each(|effect| self.add_effect(effect));
        self.waits.retain(|&other| other != task);
        std::mem::take(&mut self.waits)
    }

    fn add_effect(&mut self, effect: &Effect) {
        let thread = effect.thread().and_then(|thread| self.space_of(thread));
        effect.spaces().chain(thread).for_each(|space| self.concern(space));
        match *effect {
            Effect::Lend { object, to: Some(_) } if self.lent.contains_key(&object) => {
                self.take_back(object)
            }
            _ => effect.changed_object().into_iter().for_each(|object| self.change(object)),
        }
        match *effect {
            Effect::CreateThread { thread, space, .. } => drop(self.threads.insert(thread, space)),
            Effect::EndThread { thread } => drop(self.threads.remove(&thread)),
            Effect::CreateSpace { space } => drop(self.views.insert(space, RegionMap::default())),
            Effect::ForkSpace { space, parent } => {
                let view = self.views.get(&parent).cloned().unwrap_or_default();
                self.views.insert(space, RegionMap::default());
                view.iter().for_each(|region| self.map(space, region));
            }
            Effect::EndSpace { space, .. } | Effect::LoseSpace { space } => {
                self.unmap(space, USER_RANGE);
                self.views.remove(&space);
            }
            Effect::Map { space, range, protection, backing } => {
                self.unmap(space, range);
                self.map(space, Region { range, protection, backing });
            }
            Effect::Unmap { space, range } => drop(self.unmap(space, range)),
            Effect::Protect { space, range, protection } => {
                for region in self.unmap(space, range) {
                    self.map(space, Region { protection, ..region });
                }
            }
            Effect::Move { space, range, to } => {
                let carried = |at: UserAddr| (at.0 - range.start.0).saturating_add(to.0);
                let moved = self.unmap(space, range);
                self.unmap(space, AddrRange::new(to.0, to.0.saturating_add(range.len())));
                for region in moved {
                    let range =
                        AddrRange::new(carried(region.range.start), carried(region.range.end));
                    self.map(space, Region { range, ..region });
                }
            }
            Effect::CreateObject { object, content, .. } => {
                self.fixed.remove(&object);
                self.fixed.extend(matches!(content, Content::Fixed(_)).then_some(object));
                self.follow_changes(object);
            }
            Effect::ReleaseObject { object } => {
                self.waits.extend(self.users.remove(&object).unwrap_or_default());
                self.follow_changes(object);
            }
            Effect::Lend { object, to: Some(space) } => drop(self.lent.insert(object, space)),
            Effect::Lend { object, to: None } => {
                // All that map it may now load from it, and must find what it was last given.
                self.lent.remove(&object);
                self.change(object);
                self.connect(object);
            }
            _ => {}
        }
    }

    fn leader(&mut self, space: SpaceId) -> SpaceId {
        let chain = std::iter::successors(Some(space), |it| self.leaders.get(it).copied());
        let leader = chain.last().unwrap_or(space);
        self.leaders.entry(space).and_modify(|it| *it = leader);
        leader
    }

    fn concern(&mut self, space: SpaceId) {
        let earlier = self.add_run(self.task, space);
        self.waits.extend(earlier);
    }

    fn viewers(&self, object: ObjectId) -> Vec<SpaceId> {
        self.views.iter().filter(|(_, view)| view.shows(object)).map(|(&space, _)| space).collect()
    }

    fn change(&mut self, object: ObjectId) {
        let users = self.lent.get(&object).map_or_else(|| self.viewers(object), |&it| vec![it]);
        users.into_iter().for_each(|space| self.concern(space));
        self.follow_changes(object);
    }

    /// The space that has a lent object must be done with it. What that does next need not wait, as it no longer uses it.
    fn take_back(&mut self, object: ObjectId) {
        let last = self.lent.get(&object).copied().and_then(|holder| self.last_in_group(holder));
        self.waits.extend(last);
        self.awaited.extend(last);
        self.follow_changes(object);
    }

    /// The task comes after the object's last change, and before its next.
    fn follow_changes(&mut self, object: ObjectId) {
        self.waits.extend(self.last_change.insert(object, self.task));
    }

    fn can_change(&self, region: &Region) -> bool {
        region.object().is_some_and(|(object, _)| !self.fixed.contains(&object))
    }

    fn map(&mut self, space: SpaceId, region: Region) {
        let Some((object, offset)) = region.object() else { return };
        self.waits.extend(self.last_change.get(&object));
        self.users.entry(object).or_default().push(self.task);
        // The machine refuses any other.
        let is_sound = !region.range.is_empty() && offset.checked_add(region.range.len()).is_some();
        if is_sound && self.can_change(&region) {
            self.views.entry(space).and_modify(|view| view.insert(region));
            self.connect(object);
        }
    }

    /// Gives what the space has lost.
    fn unmap(&mut self, space: SpaceId, range: AddrRange) -> Vec<Region> {
        let lost = self.views.get_mut(&space).map(|view| view.remove(range)).unwrap_or_default();
        lost.iter().filter_map(Region::object).for_each(|(object, _)| self.follow_changes(object));
        lost
    }

    /// Makes one group of the spaces that map the object, if one of them can store to it at any time.
    fn connect(&mut self, object: ObjectId) {
        if self.lent.contains_key(&object) || !self.views.values().any(|it| it.stores_to(object)) {
            return;
        }
        let leaders =
            BTreeSet::from_iter(self.viewers(object).into_iter().map(|it| self.leader(it)));
        leaders.iter().for_each(|&leader| self.concern(leader));
        if let Some(&first) = leaders.first() {
            self.leaders.extend(leaders.into_iter().skip(1).map(|other| (other, first)));
        }
    }
}
