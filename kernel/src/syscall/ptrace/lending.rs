//! [Lending](hindsight_abi::tracee) a stopped tracee to its tracer's fast path.
//!
//! A tracer gets the one that it has last heard of or named, for its next slice alone. That slice counts as
//! contested, as a tracee that it resumes waits for its end.

use hindsight_vmm::{LentTracee, Pid, TraceeChanges};

use super::registers::{XSTATE, general, register_set, set_general, set_image};
use super::{resume, stopped};
use crate::errno::Errno;
use crate::error::{RunError, SysResult, tolerate};
use crate::task::Task;

/// A tracee that has been lent, and the number of its stop.
#[derive(Clone, Copy)]
pub struct Loan(Pid, u64);

impl Task<'_> {
    /// Whether it is likely to make requests of a stopped tracee next.
    pub fn is_tracing(&self) -> bool {
        self.kernel.host.has_fast_path && self.thread().trace.habits.latest.is_some()
    }

    pub fn lend_tracee(&mut self) -> Result<Option<(Loan, Box<LentTracee>)>, RunError> {
        let latest = self.thread_mut().trace.habits.latest.take();
        let Some(tid) = latest.filter(|_| self.kernel.host.has_fast_path) else { return Ok(None) };
        tolerate(self.describe_tracee(tid))
    }

    fn describe_tracee(&mut self, tid: Pid) -> SysResult<(Loan, Box<LentTracee>)> {
        let (stop, local) = (stopped(self, tid)?.1, self.local(tid));
        let wants_vector = self.thread().trace.habits.vector_stops.contains(&stop.code);
        let mut tracee = stopped(self, tid)?.0;
        let lent = LentTracee {
            tid: local,
            general: general(&tracee)?,
            info: stop.info.map(|it| zerocopy::transmute!(it)),
            vector: wants_vector.then(|| register_set(&mut tracee, XSTATE)).transpose()?,
        };
        Ok((Loan(tid, stop.number), Box::new(lent)))
    }

    /// The requests fail only after a wild store, or if the tracee has been killed. Another thread may then have its id.
    pub fn take_back_tracee(&mut self, loan: Loan, changes: TraceeChanges) -> Result<(), RunError> {
        tolerate(self.change_tracee(loan, changes)).map(drop)
    }

    fn change_tracee(&mut self, Loan(tid, number): Loan, changes: TraceeChanges) -> SysResult<()> {
        let (mut tracee, stop) = stopped(self, tid)?;
        (stop.number == number).then_some(()).ok_or(Errno::ESRCH)?;
        changes.general.map(|words| set_general(&mut tracee, words)).transpose()?;
        changes.vector.map(|image| set_image(&mut tracee, image)).transpose()?;
        changes
            .resumption
            .map(|(request, signal)| resume(self, request, tid, signal))
            .transpose()?;
        Ok(())
    }
}
