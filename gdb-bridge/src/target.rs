//! The inferior behind gdbstub's traits.

use std::convert::Infallible;
use std::num::NonZeroUsize;

use gdbstub::common::{Signal, Tid};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::{
    MultiThreadBase, MultiThreadRangeStepping, MultiThreadRangeSteppingOps, MultiThreadResume,
    MultiThreadResumeOps, MultiThreadSchedulerLocking, MultiThreadSchedulerLockingOps,
    MultiThreadSingleStep, MultiThreadSingleStepOps,
};
use gdbstub::target::ext::extended_mode::{
    Args, AttachKind, CurrentActivePid, CurrentActivePidOps, ExtendedMode, ExtendedModeOps,
    ShouldTerminate,
};
use gdbstub::target::ext::host_io::HostIoOps;
use gdbstub::target::{TargetError, TargetResult};
use hindsight_vmm::{Pid, UserAddr};

use crate::diversion::Diversion;
use crate::host_io::OpenFiles;
use crate::inferior::Inferior;
use crate::registers::{RegisterFile, X86_64};
use crate::stop::Request;

pub(crate) struct Target<'a> {
    pub inferior: Inferior<'a>,
    /// The latest resume packet.
    pub request: Request,
    pub diversion: Diversion,
    pub open_files: OpenFiles,
}

impl<'a> Target<'a> {
    pub fn new(inferior: Inferior<'a>) -> Self {
        let (request, diversion, open_files) = Default::default();
        Self { inferior, request, diversion, open_files }
    }
}

/// A process or thread id as gdbstub wants it. Only a damaged recording has one below 1.
pub(crate) fn to_gdb(id: Pid) -> Tid {
    usize::try_from(id.0).ok().and_then(NonZeroUsize::new).unwrap_or(NonZeroUsize::MIN)
}

fn from_gdb(id: Tid) -> Pid {
    Pid(i32::try_from(id.get()).unwrap_or(0))
}

impl gdbstub::target::Target for Target<'_> {
    type Arch = X86_64;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, Infallible> {
        BaseOps::MultiThread(self)
    }

    fn support_host_io(&mut self) -> Option<HostIoOps<'_, Self>> {
        Some(self)
    }

    fn support_extended_mode(&mut self) -> Option<ExtendedModeOps<'_, Self>> {
        Some(self)
    }

    /// Breakpoint packets never reach gdbstub.
    fn guard_rail_implicit_sw_breakpoints(&self) -> bool {
        true
    }

    fn use_fork_stop_reason(&self) -> bool {
        false
    }

    fn use_vfork_stop_reason(&self) -> bool {
        false
    }

    fn use_vforkdone_stop_reason(&self) -> bool {
        false
    }

    /// The session appends to some replies.
    fn use_rle(&self) -> bool {
        false
    }
}

impl MultiThreadBase for Target<'_> {
    fn read_registers(&mut self, registers: &mut RegisterFile, tid: Tid) -> TargetResult<(), Self> {
        *registers = self.inferior.registers(from_gdb(tid)).ok_or(TargetError::NonFatal)?;
        Ok(())
    }

    /// The session answers `G` itself, as it needs the old values.
    fn write_registers(&mut self, _: &RegisterFile, _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn read_addrs(&mut self, addr: u64, buf: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        // gdbstub goes on to the next piece of a long read, and would overflow at the very top.
        let addr = Some(addr).filter(|&addr| addr < 1 << 63).ok_or(TargetError::NonFatal)?;
        match self.inferior.timeline.read(self.inferior.space, UserAddr(addr), buf) {
            Ok(0) | Err(_) => Err(TargetError::NonFatal),
            Ok(len) => Ok(len),
        }
    }

    fn write_addrs(&mut self, addr: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        let is_written = self.diversion.write(&mut self.inferior, UserAddr(addr), bytes);
        is_written.then_some(()).ok_or(TargetError::NonFatal)
    }

    /// gdbstub tells a new debugger that the first thread listed is the one that stopped.
    fn list_active_threads(&mut self, each: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        let leading = self.inferior.leading_thread().map(|thread| thread.tid);
        let mut threads = self.inferior.threads();
        threads.sort_by_key(|thread| Some(thread.tid) != leading);
        threads.into_iter().for_each(|thread| each(to_gdb(thread.tid)));
        Ok(())
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }
}

/// The recording decides which signals are delivered, so those that gdb passes are ignored.
impl MultiThreadResume for Target<'_> {
    /// The session runs the request, once gdbstub has gathered it.
    fn resume(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.request = Request::default();
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        tid: Tid,
        _: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.request.named.push(from_gdb(tid));
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_range_step(&mut self) -> Option<MultiThreadRangeSteppingOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Target<'_> {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<(), Infallible> {
        self.set_resume_action_range_step(tid, 0, 0)
    }
}

impl MultiThreadRangeStepping for Target<'_> {
    fn set_resume_action_range_step(
        &mut self,
        tid: Tid,
        start: u64,
        end: u64,
    ) -> Result<(), Infallible> {
        self.request.named.push(from_gdb(tid));
        self.request.step = Some((from_gdb(tid), start..end));
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Target<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.request.locked = true;
        Ok(())
    }
}

/// gdbstub gives the real process id only in this mode. Nothing can be started or attached to.
impl ExtendedMode for Target<'_> {
    fn run(&mut self, _: Option<&[u8]>, _: Args<'_, '_>) -> TargetResult<Tid, Self> {
        Err(TargetError::NonFatal)
    }

    fn attach(&mut self, _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn query_if_attached(&mut self, _: Tid) -> TargetResult<AttachKind, Self> {
        Ok(AttachKind::Attach)
    }

    fn kill(&mut self, _: Option<Tid>) -> TargetResult<ShouldTerminate, Self> {
        Ok(ShouldTerminate::Yes)
    }

    fn restart(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn support_current_active_pid(&mut self) -> Option<CurrentActivePidOps<'_, Self>> {
        Some(self)
    }
}

impl CurrentActivePid for Target<'_> {
    fn current_active_pid(&mut self) -> Result<Tid, Infallible> {
        Ok(to_gdb(self.inferior.shown_pid))
    }
}
