//! [Lending](hindsight_abi::tracee) a stopped tracee to its tracer's fast path.
//!
//! A tracer gets the one that it has last heard of or named, for its next slice alone. That slice counts as
//! contested, as a tracee that it resumes waits for its end.

use hindsight_vmm::{LentTracee, Pid, TraceeChanges};

use super::registers::{XSTATE, general, register_set, set_general, set_image};
use super::{resume, stopped};
use crate::error::{RunError, SysResult, tolerate};
use crate::task::Task;

impl Task<'_> {
    /// Whether it is likely to make requests of a stopped tracee next.
    pub fn is_tracing(&self) -> bool {
        self.kernel.host.has_fast_path && self.thread().trace.habits.latest.is_some()
    }

    /// Also gives its global id.
    pub fn lend_tracee(&mut self) -> Result<Option<(Pid, Box<LentTracee>)>, RunError> {
        let latest = self.thread_mut().trace.habits.latest.take();
        let Some(tid) = latest.filter(|_| self.kernel.host.has_fast_path) else { return Ok(None) };
        Ok(tolerate(self.describe_tracee(tid))?.map(|it| (tid, Box::new(it))))
    }

    fn describe_tracee(&mut self, tid: Pid) -> SysResult<LentTracee> {
        let (stop, local) = (stopped(self, tid)?.1, self.local(tid));
        let wants_vector = self.thread().trace.habits.vector_stops.contains(&stop.code);
        let mut tracee = stopped(self, tid)?.0;
        Ok(LentTracee {
            tid: local,
            general: general(&tracee)?,
            info: stop.info.map(|it| zerocopy::transmute!(it)),
            vector: wants_vector.then(|| register_set(&mut tracee, XSTATE)).transpose()?,
        })
    }

    /// The requests fail only for a tracee that has been killed meanwhile, or after a wild store.
    pub fn take_back_tracee(&mut self, tid: Pid, changes: TraceeChanges) -> Result<(), RunError> {
        tolerate(self.change_tracee(tid, changes)).map(drop)
    }

    fn change_tracee(&mut self, tid: Pid, changes: TraceeChanges) -> SysResult<()> {
        let mut tracee = stopped(self, tid)?.0;
        changes.general.map(|words| set_general(&mut tracee, words)).transpose()?;
        changes.vector.map(|image| set_image(&mut tracee, image)).transpose()?;
        changes
            .resumption
            .map(|(request, signal)| resume(self, request, tid, signal))
            .transpose()?;
        Ok(())
    }
}
