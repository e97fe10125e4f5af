//! Single steps, which the trap flag makes. It is set only while the thread runs, so no tracer, child or handler sees it.

use hindsight_vmm::{Occasion, Registers, flags};
use iced_x86::{Instruction, OpKind};

use super::StopKind;
use super::debug_registers::STEPPED;
use crate::error::RunError;
use crate::operands::next_instruction;
use crate::signal::{SigInfo, Signal};
use crate::task::Task;

/// The rounds of a `rep` instruction that are held back. The log counts the instruction as one, where a step is one round.
#[derive(Clone, Copy)]
pub struct HeldRounds {
    instruction: Instruction,
    count: u64,
}

impl HeldRounds {
    fn of(instruction: Instruction, registers: &Registers) -> Option<Self> {
        let counts_in_rcx = instruction
            .op_kinds()
            .any(|it| matches!(it, OpKind::MemorySegRSI | OpKind::MemoryESRDI));
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        (counts_in_rcx && repeats && registers.rcx > 1)
            .then(|| Self { instruction, count: registers.rcx - 1 })
    }

    fn release(self, registers: &mut Registers) {
        let Self { instruction, count } = self;
        let is_equal = registers.rflags & flags::ZERO != 0;
        let is_over =
            instruction.rflags_modified() != 0 && is_equal == instruction.has_repne_prefix();
        registers.rcx = registers.rcx.wrapping_add(count);
        if !is_over {
            registers.rip = instruction.ip();
        }
    }
}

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
            let steps = self.tracee().is_some_and(|it| it.steps);
            let held = HeldRounds::of(instruction, &registers).filter(|_| steps);
            self.edit_registers(|registers| {
                registers.rflags |= flags::TRAP;
                registers.rcx -= held.map_or(0, |it| it.count);
            })?;
            let trace = &mut self.thread_mut().trace;
            (trace.is_armed, trace.held) = (true, held);
        }
        Ok(true)
    }

    pub fn holds_rounds(&self) -> bool {
        self.thread().trace.held.is_some()
    }

    /// Says whether the flag was ours.
    pub fn disarm(&mut self) -> Result<bool, RunError> {
        let was_armed = std::mem::take(&mut self.thread_mut().trace.is_armed);
        if was_armed {
            let held = self.thread_mut().trace.held.take();
            self.edit_registers(|registers| {
                registers.rflags &= !flags::TRAP;
                held.into_iter().for_each(|it| it.release(registers));
            })?;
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
