//! Selectors, descriptor tables and far transfers.
//!
//! The guest sees the constants that a 64-bit process sees on Linux, on processor 0 of a machine with
//! UMIP (arch/x86/kernel/umip.c). A selector can be loaded only with the value that it has.

use iced_x86::{Mnemonic as M, Register};

use super::{Emulation, External, Flow, GuestState, Raise};
use crate::classify::is_canonical;
use crate::registers::flags;

const USER_CODE: u64 = 0x33;
const USER_DATA: u64 = 0x2b;
/// Its limit is the processor's number.
const CPU_NUMBER: u64 = 0x7b;

const GDT_BASE: u64 = 0xffff_ffff_fffe_0000;
const IDT_BASE: u64 = 0xffff_ffff_ffff_0000;
const TASK_REGISTER: u64 = 0x40;
const CR0: u64 = 0x8005_0033;

struct Descriptor {
    limit: u64,
    rights: u64,
    writable: bool,
}

fn descriptor(selector: u64) -> Option<Descriptor> {
    let (limit, rights, writable) = match selector | 3 {
        USER_CODE => (0xffff_ffff, 0x00af_fb00, false),
        USER_DATA => (0xffff_ffff, 0x00cf_f300, true),
        CPU_NUMBER => (0, 0x0040_f500, false),
        _ => return None,
    };
    Some(Descriptor { limit, rights, writable })
}

fn selector_in(segment: Register) -> u64 {
    match segment {
        Register::CS => USER_CODE,
        Register::SS => USER_DATA,
        _ => 0,
    }
}

impl<G: GuestState> Emulation<'_, G> {
    pub(super) fn segment_instruction(&mut self) -> Flow<(), G> {
        let instruction = self.decoded.0;
        let first = instruction.op0_register();
        let stack_bytes = instruction.stack_pointer_increment().unsigned_abs() as usize;
        match instruction.mnemonic() {
            M::Mov if first.is_segment_register() => {
                let selector = self.selector(1)?;
                load_segment::<G>(first, selector)
            }
            M::Mov => self.set_result(selector_in(instruction.op1_register())),
            M::Push => self.push(selector_in(first), stack_bytes),
            M::Pop => load_segment::<G>(first, self.pop(stack_bytes)? & 0xffff),
            M::Sgdt => self.store_table(GDT_BASE),
            M::Sidt => self.store_table(IDT_BASE),
            M::Sldt => self.set_result(0),
            M::Str => self.set_result(TASK_REGISTER),
            M::Smsw => self.set_result(CR0),
            M::Lsl => self.load_from_descriptor(|descriptor| descriptor.limit),
            M::Lar => self.load_from_descriptor(|descriptor| descriptor.rights),
            M::Verr | M::Verw => {
                let reading = instruction.mnemonic() == M::Verr;
                let found = descriptor(self.selector(0)?);
                self.set_zero_flag(found.is_some_and(|found| reading || found.writable));
                Ok(())
            }
            M::Jmp | M::Call => self.far_branch(),
            M::Retf => {
                let released =
                    if instruction.op_count() == 1 { instruction.immediate16() } else { 0 };
                let size = (stack_bytes - usize::from(released)) / 2;
                let (rip, code) = (self.pop(size)?, self.pop(size)?);
                self.registers.rsp = self.registers.rsp.wrapping_add(released.into());
                self.transfer(code, rip)
            }
            M::Iret => self.iret(2),
            M::Iretd => self.iret(4),
            M::Iretq => self.iret(8),
            _ => Err(Raise::GeneralProtection.into()),
        }
    }

    fn store_table(&mut self, base: u64) -> Flow<(), G> {
        let mut bytes = [0; 10];
        bytes[2..].copy_from_slice(&base.to_le_bytes());
        self.write(self.address(0), &bytes)
    }

    fn load_from_descriptor(&mut self, field: fn(Descriptor) -> u64) -> Flow<(), G> {
        let value = descriptor(self.selector(1)?).map(field);
        self.set_zero_flag(value.is_some());
        value.map_or(Ok(()), |value| self.set_result(value))
    }

    fn set_zero_flag(&mut self, set: bool) {
        self.registers.rflags =
            self.registers.rflags & !flags::ZERO | if set { flags::ZERO } else { 0 };
    }

    fn far_branch(&mut self) -> Flow<(), G> {
        let (address, size) = (self.address(0), self.decoded.0.memory_size().size() - 2);
        let rip = self.read_number(address, size)?;
        let code = self.read_number(address.wrapping_add(size as u64), 2)?;
        load_segment::<G>(Register::CS, code)?;
        if self.decoded.0.mnemonic() == M::Call {
            self.push(USER_CODE, size)?;
            self.push(self.decoded.0.next_ip(), size)?;
        }
        self.transfer(code, rip)
    }

    fn iret(&mut self, size: usize) -> Flow<(), G> {
        let (rip, code, rflags) = (self.pop(size)?, self.pop(size)?, self.pop(size)?);
        let (rsp, stack) = (self.pop(size)?, self.pop(size)?);
        load_segment::<G>(Register::SS, stack & 0xffff)?;
        (self.registers.rsp, self.registers.rflags) = (rsp, flags::settable(rflags));
        self.transfer(code, rip)
    }

    fn transfer(&self, code: u64, rip: u64) -> Flow<(), G> {
        load_segment::<G>(Register::CS, code & 0xffff)?;
        if !is_canonical(rip) {
            return Err(Raise::GeneralProtection.into());
        }
        Err(External::FarTransfer { rip, rsp: self.registers.rsp, rflags: self.registers.rflags }
            .into())
    }
}

fn load_segment<G: GuestState>(segment: Register, selector: u64) -> Flow<(), G> {
    if selector == selector_in(segment) { Ok(()) } else { Err(Raise::GeneralProtection.into()) }
}
