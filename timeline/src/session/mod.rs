//! A replay as a debugger sees it: one that goes forward, and stops for breakpoints, watchpoints,
//! steps, signals and system calls, once each.

mod advance;
mod breakpoints;
mod history;
mod stop;

use std::ops::Deref;

use hindsight_replay_log::{Moment, Pid, Recording, SpaceId, ThreadId};
use hindsight_vmm::{Console, Mark, Reads, Replay, ReplayError, ReplayOptions};
use hindsight_vmm::{MachinePool, ReplaySnapshot, VmmError};

pub use self::breakpoints::{BreakpointSet, Hit, Watch, WatchKind, Writer};
pub(crate) use self::history::History;
pub use self::history::Origin;
use self::history::{EventReport, Reported};
pub(crate) use self::stop::RunPlan;
pub use self::stop::{Resume, StopReason};

/// It lends its [`Replay`] for reading, and is the only one to move it.
pub struct ReplaySession {
    replay: Replay,
    history: History,
    /// The process whose end is the last moment, if not the end of everything.
    followed: Option<Pid>,
    /// What is to stop the replay, and what the machine is set up for at present.
    breakpoints: BreakpointSet,
    armed: BreakpointSet,
    /// The last moments at which the thread that the plan trails was about to run an instruction.
    trail: Vec<Mark>,
}

/// A session as it was once.
pub(crate) struct Checkpoint {
    pub mark: Mark,
    pub history: History,
    pub snapshot: ReplaySnapshot,
}

impl Deref for ReplaySession {
    type Target = Replay;

    fn deref(&self) -> &Replay {
        &self.replay
    }
}

impl ReplaySession {
    /// It stands at the first instruction.
    pub fn open(
        recording: &Recording,
        options: ReplayOptions,
        console: Box<dyn Console>,
    ) -> Result<Self, ReplayError> {
        let (replay, first) = Replay::open(&MachinePool::default(), recording, options, console)?;
        let mut history = History::default();
        first.inspect(|event| history.pass(event));
        let (followed, breakpoints, armed, trail) = Default::default();
        Ok(Self { replay, history, followed, breakpoints, armed, trail })
    }

    /// `interrupted` is asked every few milliseconds and at many events, so keep it cheap.
    pub fn resume(
        &mut self,
        how: Resume,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<StopReason, ReplayError> {
        self.forward(&RunPlan::forward(how, Moment::END), interrupted)
    }

    /// Continues, and stops at the latest at the first moment that is not before `until`.
    pub fn resume_until(
        &mut self,
        until: Moment,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<StopReason, ReplayError> {
        self.forward(&RunPlan::forward(Resume::Continue, until), interrupted)
    }

    fn forward(
        &mut self,
        plan: &RunPlan,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<StopReason, ReplayError> {
        self.cancel_step();
        loop {
            let stop = self.advance(plan, interrupted)?;
            if !matches!(stop, StopReason::Failure(_)) || self.follows_current_thread() {
                return Ok(stop);
            }
        }
    }

    /// Makes the end of this process a [`StopReason::LastMoment`]. The breakpoints, signals, failures
    /// and new programs of other processes no longer stop the session.
    pub fn follow(&mut self, pid: Pid) {
        if self.followed.replace(pid) != Some(pid) && self.is_at_last_moment() {
            // It may have been the last only of another process.
            self.history.reported.of_next_event = EventReport::Cause;
        }
    }

    pub fn unfollow(&mut self) {
        self.followed = None;
    }

    pub fn followed(&self) -> Option<Pid> {
        self.followed
    }

    pub(crate) fn replace_followed(&mut self, followed: Option<Pid>) -> Option<Pid> {
        std::mem::replace(&mut self.followed, followed)
    }

    fn follows(&self, pid: Pid) -> bool {
        self.followed.is_none_or(|followed| followed == pid)
    }

    pub(crate) fn follows_current_thread(&self) -> bool {
        self.thread(self.current_thread_id()).is_some_and(|thread| self.follows(thread.pid))
    }

    /// Whether it stands at a [`StopReason::LastMoment`].
    pub fn is_at_last_moment(&self) -> bool {
        self.history.reported.of_next_event == EventReport::LastMoment
    }

    /// `None` unless the space exists now.
    pub fn origin(&self, space: SpaceId) -> Option<Origin> {
        self.history.origins.get(&space).copied()
    }

    /// As [`Replay::vector_state`].
    pub fn vector_state(&mut self, thread: ThreadId) -> Result<Vec<u8>, VmmError> {
        self.replay.vector_state(thread)
    }

    /// As [`Replay::trace_assertion`].
    pub fn trace_assertion(&mut self, checks_passed: u16) -> Result<Reads, ReplayError> {
        self.replay.trace_assertion(checks_passed)
    }

    pub(crate) fn history(&self) -> &History {
        &self.history
    }

    pub(crate) fn take_trail(&mut self) -> Vec<Mark> {
        std::mem::take(&mut self.trail)
    }

    /// The end of a step that another stop cut short is not reported.
    pub(crate) fn cancel_step(&mut self) {
        self.history.reported.stepped = None;
    }

    /// A breakpoint where the current thread stands does not stop it.
    pub(crate) fn pass_breakpoint(&mut self) {
        self.history.reported.breakpoint = Some((self.current_thread_id(), self.moment().rip.0));
    }

    /// If the current thread is at the start of a new program, that does not stop it.
    pub(crate) fn pass_exec(&mut self) {
        self.history.fresh.remove(&self.replay.current_thread_id());
    }

    /// Every stop at this moment is made again.
    pub(crate) fn forget_stops(&mut self) {
        self.history.reported = Reported::default();
        self.replay.forget_failure();
    }

    pub(crate) fn save(&mut self) -> Result<Checkpoint, ReplayError> {
        tracing::debug!(moment = %self.moment(), "taking a checkpoint");
        let snapshot = self.replay.snapshot()?;
        Ok(Checkpoint { mark: self.mark(), history: self.history.clone(), snapshot })
    }

    pub(crate) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<(), ReplayError> {
        tracing::debug!(moment = %checkpoint.mark.moment, "restoring a checkpoint");
        self.replay.restore(&checkpoint.snapshot)?;
        self.history.clone_from(&checkpoint.history);
        Ok(())
    }

    /// For changes behind the session's back. The caller then restores a checkpoint, or sets the history.
    pub(crate) fn replay_mut(&mut self) -> &mut Replay {
        &mut self.replay
    }

    /// The replay has been made as it was when the session had this history.
    pub(crate) fn set_history(&mut self, history: History) {
        self.history = history;
    }
}
