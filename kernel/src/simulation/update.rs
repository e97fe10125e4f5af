//! A preemption inside one instruction.
//!
//! `counter++` often compiles to one `add` to memory. Without a lock prefix, another processor can store between its load
//! and its store. To put back what it has loaded, just before it runs, has the same result.

use hindsight_vmm::{Registers, UserAddr};
use iced_x86::Mnemonic;

use crate::error::{RunError, tolerate};
use crate::operands::{Operand, memory_operands, next_instruction};
use crate::task::Task;

/// An instruction that has loaded, and has yet to store.
pub struct Update {
    registers: Registers,
    address: UserAddr,
    loaded: Vec<u8>,
}

impl Update {
    /// `None` unless the thread's next instruction updates memory, and not atomically.
    pub fn begin(task: &mut Task) -> Result<Option<Self>, RunError> {
        use Mnemonic::{Adc, Add, And, Dec, Inc, Neg, Not, Or, Sbb, Sub, Xor};
        let (instruction, registers) = (next_instruction(task)?, task.registers()?);
        let is_plain = matches!(
            instruction.mnemonic(),
            Adc | Add | And | Dec | Inc | Neg | Not | Or | Sbb | Sub | Xor
        );
        let operand = memory_operands(&instruction, &registers, &registers).pop();
        let Some(Operand { bytes, .. }) =
            operand.filter(|it| is_plain && it.is_written && !instruction.has_lock_prefix())
        else {
            return Ok(None);
        };
        let address = UserAddr(bytes.start);
        let loaded = tolerate(task.read_bytes(address, bytes.count()))?;
        Ok(loaded.map(|loaded| Self { registers, address, loaded }))
    }

    /// Says whether it has put anything back. The instruction must then run before any other thread does.
    pub fn resume(self, task: &mut Task) -> Result<bool, RunError> {
        // A signal comes before the instruction, or after it.
        let is_due = task.registers()? == self.registers
            && tolerate(task.read_bytes(self.address, self.loaded.len()))?
                .is_some_and(|it| it != self.loaded);
        Ok(is_due && tolerate(task.write_bytes(self.address, &self.loaded))?.is_some())
    }
}
