//! Going back from the start of a program to the one that its process ran before.

use hindsight_replay_log::{Moment, ThreadId};
use hindsight_vmm::ReplayError;

use crate::reverse::Patient;
use crate::{Observer, Timeline};

impl Timeline {
    /// Goes on from a [`crate::StopReason::FirstMoment`] to just before the followed process's exec. Says
    /// false, and stays, if no exec started the program, or the thread that was `stepped`.
    pub fn cross_exec(
        &mut self,
        stepped: Option<ThreadId>,
        observer: &mut dyn Observer,
    ) -> Result<bool, ReplayError> {
        let (history, Some(pid)) = (self.history(), self.followed()) else { return Ok(false) };
        let is_cause = |event: &&u64| {
            history.origins.values().any(|it| it.event == **event && it.parent.is_none())
                && stepped.is_none_or(|thread| history.starts.get(&thread) == Some(event))
        };
        let exec = history.births.get(&pid).filter(is_cause);
        let Some(event) = exec.and_then(|exec| exec.checked_sub(1)) else { return Ok(false) };
        let (bookmark, observer) = (self.bookmark()?, &mut Patient(observer));
        let target = Moment { ticks: Moment::AT_STOP, ..Moment::after(event) };
        self.prepare_for(target, &|_| true, observer)?;
        self.go_quietly(target, None, observer)?;
        // A process may begin with its program, as a simulation's nodes do.
        if !self.history().births.contains_key(&pid) {
            return self.return_to(&bookmark).map(|()| false);
        }
        self.session.pass_breakpoint();
        Ok(true)
    }
}
