//! The runs that have reached something new, and the choice of what to try next.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use hindsight_detectors::{Comparison, Observation};
use hindsight_kernel::{Choice, FaultsFrom, Plan, Purpose};

use super::aims::Targets;
use super::mutation;
use crate::Trial;
use crate::pool::Task;
use crate::trial::hash_of;

const MOST_KEPT: usize = 256;
const MOST_GUESSES: usize = 512;
const MOST_TOKENS: usize = 1024;
/// To observe a run costs a few times what the run does. So of those that take N times this long, one in N is observed.
const OBSERVED_TIME: Duration = Duration::from_millis(20);
/// After so many observations with no new code, fewer are made.
const STALE: u32 = 32;

/// What one run has taught.
pub struct Lesson {
    run: Kept,
    /// A hash for each `VASSERT_SOMETIMES` that held.
    held: BTreeSet<u64>,
    is_observed: bool,
    has_failed: bool,
    timing: Timing,
}

#[derive(Clone, Copy, Default)]
struct Timing {
    elapsed: Duration,
    running: Duration,
    /// When faults are to begin, if it has used an SDK.
    faults_from: Option<FaultsFrom>,
}

/// A run from which others branch.
pub struct Kept {
    pub plan: Plan,
    pub choices: Vec<Choice>,
    pub system_calls: u64,
    pub seen: Observation,
}

impl Kept {
    /// How many copies of its input may be held or searched, up to `most`.
    fn room_for(&self, most: usize) -> usize {
        const MOST_BYTES: usize = 128 << 20;
        (MOST_BYTES / self.plan.input.as_ref().map_or(1, |it| it.len().max(1))).clamp(8, most)
    }
}

impl Lesson {
    pub fn of(trial: &mut Trial) -> Self {
        let (outcome, observation) = (&trial.outcome, trial.observation.take());
        let from =
            outcome.sdk.setup.map_or(FaultsFrom::Time(Duration::ZERO), |_| FaultsFrom::Setup);
        Self {
            held: trial.sites.iter().filter(|it| it.held != 0).map(|it| hash_of(&it.id)).collect(),
            is_observed: observation.is_some(),
            has_failed: trial.failure.is_some(),
            timing: Timing {
                elapsed: outcome.elapsed,
                running: outcome.running_time,
                faults_from: (!outcome.sdk.lines.is_empty()).then_some(from),
            },
            run: Kept {
                plan: trial.plan.clone(),
                choices: outcome.choices.clone(),
                system_calls: outcome.system_calls,
                seen: observation.unwrap_or_default(),
            },
        }
    }
}

#[derive(Default)]
pub struct Corpus {
    kept: VecDeque<Kept>,
    features: BTreeSet<u64>,
    targets: Targets,
    /// Each instruction with each value that it has compared with, and each constant string.
    compared: BTreeSet<(u64, u64)>,
    tokens: BTreeSet<Vec<u8>>,
    /// Plans that should satisfy a comparison which is new. The last is the likeliest.
    guesses: VecDeque<Plan>,
    /// That of the first run, which has no faults.
    first: Option<Timing>,
    last_running_time: Duration,
    stale: u32,
}

impl Corpus {
    pub fn absorb(&mut self, Lesson { mut run, held, is_observed, has_failed, timing }: Lesson) {
        self.first.get_or_insert(timing);
        self.last_running_time = timing.running;
        let mut add = |features: BTreeSet<u64>| {
            features.into_iter().fold(false, |is_new, it| self.features.insert(it) | is_new)
        };
        let has_new_code = add(std::mem::take(&mut run.seen.code)) | add(held);
        let has_new_order = add(std::mem::take(&mut run.seen.orders));
        self.stale = if has_new_code { 0 } else { self.stale.saturating_add(is_observed.into()) };
        self.targets.add(&run.seen.conflicts);
        if !has_failed && (has_new_code || has_new_order) {
            self.guess_from(&run);
            self.kept.drain(..self.kept.len().saturating_sub(run.room_for(MOST_KEPT) - 1));
            self.kept.push_back(run);
        }
    }

    /// What the run did last comes first, until there is no room.
    fn guess_from(&mut self, run: &Kept) {
        let (most, mut new) = (run.room_for(MOST_GUESSES), Vec::new());
        let comparisons = run.seen.comparisons.iter().rev().take(run.room_for(usize::MAX));
        for &Comparison { rip, len, operands: [first, second] } in comparisons {
            for (had, wanted) in [(first, second), (second, first)] {
                if new.len() < most && !self.compared.contains(&(rip, wanted)) {
                    let guesses = mutation::with_value(run, len, had, wanted);
                    self.compared.extend((!guesses.is_empty()).then_some((rip, wanted)));
                    new.extend(guesses.into_iter().rev());
                }
            }
        }
        for token in run.seen.tokens.iter().rev() {
            if new.len() < most
                && self.tokens.len() < MOST_TOKENS
                && self.tokens.insert(token.clone())
            {
                new.extend(mutation::with_token(run, token).into_iter().rev());
            }
        }
        self.guesses.extend(new.into_iter().rev());
        self.guesses.drain(..self.guesses.len().saturating_sub(most));
    }

