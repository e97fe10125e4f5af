//! Appending an instruction's records to the trace, before it runs.
//!
//! That takes two registers, of which one holds the cursor. They stay borrowed over the instructions that follow, for as
//! long as those are copies that use neither, since each reload would wait for the store before it.

use std::ops::ControlFlow::Continue;

use hindsight_abi::Slot;
use hindsight_abi::trace::Record;
use iced_x86::Register::{self, RAX, RCX, RDI, RDX, RSI};
use iced_x86::{Code, Instruction, MemoryOperand, UsedMemory};

use super::{Emitter, Flow};
use crate::assembler::{Assembler, Mem, Size};
use crate::block::traced::{SCAN_SLOTS, Traced, Value, bit};
use crate::exit::{ExitKind, Phase, Spilled};
use crate::linkage;
use crate::tracing::{Scan, Until};

impl Emitter<'_> {
    pub(super) fn trace(&mut self, rip: u64, traced: &Traced) -> Flow {
        let is_elaborate =
            traced.scans[0].is_some() || traced.loaded.is_some() || traced.needs_direction;
        if is_elaborate || !traced.entries.is_empty() && self.borrowed != Some(traced.scratch) {
            self.give_back();
        }
        for (scan, slot) in traced.scans.iter().zip(SCAN_SLOTS) {
            scan.iter().for_each(|scan| self.scan(rip, scan, slot));
        }
        traced.loaded.iter().for_each(|memory| self.load_operand(rip, memory));
        if traced.needs_direction {
            note_direction(&mut self.out.hot);
        }
        if !traced.entries.is_empty() {
            self.append(rip, traced);
        }
        let is_needed = |(first, second)| traced.registers & (bit(first) | bit(second)) != 0;
        if traced.is_irregular || self.borrowed.is_some_and(is_needed) {
            self.give_back();
        }
        if traced.is_irregular { self.leave(rip, ExitKind::Watch) } else { Continue(()) }
    }

    /// Restores the registers that tracing has borrowed, if it has.
    pub(super) fn give_back(&mut self) {
        if let Some((first, second)) = self.borrowed.take() {
            linkage::restore(&mut self.out.hot, Spilled::Pair(first, second));
        }
    }

    /// A full trace faults, and then the cursor has not moved.
    fn append(&mut self, rip: u64, Traced { entries, atomicity, scratch, .. }: &Traced) {
        let (cursor, temporary) = *scratch;
        if self.borrowed.replace(*scratch).is_none() {
            linkage::spill(&mut self.out.hot, Spilled::Pair(cursor, temporary));
            self.out.hot.load(cursor, Slot::UndoCursor);
            // The tool's core has read these lines last.
            self.out.hot.prefetch_for_write(Mem::Offset(cursor, 2048));
        }
        self.recovery_point(rip, Phase::Undo, Spilled::NONE);
        let (hot, mut offset) = (&mut self.out.hot, 0);
        for entry in entries {
            let place = Mem::Offset(cursor, offset);
            match entry.value {
                Value::None => {}
                Value::Register(register) => hot.store(place, register),
                Value::Address(memory) => {
                    let register = address_of(hot, &memory, temporary);
                    hot.store(place, register);
                }
                Value::Immediate(value) => {
                    hot.mov_imm(temporary, value);
                    hot.store(place, temporary);
                }
                Value::Slot(slot) => {
                    hot.load(temporary, slot);
                    hot.store(place, temporary);
                }
            }
            hot.mov_imm(
                temporary,
                Record::tag(rip, entry.kind, *atomicity, entry.detail, offset > 0),
            );
            hot.store(Mem::Offset(cursor, offset + 8), temporary);
            offset += i32::try_from(Record::LEN).expect("a record is short");
        }
        hot.lea(cursor, Mem::Offset(cursor, offset));
        hot.store(Slot::UndoCursor, cursor);
    }

    fn load_operand(&mut self, rip: u64, memory: &UsedMemory) {
        linkage::spill(&mut self.out.hot, Spilled::RAX_RCX_RDX);
        self.recovery_point(rip, Phase::Scan, Spilled::RAX_RCX_RDX);
        let size = match memory.memory_size().size() {
            1 => Size::Byte,
            2 => Size::Word,
            4 => Size::Dword,
            _ => Size::Qword,
        };
        let hot = &mut self.out.hot;
        let address = address_of(hot, memory, RAX);
        hot.load_zero_extended(RAX, size, Mem::Base(address));
        hot.store(SCAN_SLOTS[0], RAX);
        linkage::restore(hot, Spilled::RAX_RCX_RDX);
    }

    /// Counts in `rax`, and changes no flag.
    fn scan(&mut self, rip: u64, scan: &Scan, result: Slot) {
        linkage::spill(&mut self.out.hot, Spilled::RAX_RCX_RDX);
        self.recovery_point(rip, Phase::Scan, Spilled::RAX_RCX_RDX);
        let (hot, mut ends) = (&mut self.out.hot, Vec::new());
        let (load, scale) =
            if scan.is_wide { (Code::Mov_r32_rm32, 4) } else { (Code::Movzx_r32_rm8, 1) };
        let element = |into: Register, string: Register| {
            let operand = MemoryOperand::with_base_index_scale_displ_size(
                string,
                RAX,
                scale,
                -i64::from(scale),
                1,
            );
            Instruction::with2(load, into.full_register32(), operand).expect("a valid form")
        };
        hot.mov_imm(RAX, 0);
        let again = hot.here();
        if let Some(limit) = scan.limit {
            match limit {
                1 => hot.lea(RCX, Mem::Base(RSI)),
                _ => hot.load(RCX, Slot::SpilledRdx),
            }
            subtract(hot, RCX, RAX);
        }
        hot.lea(RAX, Mem::Offset(RAX, 1));
        ends.extend(scan.limit.map(|_| hot.jrcxz()));
        hot.encode(&element(RCX, if scan.string == 0 { RDI } else { RSI }));
        if scan.stops_at_nul {
            ends.push(hot.jrcxz());
        }
        match scan.until {
            Until::End => hot.jmp(again),
            Until::Found => {
                let wanted = if scan.is_wide { Register::ESI } else { Register::SIL };
                hot.encode(&Instruction::with2(load, Register::EDX, wanted).expect("a valid form"));
                subtract(hot, RCX, RDX);
                hot.jmp_unless_rcx_is_zero(again);
            }
            Until::Differs => {
                hot.encode(&element(RDX, RSI));
                subtract(hot, RCX, RDX);
                let is_same = hot.jrcxz();
                ends.push(hot.jmp_short());
                hot.bind(is_same);
                hot.jmp(again);
            }
        }
        ends.into_iter().for_each(|end| hot.bind(end));
        hot.store(result, RAX);
        linkage::restore(hot, Spilled::RAX_RCX_RDX);
    }
}

