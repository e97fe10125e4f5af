//! The failed assertions that are known, from this replay or from an earlier one.

use std::collections::BTreeSet;

use hindsight_replay_log::{Moment, Pid, Ticks};
use hindsight_vmm::{Failure, ReplayError, ReplayOptions, Site};
use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::session::{RunPlan, StopReason};
use crate::{Observer, Timeline};

const MOST_REPEATS: usize = 1000;
/// The checkpoints that go to disk for a failure are each this many times as far before it as the last.
const SPREAD: u64 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub moment: Moment,
    pub pid: Pid,
    pub tid: Pid,
    pub site: Site,
    pub failure: Failure,
}

#[derive(Serialize, Deserialize)]
pub struct Failures {
    limit: Ticks,
    /// Every assertion before this moment has been evaluated.
    covered: Moment,
    firsts: Vec<Found>,
    sites: BTreeSet<Site>,
    repeats: Vec<Found>,
}

fn name(options: ReplayOptions) -> String {
    options
        .checks
        .map_or_else(|| "failures".to_owned(), |checks| format!("failures-{:x}", checks.identity))
}

impl Failures {
    fn new(limit: Ticks) -> Self {
        let (firsts, sites, repeats) = Default::default();
        Self { limit, covered: Moment::after(0), firsts, sites, repeats }
    }

    pub fn load(disk: &Disk, options: ReplayOptions) -> Self {
        let name = name(options);
        let saved =
            disk.read_notes::<Self>(&name).filter(|saved| saved.limit == options.assertion_limit);
        saved
            .max_by_key(|saved| saved.covered)
            .unwrap_or_else(|| Self::new(options.assertion_limit))
    }

    /// Repeats have no number until every site is known.
    fn numbered(&self, number: usize) -> Option<&Found> {
        let repeats = self.repeats.iter().filter(|_| self.covered == Moment::END);
        self.firsts.iter().chain(repeats).nth(number.checked_sub(1)?)
    }
}

impl Timeline {
    /// The first failure of each site in order, and then the first thousand repeats.
    pub fn failures(&self) -> Vec<Found> {
        self.failures.firsts.iter().chain(&self.failures.repeats).cloned().collect()
    }

    pub fn knows_all_failures(&self) -> bool {
        self.failures.covered == Moment::END
    }

    /// Goes to that one of [`Self::failures`], counted from 1, in whichever process it is. If there is
    /// none, it stays here and gives [`StopReason::End`].
    pub fn go_to_failure(
        &mut self,
        number: usize,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        let bookmark = self.bookmark()?;
        let mut is_cache_trusted = true;
        loop {
            let known = self.failures.numbered(number).map(|found| found.moment);
            if known.is_none() && (self.knows_all_failures() || !self.session.options().assertions)
            {
                return self.return_to(&bookmark).map(|()| StopReason::End);
            }
            let (from, until) = known
                .map_or((self.failures.covered.just_before(), Moment::END), |at| {
                    (at, at.just_after())
                });
            self.prepare_for(from, &|_| true, observer)?;
            if !self.go_quietly(from, None, observer)? {
                return Ok(StopReason::Interrupted);
            }
            self.failures.covered = self.failures.covered.max(self.session.moment());
            let plan = RunPlan { evaluates: true, ..RunPlan::straight_to(until) };
            loop {
                match self.travel(plan, None, observer)? {
                    StopReason::Failure(failure) => match self.failures.numbered(number) {
                        Some(found) if self.is_at(found, &failure) => {
                            return Ok(StopReason::Failure(failure));
                        }
                        _ => {}
                    },
                    StopReason::Interrupted => return Ok(StopReason::Interrupted),
                    StopReason::Arrived | StopReason::End => break,
                    _ => {}
                }
            }
            if known.is_some() {
                // It holds after all, so what was on disk is wrong.
                if !std::mem::take(&mut is_cache_trusted) {
                    return self.return_to(&bookmark).map(|()| StopReason::End);
                }
                self.failures = Failures::new(self.failures.limit);
            }
        }
    }

