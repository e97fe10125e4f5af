//! The instructions that never reach the processor, because their results would depend on the host,
//! the platform or the translator.
//!
//! Those that are a function of the machine's state are carried out here and leave no event. The
//! others are handed back as [`External`].

mod segments;
mod state;

use iced_x86::{Mnemonic as M, OpKind, Register};

use crate::classify::{is_canonical, is_undefined};
use crate::cpu::VirtualCpu;
use crate::operands::{Access, Decoded};
use crate::registers::{Registers, flags};
use crate::vector::VectorState;

/// A thread's memory and vector state. `Error` is a failure of the machine, not of the guest.
pub trait GuestState {
    type Error;

    /// The first of the `len` bytes at `address` that the guest cannot access.
    fn first_inaccessible(&self, address: u64, len: u64, access: Access) -> Option<u64>;
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Self::Error>;
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Self::Error>;
    fn vector_state(&mut self) -> Result<VectorState, Self::Error>;
    fn set_vector_state(&mut self, state: VectorState);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The instruction has run.
    Done,
    /// It raises an exception. The registers are unchanged.
    Raise(Raise),
    /// It is an event, for [`External::complete`]. The registers are unchanged.
    External(External),
}

/// An exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Raise {
    Page {
        address: u64,
        access: Access,
    },
    GeneralProtection,
    StackSegment,
    /// `missing` is a feature that the host has and the virtual CPU does not.
    InvalidOpcode {
        missing: Option<&'static str>,
    },
    Interrupt {
        vector: u8,
        next: u64,
    },
    Debug {
        next: u64,
    },
}

/// An instruction that is an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum External {
    Cpuid {
        next: u64,
    },
    Rdtsc {
        next: u64,
    },
    Rdtscp {
        next: u64,
    },
    Rdrand {
        next: u64,
        into: Destination,
    },
    Rdseed {
        next: u64,
        into: Destination,
    },
    Rdpid {
        next: u64,
        into: Destination,
    },
    /// What it pushes is already in memory.
    FarTransfer {
        rip: u64,
        rsp: u64,
        rflags: u64,
    },
}

/// The register that an [`External`] instruction writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination(Register);

impl External {
    /// Finishes the instruction. `value` is the timestamp or the random number, where one is wanted.
    pub fn complete(self, registers: &mut Registers, cpu: &VirtualCpu, value: u64) {
        let low = |word: u64| (word & 0xffff_ffff) as u32;
        let r = registers;
        match self {
            Self::Cpuid { next } => {
                [r.rax, r.rbx, r.rcx, r.rdx] = cpu.cpuid(low(r.rax), low(r.rcx)).map(u64::from);
                r.rip = next;
            }
            Self::Rdtsc { next } => (r.rax, r.rdx, r.rip) = (low(value).into(), value >> 32, next),
            Self::Rdtscp { next } => {
                (r.rax, r.rdx, r.rcx, r.rip) = (low(value).into(), value >> 32, 0, next);
            }
            Self::Rdrand { next, into } | Self::Rdseed { next, into } => {
                r.set(into.0, value);
                (r.rflags, r.rip) = (r.rflags & !flags::ARITHMETIC | flags::CARRY, next);
            }
            Self::Rdpid { next, into } => {
                r.set(into.0, 0);
                r.rip = next;
            }
            Self::FarTransfer { rip, rsp, rflags } => (r.rip, r.rsp, r.rflags) = (rip, rsp, rflags),
        }
    }
}

/// Runs an instruction for which translated code took [`crate::ExitKind::Emulate`].
pub fn emulate<G: GuestState>(
    decoded: Decoded,
    registers: &mut Registers,
    cpu: &VirtualCpu,
    guest: &mut G,
) -> Result<Outcome, G::Error> {
    let mut emulation = Emulation { decoded, registers: *registers, cpu, guest };
    match emulation.run() {
        Ok(()) => {
            *registers = Registers { rip: decoded.0.next_ip(), ..emulation.registers };
            Ok(Outcome::Done)
        }
        Err(Abort::Guest(outcome)) => Ok(outcome),
        Err(Abort::Machine(error)) => Err(error),
    }
}

/// Why an instruction does not simply go on to the next.
enum Abort<E> {
    /// It raises an exception, or is an event.
    Guest(Outcome),
    /// The guest's state could not be read or written.
    Machine(E),
}

impl<E> From<Raise> for Abort<E> {
    fn from(raise: Raise) -> Self {
        Self::Guest(Outcome::Raise(raise))
    }
}

impl<E> From<External> for Abort<E> {
    fn from(external: External) -> Self {
        Self::Guest(Outcome::External(external))
    }
}

type Flow<T, G> = Result<T, Abort<<G as GuestState>::Error>>;

struct Emulation<'a, G> {
    decoded: Decoded,
    registers: Registers,
    cpu: &'a VirtualCpu,
    guest: &'a mut G,
}

