//! Single steps, which the trap flag makes. It is set only while the thread runs, so no tracer, child or handler sees it.

use hindsight_vmm::{Occasion, flags};

use super::StopKind;
use super::debug_registers::STEPPED;
use crate::error::RunError;
use crate::operands::next_instruction;
use crate::signal::{SigInfo, Signal};
use crate::task::Task;

impl Task<'_> {
    /// Readies a thread that has nothing else to do before it runs. False if it has come to have a signal.
    pub fn prepare_traced_run(&mut self) -> Result<bool, RunError> {
        self.settle_restart(None)?;
        if self.tracee().is_none_or(|it| !it.steps && !it.debug.is_enabled()) {
            return Ok(true);
        }
        let (instruction, registers) = (next_instruction(self)?, self.registers()?);
        if self.tracee_mut().is_some_and(|it| it.debug.breaks_before(instruction, registers)) {
            self.force(SigInfo::from_fault(Signal::SIGTRAP, libc::TRAP_HWBKPT, registers.rip));
            return Ok(false);
        }
        if registers.rflags & flags::TRAP == 0 {
            self.kernel.machine.begin(self.id, Occasion::Tracer)?;
            self.edit_registers(|registers| registers.rflags |= flags::TRAP)?;
            self.thread_mut().trace.is_armed = true;
        }
        Ok(true)
    }

    /// Says whether the flag was ours.
    pub fn disarm(&mut self) -> Result<bool, RunError> {
        let was_armed = std::mem::take(&mut self.thread_mut().trace.is_armed);
        if was_armed {
            self.edit_registers(|registers| registers.rflags &= !flags::TRAP)?;
        }
        Ok(was_armed)
    }

    /// The `si_code` for an instruction that has run with the trap flag, unless that is nobody's concern.
    pub fn judge_step(&mut self, was_armed: bool) -> Result<Option<i32>, RunError> {
        let registers = self.registers()?;
        let Some(tracee) = self.tracee_mut() else {
            return Ok((!was_armed).then_some(libc::TRAP_TRACE));
        };
        let (hits, is_step) = (tracee.debug.hits(&registers), tracee.steps || !was_armed);
        if is_step || hits != 0 {
            tracee.debug.set_status(hits | if is_step { STEPPED } else { 0 });
        }
        Ok(if is_step { Some(libc::TRAP_TRACE) } else { (hits != 0).then_some(libc::TRAP_HWBKPT) })
    }

    /// A step into a signal's handler ends before its first instruction.
    pub fn note_handler_entered(&mut self) {
        if self.tracee().is_some_and(|it| it.steps) {
            self.stop_for_tracer(self.trap_of(libc::SIGTRAP, StopKind::Other), |_, _| Ok(()));
        }
    }
}
