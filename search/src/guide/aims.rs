//! Choosing the instructions before which to preempt, among those at which threads have met.

use std::collections::BTreeMap;

use fastrand::Rng;
use hindsight_detectors::Conflict;
use hindsight_kernel::{Plan, log_uniform};
use hindsight_vmm::{Aim, AimSite};

const MOST_PASSES_KEPT: usize = 64;
/// Most preemptions do no harm to another's effect, so a run tries up to 2 to this power at once.
const AIM_BITS: u32 = 4;
const MOST_AIMS: usize = 24;
/// Of so many instructions, the one is taken that has had the fewest tries for its rarity.
const DRAWS: usize = 4;
/// A burst preempts at each of up to 2 to this power of an instruction's passes in a row.
const BURST_BITS: u32 = 8;
/// An instruction that has met another thread so often is worth a burst.
const RECURRING: usize = 4;
/// A program's own instruction gets this many tries for one of a library's, as most mistakes are there.
const OWN_SHARE: u64 = 4;

pub type Conflicts = BTreeMap<AimSite, Conflict>;

#[derive(Default)]
pub struct Targets {
    /// Those of all runs.
    known: Conflicts,
    tries: BTreeMap<AimSite, u64>,
    /// By address.
    bursts: BTreeMap<u64, u64>,
}

/// The lower, the sooner it gets another try.
fn rank(tries: Option<&u64>, conflict: &Conflict) -> u64 {
    (1 + tries.unwrap_or(&0)) * if conflict.is_in_library { OWN_SHARE } else { 1 }
}

impl Targets {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn add(&mut self, conflicts: &Conflicts) {
        for (&site, conflict) in conflicts {
            let known = &mut self.known.entry(site).or_insert_with(|| conflict.clone()).passes;
            known.extend(conflict.passes.iter().take(MOST_PASSES_KEPT - known.len()));
        }
    }

    /// Preempts again and again at a few instructions, so that one run has many tries at a race which also needs the right
    /// state. Says false if no conflict recurs.
    pub fn burst(&mut self, plan: &mut Plan, random: &mut Rng) -> bool {
        let mut recurring =
            Vec::from_iter(self.known.iter().filter(|it| it.1.passes.len() >= RECURRING));
        random.shuffle(&mut recurring);
        recurring.sort_by_key(|it| rank(self.bursts.get(&it.0.address), it.1));
        for &(&site, conflict) in recurring.iter().take(random.usize(1..=DRAWS)) {
            *self.bursts.entry(site.address).or_default() += 1;
            let first = if random.bool() {
                random.choice(&conflict.passes)
            } else {
                conflict.passes.first()
            };
            let (first, count) =
                (*first.unwrap_or(&0), 1 << random.u32(BURST_BITS / 2..=BURST_BITS));
            plan.aims.extend((first..first + count).map(|passes| Aim { site, passes }));
        }
        !recurring.is_empty()
    }

    /// Adds aims to a plan. If it is that of an earlier run, its `own` conflicts say exactly where they lie.
    pub fn aim(&mut self, mut plan: Plan, own: Option<&Conflicts>, random: &mut Rng) -> Plan {
        let all = Vec::from_iter(own.unwrap_or(&self.known));
        let most_bits = all.len().max(1).ilog2().saturating_sub(2).min(AIM_BITS);
        let count = 1 + log_uniform(random, most_bits).max(log_uniform(random, most_bits));
        if plan.aims.len() >= MOST_AIMS / 2 {
            plan.aims.retain(|_| random.bool());
        }
        for _ in 0..count {
            let cost = |(site, conflict): &&(&AimSite, &Conflict)| {
                let rarity = 1 + conflict.passes.last().map_or(0, |it| (it + 1).ilog2());
                rank(self.tries.get(site), conflict) * u64::from(rarity)
            };
            let Some(&(&site, conflict)) =
                (0..DRAWS).filter_map(|_| random.choice(&all)).min_by_key(cost)
            else {
                break;
            };
            *self.tries.entry(site).or_default() += 1;
            plan.aims.extend(random.choice(&conflict.passes).map(|&passes| Aim { site, passes }));
        }
        plan
    }
}