    /// `seeded` is the plan that an unguided search would have.
    pub fn plan(&mut self, number: u64, seeded: Plan) -> Task {
        let mut random = seeded.random(Purpose::Search, &[]);
        let seeded = self.with_limits(seeded, &mut random);
        let is_plain = random.u8(..if seeded.input.is_some() { 8 } else { 4 }) == 0;
        let guided = if is_plain { None } else { self.guided(&seeded, &mut random) };
        let has_values =
            self.kept.back().is_none_or(|it| it.plan.input.is_some() || !it.choices.is_empty());
        let cost = self.last_running_time.as_nanos() / OBSERVED_TIME.as_nanos();
        let interval = match has_values {
            true => cost / 16,
            false => cost.max(1) * if self.stale >= STALE { 8 } else { 1 },
        };
        let is_observed = match self.first {
            Some(_) => random.u128(..interval.clamp(1, 64)) == 0,
            None => number < 2,
        };
        Task { plan: guided.unwrap_or(seeded), is_observed }
    }

    /// The first run has no faults. It shows what they must wait for, and over how long they should be spread.
    fn with_limits(&self, mut plan: Plan, random: &mut Rng) -> Plan {
        let limits = &mut plan.limits;
        match self.first {
            _ if plan.faults.is_empty() => {}
            None => limits.most = Some(0),
            Some(Timing { elapsed, faults_from, .. }) => {
                limits.from = limits.from.or(faults_from);
                let begins_in_time =
                    !matches!(limits.from, Some(FaultsFrom::Time(from)) if from >= elapsed / 2);
                if limits.until.is_none()
                    && begins_in_time
                    && elapsed >= Duration::from_secs(1)
                    && random.bool()
                {
                    let millis = elapsed.as_millis() * random.u128(3..=4) / 4;
                    limits.until = u64::try_from(millis).ok().map(Duration::from_millis);
                }
            }
        }
        plan
    }

    fn guided(&mut self, seeded: &Plan, random: &mut Rng) -> Option<Plan> {
        if random.u8(..4) != 0 && !self.guesses.is_empty() {
            let guess = self.guesses.pop_back()?;
            return Some(with_faults_of(seeded, guess));
        }
        // The latest have come furthest.
        let latest = self.kept.len().checked_sub(1)?;
        let back =
            if random.bool() { random.usize(..=latest.min(2)) } else { random.usize(..=latest) };
        let parent = &self.kept[latest - back];
        let weights = [
            6 * u32::from(parent.plan.input.is_some()),
            4 * u32::from(!parent.choices.is_empty()),
            3 * u32::from(!parent.seen.conflicts.is_empty()),
            3 * u32::from(!self.targets.is_empty()),
            1 + 2 * u32::from(!seeded.faults.is_empty()),
        ];
        let mut left = random.u32(..weights.iter().sum::<u32>());
        let plan = match weights
            .iter()
            .position(|&it| left.checked_sub(it).map(|it| left = it).is_none())?
        {
            0 => mutation::with_other_input(parent, &self.tokens, random),
            1 => mutation::with_other_choices(parent, random),
            2 => self.targets.aim(parent.plan.clone(), Some(&parent.seen.conflicts), random),
            3 => {
                // Other preemptions are slow to find, and would only get in the way.
                let only = (seeded.faults.is_empty() && random.u8(..4) != 0).then(BTreeSet::new);
                let mut plan = Plan { only, ..seeded.clone() };
                let has_burst = random.bool() && self.targets.burst(&mut plan, random);
                if has_burst { plan } else { self.targets.aim(plan, None, random) }
            }
            _ => branch(parent, seeded, random)?,
        };
        Some(with_faults_of(seeded, plan))
    }
}

/// What comes from the first run would have no faults.
fn with_faults_of(seeded: &Plan, mut plan: Plan) -> Plan {
    if plan.limits.most == Some(0) {
        plan.limits = seeded.limits;
    }
    plan
}

/// The same up to some system call, and from there on with other decisions and choices.
fn branch(parent: &Kept, seeded: &Plan, random: &mut Rng) -> Option<Plan> {
    const MOST_BRANCHES: usize = 16;
    let (mut plan, call) = (parent.plan.clone(), random.u64(..=parent.system_calls));
    plan.branches.split_off(&call);
    plan.branches.insert(call, seeded.seed);
    let has_decisions = !plan.faults.is_empty() || !parent.seen.conflicts.is_empty();
    (plan.branches.len() <= MOST_BRANCHES
        && plan.only.is_none()
        && (has_decisions || !parent.choices.is_empty()))
    .then_some(plan)
}
