//! The one table of what instructions store, for the undo log.
//!
//! iced's `used_memory` is the starting point, but it omits the bit offset of `bts` and its kin,
//! gives no size for repeated stores, and gives masked stores their full width.

use hindsight_abi::layout::WIDEST_ACCESS;
use iced_x86::{
    CodeSize, Instruction, InstructionInfo, Mnemonic as M, OpAccess, OpKind, Register, UsedMemory,
};

pub enum Stores {
    None,
    /// It writes exactly these bytes, or faults.
    Exact(UsedMemory),
    /// The bytes depend on more than the address: see [`crate::Decoded::store_extents`].
    Irregular,
}

pub fn is_store(memory: &UsedMemory) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(memory.access(), Write | CondWrite | ReadWrite | ReadCondWrite)
}

pub fn is_load(memory: &UsedMemory) -> bool {
    use OpAccess::{CondRead, Read, ReadCondWrite, ReadWrite};
    matches!(memory.access(), Read | CondRead | ReadWrite | ReadCondWrite)
}

pub fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

/// Whether a register adds a bit offset to the memory operand.
pub fn has_bit_offset(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), M::Bt | M::Bts | M::Btr | M::Btc)
        && instruction.op1_kind() == OpKind::Register
}

pub fn stores(instruction: &Instruction, info: &InstructionInfo) -> Stores {
    let mut written = info.used_memory().iter().filter(|memory| is_store(memory));
    let Some(&memory) = written.next() else { return Stores::None };
    let regular = written.next().is_none() && is_regular(instruction, &memory);
    if regular { Stores::Exact(memory) } else { Stores::Irregular }
}

/// Whether the address alone says which bytes are used.
pub fn is_regular(instruction: &Instruction, memory: &UsedMemory) -> bool {
    let masked = instruction.has_op_mask()
        || matches!(
            instruction.mnemonic(),
            M::Maskmovq
                | M::Maskmovdqu
                | M::Vmaskmovdqu
                | M::Vmaskmovps
                | M::Vmaskmovpd
                | M::Vpmaskmovd
                | M::Vpmaskmovq
        );
    !masked
        && !is_repeated(instruction)
        && !has_bit_offset(instruction)
        && memory.address_size() == CodeSize::Code64
        && (memory.index() == Register::None || memory.index().is_gpr64())
        && (1..=WIDEST_ACCESS).contains(&memory.memory_size().size())
}
