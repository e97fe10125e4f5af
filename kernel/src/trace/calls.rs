//! A tracee's system calls: the stops at their entry and exit, and their restarting.

use hindsight_vmm::{Occasion, RawSyscall};
use syscalls::Sysno;

use super::{CallTracing, Restart, StopKind};
use crate::entry::{Gate, SYSCALL_LEN};
use crate::errno::Errno;
use crate::error::{RunError, SysError, SysResult};
use crate::signal::{Action, SigInfo, Signal, Target};
use crate::syscall;
use crate::task::Task;

/// How Linux would restart a call that has failed with `EINTR` here, if no handler ran.
fn restart_code(RawSyscall { number, args }: RawSyscall) -> Errno {
    use Sysno::*;
    match usize::try_from(number).ok().and_then(Sysno::new) {
        Some(clock_nanosleep) if args[1] & libc::TIMER_ABSTIME as u64 != 0 => Errno::ERESTARTNOHAND,
        Some(pause | rt_sigsuspend | select | pselect6 | ppoll | msgrcv | msgsnd) => {
            Errno::ERESTARTNOHAND
        }
        Some(nanosleep | clock_nanosleep | poll | futex | restart_syscall) => {
            Errno::ERESTART_RESTARTBLOCK
        }
        _ => Errno::EINTR,
    }
}

