//! The main loop: give a thread its turn, answer its stops, and sleep when all threads do.
//!
//! It serves both worlds. A [`Driver`] makes the choices that differ between them.

use std::time::Duration;

use hindsight_vmm::{BegunCall, Fault, Occasion, Pid, Query, RawSyscall, Stop, UserAddr};

use crate::entry::{Gate, SYSCALL_LEN};
use crate::errno::Errno;
use crate::error::{RunError, SysError, SysResult};
use crate::kernel::Kernel;
use crate::scheduler::{PreemptionPoint, Wake};
use crate::signal::Next;
use crate::syscall;
use crate::task::Task;
use crate::trace::Readiness;

/// Decides who runs, how far, and when the run is over.
pub trait Driver {
    /// How a run can end.
    type Ending;

    /// Shows the user a one-line warning.
    fn notice(&mut self, text: &str);
    /// Asked before every step of the loop.
    fn ending(&mut self, kernel: &mut Kernel) -> Option<Self::Ending>;
    /// Starts any processes that are due. Called between two turns.
    fn start_processes(&mut self, _kernel: &mut Kernel) -> Result<(), RunError> {
        Ok(())
    }
    /// Gives a thread the turn, unless all of them wait.
    fn next_turn(&mut self, kernel: &mut Kernel) -> Result<Option<Pid>, RunError>;
    /// Runs the thread that has the turn to its next stop, and answers that with
    /// [`Task::answer_stop`]. Says whether the turn goes on.
    fn advance(&mut self, task: &mut Task) -> Result<bool, RunError>;
    /// Called after each step of a turn, even one in which the thread could not run.
    fn after_step(&mut self, _kernel: &mut Kernel, _turn_goes_on: bool) {}
    /// No thread can run. Waits until one may, or ends the run.
    fn idle(&mut self, kernel: &mut Kernel) -> Result<Option<Self::Ending>, RunError>;
}

impl Kernel {
    /// Runs threads until the driver ends the run.
    pub fn run<D: Driver>(&mut self, driver: &mut D) -> Result<D::Ending, RunError> {
        let mut running = None;
        loop {
            self.notices.send(&mut |text| driver.notice(text));
            if let Some(ending) = driver.ending(self) {
                return Ok(ending);
            }
            if let Some(tid) = running {
                let goes_on = self.make_ready(tid)?
                    && self.task(tid).map_or(Ok(false), |mut task| driver.advance(&mut task))?;
                if !goes_on {
                    running = None;
                }
                driver.after_step(self, goes_on);
                continue;
            }
            driver.start_processes(self)?;
            self.notice_hangups();
            running = driver.next_turn(self)?;
            if running.is_none()
                && let Some(ending) = driver.idle(self)?
            {
                return Ok(ending);
            }
        }
    }

    /// Ends the thread's wait if that is due, and acts on its signals. False if it cannot run.
    fn make_ready(&mut self, tid: Pid) -> Result<bool, RunError> {
        while let Some(mut task) = self.task(tid) {
            let is_traced = task.thread().trace.is_active();
            match if is_traced { task.see_to_tracer()? } else { Readiness::Free } {
                Readiness::Changed => continue,
                // Only its tracer keeps a tracee stopped.
                Readiness::Free if task.process().stopped.is_none() || task.tracee().is_some() => {}
                _ => break,
            }
            if task.is_real() {
                task.kernel.scheduler.wait_again(tid, &*task.kernel.world);
            }
            let blocked = task.kernel.scheduler.is_blocked(tid);
            let wake = task.kernel.scheduler.wake_reason(tid);
            match (task.next_signal(), wake) {
                (Some(Next::Unhandled(signal)), _) => task.take_signal(signal)?,
                (_, Some(wake)) => task.continue_call(wake)?,
                _ if blocked && task.has_awaited_signal() => task.continue_call(Wake::Ready)?,
                _ if blocked && task.is_interrupted() => task.continue_call(Wake::Interrupted)?,
                (Some(next), _) => task.take_signal(next.signal())?,
                (None, _) if blocked => break,
                (None, _) if task.restore_mask() => {}
                (None, _) if is_traced && !task.prepare_traced_run()? => {}
                (None, _) => return Ok(true),
            }
        }
        Ok(false)
    }
}

