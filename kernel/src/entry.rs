//! The way from a system call's instruction to its handler: past user dispatch, the tracer and the seccomp filters.

use hindsight_abi::call::int;
use hindsight_abi::fast_path::CallSet;
use hindsight_vmm::{ExitStatus, Occasion, RawSyscall, Registers, UserAddr};

use crate::errno::Errno;
use crate::error::{RunError, SysError, SysResult, tolerate};
use crate::exit::Scope;
use crate::seccomp::{CallData, Verdict};
use crate::signal::{SigInfo, Signal};
use crate::syscall;
use crate::task::Task;
use crate::user::UserPtr;

/// That of `syscall`, and of `int 0x80`.
pub const SYSCALL_LEN: u64 = 2;
/// The values of `si_code` for `SIGSYS`.
const SYS_SECCOMP: i32 = 1;
const SYS_USER_DISPATCH: i32 = 2;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Native,
    /// `int 0x80`, with the numbers and registers of i386.
    Legacy,
}

impl Gate {
    /// `AUDIT_ARCH_*`.
    pub fn architecture(self) -> u32 {
        if self == Self::Native { 0xc000_003e } else { 0x4000_0003 }
    }

    pub fn call(self, number: u64, r: &Registers) -> RawSyscall {
        let args = match self {
            Self::Native => [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9],
            Self::Legacy => [r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp].map(|it| it & 0xffff_ffff),
        };
        RawSyscall { number, args }
    }
}

/// `PR_SET_SYSCALL_USER_DISPATCH`.
#[derive(Clone, Copy)]
pub struct UserDispatch {
    pub start: u64,
    pub len: u64,
    /// Whether the calls from that range are those that are dispatched, and not the others.
    pub is_inclusive: bool,
    pub selector: UserPtr<u8>,
}

impl Task<'_> {
    /// The calls that nothing but their handlers must see.
    pub fn unwatched_calls(&self) -> CallSet<u64> {
        let thread = self.thread();
        match thread.dispatch.is_some() || self.tracee().is_some_and(|it| it.is_watched()) {
            true => CallSet::default(),
            false => thread.sandbox.seccomp.always_allowed(),
        }
    }

    /// Linux's vDSO makes no system call for these, so nothing may see ours do so.
    fn is_in_vdso(&self) -> Result<bool, RunError> {
        let region = self.regions()?.find(UserAddr(self.registers()?.rip));
        Ok(region.and_then(|it| it.object()).is_some_and(|it| Some(it.0) == self.kernel.vdso))
    }

    /// Answers a call that the thread has just stopped at.
    pub fn enter_call(
        &mut self,
        gate: Gate,
        call: RawSyscall,
        dispatch: impl FnOnce(&mut Task, RawSyscall) -> SysResult,
    ) -> Result<(), RunError> {
        let thread = self.thread();
        let is_watched = thread.trace.tracee.is_some()
            || thread.dispatch.is_some()
            || thread.sandbox.seccomp.is_on();
        if !is_watched || self.is_in_vdso()? {
            let result = dispatch(self, call);
            return self.conclude_untraced(result);
        }
        if self.dispatch_to_user(gate, call)? || self.enter_traced_call(call.number, gate)? {
            return Ok(());
        }
        let result = self.filter(gate, call, false).and_then(|()| dispatch(self, call));
        self.conclude(result)
    }

    /// Goes on with a call that a tracer may have changed or taken back.
    pub fn make_changed_call(&mut self, is_recheck: bool) -> Result<(), RunError> {
        let (number, gate) = (self.thread().trace.call, self.thread().trace.gate);
        let Some(number) = number.and_then(|it| u64::try_from(int(it)).ok()) else {
            return self.leave_traced_call();
        };
        self.kernel.machine.begin(self.id, Occasion::SyscallEnd)?;
        self.edit_registers(|registers| registers.rax = number)?;
        let call = gate.call(number, &self.registers()?);
        let make = if gate == Gate::Native { syscall::dispatch } else { syscall::legacy::dispatch };
        let result = self.filter(gate, call, is_recheck).and_then(|()| make(self, call));
        self.conclude(result)
    }

    fn call_data(
        &self,
        gate: Gate,
        RawSyscall { number, args }: RawSyscall,
    ) -> Result<CallData, RunError> {
        Ok(CallData {
            number: int(number),
            architecture: gate.architecture(),
            rip: self.registers()?.rip,
            args,
        })
    }

    /// Says whether the guest has got a signal in place of the call.
    fn dispatch_to_user(&mut self, gate: Gate, call: RawSyscall) -> Result<bool, RunError> {
        let Some(UserDispatch { start, len, is_inclusive, selector }) = self.thread().dispatch
        else {
            return Ok(false);
        };
        let data = self.call_data(gate, call)?;
        if (data.rip.wrapping_sub(start) < len) != is_inclusive {
            return Ok(false);
        }
        match tolerate(self.read_optional(selector))? {
            Some(Some(0)) => return Ok(false),
            Some(Some(1) | None) => self.force(SigInfo::from_call(SYS_USER_DISPATCH, 0, &data)),
            Some(_) => self.die_of(SigInfo::from_kernel(Signal::SIGSYS))?,
            None if self.kernel.machine.is_lost(self.space)? => {}
            None => self.die_of(SigInfo::from_kernel(Signal::SIGSEGV))?,
        }
        Ok(true)
    }

    /// Fails unless the call is to be made now.
    fn filter(&mut self, gate: Gate, call: RawSyscall, is_recheck: bool) -> SysResult<()> {
        let data = self.call_data(gate, call)?;
        match self.thread().sandbox.seccomp.judge(&data) {
            Verdict::Allow => return Ok(()),
            Verdict::Trace(_) if is_recheck => return Ok(()),
            Verdict::Errno(number) => return Err(Errno(number.into()).into()),
            Verdict::Trace(message)
                if self.tracee().is_some_and(|it| it.wants(libc::PTRACE_EVENT_SECCOMP)) =>
            {
                self.edit_registers(|registers| registers.rax = Errno::ENOSYS.as_result())?;
                self.stop_at_event(libc::PTRACE_EVENT_SECCOMP, message.into(), |task| {
                    task.make_changed_call(true)
                });
            }
            Verdict::Trace(_) | Verdict::Notify => return Err(Errno::ENOSYS.into()),
            Verdict::Trap(reason) => {
                self.force(SigInfo::from_call(SYS_SECCOMP, reason.into(), &data))
            }
            Verdict::KillThread(signal) if self.process().threads.len() > 1 => {
                self.exit(Scope::Thread, ExitStatus::Killed(signal.number()))?;
            }
            Verdict::KillThread(Signal::SIGKILL) => {
                self.die_of(SigInfo::from_kernel(Signal::SIGKILL))?
            }
            Verdict::KillThread(_) | Verdict::KillProcess => {
                self.die_of(SigInfo::from_call(SYS_SECCOMP, 0, &data))?
            }
        }
        Err(SysError::Diverted)
    }
}