/// Leaves `other - register` in `register`.
fn subtract(code: &mut Assembler, register: Register, other: Register) {
    code.encode(&Instruction::with1(Code::Not_rm64, register).expect("a valid form"));
    code.lea(register, Mem::SumOffset(register, other, 1));
}

/// `lodsb` is the one way to see the direction flag that needs no stack and changes no flag.
fn note_direction(code: &mut Assembler) {
    const LODSB: u8 = 0xac;
    let spilled = Spilled::Pair(RAX, RSI);
    linkage::spill(code, spilled);
    code.lea(RSI, Slot::Direction.into());
    code.bytes(&[LODSB]);
    code.store(Slot::Direction, RSI);
    linkage::restore(code, spilled);
}

/// A register that holds the address: the operand's own, or else `temporary`.
fn address_of(code: &mut Assembler, memory: &UsedMemory, temporary: Register) -> Register {
    let mut base = memory.base();
    if memory.segment() == Register::FS {
        code.rdfsbase(temporary);
        if base != Register::None {
            code.lea(temporary, Mem::Sum(base, temporary));
        }
        base = temporary;
    }
    match (base, memory.index(), memory.displacement()) {
        (Register::None, Register::None, address) => code.mov_imm(temporary, address),
        (base, Register::None, 0) => return base,
        (base, index, displacement) => {
            // Only `pop [rsp + d]` has one that 32 bits may not hold, and that is not traced.
            let displacement = displacement.cast_signed().clamp(i32::MIN.into(), i32::MAX.into());
            let operand = MemoryOperand::new(
                base,
                index,
                memory.scale(),
                displacement,
                8,
                false,
                Register::None,
            );
            let lea = Instruction::with2(Code::Lea_r64_m, temporary, operand);
            code.encode(&lea.expect("lea takes every memory operand"));
        }
    }
    temporary
}
