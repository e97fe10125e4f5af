//! The policy of `record --chaos`, which is unfair on purpose, though never for long.
//!
//! The run is cut into epochs. Each has its own length of turns, its own readiness to switch at
//! system calls, and its own strict priorities. Besides, a thread is now and then held back even
//! while no other can run, as on an overloaded machine, so that sleeps and timeouts overtake it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use hindsight_vmm::{Pid, Ticks};

use super::policy::{EnqueueReason, Policy, PreemptionPoint, random_extra_instructions};

// The next four are ranges of exponents: a value is two to a power drawn from its range.
const EPOCH_TICKS: RangeInclusive<u32> = 12..=21;
const LONGEST_TURN_TICKS: RangeInclusive<u32> = 9..=18;
const SYSCALLS_PER_SWITCH: RangeInclusive<u32> = 0..=8;
const HOLD_MICROS: RangeInclusive<u32> = 10..=20;

/// The least that a turn takes from its epoch, so that an epoch has a bounded number of them.
const LEAST_TURN_COST: u64 = 1 << 10;
/// One thread in this many is held back as it starts, and one in this many at any other turn.
const STARTS_PER_HOLD: u32 = 3;
const TURNS_PER_HOLD: u32 = 32;
/// Each hold is followed by this many times its length without one, which bounds the slowdown.
const CALM_PER_HOLD: u32 = 3;

pub struct Chaos {
    random: fastrand::Rng,
    /// In order of arrival.
    ready: VecDeque<Pid>,
    epoch: Epoch,
    /// The thread that is held back, and until when.
    held: Option<(Pid, Duration)>,
    calm_until: Duration,
}

#[derive(Default)]
struct Epoch {
    ticks_left: u64,
    longest_turn: u64,
    syscalls_per_switch: u64,
    /// How many priorities there are. Threads of the same one take turns.
    levels: u8,
    priorities: BTreeMap<Pid, u8>,
}

impl Chaos {
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            ready: VecDeque::new(),
            epoch: Epoch::default(),
            held: None,
            calm_until: Duration::ZERO,
        }
    }

    fn power_of_two(&mut self, exponents: RangeInclusive<u32>) -> u64 {
        1 << self.random.u32(exponents)
    }

    fn new_epoch(&mut self) -> Epoch {
        Epoch {
            ticks_left: self.power_of_two(EPOCH_TICKS),
            longest_turn: self.power_of_two(LONGEST_TURN_TICKS),
            syscalls_per_switch: self.power_of_two(SYSCALLS_PER_SWITCH),
            levels: 1 << self.random.u8(..4),
            priorities: BTreeMap::new(),
        }
    }

    /// The place in `ready` of the first thread of the highest priority.
    fn most_urgent(&mut self, may_run: &dyn Fn(Pid) -> bool) -> Option<usize> {
        let Self { random, ready, epoch: Epoch { priorities, levels, .. }, .. } = self;
        let mut rank = |tid| *priorities.entry(tid).or_insert_with(|| random.u8(..*levels));
        (0..ready.len())
            .filter(|&index| may_run(ready[index]))
            .min_by_key(|&index| rank(ready[index]))
    }
}

impl Policy for Chaos {
    fn add(&mut self, tid: Pid, why: EnqueueReason, now: Duration) {
        if why == EnqueueReason::Alone {
            return self.ready.push_back(tid);
        }
        // These are drawn even when the time forbids a hold, to keep later choices the seed's.
        let rarity = if why == EnqueueReason::Started { STARTS_PER_HOLD } else { TURNS_PER_HOLD };
        let wanted = self.random.u32(..rarity) == 0;
        let hold = Duration::from_micros(self.power_of_two(HOLD_MICROS));
        if wanted && self.held.is_none() && now >= self.calm_until {
            self.held = Some((tid, now + hold));
            self.calm_until = now + hold * (1 + CALM_PER_HOLD);
            return;
        }
        if why == EnqueueReason::Spinning {
            self.epoch.priorities.insert(tid, u8::MAX);
        }
        self.ready.push_back(tid);
    }

    fn remove(&mut self, tid: Pid) {
        self.ready.retain(|&ready| ready != tid);
        self.held.take_if(|(held, _)| *held == tid);
        self.epoch.priorities.remove(&tid);
    }

    fn next(&mut self, now: Duration, may_run: &dyn Fn(Pid) -> bool) -> Option<(Pid, Ticks)> {
        self.ready.extend(self.held.take_if(|(_, until)| *until <= now).map(|(tid, _)| tid));
        let first = self.ready.iter().position(|&tid| may_run(tid))?;
        let index = if self.epoch.ticks_left == 0 {
            // Each epoch starts with the thread that has waited longest, so none waits for ever.
            self.epoch = self.new_epoch();
            first
        } else {
            self.most_urgent(may_run)?
        };
        let ticks = self.random.u64(1..=self.epoch.longest_turn);
        self.epoch.ticks_left = self.epoch.ticks_left.saturating_sub(ticks.max(LEAST_TURN_COST));
        Some((self.ready.remove(index)?, Ticks(ticks)))
    }

    fn holds_until(&self) -> Option<Duration> {
        self.held.map(|(_, until)| until)
    }

    fn heeds_syscalls(&self) -> bool {
        true
    }

    fn switches_at(&mut self, _tid: Pid, point: PreemptionPoint) -> bool {
        match point {
            PreemptionPoint::Syscall => {
                self.random.u64(..self.epoch.syscalls_per_switch.max(1)) == 0
            }
            PreemptionPoint::NewThread => self.random.bool(),
        }
    }

    fn extra_instructions(&mut self) -> u32 {
        random_extra_instructions(&mut self.random)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order of the turns of four threads that never block, with a millisecond for each.
    fn schedule(seed: u64) -> Vec<Pid> {
        let mut chaos = Chaos::new(seed);
        (1..=4).for_each(|tid| chaos.add(Pid(tid), EnqueueReason::Started, Duration::ZERO));
        let turns = (0..20_000).map(Duration::from_millis).filter_map(|now| {
            let (tid, _) = chaos.next(now, &|_| true)?;
            chaos.add(tid, EnqueueReason::Spent, now);
            Some(tid)
        });
        turns.collect()
    }

    #[test]
    fn the_seed_decides_the_schedule() {
        assert_eq!(schedule(1), schedule(1));
        assert_ne!(schedule(1), schedule(2));
    }

    #[test]
    fn every_thread_is_starved_for_a_while_and_none_for_ever() {
        for turns in (0..5).map(schedule) {
            for tid in (1..=4).map(Pid) {
                let longest_wait = turns.split(|&turn| turn == tid).map(<[Pid]>::len).max();
                assert!((100..10_000).contains(&longest_wait.unwrap()), "{longest_wait:?}");
            }
        }
    }
}