impl Task<'_> {
    /// Deals with the stop of a thread that has run for `time`.
    pub fn answer_stop(
        &mut self,
        stop: Stop,
        time: Duration,
        dispatch: impl FnOnce(&mut Task, RawSyscall) -> SysResult,
    ) -> Result<(), RunError> {
        self.charge(time);
        self.thread_mut().signals.just_returned = false;
        let held_rounds = self.holds_rounds();
        // An instruction that waits for an answer has yet to trap.
        let was_armed = matches!(stop, Stop::Syscall(_) | Stop::Fault(_)) && self.disarm()?;
        match stop {
            Stop::Syscall(call) => {
                self.enter_call(Gate::Native, call, |task, call| task.make_call(call, dispatch))?
            }
            Stop::Query(query) => self.answer(query)?,
            Stop::Fault(Fault::Debug { .. }) if held_rounds => {
                let next = UserAddr(self.registers()?.rip);
                self.fault(Fault::Debug { next }, was_armed)?
            }
            Stop::Fault(fault) => self.fault(fault, was_armed)?,
            Stop::SliceSpent | Stop::Reached(_) => {}
        }
        Ok(())
    }

    /// The same for a call that the fast path has begun, and which is therefore nobody else's concern.
    pub fn answer_begun(
        &mut self,
        call: RawSyscall,
        time: Duration,
        begun: BegunCall,
    ) -> Result<(), RunError> {
        self.charge(time);
        self.thread_mut().signals.just_returned = false;
        let result = self.make_call(call, |task, call| syscall::host::finish(task, call, begun));
        self.conclude(result)
    }

    fn make_call(
        &mut self,
        call: RawSyscall,
        dispatch: impl FnOnce(&mut Task, RawSyscall) -> SysResult,
    ) -> SysResult {
        dispatch(self, call)
            .inspect(|_| self.kernel.scheduler.reconsider_turn(self.tid, PreemptionPoint::Syscall))
    }

    fn answer(&mut self, query: Query) -> Result<(), RunError> {
        let value = match query {
            Query::Timestamp => self.kernel.world.timestamp(),
            Query::Random => {
                let mut bytes = [0; 8];
                self.kernel.world.fill_random(&mut bytes);
                u64::from_le_bytes(bytes)
            }
        };
        Ok(self.kernel.machine.answer(value)?)
    }

    fn continue_call(&mut self, wake: Wake) -> Result<(), RunError> {
        let Some(then) = self.kernel.unblock(self.tid) else { return Ok(()) };

        self.kernel.machine.begin(self.id, Occasion::SyscallEnd)?;
        let result = match then(self, wake) {
            Err(SysError::Block(_)) if wake == Wake::Interrupted => Err(Errno::EINTR.into()),
            result => result,
        };
        self.conclude(result)
    }

    /// Hands the outcome of a system call to the thread.
    pub fn conclude(&mut self, result: SysResult) -> Result<(), RunError> {
        // The call may have ended the thread, or have put another in its place.
        match self.kernel.processes.thread(self.tid).filter(|it| it.id == self.id) {
            Some(thread) if thread.trace.is_active() => self.conclude_traced(result),
            _ => self.conclude_untraced(result),
        }
    }

    pub fn conclude_untraced(&mut self, result: SysResult) -> Result<(), RunError> {
        let value = match result {
            Ok(value) => value,
            Err(SysError::Guest(Errno::ERESTARTSYS)) if !self.next_signal_restarts() => {
                Errno::EINTR.as_result()
            }
            Err(SysError::Guest(Errno::ERESTARTSYS | Errno::ERESTARTNOINTR)) => {
                // rax still holds the call's number.
                return Ok(self.edit_registers(|registers| {
                    registers.rip = registers.rip.wrapping_sub(SYSCALL_LEN);
                })?);
            }
            Err(SysError::Guest(errno)) => errno.as_result(),
            Err(SysError::Block(wait)) => {
                self.kernel.block(self.tid, *wait);
                return Ok(());
            }
            Err(SysError::Diverted) => return Ok(()),
            Err(SysError::Fatal(error)) => return Err(error),
        };
        // An interrupted call keeps its temporary mask until the signal has been delivered.
        if value != Errno::EINTR.as_result() {
            self.restore_mask();
        }
        Ok(self.edit_registers(|registers| registers.rax = value)?)
    }
}
