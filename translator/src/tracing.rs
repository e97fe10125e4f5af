//! What a tool asks to have [traced](hindsight_abi::trace), and what it can learn of code before that runs.

use hindsight_abi::trace::{Atomicity, Kind, Record};
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpKind, UsedMemory};

use crate::classify::decoder;
use crate::operands::{Access, Decoded};
use crate::registers::Registers;
use crate::stores::{is_load, is_store};
use crate::vector::VectorState;

/// What to trace of one instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tracing {
    pub accesses: Accesses,
    /// That of an instruction with no lock. In the C library, accesses that would cost an exit are left out.
    pub atomicity: Atomicity,
    /// Calls, returns and system calls.
    pub calls: bool,
    /// What a `mov` stores from a 64-bit register.
    pub stored_values: bool,
    pub is_marked: bool,
    /// A mark, if it is a branch that has a choice or a call.
    pub branches: bool,
    /// The operands of `cmp` and `sub`, and a call's first two arguments.
    pub comparisons: bool,
    pub hook: Option<Hook>,
}

/// Pushes, pops and thread-local variables are never traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Accesses {
    #[default]
    None,
    /// Not those that are relative to `rsp` or `rip`, or at a fixed address.
    ThroughPointers,
    /// Not those that are relative to `rsp`.
    OffStack,
    All,
}

/// The first instruction of a function. Its operands are the `registers`, and then the result of each scan.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    pub number: u16,
    /// By their x86 numbers.
    pub registers: &'static [u8],
    pub scans: [Option<Scan>; 2],
}

/// Counts the elements of a string that a function is meant to read, the one that ends it included. If it
/// comes to its limit, that counts as one more. Arguments are counted from 0, and only the first three can be named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    pub string: u8,
    pub is_wide: bool,
    pub stops_at_nul: bool,
    /// The argument that has the most elements.
    pub limit: Option<u8>,
    pub until: Until,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    End,
    /// An element equals argument 1.
    Found,
    /// An element differs from that of the string in argument 1.
    Differs,
}

pub(crate) fn kind_of(memory: &UsedMemory) -> Option<Kind> {
    match (is_load(memory), is_store(memory)) {
        (true, true) => Some(Kind::Update),
        (true, false) => Some(Kind::Load),
        (false, true) => Some(Kind::Store),
        (false, false) => None,
    }
}

impl Tracing {
    pub(crate) fn atomicity_of(&self, instruction: &Instruction) -> Atomicity {
        let is_locked = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
        match self.atomicity {
            Atomicity::Plain | Atomicity::Unknown if is_locked => Atomicity::Atomic,
            atomicity => atomicity,
        }
    }
}

impl Decoded {
    /// The records of an instruction that left the cache because its address alone does not say what it uses.
    pub fn records(
        &self,
        tracing: &Tracing,
        registers: &Registers,
        vector: &VectorState,
    ) -> Vec<Record> {
        let atomicity = tracing.atomicity_of(&self.0);
        let is_update = InstructionInfoFactory::new()
            .info(&self.0)
            .used_memory()
            .iter()
            .any(|it| kind_of(it) == Some(Kind::Update));
        let uses = self.memory_uses(registers, vector).into_iter();
        let parts = uses.flat_map(|whole| self.selected_parts(whole, vector));
        let parts = parts.filter(|part| (1..=64).contains(&part.len)).enumerate();
        let records = parts.map(|(index, part)| {
            let kind = match part.access {
                Access::Write if is_update => Kind::Update,
                Access::Write => Kind::Store,
                _ => Kind::Load,
            };
            let len = u16::try_from(part.len).expect("it is short");
            Record([part.address, Record::tag(registers.rip, kind, atomicity, len, index > 0)])
        });
        records.collect()
    }
}

/// The addresses that the code at `address` loads into registers, as a function does that chooses among others.
pub fn addresses_taken(code: &[u8], address: u64) -> Vec<u64> {
    let taken = decoder(code, address).into_iter().filter_map(|instruction| {
        match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Lea, _) if instruction.is_ip_rel_memory_operand() => {
                Some(instruction.ip_rel_memory_address())
            }
            (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                Some(instruction.immediate(1))
            }
            _ => None,
        }
    });
    taken.collect()
}

/// Where the function at `address` goes, if it is nothing but a jump.
pub fn thunk_target(code: &[u8], address: u64) -> Option<u64> {
    let first = decoder(code, address).into_iter().find(|it| it.code() != Code::Endbr64)?;
    first.is_jmp_short_or_near().then(|| first.near_branch64())
}
