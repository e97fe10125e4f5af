//! Who runs next in a simulation: always the ready thread of the highest priority.
//!
//! This is PCT (Burckhardt and others, ASPLOS 2010). Threads start with random priorities, and one
//! that is preempted falls below all others. So does one that yields or uses up its quantum, which
//! keeps a loop that waits for another thread from starving it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{Pid, Ticks};

use super::plan::{Plan, Purpose};
use crate::scheduler::{EnqueueReason, Policy, PreemptionPoint};

/// How many ranks a new thread chooses from, at the least.
const SPREAD: u64 = 1 << 10;

/// The kernel holds one handle on it as its policy, and the simulation another.
#[derive(Clone)]
pub struct Priorities(Rc<RefCell<Ranking>>);

#[derive(Default)]
struct Ranking {
    plan: Plan,
    /// The lowest goes first.
    ranks: BTreeMap<Pid, u64>,
    ready: BTreeSet<(u64, Pid)>,
    /// Threads that do not run until then, even if no other can.
    held: BTreeSet<(Duration, Pid)>,
    /// No new thread ranks before this. It rises, so that a stream of them starves no old one.
    first_rank: u64,
    last_rank: u64,
    /// The ready thread that goes next, whatever its rank.
    picked: Option<(u64, Pid)>,
}

impl Ranking {
    fn rank(&mut self, tid: Pid) -> u64 {
        *self.ranks.entry(tid).or_insert_with(|| {
            self.first_rank += 1;
            self.last_rank = self.last_rank.max(self.first_rank + SPREAD);
            let mut random = self.plan.random(Purpose::Priority, &[tid.0.cast_unsigned().into()]);
            random.u64(self.first_rank..self.last_rank)
        })
    }

    fn make_ready(&mut self, tid: Pid) {
        let rank = self.rank(tid);
        self.ready.insert((rank, tid));
    }

    fn release(&mut self, now: Duration) {
        while let Some(&(until, tid)) = self.held.first()
            && until <= now
        {
            self.held.pop_first();
            self.make_ready(tid);
        }
    }
}

impl Priorities {
    pub fn new(plan: &Plan) -> Self {
        Self(Rc::new(RefCell::new(Ranking { plan: plan.clone(), ..Ranking::default() })))
    }

    /// Gives every thread the priority that it starts with under another plan. None is held.
    pub fn restart(&self, plan: &Plan) {
        let ranking = &mut *self.0.borrow_mut();
        let old = std::mem::replace(ranking, Ranking { plan: plan.clone(), ..Ranking::default() });
        let held = old.held.into_iter().map(|(_, tid)| tid);
        old.ready.into_iter().map(|(_, tid)| tid).chain(held).for_each(|it| ranking.make_ready(it));
    }

    /// Whether another thread should have the turn of the running one.
    pub fn is_outranked(&self, tid: Pid, now: Duration) -> bool {
        let mut ranking = self.0.borrow_mut();
        ranking.release(now);
        let rank = ranking.rank(tid);
        ranking.ready.first().is_some_and(|&first| first < (rank, tid))
    }

    /// Gives the running thread a new priority at random.
    pub fn redraw(&self, tid: Pid, random: &mut fastrand::Rng) {
        let ranking = &mut *self.0.borrow_mut();
        ranking.rank(tid);
        ranking.first_rank += 1;
        ranking.last_rank = ranking.last_rank.max(ranking.first_rank + SPREAD);
        ranking.ranks.insert(tid, random.u64(ranking.first_rank..ranking.last_rank));
    }

    pub fn ready(&self) -> u32 {
        u32::try_from(self.0.borrow().ready.len()).unwrap_or(u32::MAX)
    }

    /// Gives the next turn to the ready thread that has this many before it.
    pub fn pick(&self, place: u32) {
        let mut ranking = self.0.borrow_mut();
        ranking.picked = ranking.ready.iter().nth(place as usize).copied();
    }

    /// Keeps a thread that is ready from running.
    pub fn hold(&self, tid: Pid, until: Duration) {
        let mut ranking = self.0.borrow_mut();
        let rank = ranking.rank(tid);
        if ranking.ready.remove(&(rank, tid)) {
            ranking.held.insert((until, tid));
        }
    }
}

impl Policy for Priorities {
    fn add(&mut self, tid: Pid, why: EnqueueReason, _now: Duration) {
        let ranking = &mut *self.0.borrow_mut();
        if matches!(why, EnqueueReason::Spent | EnqueueReason::Spinning | EnqueueReason::Yielded) {
            ranking.last_rank += 1;
            ranking.ranks.insert(tid, ranking.last_rank);
        }
        ranking.make_ready(tid);
    }

    fn remove(&mut self, tid: Pid) {
        let mut ranking = self.0.borrow_mut();
        if let Some(rank) = ranking.ranks.remove(&tid) {
            ranking.ready.remove(&(rank, tid));
            ranking.held.retain(|&(_, held)| held != tid);
        }
    }

    /// The simulation ends turns by its own count, and has one at a time.
    fn next(&mut self, now: Duration, _: &dyn Fn(Pid) -> bool) -> Option<(Pid, Ticks)> {
        let mut ranking = self.0.borrow_mut();
        ranking.release(now);
        let picked = ranking.picked.take().and_then(|picked| ranking.ready.take(&picked));
        picked.or_else(|| ranking.ready.pop_first()).map(|(_, tid)| (tid, Ticks(u64::MAX)))
    }

    fn holds_until(&self) -> Option<Duration> {
        self.0.borrow().held.first().map(|&(until, _)| until)
    }

    fn switches_at(&mut self, _tid: Pid, _juncture: PreemptionPoint) -> bool {
        false
    }

    fn extra_instructions(&mut self) -> u32 {
        0
    }
}
