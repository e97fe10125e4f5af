//! The main loop: give a thread its turn, answer its stops, and sleep when all threads do.

use std::time::Duration;

use hindsight_vmm::{ExitStatus, Occasion, Pid, Query, RawSyscall, Registers, Slice, Stop, Ticks};

use crate::errno::Errno;
use crate::error::{RunError, SysError, SysResult};
use crate::kernel::Kernel;
use crate::scheduler::{Arrival, Juncture, LONGEST_TURN};
use crate::signal::Next;
use crate::syscall;
use crate::task::Task;
use crate::wait::Wake;

/// What a stop takes from a turn, so that a loop of system calls does not starve other threads.
const STOP_COST: u64 = 256;
/// A turn at least this long ends with a look at whether the thread is only spinning.
const WATCHED_TURN: u64 = 1 << 13;
/// The ticks of that look. A loop of up to six is back where it was after them.
const SPIN_PROBE: u64 = 60;
const SYSCALL_INSTRUCTION_LEN: u64 = 2;

/// A thread whose registers come round unchanged is taken to be waiting for another.
#[derive(Clone, Copy)]
enum Probe {
    Due,
    Running(Registers),
    Over(Arrival),
}

impl Kernel {
    /// Runs until the last process has ended, and says how the first one did.
    pub fn run(&mut self, notice: &mut dyn FnMut(&str)) -> Result<ExitStatus, RunError> {
        loop {
            self.notices.send(notice);
            if let Some(status) = self.status.filter(|_| self.processes.is_empty()) {
                return Ok(status);
            }
            self.world.let_rights_linger(false);
            self.notice_hangups();
            self.follow_job(false)?;
            match self.next_turn() {
                Some((tid, ticks)) => self.take_turn(tid, ticks, notice)?,
                None if self.follow_job(true)? => {}
                None => self.idle()?,
            }
        }
    }

    fn take_turn(
        &mut self,
        tid: Pid,
        Ticks(mut left): Ticks,
        notice: &mut dyn FnMut(&str),
    ) -> Result<(), RunError> {
        let is_watched = left >= WATCHED_TURN && self.threads.len() > 1;
        let mut probe = if is_watched { Probe::Due } else { Probe::Over(Arrival::Spent) };
        let mut unopposed = 0;
        while self.make_ready(tid)? {
            let Some(mut task) = self.task(tid) else { break };
            if std::mem::take(&mut task.thread_mut().scheduling.yielding) {
                self.enqueue_as(tid, Arrival::Yielded);
                break;
            }
            if task.kernel.scheduler.policy.is_uncontested()
                && matches!(probe, Probe::Due | Probe::Over(_))
            {
                let slice = task.kernel.free_slice();
                let used = task.run_slice(slice)?.0 + STOP_COST;
                self.notices.send(notice);
                // The main loop has things to see to, now and then.
                unopposed += used;
                if unopposed >= LONGEST_TURN && self.scheduler.policy.is_uncontested() {
                    self.enqueue_as(tid, Arrival::Spent);
                    break;
                }
                continue;
            }
            let slice = match probe {
                Probe::Over(why) if left == 0 => {
                    self.enqueue_as(tid, why);
                    break;
                }
                Probe::Due if left == 0 => {
                    probe = Probe::Running(task.registers()?);
                    Slice { ticks: Ticks(SPIN_PROBE), instructions: 0 }
                }
                Probe::Due => Slice { instructions: 0, ..task.kernel.next_slice(Ticks(left)) },
                Probe::Running(before) => {
                    let spins = task.registers()? == before;
                    probe = Probe::Over(if spins { Arrival::Spinning } else { Arrival::Spent });
                    // The turn itself must be able to end between two ticks.
                    task.kernel.next_slice(Ticks(1))
                }
                Probe::Over(_) => task.kernel.next_slice(Ticks(left)),
            };
            left = left.saturating_sub(task.run_slice(slice)?.0 + STOP_COST);
            self.notices.send(notice);
        }
        Ok(())
    }

    /// Ends the thread's wait if that is due, and acts on its signals. False if it cannot run.
    pub fn make_ready(&mut self, tid: Pid) -> Result<bool, RunError> {
        while let Some(mut task) = self.task(tid)
            && task.process().stopped.is_none()
            && task.thread().trace.is_none()
        {
            let blocked = task.thread().scheduling.is_blocked();
            let wake = task.thread().scheduling.wake();
            match (task.next_signal(), wake) {
                (Some(Next::Unhandled(signal)), _) => task.take_signal(signal)?,
                (_, Some(wake)) => task.continue_call(wake)?,
                _ if blocked && task.has_awaited_signal() => task.continue_call(Wake::Ready)?,
                (Some(Next::Handled(_)), _) if blocked => task.continue_call(Wake::Interrupted)?,
                (Some(next), _) => task.take_signal(next.signal())?,
                (None, _) if blocked => break,
                (None, _) if task.restore_mask() => {}
                (None, _) => return Ok(true),
            }
        }
        Ok(false)
    }
}

impl Task<'_> {
    /// Runs the thread to its next stop and answers that. Gives the ticks that it used.
    fn run_slice(&mut self, slice: Slice) -> Result<Ticks, RunError> {
        let (start, start_ticks) = (self.kernel.now(), self.kernel.machine.total_ticks());
        let stop = self.kernel.machine.run(self.id, slice)?;
        self.kernel.beat();
        let now = self.kernel.now();
        self.answer_stop(stop, now.saturating_sub(start), syscall::dispatch)?;
        self.kernel.attend(now);
        Ok(Ticks(self.kernel.machine.total_ticks().0 - start_ticks.0))
    }

    /// Deals with the stop of a thread that has run for `time`.
    pub fn answer_stop(
        &mut self,
        stop: Stop,
        time: Duration,
        dispatch: impl FnOnce(&mut Task, RawSyscall) -> SysResult,
    ) -> Result<(), RunError> {
        self.charge(time);
        self.thread_mut().signals.just_returned = false;
        match stop {
            Stop::Syscall(call) => {
                let result = dispatch(self, call);
                if result.is_ok() {
                    self.kernel.reconsider_turn(self.tid, Juncture::Syscall);
                }
                self.conclude(result)?;
            }
            Stop::Query(query) => self.answer(query)?,
            Stop::Fault(fault) => self.fault(fault)?,
            Stop::SliceSpent => {}
        }
        Ok(())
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
        self.world().let_rights_linger(false);
        self.kernel.machine.begin(self.id, Occasion::SyscallEnd)?;
        let result = match then(self, wake) {
            Err(SysError::Block(_)) if wake == Wake::Interrupted => Err(Errno::EINTR.into()),
            result => result,
        };
        self.conclude(result)
    }

    /// Hands the outcome of a system call to the thread.
    fn conclude(&mut self, result: SysResult) -> Result<(), RunError> {
        let value = match result {
            Ok(value) => value,
            Err(SysError::Guest(Errno::ERESTARTSYS)) if !self.next_signal_restarts() => {
                Errno::EINTR.as_result()
            }
            Err(SysError::Guest(Errno::ERESTARTSYS | Errno::ERESTARTNOINTR)) => {
                // rax still holds the call's number.
                return Ok(self.edit_registers(|registers| {
                    registers.rip = registers.rip.wrapping_sub(SYSCALL_INSTRUCTION_LEN);
                })?);
            }
            Err(SysError::Guest(errno)) => errno.as_result(),
            Err(SysError::Block(wait)) => {
                self.kernel.block(self.tid, wait);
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
