//! What the guest is told about an exception.
//!
//! The platforms report bad accesses differently, and so do hosts with wider addresses. The answer
//! is therefore worked out from the instruction and the region table, which are the same everywhere.

use std::fmt;

use hindsight_abi::control::{GENERAL_PROTECTION, PAGE_FAULT, REFUSED_ACCESS};
use hindsight_replay_log::{Exception, UserAddr};
use hindsight_translator::{Access, Raise, Registers, Repeat, is_canonical};

use super::{Space, StoreHook};
use crate::error::VmmError;
use crate::index;
use crate::objects::Objects;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageFaultKind {
    Unmapped,
    Protection,
    /// Past the end of the mapped object: a bus error.
    PastEnd,
}

/// An exception of the instruction at `rip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Page {
        addr: UserAddr,
        access: Access,
        kind: PageFaultKind,
    },
    /// `int3` or `int n`, which ends at `next`.
    Interrupt {
        vector: u8,
        next: UserAddr,
    },
    /// `int1`, which ends at `next`; or the trap flag, and then `next` is `rip`.
    Debug {
        next: UserAddr,
    },
    /// `missing` names the feature, if the host has it and the virtual CPU does not.
    InvalidOpcode {
        missing: Option<&'static str>,
    },
    Divide,
    StackSegment,
    GeneralProtection,
    X87,
    Simd,
}

impl Fault {
    pub(crate) fn exception(self) -> Exception {
        match self {
            Self::Page { .. } => Exception::Page,
            Self::Interrupt { vector, .. } => Exception::Interrupt(vector),
            Self::Debug { .. } => Exception::Debug,
            Self::InvalidOpcode { .. } => Exception::InvalidOpcode,
            Self::Divide => Exception::Divide,
            Self::StackSegment => Exception::StackSegment,
            Self::GeneralProtection => Exception::GeneralProtection,
            Self::X87 => Exception::X87,
            Self::Simd => Exception::Simd,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Page { addr, access, kind } => {
                let signal = if *kind == PageFaultKind::PastEnd { "SIGBUS" } else { "SIGSEGV" };
                let verb = match access {
                    Access::Read => "reading",
                    Access::Write => "writing",
                    Access::Execute => "executing",
                };
                return write!(f, "{signal} {verb} {addr}");
            }
            Self::Interrupt { vector: 3, .. } | Self::Debug { .. } => "SIGTRAP",
            Self::Interrupt { .. } | Self::GeneralProtection => "SIGSEGV (general protection)",
            Self::InvalidOpcode { .. } => "SIGILL",
            Self::Divide | Self::X87 | Self::Simd => "SIGFPE",
            Self::StackSegment => "SIGBUS (stack segment)",
        })
    }
}

const INVALID_OPCODE: u64 = 6;
const NO_VECTOR_UNIT: u64 = 7;
const STACK_SEGMENT: u64 = 12;

impl Space {
    pub fn raised(&self, raise: Raise) -> Fault {
        match raise {
            Raise::Page { address, access } => self.bad_access(address, access),
            Raise::GeneralProtection => Fault::GeneralProtection,
            Raise::StackSegment => Fault::StackSegment,
            Raise::InvalidOpcode { missing } => Fault::InvalidOpcode { missing },
            Raise::Interrupt { vector, next } => Fault::Interrupt { vector, next: UserAddr(next) },
            Raise::Debug { next } => Fault::Debug { next: UserAddr(next) },
        }
    }

    pub(super) fn bad_access(&self, address: u64, access: Access) -> Fault {
        let kind = match self.memory.regions.find(UserAddr(address)) {
            None if !is_canonical(address) => return Fault::GeneralProtection,
            None => PageFaultKind::Unmapped,
            Some(region) if region.allows(access) => PageFaultKind::PastEnd,
            Some(_) => PageFaultKind::Protection,
        };
        Fault::Page { addr: UserAddr(address), access, kind }
    }

