//! Works out the records that each instruction of a block appends to the trace.

use hindsight_abi::Slot;
use hindsight_abi::trace::{Atomicity, Kind};
use iced_x86::Register::{self, FS, GS, RAX, RCX, RDI, RSI, RSP};
use iced_x86::{Code, CodeSize, InstructionInfoFactory, Mnemonic, OpKind, UsedMemory};

use super::decode::Op;
use super::request::Request;
use crate::classify::Class;
use crate::stores::{is_regular, is_repeated};
use crate::tracing::{Accesses, Hook, Scan, Tracing, kind_of};

/// The registers that tracing may borrow, those first that are least likely to be waited for.
#[rustfmt::skip]
const SCRATCH: [Register; 13] = {
    use Register::*;
    [R11, R10, R9, R8, R15, R14, R13, R12, RBX, RDI, RSI, RDX, RCX]
};

pub enum Value {
    None,
    Register(Register),
    Address(UsedMemory),
    Slot(Slot),
    Immediate(u64),
}

pub struct Entry {
    pub kind: Kind,
    pub detail: u16,
    pub value: Value,
}

pub struct Traced {
    pub entries: Vec<Entry>,
    pub atomicity: Atomicity,
    /// They come first, and leave their results in slots.
    pub scans: [Option<Scan>; 2],
    /// An operand that is loaded in the same way, into the first of those slots.
    pub loaded: Option<UsedMemory>,
    pub needs_direction: bool,
    /// The VMM must work out its accesses.
    pub is_irregular: bool,
    /// Two registers that no entry needs.
    pub scratch: (Register, Register),
    /// A bit for each general register that must hold the guest's value while the instruction runs.
    pub registers: u16,
}

pub const SCAN_SLOTS: [Slot; 2] = [Slot::FirstScan, Slot::SecondScan];

pub fn find(request: &Request<'_>, ops: &[Op], info: &mut InstructionInfoFactory) -> Vec<Traced> {
    // A borrowed register delays whatever reads it next, so the block's least used are taken.
    let used: Vec<u16> = ops.iter().map(|op| registers_used(op, info)).collect();
    let mut scratch = SCRATCH;
    scratch.sort_by_key(|&register| used.iter().filter(|&&all| all & bit(register) != 0).count());
    let traced = ops.iter().zip(used).map(|(op, used)| {
        // Anything but a plain copy may borrow registers itself, or leave the block.
        let is_copied = matches!(op.class, Class::Plain | Class::Nop)
            && !op.instruction.is_ip_rel_memory_operand();
        let registers = if is_copied && !request.volatile { used } else { u16::MAX };
        Traced { registers, ..Traced::of(op, &(request.tracing)(op.rip()), &scratch, info) }
    });
    traced.collect()
}

pub fn bit(register: Register) -> u16 {
    1 << register.number()
}

fn registers_used(op: &Op, info: &mut InstructionInfoFactory) -> u16 {
    let used =
        info.info(&op.instruction).used_registers().iter().map(|it| it.register().full_register());
    used.filter(|register| register.is_gpr64()).fold(0, |all, register| all | bit(register))
}

impl Traced {
    fn of(
        op: &Op,
        tracing: &Tracing,
        scratch: &[Register],
        info: &mut InstructionInfoFactory,
    ) -> Self {
        let mut traced = Self {
            entries: Vec::new(),
            atomicity: tracing.atomicity_of(&op.instruction),
            scans: [None; 2],
            loaded: None,
            needs_direction: false,
            is_irregular: false,
            scratch: (RAX, RCX),
            registers: u16::MAX,
        };
        let is_choice =
            matches!(op.class, Class::Conditional | Class::Call) || op.class.is_indirect_branch();
        if tracing.is_marked || tracing.branches && is_choice {
            traced.add(Kind::Mark, 0, Value::None);
        }
        tracing.hook.iter().for_each(|hook| traced.add_hook(hook));
        if !matches!(op.class, Class::Nop | Class::Site { .. } | Class::Emulated) {
            for memory in info.info(&op.instruction).used_memory() {
                traced.add_access(op, tracing, memory);
            }
        }
        if tracing.comparisons {
            traced.add_comparison(op, info);
        }
        match op.class {
            _ if !tracing.calls => {}
            Class::Call | Class::IndirectCall => {
                let is_computed =
                    op.class == Class::IndirectCall && !op.instruction.is_ip_rel_memory_operand();
                traced.add(Kind::Call, is_computed.into(), Value::Register(RSP));
            }
            Class::Return => {
                traced.add(Kind::Return, 0, Value::Register(RSP));
                traced.add(Kind::Operand, 0, Value::Register(RAX));
            }
            Class::Syscall => traced.add(Kind::Syscall, 0, Value::None),
            _ => {}
        }
        let mut free = scratch.iter().copied().filter(|&register| !traced.needs(register));
        traced.scratch = free.next().zip(free.next()).expect("a group needs few registers");
        traced
    }

