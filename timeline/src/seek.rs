//! Going to a moment.

use hindsight_replay_log::Moment;
use hindsight_vmm::{Mark, ReplayError};

use crate::session::{History, RunPlan, StopReason};
use crate::{Observer, Timeline};

/// Says which checkpoints may be used.
pub type Filter<'a> = &'a dyn Fn(&History) -> bool;

impl Timeline {
    /// Gives [`StopReason::Arrived`] at the first moment that is not before `target`, unless it is
    /// interrupted or what is followed ends first.
    pub fn seek(
        &mut self,
        target: Moment,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.end_diversion()?;
        let (here, followed) = (self.history().event, self.session.followed());
        let is_alive = |history: &History| match followed {
            Some(pid) => history.births.contains_key(&pid),
            None => !history.origins.is_empty(),
        };
        // Where the process is absent, it may be yet to begin or it may have ended.
        let mut stop = None;
        if target != Moment::END {
            stop = Some(self.approach(target, &|_| true, observer)?)
                .filter(|stop| *stop == StopReason::Interrupted || is_alive(self.history()));
        }
        let stop = match stop {
            Some(stop) => stop,
            None => {
                let is_early = |history: &History| {
                    history.event == 0 || followed.is_some() && history.event <= here
                };
                self.approach(target, &|history| is_alive(history) || is_early(history), observer)?
            }
        };
        self.session.pass_breakpoint();
        Ok(stop)
    }

    fn approach(
        &mut self,
        target: Moment,
        filter: Filter<'_>,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.prepare_for(target, filter, observer)?;
        loop {
            let stop = self.travel(RunPlan::straight_to(target), None, observer)?;
            if matches!(
                stop,
                StopReason::Arrived
                    | StopReason::Interrupted
                    | StopReason::LastMoment
                    | StopReason::End
            ) {
                return Ok(stop);
            }
        }
    }

    /// If this moment took long to reach, leaves a checkpoint on disk from which it does not.
    pub fn save_if_slow(&mut self, observer: &mut dyn Observer) -> Result<(), ReplayError> {
        let here = self.session.mark();
        // With no checkpoint on the way there is no room for one, and all would be replayed again.
        let has_room = self.checkpoints.latest(here.moment, &|_| true).mark.work > 0;
        if !has_room || !self.disk.is_slow_to_reach(here) {
            return Ok(());
        }
        // None can be taken at an event, where a program ends, so the last stretch is replayed again. The
        // checkpoint is of use in finding a process's end only if the process is in it.
        let birth = self.followed().and_then(|pid| self.history().births.get(&pid).copied());
        let (bookmark, birth) = (self.bookmark()?, Moment::after(birth.unwrap_or(0)));
        self.restore_before(here.moment, &|_| true, observer)?;
        let is_unborn = self.session.moment() < birth;
        if is_unborn && self.go_quietly(birth, None, observer)? {
            self.checkpoints.take(&mut self.session, false);
        }
        if self.go_quietly(here.moment, Some(here.work), observer)? {
            let nearest = self.checkpoints.latest(here.moment, &|_| true);
            if self.disk.latest(here.moment, &|_| true) < Some(nearest.mark) {
                self.disk.save(&nearest, &mut || _ = observer.interrupted());
            }
        }
        self.return_to(&bookmark)
    }

    /// Goes to a moment that is known to exist. Says false if it is interrupted.
    pub fn go_to(&mut self, mark: Mark, observer: &mut dyn Observer) -> Result<bool, ReplayError> {
        self.prepare_for(mark.moment, &|_| true, observer)?;
        self.go_quietly(mark.moment, Some(mark.work), observer)
    }

    /// Goes forward to `target`, with checkpoints ever closer toward the work `aim`. Says false if
    /// it is interrupted.
    pub(super) fn go_quietly(
        &mut self,
        target: Moment,
        aim: Option<u64>,
        observer: &mut dyn Observer,
    ) -> Result<bool, ReplayError> {
        loop {
            match self.travel(RunPlan::straight_to(target), aim, observer)? {
                StopReason::Arrived | StopReason::End => return Ok(true),
                StopReason::Interrupted => return Ok(false),
                _ => {}
            }
        }
    }

    /// Stays here or restores a checkpoint, whichever leaves less to replay.
    pub(super) fn prepare_for(
        &mut self,
        target: Moment,
        filter: Filter<'_>,
        observer: &mut dyn Observer,
    ) -> Result<(), ReplayError> {
        let here = self.session.mark();
        let is_nearer = self.checkpoints.latest(target, filter).mark > here
            || self.disk.shortcut(here, target, filter).is_some();
        if here.moment > target
            || is_nearer
            || !filter(self.history())
            || self.session.has_diverged()
        {
            return self.restore_before(target, filter, observer);
        }
        self.session.forget_stops();
        Ok(())
    }

    /// Restores the last checkpoint that is not after `target`, or else the first.
    pub(super) fn restore_before(
        &mut self,
        target: Moment,
        filter: Filter<'_>,
        observer: &mut dyn Observer,
    ) -> Result<(), ReplayError> {
        let checkpoint = self.checkpoints.latest(target, filter);
        while let Some(mark) = self.disk.shortcut(checkpoint.mark, target, filter) {
            if self.disk.load(mark, &mut self.session, &mut || _ = observer.interrupted()) {
                self.session.forget_stops();
                self.checkpoints.take(&mut self.session, false);
                return Ok(());
            }
        }
        self.session.restore(&checkpoint)?;
        self.session.forget_stops();
        self.checkpoints.start_interval(checkpoint.mark);
        Ok(())
    }
}