    /// Explains exception `vector` of the guest's own instruction. `reported` is the address that the
    /// processor named.
    pub(super) fn diagnose(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        vector: u64,
        reported: Option<u64>,
        before_store: StoreHook<'_>,
    ) -> Result<Fault, VmmError> {
        match vector {
            0 => return Ok(Fault::Divide),
            16 => return Ok(Fault::X87),
            19 => return Ok(Fault::Simd),
            INVALID_OPCODE | NO_VECTOR_UNIT | STACK_SEGMENT | GENERAL_PROTECTION => {}
            PAGE_FAULT | REFUSED_ACCESS => {}
            _ => return Err(VmmError::Corrupted(registers.rip)),
        }
        let decoded =
            self.decode(objects, registers.rip)?.map_err(|_| VmmError::Corrupted(registers.rip))?;
        // Software KVM answers a general protection fault by emulating the instruction, and may then
        // raise #UD or #NM instead. Instructions that really are invalid do not get into the cache.
        if vector == INVALID_OPCODE && !decoded.may_raise_protection_fault() {
            return Ok(Fault::InvalidOpcode { missing: None });
        }
        if let Some(repeat) = decoded.repeat(registers) {
            self.finish_accessible_elements(objects, registers, repeat, before_store)?;
        }
        let state = self.vectors_for(&decoded)?;
        let mut uses = decoded.memory_uses(registers, &state);
        uses.extend(decoded.stack_probe(registers));
        let host_refused = !matches!(vector, PAGE_FAULT | REFUSED_ACCESS);
        if let Some(raise) = decoded.protection_fault(&uses, host_refused) {
            return Ok(self.raised(raise));
        }
        // A processor may store part of an x87 environment before it faults, and the pointers
        // there are addresses in the cache.
        for offset in decoded.x87_pointers() {
            let address = uses.first().map_or(0, |it| it.address).wrapping_add(offset);
            if self.memory.reach(objects, address, 1, Access::Write) == 1 {
                before_store(&self.memory, address, 1)?;
                self.memory.write(UserAddr(address), &[0])?;
            }
        }
        // An element that an opmask leaves out is the cause only if no other is.
        let selected = uses
            .iter()
            .filter(|_| decoded.has_opmask())
            .flat_map(|&it| decoded.selected_parts(it, &state));
        let refused = selected.chain(uses.iter().copied()).find_map(|u| {
            let reach = self.memory.reach(objects, u.address, u.len, u.access);
            (reach < u.len).then(|| (u.address + reach, u.access))
        });
        // The host can also refuse what the table allows: a mapped file was cut short from outside.
        let otherwise = || uses.last().map(|u| (reported.unwrap_or(u.address), u.access));
        let (address, access) =
            refused.or_else(otherwise).unwrap_or((reported.unwrap_or(0), Access::Read));
        Ok(self.bad_access(address, access))
    }

    /// A fast string operation may stop short of the element that faults. Takes it up to there.
    fn finish_accessible_elements(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        repeat: Repeat,
        before_store: StoreHook<'_>,
    ) -> Result<(), VmmError> {
        let Repeat { element_len: len, backward, .. } = repeat;
        let mut element = registers.rax.to_le_bytes();
        let element = &mut element[..index(len)];
        let mut done = 0;
        while done < repeat.count {
            let at = |start: u64| {
                if backward {
                    start.wrapping_sub(done * len)
                } else {
                    start.wrapping_add(done * len)
                }
            };
            let can = |address: u64, access: Access| {
                self.memory.reach(objects, address, len, access) == len
            };
            let (source, destination) = (repeat.source.map(at), at(repeat.destination));
            if !can(destination, Access::Write)
                || source.is_some_and(|source| !can(source, Access::Read))
            {
                break;
            }
            before_store(&self.memory, destination, len)?;
            let read = source
                .map_or(Ok(element.len()), |source| self.memory.read(UserAddr(source), element))?;
            if read < element.len()
                || self.memory.write(UserAddr(destination), element)? < element.len()
            {
                break;
            }
            done += 1;
        }
        repeat.advance(registers, done);
        Ok(())
    }
}