    fn add(&mut self, kind: Kind, detail: u16, value: Value) {
        self.entries.push(Entry { kind, detail, value });
    }

    fn needs(&self, register: Register) -> bool {
        self.entries.iter().any(|entry| match entry.value {
            Value::Register(needed) => needed == register,
            Value::Address(memory) => [memory.base(), memory.index()].contains(&register),
            Value::None | Value::Slot(_) | Value::Immediate(_) => false,
        })
    }

    fn add_hook(&mut self, hook: &Hook) {
        self.add(Kind::Enter, hook.number, Value::Register(RSP));
        for &number in hook.registers {
            self.add(Kind::Operand, 0, Value::Register(RAX + u32::from(number)));
        }
        self.scans = hook.scans;
        for (_, slot) in hook.scans.iter().zip(SCAN_SLOTS).filter(|(scan, _)| scan.is_some()) {
            self.add(Kind::Operand, 0, Value::Slot(slot));
        }
    }

    fn add_comparison(&mut self, op: &Op, info: &mut InstructionInfoFactory) -> Option<()> {
        let instruction = &op.instruction;
        let (len, first, second) = match (op.class, instruction.mnemonic()) {
            (Class::Call | Class::IndirectCall, _) => {
                (0, Value::Register(RDI), Value::Register(RSI))
            }
            (Class::Plain, Mnemonic::Cmp | Mnemonic::Sub) if instruction.op0_register() != RSP => {
                let memory = info.info(instruction).used_memory().first().copied();
                let is_plain = |it: &UsedMemory| {
                    is_regular(instruction, it) && !matches!(it.segment(), FS | GS)
                };
                let value =
                    |index| match (instruction.op_kind(index), instruction.op_register(index)) {
                        (OpKind::Memory, _) => {
                            memory.filter(is_plain).map(|_| Value::Slot(SCAN_SLOTS[0]))
                        }
                        (
                            OpKind::Register,
                            Register::AH | Register::BH | Register::CH | Register::DH,
                        ) => None,
                        (OpKind::Register, register) => {
                            Some(Value::Register(register.full_register()))
                        }
                        _ => instruction.try_immediate(index).ok().map(Value::Immediate),
                    };
                let (first, second) = (value(0)?, value(1)?);
                self.loaded = memory;
                (
                    memory.map_or(instruction.op0_register().size(), |it| it.memory_size().size()),
                    first,
                    second,
                )
            }
            _ => return None,
        };
        self.add(Kind::Compared, u16::try_from(len).expect("it is short"), first);
        self.add(Kind::Operand, 0, second);
        Some(())
    }

    fn add_access(&mut self, op: &Op, tracing: &Tracing, memory: &UsedMemory) {
        let (instruction, Some(kind)) = (&op.instruction, kind_of(memory)) else { return };
        let is_fixed = (memory.base(), memory.index()) == (Register::None, Register::None);
        let is_implied = instruction.is_stack_instruction()
            && (memory.base() == RSP || instruction.op_kinds().all(|it| it != OpKind::Memory));
        if is_implied || instruction.code() == Code::Leaveq || memory.segment() == GS {
            return;
        }
        let regular = is_regular(instruction, memory);
        // Thread-local variables are no part of the heap, but other threads can be given their addresses. They lie below the
        // thread's control block.
        let is_control =
            is_fixed && !(i64::from(i32::MIN)..0).contains(&memory.displacement().cast_signed());
        if memory.segment() == FS && (tracing.accesses != Accesses::All || is_control || !regular) {
            return;
        }
        if tracing.stored_values && instruction.code() == Code::Mov_rm64_r64 && regular {
            self.add(Kind::Stored, 0, Value::Address(*memory));
            self.add(Kind::Operand, 0, Value::Register(instruction.op1_register()));
        }
        match tracing.accesses {
            Accesses::None => return,
            Accesses::ThroughPointers if is_fixed || memory.base() == RSP => return,
            Accesses::OffStack if memory.base() == RSP => return,
            _ => {}
        }
        let len = |len: usize| u16::try_from(len).expect("it is short");
        if regular {
            self.add(kind, len(memory.memory_size().size()), Value::Address(*memory));
        } else if is_repeated(instruction) && memory.address_size() == CodeSize::Code64 {
            let len = len(instruction.memory_size().size());
            let start = Value::Register(if memory.base() == RDI { RDI } else { RSI });
            // How far a comparison goes depends on what it finds.
            if instruction.rflags_modified() == 0 {
                let kind =
                    if kind == Kind::Load { Kind::RepeatedLoad } else { Kind::RepeatedStore };
                self.add(kind, len, start);
                self.add(Kind::Operand, 0, Value::Register(RCX));
                self.add(Kind::Operand, 0, Value::Slot(Slot::Direction));
                self.needs_direction = true;
            }
        } else if op.class == Class::Plain && tracing.atomicity != Atomicity::Library {
            self.is_irregular = true;
        }
    }
}
