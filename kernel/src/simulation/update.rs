//! A preemption inside one instruction.
//!
//! `counter++` often compiles to one `add` to memory. Without a lock prefix, another processor can store between its load
//! and its store. To put back what it has loaded, just before it runs, has the same result.

use hindsight_vmm::{Registers, UserAddr};
use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::preemption::look_ahead;
use crate::error::{RunError, tolerate};
use crate::task::Task;

/// An instruction that has loaded, and has yet to store.
pub struct Update {
    registers: Registers,
    address: UserAddr,
    loaded: Vec<u8>,
}

fn value_of(registers: &Registers, register: Register) -> Option<u64> {
    match register {
        Register::FS => Some(registers.fs_base),
        Register::GS => Some(registers.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ => register.is_gpr64().then(|| registers.to_array()[register.number()]),
    }
}

impl Update {
    /// `None` unless the thread's next instruction updates memory, and not atomically.
    pub fn begin(task: &mut Task) -> Result<Option<Self>, RunError> {
        use Mnemonic::{Adc, Add, And, Dec, Inc, Neg, Not, Or, Sbb, Sub, Xor};
        let ((instruction, _), registers) = (look_ahead(task, |_| true)?, task.registers()?);
        let is_plain = matches!(
            instruction.mnemonic(),
            Adc | Add | And | Dec | Inc | Neg | Not | Or | Sbb | Sub | Xor
        );
        let mut factory = InstructionInfoFactory::new();
        let memory = factory.info(&instruction).used_memory().first().copied();
        let memory = memory.filter(|it| {
            is_plain && !instruction.has_lock_prefix() && it.access() == OpAccess::ReadWrite
        });
        let address = memory
            .and_then(|it| it.virtual_address(0, |register, _, _| value_of(&registers, register)));
        let Some((memory, address)) = memory.zip(address) else { return Ok(None) };
        // It has been decoded at address 0.
        let base = if instruction.is_ip_rel_memory_operand() { registers.rip } else { 0 };
        let address = UserAddr(address.wrapping_add(base));
        let loaded = tolerate(task.read_bytes(address, memory.memory_size().size()))?;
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