    /// Every assertion from `from` to here has been evaluated.
    pub(super) fn note_evaluated(
        &mut self,
        from: Moment,
        stop: &StopReason,
        observer: &mut dyn Observer,
    ) {
        let (here, known) = (self.session.moment(), self.failures.covered);
        if from > known.max(self.checkpoints.first().mark.moment) || here.just_after() < known {
            return;
        }
        self.failures.covered = match stop {
            StopReason::End => Moment::END,
            StopReason::Failure(_) => here.just_after(),
            _ => here.max(known),
        };
        let mut is_news = *stop == StopReason::End;
        if let StopReason::Failure(failure) = stop
            && let Some(found) = self.found(failure)
        {
            is_news = self.add_failure(found);
            if is_news {
                self.save_approach(observer);
            }
        }
        if is_news {
            self.save_failures();
        }
    }

    /// Says whether it is the first of its site.
    fn add_failure(&mut self, found: Found) -> bool {
        let Failures { sites, firsts, repeats, .. } = &mut self.failures;
        // Several checks can fail at one moment, so the last one covered is looked at again.
        let latest = |list: &[Found]| {
            list.iter()
                .rev()
                .take_while(|it| it.moment == found.moment)
                .any(|it| it.site == found.site)
        };
        if latest(firsts) || latest(repeats) {
            return false;
        }
        let is_first = sites.insert(found.site) && {
            let name = (self.name_of)(found.site);
            firsts.iter().all(|first| (self.name_of)(first.site) != name)
        };
        if is_first {
            firsts.push(found);
        } else if repeats.len() < MOST_REPEATS {
            repeats.push(found);
        }
        is_first
    }

    /// Sites that get the same name, such as the copies of an inlined function, count as one.
    pub fn name_sites(&mut self, name_of: Box<dyn Fn(Site) -> String>) {
        self.name_of = name_of;
    }

    /// This timeline or another has evaluated all from `from` up to `until`, and only `found` failed.
    pub fn note_span(&mut self, from: Moment, until: Moment, found: Option<&Found>) {
        let known = self.failures.covered;
        if self.session.options().assertions && (from..=until).contains(&known) {
            self.failures.covered = until;
            if let Some(found) = found.filter(|found| found.moment.just_after() >= known) {
                self.add_failure(found.clone());
            }
        }
    }

    /// Leaves what is known for the next timeline.
    pub fn save_failures(&mut self) {
        if self.failures.covered > Moment::after(0) {
            self.disk.write_notes(&name(self.session.options()), &self.failures);
        }
    }

    /// Leaves the checkpoints on disk to another timeline.
    pub fn stop_saving(&mut self) {
        self.disk.stop_saving();
    }

    /// Goes silently to a failure that is known, and evaluates it.
    pub fn evaluate_at(
        &mut self,
        found: &Found,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        let moment = found.moment;
        self.end_diversion()?;
        self.prepare_for(moment, &|_| true, observer)?;
        if !self.go_quietly(moment, None, observer)? {
            return Ok(StopReason::Interrupted);
        }
        let plan = RunPlan { evaluates: true, ..RunPlan::quietly_to(moment.just_after()) };
        loop {
            match self.travel(plan, None, observer)? {
                StopReason::Failure(failure) if self.is_at(found, &failure) => {
                    return Ok(StopReason::Failure(failure));
                }
                stop @ (StopReason::Interrupted | StopReason::Arrived | StopReason::End) => {
                    return Ok(stop);
                }
                _ => {}
            }
        }
    }

    fn is_at(&self, found: &Found, failure: &Failure) -> bool {
        (found.moment, found.failure.check) == (self.session.moment(), failure.check)
    }

    /// The failure at which it stands.
    pub fn found(&self, failure: &Failure) -> Option<Found> {
        let (thread, site) = (self.session.current_thread()?, self.session.site(failure)?);
        let (moment, failure) = (self.session.moment(), failure.clone());
        Some(Found { moment, pid: thread.pid, tid: thread.tid, site, failure })
    }

    /// Puts this moment on disk, and a few from which a debugger can go back.
    pub fn save_approach(&mut self, observer: &mut dyn Observer) {
        let here = self.session.mark();
        if self.disk.is_near(here) {
            return;
        }
        self.checkpoints.take(&mut self.session, false);
        let (mut chosen, mut least) = (Vec::new(), 0);
        for checkpoint in self.checkpoints.before(here.moment) {
            let distance = here.work.saturating_sub(checkpoint.mark.work);
            if distance >= least {
                chosen.push(checkpoint);
                least = distance.saturating_mul(SPREAD).max(1);
            }
        }
        for checkpoint in chosen.into_iter().rev() {
            if !self.disk.is_near(checkpoint.mark) {
                self.disk.save(checkpoint, &mut || _ = observer.interrupted());
            }
        }
    }
}