impl Task<'_> {
    fn stop_in_call(
        &mut self,
        kind: StopKind,
        then: impl FnOnce(&mut Task) -> Result<(), RunError> + 'static,
    ) {
        let Some(tracee) = self.tracee_mut() else { return };
        tracee.message = if kind == StopKind::CallEntry { 1 } else { 2 };
        let mark = if tracee.options & libc::PTRACE_O_TRACESYSGOOD == 0 { 0 } else { 0x80 };
        self.stop_for_tracer(self.trap_of(libc::SIGTRAP | mark, kind), |task, signal| {
            signal.into_iter().for_each(|it| task.kernel.send_signal(Target::Thread(task.tid), it));
            then(task)
        });
    }

    /// Says whether the thread has stopped. The call then goes on as the tracer leaves it.
    pub fn enter_traced_call(&mut self, number: u64, gate: Gate) -> Result<bool, RunError> {
        let Some(calls) = self.tracee().map(|it| it.calls) else { return Ok(false) };
        let (now, trace) = (self.kernel.now(), &mut self.thread_mut().trace);
        (trace.call, trace.gate, trace.began) = (Some(number), gate, now);
        if calls == CallTracing::Off {
            return Ok(false);
        }
        self.edit_registers(|registers| registers.rax = Errno::ENOSYS.as_result())?;
        self.stop_in_call(StopKind::CallEntry, move |task| match calls {
            CallTracing::Emulate => task.leave_traced_call(),
            _ => task.make_changed_call(false),
        });
        Ok(true)
    }

    /// Has the thread stop before its call returns, if its tracer wants that event.
    pub fn note_event(&mut self, event: i32, message: u64) {
        self.tracee_mut()
            .filter(|it| it.wants(event))
            .into_iter()
            .for_each(|it| it.event = Some((event, message)));
    }

    /// Hands a tracee the outcome of its call.
    pub fn conclude_traced(&mut self, result: SysResult) -> Result<(), RunError> {
        let (registers, trace) = (self.registers()?, &mut self.thread_mut().trace);
        let (number, gate) = (*trace.call.get_or_insert(registers.rax), trace.gate);
        let event = trace.tracee.as_mut().and_then(|it| it.event.take());
        let value = match result {
            Ok(value) => value,
            Err(SysError::Guest(Errno::EINTR)) if gate == Gate::Native => {
                let call = gate.call(number, &registers);
                if number != Sysno::restart_syscall as u64 {
                    trace.restart = Some(Restart { call, began: trace.began });
                }
                restart_code(call).as_result()
            }
            Err(SysError::Guest(errno)) => errno.as_result(),
            Err(SysError::Block(wait)) => {
                self.kernel.block(self.tid, *wait);
                event
                    .into_iter()
                    .for_each(|(event, message)| self.stop_at_event(event, message, |_| Ok(())));
                return Ok(());
            }
            Err(SysError::Diverted) if trace.stop.is_some() => return Ok(()),
            Err(SysError::Diverted) => {
                trace.call = None;
                return self.leave_traced_call();
            }
            Err(SysError::Fatal(error)) => return Err(error),
        };
        if Errno::of_result(value).is_none_or(|it| it != Errno::EINTR && !it.is_restart()) {
            self.restore_mask();
        }
        self.return_after(event, value)
    }

    pub(super) fn return_after(
        &mut self,
        event: Option<(i32, u64)>,
        value: u64,
    ) -> Result<(), RunError> {
        let shown = if event.is_some() { Errno::ENOSYS.as_result() } else { value };
        self.edit_registers(|registers| registers.rax = shown)?;
        let Some((event, message)) = event else { return self.leave_traced_call() };
        self.stop_at_event(event, message, move |task| {
            task.kernel.machine.begin(task.id, Occasion::SyscallEnd)?;
            task.return_after(None, value)
        });
        Ok(())
    }

    pub fn leave_traced_call(&mut self) -> Result<(), RunError> {
        match self.tracee().map(|it| (it.calls, it.steps)) {
            Some((CallTracing::Stop, _)) => self.stop_in_call(StopKind::CallExit, |_| Ok(())),
            Some((CallTracing::Off, true)) => {
                self.force(SigInfo::from_fault(
                    Signal::SIGTRAP,
                    libc::TRAP_BRKPT,
                    self.registers()?.rip,
                ));
            }
            _ => {}
        }
        Ok(())
    }

    /// Turns a code for restarting into what it stands for, as the thread is about to run or to call this handler.
    pub fn settle_restart(&mut self, handler: Option<&Action>) -> Result<(), RunError> {
        let Some(number) = self.thread_mut().trace.call.take() else { return Ok(()) };
        let Some(code) = Errno::of_result(self.registers()?.rax).filter(|it| it.is_restart())
        else {
            return Ok(());
        };
        let again = match (code, handler) {
            (Errno::ERESTART_RESTARTBLOCK, None) => Some(Sysno::restart_syscall as u64),
            (_, None) | (Errno::ERESTARTNOINTR, _) => Some(number),
            (_, Some(action)) => {
                (code == Errno::ERESTARTSYS && action.has(libc::SA_RESTART)).then_some(number)
            }
        };
        if handler.is_none() {
            self.kernel.machine.begin(self.id, Occasion::Tracer)?;
        }
        Ok(self.edit_registers(|registers| {
            registers.rax = again.unwrap_or(Errno::EINTR.as_result());
            registers.rip = registers.rip.wrapping_sub(again.map_or(0, |_| SYSCALL_LEN));
        })?)
    }

    /// Makes the interrupted call again, for what is left of its time.
    pub fn restart_call(&mut self) -> SysResult {
        let Restart { mut call, began } = self.thread().trace.restart.ok_or(Errno::EINTR)?;
        let passed = self.kernel.now().saturating_sub(began);
        if call.number == Sysno::poll as u64 && hindsight_abi::call::int(call.args[2]) > 0 {
            let millis = passed.as_millis().try_into().unwrap_or(u64::MAX);
            call.args[2] = (call.args[2] & u64::from(u32::MAX)).saturating_sub(millis);
        }
        if [Sysno::nanosleep, Sysno::clock_nanosleep].iter().any(|&it| it as u64 == call.number) {
            return syscall::time::finish_sleep(self);
        }
        let is_relative = call.number == Sysno::futex as u64
            && hindsight_abi::call::int(call.args[1]) & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT;
        match syscall::dispatch(self, call) {
            Err(SysError::Block(mut wait)) if is_relative => {
                wait.deadline = wait.deadline.map(|it| it.saturating_sub(passed));
                Err(SysError::Block(wait))
            }
            result => result,
        }
    }
}
