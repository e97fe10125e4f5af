//! Which instructions can be [relayed](hindsight_abi::relay), and how.

use hindsight_abi::relay::WIDEST;
use iced_x86::{
    CodeSize, CpuidFeature, FlowControl, Instruction, InstructionInfoFactory, Mnemonic as M, OpKind,
};

use crate::operands::Decoded;
use crate::stores::{has_bit_offset, is_load, is_repeated, is_store};

/// What a step does with its instruction's memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Relay {
    Off,
    /// It goes by the routes.
    Through,
    /// It is moved by this much, to the shadow alone.
    Shadow(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelayKind {
    Load,
    /// It changes no register, so it can run twice.
    Store,
    /// It loads and stores, and may be atomic.
    Update,
}

/// The kind and the length of the one access that the instruction makes, through an operand that it names.
pub(crate) fn relayable(
    instruction: &Instruction,
    info: &mut InstructionInfoFactory,
) -> Option<(RelayKind, usize)> {
    let &[memory] = info.info(instruction).used_memory() else { return None };
    let len = memory.memory_size().size();
    let is_plain = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && instruction.flow_control() == FlowControl::Next
        && instruction.mnemonic() != M::Xlatb
        && memory.vsib_size() == 0
        && (memory.address_size() == CodeSize::Code64 || !has_bit_offset(instruction))
        && (1..=WIDEST).contains(&len);
    let is_x87 = instruction
        .cpuid_features()
        .iter()
        .any(|it| matches!(it, CpuidFeature::FPU | CpuidFeature::FPU287 | CpuidFeature::FPU387));
    match (is_load(&memory), is_store(&memory)) {
        _ if !is_plain => None,
        (true, false) => Some(RelayKind::Load),
        (false, true) if !is_x87 => Some(RelayKind::Store),
        (true, true) if len.is_power_of_two() && len <= 16 => Some(RelayKind::Update),
        _ => None,
    }
    .map(|kind| (kind, len))
}

impl Decoded {
    /// As a relay would see it, if one can.
    pub fn relayable(&self) -> Option<(RelayKind, usize)> {
        relayable(&self.0, &mut InstructionInfoFactory::new())
    }

    /// For a repeated `scas` or `cmps` with a 64-bit count, the zero flag with which it goes on.
    pub fn repeats_while(&self) -> Option<bool> {
        let compares = self.0.rflags_modified() != 0 && self.0.op1_kind() == OpKind::MemoryESRDI;
        (is_repeated(&self.0) && compares).then(|| self.0.has_repe_prefix())
    }
}
