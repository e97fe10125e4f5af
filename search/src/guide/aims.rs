//! Choosing the instructions before which to preempt, among those at which threads have met.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use hindsight_kernel::{Plan, log_uniform};
use hindsight_vmm::Aim;

/// Each pass before an aim is a stop.
const MOST_PASSES: u64 = 4096;
const MOST_PASSES_KEPT: usize = 64;
/// Most preemptions do no harm to another's effect, so a run tries up to 2 to this power at once.
const AIM_BITS: u32 = 4;
const MOST_AIMS: usize = 24;
/// Of so many instructions, the one is taken that has had the fewest tries for its rarity.
const DRAWS: usize = 4;

pub type Conflicts = BTreeMap<u64, BTreeSet<u64>>;

#[derive(Default)]
pub struct Targets {
    /// Those of all runs.
    known: Conflicts,
    tries: BTreeMap<u64, u64>,
}

impl Targets {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn add(&mut self, conflicts: &Conflicts) {
        for (&address, passes) in conflicts.iter().filter(|it| it.1.first() < Some(&MOST_PASSES)) {
            let known = self.known.entry(address).or_default();
            known.extend(passes.range(..MOST_PASSES).take(MOST_PASSES_KEPT - known.len()));
        }
    }

    /// Adds aims to a plan. If it is that of an earlier run, its `own` conflicts say exactly where they lie.
    pub fn aim(&mut self, mut plan: Plan, own: Option<&Conflicts>, random: &mut Rng) -> Plan {
        let all = Vec::from_iter(
            own.unwrap_or(&self.known).iter().filter(|it| it.1.first() < Some(&MOST_PASSES)),
        );
        let most_bits = all.len().max(1).ilog2().saturating_sub(2).min(AIM_BITS);
        let count = 1 + log_uniform(random, most_bits).max(log_uniform(random, most_bits));
        if plan.aims.len() >= MOST_AIMS / 2 {
            plan.aims.retain(|_| random.bool());
        }
        for _ in 0..count {
            let cost = |(address, passes): &&(&u64, &BTreeSet<u64>)| {
                let rarity = 1 + passes.last().map_or(0, |it| (it + 1).ilog2());
                (1 + self.tries.get(address).unwrap_or(&0)) * u64::from(rarity)
            };
            let Some(&(&address, passes)) =
                (0..DRAWS).filter_map(|_| random.choice(&all)).min_by_key(cost)
            else {
                break;
            };
            *self.tries.entry(address).or_default() += 1;
            let passes = random.choice(Vec::from_iter(passes.range(..MOST_PASSES)));
            plan.aims.extend(passes.map(|&passes| Aim { address, passes }));
        }
        plan
    }
}
