//! The decisions of a run: which faults happen, and where threads are preempted.
//!
//! A decision is named by its kind, by whom it befalls, and by how many chances of that kind they
//! have had before. Whether it is taken and all its details are a hash of that name and the seed.
//! No generator is shared, so leaving one decision out changes no other.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hindsight_vmm::Aim;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Alloc,
    Eio,
    Enospc,
    ShortIo,
    Delay,
    Reset,
    Partition,
    Clock,
    Kill,
    PowerLoss,
    Pause,
    Corrupt,
}

impl Fault {
    pub const ALL: [Self; 12] = {
        use Fault::*;
        [
            Alloc, Eio, Enospc, ShortIo, Delay, Reset, Partition, Clock, Kill, PowerLoss, Pause,
            Corrupt,
        ]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Alloc => "alloc",
            Self::Eio => "eio",
            Self::Enospc => "enospc",
            Self::ShortIo => "short-io",
            Self::Delay => "delay",
            Self::Reset => "reset",
            Self::Partition => "partition",
            Self::Clock => "clock",
            Self::Kill => "kill",
            Self::PowerLoss => "power-loss",
            Self::Pause => "pause",
            Self::Corrupt => "corrupt",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|fault| fault.name() == name)
    }

    /// How many nodes there must be besides the checker for it to happen.
    pub fn needed_nodes(self) -> usize {
        match self {
            Self::Partition => 2,
            Self::Kill | Self::PowerLoss => 1,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Decision {
    /// `None` is a preemption.
    pub fault: Option<Fault>,
    /// A node's number for a fault, a thread's id for a preemption.
    pub subject: u32,
    pub chance: u64,
}

const PREEMPT: &str = "preempt";

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.fault.map_or(PREEMPT, Fault::name), self.subject, self.chance)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a decision is written as Hindsight prints it, such as eio:1:12 or preempt:1001:3")]
pub struct BadDecision;

impl FromStr for Decision {
    type Err = BadDecision;

    fn from_str(text: &str) -> Result<Self, BadDecision> {
        let [kind, subject, chance] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(BadDecision);
        };
        Ok(Self {
            fault: if kind == PREEMPT {
                None
            } else {
                Some(Fault::named(kind).ok_or(BadDecision)?)
            },
            subject: subject.parse().or(Err(BadDecision))?,
            chance: chance.parse().or(Err(BadDecision))?,
        })
    }
}

/// The way to take at each fork that is named, by its number.
pub type Script = BTreeMap<u64, u32>;

/// When faults may begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultsFrom {
    Time(Duration),
    /// When an SDK of Antithesis has said `setup_complete`.
    Setup,
}

/// Times are virtual, and count from the run's start.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultLimits {
    /// Without it they begin at once, but wait for the set-up as soon as an SDK shows itself.
    pub from: Option<FaultsFrom>,
    /// No outage lasts beyond it either.
    pub until: Option<Duration>,
    pub most: Option<u64>,
}

/// A call of `vassert_choose`: its thread, and how many that has made before.
pub type ChoiceName = (u32, u64);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub seed: u64,
    pub faults: BTreeSet<Fault>,
    /// If this is set, these decisions are taken and no others.
    pub only: Option<BTreeSet<Decision>>,
    /// If this is set, it is the schedule, and there are no other preemptions.
    pub script: Option<Script>,
    pub limits: FaultLimits,
    /// Further preemptions. Their passes count from when there is a second thread.
    pub aims: BTreeSet<Aim>,
    /// The choices that the seed does not make.
    pub choices: BTreeMap<ChoiceName, u32>,
    /// After so many system calls, decisions and choices come from another seed.
    pub branches: BTreeMap<u64, u64>,
    /// What stands in for the scenario's varied input.
    pub input: Option<Arc<[u8]>>,
}

/// What a generator is for, which keeps it apart from the others.
#[derive(Clone, Copy)]
pub enum Purpose {
    Entropy,
    Priority,
    Rate,
    Choice,
    Details,
    GuestChoice,
    Strategy,
    Timetable,
    Scheduling,
    Aim,
    /// For whoever varies plans.
    Search,
}

/// The finaliser of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl Plan {
    pub fn random(&self, purpose: Purpose, words: &[u64]) -> fastrand::Rng {
        let start = mix(mix(self.seed) ^ purpose as u64);
        fastrand::Rng::with_seed(words.iter().fold(start, |hash, &word| mix(hash ^ word)))
    }

    /// The seed of the world's random numbers.
    pub fn entropy(&self) -> u64 {
        self.random(Purpose::Entropy, &[]).u64(..)
    }

    /// Whether a chance of this fault counts as one.
    pub fn allows(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// The source of the decision's details, if it is taken. `is_due` is what a timetable says, if there is one.
    pub fn take(&self, decision: Decision, is_due: Option<bool>) -> Option<fastrand::Rng> {
        let kind = decision.fault.map_or(0, |fault| fault as u64 + 1);
        let name = [kind, decision.subject.into(), decision.chance];
        let is_taken = match (&self.only, is_due) {
            (Some(only), _) => only.contains(&decision),
            (None, Some(is_due)) => is_due,
            // Each seed has its own rate for each kind. It falls as the run goes on, so a short run
            // meets some decisions and a long one still gets to its end.
            (None, None) => {
                let gap = 1u64 << self.random(Purpose::Rate, &[kind]).u32(gap_exponents(decision));
                self.random(Purpose::Choice, &name).u64(..gap + decision.chance / 4) == 0
            }
        };
        is_taken.then(|| self.random(Purpose::Details, &name))
    }
}

/// At the start of a run one chance in `2^n` is taken, with `n` drawn from this range.
fn gap_exponents(decision: Decision) -> RangeInclusive<u32> {
    match decision.fault {
        None => 0..=3,
        Some(Fault::Kill | Fault::PowerLoss | Fault::Pause) => 2..=8,
        Some(Fault::Partition | Fault::Reset) => 2..=6,
        Some(_) => 1..=5,
    }
}

/// A number below `2^bits`, with each order of magnitude as likely as any other.
pub fn log_uniform(random: &mut fastrand::Rng, bits: u32) -> u64 {
    match random.u32(..=bits) {
        0 => 0,
        len => random.u64(1 << (len - 1)..1 << len),
    }
}

/// From `least` up to `2^bits` times as long.
pub fn some_time(random: &mut fastrand::Rng, least: Duration, bits: u32) -> Duration {
    least * u32::try_from(log_uniform(random, bits) + 1).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(plan: &Plan) -> Vec<(Decision, u64)> {
        let chances =
            (0..10_000).map(|chance| Decision { fault: Some(Fault::Eio), subject: 1, chance });
        chances.filter_map(|it| Some((it, plan.take(it, None)?.u64(..)))).collect()
    }

    #[test]
    fn leaving_out_a_decision_changes_no_other() {
        let mut plan = Plan { seed: 7, ..Plan::default() };
        let mut all = taken(&plan);
        assert!((5..60).contains(&all.len()), "{}", all.len());
        assert_ne!(all, taken(&Plan { seed: 8, ..Plan::default() }));
        all.remove(1);
        plan.only = Some(all.iter().map(|&(decision, _)| decision).collect());
        assert_eq!(taken(&plan), all);
    }

    #[test]
    fn decisions_are_read_as_they_are_written() {
        for text in ["power-loss:2:31", "preempt:1001:0"] {
            assert_eq!(text.parse::<Decision>().unwrap().to_string(), text);
        }
        assert!(
            ["", "eio:1", "fire:1:2", "eio:-1:2"].iter().all(|it| it.parse::<Decision>().is_err())
        );
    }
}