impl<G: GuestState> Emulation<'_, G> {
    fn run(&mut self) -> Flow<(), G> {
        let instruction = self.decoded.0;
        if is_undefined(&instruction, self.cpu) {
            return Err(Raise::InvalidOpcode { missing: self.cpu.withheld(&instruction) }.into());
        }
        if instruction.is_privileged() {
            return Err(Raise::GeneralProtection.into());
        }
        let (next, into) = (instruction.next_ip(), Destination(instruction.op0_register()));
        match instruction.mnemonic() {
            M::Cpuid => Err(External::Cpuid { next }.into()),
            M::Rdtsc => Err(External::Rdtsc { next }.into()),
            M::Rdtscp => Err(External::Rdtscp { next }.into()),
            M::Rdrand => Err(External::Rdrand { next, into }.into()),
            M::Rdseed => Err(External::Rdseed { next, into }.into()),
            M::Rdpid => Err(External::Rdpid { next, into }.into()),
            M::Int1 => Err(Raise::Debug { next }.into()),
            M::Int3 => Err(Raise::Interrupt { vector: 3, next }.into()),
            M::Int => Err(Raise::Interrupt { vector: instruction.immediate8(), next }.into()),
            M::Pushf => self.push(self.registers.rflags, 2),
            M::Pushfq => self.push(self.registers.rflags, 8),
            M::Popf => self.pop_flags(2),
            M::Popfq => self.pop_flags(8),
            M::Xgetbv => self.xgetbv(),
            M::Fxsave | M::Fxsave64 => self.fxsave(),
            M::Fxrstor | M::Fxrstor64 => self.fxrstor(),
            M::Xsave | M::Xsave64 | M::Xsaveopt | M::Xsaveopt64 => self.xsave(false),
            M::Xsavec | M::Xsavec64 => self.xsave(true),
            M::Xrstor | M::Xrstor64 => self.xrstor(),
            _ => self.segment_instruction(),
        }
    }

    fn pop_flags(&mut self, size: usize) -> Flow<(), G> {
        let kept = if size == 2 { self.registers.rflags & !0xffff } else { 0 };
        self.registers.rflags = flags::settable(kept | self.pop(size)?);
        Ok(())
    }

    fn require(&self, address: u64, len: usize, access: Access) -> Flow<(), G> {
        if !is_canonical(address) {
            let instruction = &self.decoded.0;
            let is_implicit = instruction.is_stack_instruction() && address == self.registers.rsp;
            let is_based = matches!(instruction.memory_base(), Register::RSP | Register::RBP)
                && !self.decoded.has_segment_base();
            let on_stack = is_implicit || is_based;
            return Err(
                if on_stack { Raise::StackSegment } else { Raise::GeneralProtection }.into()
            );
        }
        match self.guest.first_inaccessible(address, len as u64, access) {
            Some(address) => Err(Raise::Page { address, access }.into()),
            None => Ok(()),
        }
    }

    /// Reads `len` bytes, which must allow `access`.
    fn read(&mut self, address: u64, len: usize, access: Access) -> Flow<Vec<u8>, G> {
        self.require(address, len, access)?;
        let mut bytes = vec![0; len];
        self.guest.read(address, &mut bytes).map_err(Abort::Machine)?;
        Ok(bytes)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Flow<(), G> {
        self.require(address, bytes.len(), Access::Write)?;
        self.guest.write(address, bytes).map_err(Abort::Machine)
    }

    fn read_number(&mut self, address: u64, size: usize) -> Flow<u64, G> {
        let bytes = self.read(address, size, Access::Read)?;
        Ok(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn push(&mut self, value: u64, size: usize) -> Flow<(), G> {
        self.registers.rsp = self.registers.rsp.wrapping_sub(size as u64);
        self.write(self.registers.rsp, &value.to_le_bytes()[..size])
    }

    fn pop(&mut self, size: usize) -> Flow<u64, G> {
        let value = self.read_number(self.registers.rsp, size)?;
        self.registers.rsp = self.registers.rsp.wrapping_add(size as u64);
        Ok(value)
    }

    fn address(&self, operand: u32) -> u64 {
        self.decoded.address(operand, &self.registers)
    }

    /// The low 16 bits of a register or memory operand.
    fn selector(&mut self, operand: u32) -> Flow<u64, G> {
        match self.decoded.0.op_kind(operand) {
            OpKind::Register => {
                Ok(self.registers.get(self.decoded.0.op_register(operand)).unwrap_or(0) & 0xffff)
            }
            _ => self.read_number(self.address(operand), 2),
        }
    }

    /// Writes the first operand: a register, or 16 bits of memory.
    fn set_result(&mut self, value: u64) -> Flow<(), G> {
        if self.decoded.0.op0_kind() != OpKind::Register {
            return self.write(self.address(0), &value.to_le_bytes()[..2]);
        }
        self.registers.set(self.decoded.0.op0_register(), value);
        Ok(())
    }
}
