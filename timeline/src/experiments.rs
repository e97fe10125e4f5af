//! What analyses ask of a timeline besides travel: every instruction of a stretch, and what would have happened if.

use hindsight_replay_log::{SpaceId, ThreadId, Ticks, UserAddr};
use hindsight_vmm::{Mark, Reads, Registers, ReplayError};

use crate::session::{Resume, RunPlan, StopReason};
use crate::{Observer, Timeline};

/// A thread that is about to execute an instruction.
#[derive(Clone, Copy)]
pub struct ThreadState {
    pub mark: Mark,
    pub registers: Registers,
}

impl Timeline {
    /// The thread's states in about the last `work` before `end`, in order and with none between. `None` if it is
    /// interrupted.
    pub fn states_before(
        &mut self,
        end: Mark,
        thread: ThreadId,
        work: u64,
        observer: &mut dyn Observer,
    ) -> Result<Option<Vec<ThreadState>>, ReplayError> {
        let (start, mut bound) = (end.work.saturating_sub(work), end.moment);
        loop {
            self.restore_before(bound.just_before(), &|_| true, observer)?;
            let restored = self.session.mark();
            if restored.work <= start
                || restored.moment >= std::mem::replace(&mut bound, restored.moment)
            {
                break;
            }
        }
        loop {
            match self.travel(
                RunPlan { work: start, ..RunPlan::quietly_to(end.moment) },
                Some(start),
                observer,
            )? {
                StopReason::Interrupted if self.session.work() < start => return Ok(None),
                StopReason::Interrupted | StopReason::Arrived | StopReason::End => break,
                _ => {}
            }
        }
        let (plan, mut states) =
            (RunPlan { how: Resume::Step(thread), ..RunPlan::quietly_to(end.moment) }, Vec::new());
        loop {
            match self.session.advance(&plan, &mut || observer.interrupted())? {
                StopReason::Stepped if self.session.current_thread_id() == thread => {
                    let registers = self.session.registers(thread).map_err(ReplayError::Machine)?;
                    states.push(ThreadState { mark: self.session.mark(), registers });
                }
                StopReason::Interrupted => return Ok(None),
                StopReason::Arrived | StopReason::End => return Ok(Some(states)),
                _ => {}
            }
        }
    }

    /// Has the thread execute one instruction, with no assertion and no output.
    pub fn step_quietly(
        &mut self,
        thread: ThreadId,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.forward(
            RunPlan {
                how: Resume::Step(thread),
                ..RunPlan::quietly_to(hindsight_vmm::Moment::END)
            },
            observer,
        )
    }

    /// Evaluates the assertion at which it stands as if memory had these bytes. `None` unless it then holds within `limit`. The
    /// result has its loads only if it `traces`.
    pub fn try_assertion(
        &mut self,
        (space, changes): (SpaceId, &[(UserAddr, &[u8])]),
        checks_passed: u16,
        limit: Ticks,
        traces: bool,
    ) -> Result<Option<Reads>, ReplayError> {
        if changes.is_empty() {
            return Ok(None);
        }
        let mut is_written = true;
        for &(address, bytes) in changes {
            is_written &= self.write(space, address, bytes)? == bytes.len();
        }
        let reads = self.session.replay_mut().retry_assertion(checks_passed, limit, traces);
        self.end_diversion()?;
        Ok(Some(reads.map_err(ReplayError::Machine)?).filter(|it| it.has_held && is_written))
    }

    /// As [`hindsight_vmm::Replay::watch_text`].
    pub fn watch_text(&mut self, is_wanted: fn(&[u8]) -> bool) {
        self.session.replay_mut().watch_text(is_wanted);
    }

    pub fn take_noted_events(&mut self) -> std::collections::BTreeSet<u64> {
        self.session.replay_mut().take_noted_events()
    }
}
