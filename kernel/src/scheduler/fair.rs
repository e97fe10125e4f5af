//! The ordinary policy: threads take turns in order, whatever their process.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hindsight_vmm::{Pid, Ticks};

use super::policy::{
    EnqueueReason, LONGEST_TURN, Policy, PreemptionPoint, random_extra_instructions,
};

/// A thread's turns may be this much longer for each that it has used up or waited after. So short-lived threads
/// interleave finely, which exposes races, and long computations are rarely interrupted.
const TURN_GROWTH: u64 = 1 << 10;

pub struct Fair {
    random: fastrand::Rng,
    queue: VecDeque<Pid>,
    /// The turns that each thread has used up or waited after, since it last spun or started a thread.
    spent: BTreeMap<Pid, u64>,
}

impl Fair {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { random, queue: VecDeque::new(), spent: BTreeMap::new() }
    }
}

impl Policy for Fair {
    fn add(&mut self, tid: Pid, why: EnqueueReason, _now: Duration) {
        match why {
            EnqueueReason::Spent | EnqueueReason::Woken => *self.spent.entry(tid).or_default() += 1,
            EnqueueReason::Spinning => drop(self.spent.remove(&tid)),
            EnqueueReason::Alone | EnqueueReason::Started | EnqueueReason::Yielded => {}
        }
        self.queue.push_back(tid);
    }

    fn remove(&mut self, tid: Pid) {
        self.queue.retain(|&queued| queued != tid);
        self.spent.remove(&tid);
    }

    fn next(&mut self, _now: Duration, may_run: &dyn Fn(Pid) -> bool) -> Option<(Pid, Ticks)> {
        let tid = self.queue.remove(self.queue.iter().position(|&tid| may_run(tid))?)?;
        let grown = (self.spent.get(&tid).unwrap_or(&0) + 2).saturating_mul(TURN_GROWTH);
        Some((tid, Ticks(self.random.u64(1..=grown.min(LONGEST_TURN)))))
    }

    fn is_uncontested(&self, is_rival: &dyn Fn(Pid) -> bool) -> bool {
        !self.queue.iter().any(|&tid| is_rival(tid))
    }

    fn is_fair(&self) -> bool {
        true
    }

    fn switches_at(&mut self, tid: Pid, point: PreemptionPoint) -> bool {
        if point == PreemptionPoint::NewThread {
            self.spent.remove(&tid);
            return self.random.bool();
        }
        false
    }

    fn extra_instructions(&mut self) -> u32 {
        random_extra_instructions(&mut self.random)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest of many turns of a thread that always ends them for the same reason.
    fn longest_turn(why: EnqueueReason) -> u64 {
        let mut fair = Fair::new(1);
        let turns = (0..500).map(|_| {
            fair.add(Pid(1), why, Duration::ZERO);
            fair.next(Duration::ZERO, &|_| true).unwrap().1.0
        });
        turns.max().unwrap()
    }

    #[test]
    fn turns_grow_for_work_and_not_for_spinning() {
        assert!(longest_turn(EnqueueReason::Spent) > 100 * TURN_GROWTH);
        assert!(longest_turn(EnqueueReason::Spinning) <= 2 * TURN_GROWTH);
    }
}
