//! Which instructions must not run directly, as the processor would not do what their translations do.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic as M};
use serde::{Deserialize, Serialize};

use crate::classify::{Class, classify, is_special};
use crate::cpu::VirtualCpu;

/// Each is worse than those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Hazard {
    /// It runs as its translation would, or traps by itself.
    #[default]
    None,
    /// It traps if the timestamp counter is hidden.
    Timestamp,
    /// It must be translated.
    Special,
}

/// What all instructions with one [`Code`] have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It has no hazard, and goes on to the next instruction.
    Plain,
    Branch,
    /// It has no hazard, and the next instruction need not be code.
    End,
    /// It traps once it is over, so its start is known only if it has this length.
    Trap(u8),
    Always(Hazard),
}

/// Classifies each [`Code`] once, as a survey looks at millions of instructions.
pub(crate) struct Kinds {
    cpu: VirtualCpu,
    known: Vec<Option<Kind>>,
}

impl Kinds {
    pub fn new(cpu: &VirtualCpu) -> Self {
        Self { cpu: cpu.clone(), known: vec![None; Code::values().len()] }
    }

    #[inline]
    pub fn of(&mut self, instruction: &Instruction) -> Kind {
        *self.known[instruction.code() as usize].get_or_insert_with(|| kind(instruction, &self.cpu))
    }
}

impl Kind {
    pub fn hazard(self, instruction: &Instruction) -> Hazard {
        match self {
            Self::Trap(len) if instruction.len() != usize::from(len) => Hazard::Special,
            Self::Always(hazard) => hazard,
            _ => Hazard::None,
        }
    }
}

fn kind(instruction: &Instruction, cpu: &VirtualCpu) -> Kind {
    match (classify(instruction, &[], cpu), instruction.code()) {
        (_, Code::Syscall) => Kind::Trap(2),
        (_, Code::Int3) => Kind::Trap(1),
        (_, Code::Rdtsc | Code::Rdtscp) => Kind::Always(Hazard::Timestamp),
        (Class::Plain | Class::Nop | Class::Site { .. } | Class::Hypercall(_), _) => Kind::Plain,
        (Class::Jump | Class::Call | Class::Conditional | Class::Loop, _) => Kind::Branch,
        (Class::IndirectJump | Class::Return, _) => Kind::End,
        (Class::IndirectCall, _) => Kind::Plain,
        (Class::Emulated, _) if always_faults(instruction, cpu) => Kind::End,
        _ => Kind::Always(Hazard::Special),
    }
}

fn always_faults(instruction: &Instruction, cpu: &VirtualCpu) -> bool {
    // VMware lets any program read one port this way.
    let is_privileged = instruction.is_privileged() && instruction.code() != Code::In_EAX_DX;
    let is_undefined = matches!(instruction.mnemonic(), M::INVALID | M::Ud0 | M::Ud1 | M::Ud2);
    is_undefined && instruction.flow_control() == FlowControl::Exception
        || is_privileged && cpu.knows(instruction) && !is_special(instruction)
}
