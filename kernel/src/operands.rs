//! The memory that a guest's instruction touches.

use std::ops::Range;

use hindsight_vmm::{LONGEST_INSTRUCTION, Registers, UserAddr};
use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, OpAccess, Register, UsedMemory,
};

use crate::error::RunError;
use crate::task::Task;

pub struct Operand {
    pub bytes: Range<u64>,
    pub is_written: bool,
}

pub fn next_instruction(task: &mut Task) -> Result<Instruction, RunError> {
    let (rip, mut bytes) = (task.registers()?.rip, [0; LONGEST_INSTRUCTION]);
    let len = task.kernel.machine.read(task.space, UserAddr(rip), &mut bytes)?;
    Ok(Decoder::with_ip(64, &bytes[..len], rip, DecoderOptions::NONE).decode())
}

fn value_of(registers: &Registers, register: Register) -> Option<u64> {
    match register {
        Register::FS => Some(registers.fs_base),
        Register::GS => Some(registers.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ => register.is_gpr().then(|| registers.to_array()[register.full_register().number()]),
    }
}

/// The registers `after` it tell how far a repeated instruction has got. Those of a gather are left out.
pub fn memory_operands(
    instruction: &Instruction,
    before: &Registers,
    after: &Registers,
) -> Vec<Operand> {
    let operand = |memory: &UsedMemory| {
        let address =
            |registers| memory.virtual_address(0, |register, _, _| value_of(registers, register));
        let (start, element) = (address(before)?, instruction.memory_size().size() as u64);
        let bytes = match instruction.is_string_instruction().then(|| address(after)).flatten() {
            Some(end) if end < start => end.saturating_add(element)..start.saturating_add(element),
            Some(end) => start..end,
            None => start..start.saturating_add(memory.memory_size().size() as u64),
        };
        let is_written = !matches!(memory.access(), OpAccess::Read | OpAccess::CondRead);
        (memory.access() != OpAccess::NoMemAccess && !bytes.is_empty())
            .then_some(Operand { bytes, is_written })
    };
    InstructionInfoFactory::new()
        .info(instruction)
        .used_memory()
        .iter()
        .filter_map(operand)
        .collect()
}
