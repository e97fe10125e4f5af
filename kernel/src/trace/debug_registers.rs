//! A tracee's debug registers (Intel SDM, volume 3, "Debug Registers"). While one is enabled the thread runs in single
//! steps, and each instruction is compared with them.

use hindsight_vmm::{Registers, USER_RANGE};
use iced_x86::Instruction;

use crate::errno::Errno;
use crate::operands::{Operand, memory_operands};

const STATUS: usize = 6;
const CONTROL: usize = 7;
/// `DR6.BS`, and the bits of `DR6` that are always set.
pub const STEPPED: u64 = 1 << 14;
const RESERVED_STATUS: u64 = 0xffff_0ff0;

const EXECUTE: u64 = 0;
const WRITE: u64 = 1;
const PORT: u64 = 2;

#[derive(Clone)]
pub struct DebugRegisters {
    values: [u64; 8],
    /// The instruction that is about to run, and the registers before it.
    next: Option<(Instruction, Registers)>,
    /// The breakpoint here has been reported, so the instruction may run. The processor has the resume flag for that.
    passed: Option<u64>,
}

struct Condition {
    number: usize,
    kind: u64,
    address: u64,
    len: u64,
}

impl Default for DebugRegisters {
    fn default() -> Self {
        let mut values = [0; 8];
        values[STATUS] = RESERVED_STATUS;
        Self { values, next: None, passed: None }
    }
}

fn conditions(values: [u64; 8]) -> impl Iterator<Item = Condition> {
    (0..4).filter(move |number| values[CONTROL] >> (2 * number) & 3 != 0).map(move |number| {
        let bits = values[CONTROL] >> (16 + 4 * number);
        let len = [1, 2, 8, 4][(bits >> 2 & 3) as usize];
        Condition { number, kind: bits & 3, address: values[number], len }
    })
}

impl DebugRegisters {
    pub fn is_enabled(&self) -> bool {
        self.values[CONTROL] & 0xff != 0
    }

    pub fn get(&self, number: usize) -> u64 {
        self.values.get(number).copied().unwrap_or(0)
    }

    pub fn set(&mut self, number: usize, value: u64) -> Result<(), Errno> {
        let mut values = self.values;
        *values.get_mut(number).filter(|_| !(4..STATUS).contains(&number)).ok_or(Errno::EIO)? =
            value;
        let is_valid = |it: Condition| {
            it.kind != PORT
                && it.address.is_multiple_of(it.len)
                && (it.kind != EXECUTE || it.len == 1)
        };
        if values[..4].iter().any(|&it| it >= USER_RANGE.end.0) || !conditions(values).all(is_valid)
        {
            return Err(Errno::EINVAL);
        }
        self.values = values;
        Ok(())
    }

    pub(super) fn set_status(&mut self, bits: u64) {
        self.values[STATUS] = RESERVED_STATUS | bits;
    }

    /// Call before each instruction.
    pub(super) fn breaks_before(&mut self, instruction: Instruction, registers: Registers) -> bool {
        self.next = Some((instruction, registers));
        let is_here = |it: &Condition| it.kind == EXECUTE && it.address == registers.rip;
        let hits =
            conditions(self.values).filter(is_here).fold(0, |hits, it| hits | 1 << it.number);
        let breaks = self.passed.replace(registers.rip) != Some(registers.rip) && hits != 0;
        if breaks {
            self.set_status(hits);
        }
        breaks
    }

    /// A bit for each watchpoint that the instruction has met.
    pub(super) fn hits(&mut self, after: &Registers) -> u64 {
        let passed = self.passed.take();
        let Some((instruction, before)) = self.next.take() else { return 0 };
        self.passed = passed.filter(|&rip| rip == after.rip && instruction.is_string_instruction());
        let operands = memory_operands(&instruction, &before, after);
        let meets = |it: &Condition, Operand { bytes, is_written, .. }: &Operand| {
            it.kind != EXECUTE
                && (it.kind != WRITE || *is_written)
                && bytes.start < it.address + it.len
                && it.address < bytes.end
        };
        conditions(self.values)
            .filter(|it| operands.iter().any(|operand| meets(it, operand)))
            .fold(0, |hits, it| hits | 1 << it.number)
    }
}
