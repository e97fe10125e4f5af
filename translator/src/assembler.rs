//! The few instruction forms that instrumentation is made of. None of them changes a flag unless it
//! says so.

use iced_x86::{Encoder, Instruction, Register};
use serde::{Deserialize, Serialize};

use crate::exit::{Mode, Spilled};
use crate::layout::{self, Routine, Slot, Spot};

/// `jmp rel32`, and the five-byte NOP that stands for it where the target comes next.
const JMP: u8 = 0xe9;
const NOP5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// The displacement from `next` to `target`, if 32 bits hold it.
pub fn displacement(next: u64, target: u64) -> Option<i32> {
    i32::try_from(target.wrapping_sub(next).cast_signed()).ok()
}

fn near(next: u64, target: u64) -> [u8; 4] {
    displacement(next, target).expect("the translator's pages are within 2 GiB").to_le_bytes()
}

/// A direct branch whose target can be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    end: Spot,
    conditional: bool,
}

impl Link {
    /// The address after the branch.
    pub fn end(self) -> u64 {
        self.end.address()
    }

    /// Where it starts, if it is a jump that ends at `end`.
    pub fn jump_ending_at(self, end: u64) -> Option<u64> {
        (self.end() == end && !self.conditional).then(|| end - 5)
    }

    /// Passes `write` the address and bytes that aim the branch at `target`.
    pub fn aim(self, target: u64, write: impl FnOnce(u64, &[u8])) {
        let end = self.end();
        let [a, b, c, d] = near(end, target);
        if self.conditional {
            write(end - 4, &[a, b, c, d]);
        } else if target == end {
            write(end - 5, &NOP5);
        } else {
            write(end - 5, &[JMP, a, b, c, d]);
        }
    }
}

/// A short forward branch that has no target yet.
#[must_use]
pub struct Short(usize);

/// Code being written for a known address.
#[derive(Default)]
pub struct Assembler {
    origin: u64,
    code: Vec<u8>,
}

impl Assembler {
    pub fn restart(&mut self, origin: u64) {
        self.origin = origin;
        self.code.clear();
    }

    pub fn origin(&self) -> u64 {
        self.origin
    }

    pub fn code(&self) -> &[u8] {
        &self.code
    }

    pub fn here(&self) -> u64 {
        self.origin + self.code.len() as u64
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    /// Overwrites code that was written since the last restart.
    pub fn patch(&mut self, address: u64, bytes: &[u8]) {
        let at = usize::try_from(address - self.origin).expect("the address is in this code");
        self.code[at..at + bytes.len()].copy_from_slice(bytes);
    }

    /// Encodes an instruction that was decoded, or built from the parts of one.
    pub fn encode(&mut self, instruction: &Instruction) {
        let here = self.here();
        let mut encoder = Encoder::new(64);
        encoder.set_buffer(std::mem::take(&mut self.code));
        let encoded = encoder.encode(instruction, here);
        self.code = encoder.take_buffer();
        encoded.expect("a valid instruction stays valid with another address operand");
    }

    /// `opcode` and its ModRM byte, a `rip`-relative operand, and an immediate.
    pub fn relative(&mut self, opcode: &[u8], target: u64, immediate: &[u8]) {
        self.bytes(opcode);
        let next = self.here() + 4 + immediate.len() as u64;
        self.bytes(&near(next, target));
        self.bytes(immediate);
    }

    /// `mov [slot], register`, for one of the first eight registers.
    pub fn store(&mut self, slot: Slot, register: Register) {
        self.relative(&[0x48, 0x89, low_number(register) << 3 | 5], slot.address(), &[]);
    }

    /// `mov register, [slot]`, for one of the first eight registers.
    pub fn load(&mut self, register: Register, slot: Slot) {
        self.relative(&[0x48, 0x8b, low_number(register) << 3 | 5], slot.address(), &[]);
    }

    /// `mov register, value`, for one of the first eight registers.
    pub fn constant(&mut self, register: Register, value: u64) {
        if let Ok(small) = u32::try_from(value) {
            self.bytes(&[0xb8 | low_number(register)]);
            self.bytes(&small.to_le_bytes());
        } else {
            self.bytes(&[0x48, 0xb8 | low_number(register)]);
            self.bytes(&value.to_le_bytes());
        }
    }

    pub fn spill_rax_rcx(&mut self) {
        self.store(Slot::SpilledRax, Register::RAX);
        self.store(Slot::SpilledRcx, Register::RCX);
    }

    pub fn restore_rax_rcx(&mut self) {
        self.load(Register::RAX, Slot::SpilledRax);
        self.load(Register::RCX, Slot::SpilledRcx);
    }

    /// `lea rcx, [rcx + rax]`
    pub fn add_rax_to_rcx(&mut self) {
        self.bytes(&[0x48, 0x8d, 0x0c, 0x01]);
    }

    /// `lea rcx, [rcx + amount]`
    pub fn add_to_rcx(&mut self, amount: i8) {
        self.bytes(&[0x48, 0x8d, 0x49, amount.cast_unsigned()]);
    }

    /// Replaces `rcx` with zero if its top 16 bits are zero, and otherwise with something else.
    pub fn keep_top_of_rcx(&mut self) {
        self.bytes(&[0x48, 0x0f, 0xc9, 0x0f, 0xb7, 0xc9]); // bswap rcx; movzx ecx, cx
    }

    /// Makes sure that the table has the guest address in `target`, by way of `rcx`. If it has another,
    /// this goes to `cold`, which comes back unless the address is not canonical.
    pub fn look_up(&mut self, target: Register, mode: Mode, cold: &mut Self) {
        let (high, low) = split_number(target);
        self.index(target, mode);
        self.load_tag();
        self.bytes(&[0x48 | high << 1, 0x8d, 0x0c, low << 3 | 1]); // lea rcx, [rcx + target]
        self.jump_unless_rcx_is_zero(cold.here());
        cold.relative(&[0x48 | high << 2, 0x89, low << 3 | 5], Slot::Sought.address(), &[]);
        cold.call_through_rcx(mode.unlisted());
        cold.jump(self.here());
    }

    /// The same for the address at `rsp + offset`. It changes the flags, once nothing can fault any more.
    pub fn look_up_on_stack(&mut self, offset: i32, mode: Mode, cold: &mut Self) {
        const IF_NOT_ZERO: u8 = 5;
        self.index_on_stack(offset, mode);
        self.load_tag();
        self.on_stack(&[0x48, 0x03], Register::RCX, offset); // add
        self.jump_if(IF_NOT_ZERO, cold.here());
        cold.on_stack(&[0x48, 0x8b], Register::RCX, offset); // mov
        cold.store(Slot::Sought, Register::RCX);
        cold.call_through_rcx(mode.unlisted());
        cold.jump(self.here());
    }

    /// Leaves in `rcx` an eighth of the address of the table's slot for `target`.
    pub fn index(&mut self, target: Register, mode: Mode) {
        let (high, low) = split_number(target);
        self.constant(Register::RCX, layout::table(mode) / 8);
        self.bytes(&[0x66, 0x40 | high << 2, 0x89, 0xc1 | low << 3]); // mov cx, target
    }

    pub fn index_on_stack(&mut self, offset: i32, mode: Mode) {
        self.constant(Register::RCX, layout::table(mode) / 8);
        self.on_stack(&[0x66, 0x8b], Register::RCX, offset); // mov cx
    }

    fn load_tag(&mut self) {
        self.bytes(&[0x48, 0x8b, 0x0c, 0xcd]); // mov rcx, [rcx * 8 + ...]
        self.bytes(&layout::TABLE_LEN.to_le_bytes()[..4]);
    }

    /// `opcode`, on one of the first eight registers and `[rsp + offset]`.
    pub fn on_stack(&mut self, opcode: &[u8], register: Register, offset: i32) {
        let (form, len) = match i8::try_from(offset) {
            Ok(0) => (0x04, 0),
            Ok(_) => (0x44, 1),
            Err(_) => (0x84, 4),
        };
        self.bytes(opcode);
        self.bytes(&[form | low_number(register) << 3, 0x24]);
        self.bytes(&offset.to_le_bytes()[..len]);
    }

    /// Follows [`Self::index`].
    pub fn jump_through_table(&mut self) {
        self.bytes(&[0xff, 0x24, 0xcd, 0, 0, 0, 0]); // jmp [rcx * 8]
    }

    pub fn restore(&mut self, spilled: Spilled) {
        spilled.slots().for_each(|(register, slot)| self.load(register, slot));
    }

    /// Jumps to `routine`, with the address that follows in `rcx`.
    pub fn call_through_rcx(&mut self, routine: Routine) {
        self.bytes(&[0x48, 0x8d, 0x0d, 5, 0, 0, 0]); // lea rcx, [rip + 5]
        self.jump(routine.address());
    }

    /// Loads `size` (1, 2, 4 or 8) bytes, zero-extended. Both registers are among the first four.
    pub fn load_at(&mut self, register: Register, base: Register, size: u8) {
        self.bytes(match size {
            1 => &[0x0f, 0xb6],
            2 => &[0x0f, 0xb7],
            4 => &[0x8b],
            _ => &[0x48, 0x8b],
        });
        self.bytes(&[low_number(register) << 3 | low_number(base)]);
    }

    pub fn jump(&mut self, target: u64) -> Link {
        self.relative(&[JMP], target, &[]);
        Link { end: Spot::at(self.here()), conditional: false }
    }

    /// `jcc`, with the condition in the low four bits of `condition`.
    pub fn jump_if(&mut self, condition: u8, target: u64) -> Link {
        self.relative(&[0x0f, 0x80 | condition & 15], target, &[]);
        Link { end: Spot::at(self.here()), conditional: true }
    }

    /// `jrcxz`, the one conditional branch that reads no flag.
    pub fn jump_if_rcx_is_zero(&mut self) -> Short {
        self.bytes(&[0xe3, 0]);
        Short(self.code.len())
    }

    pub fn jump_unless_rcx_is_zero(&mut self, target: u64) -> Link {
        let zero = self.jump_if_rcx_is_zero();
        let link = self.jump(target);
        self.land(zero);
        link
    }

    /// Aims `branch` here.
    pub fn land(&mut self, branch: Short) {
        let distance = i8::try_from(self.code.len() - branch.0).expect("the sequence is short");
        self.code[branch.0 - 1] = distance.cast_unsigned();
    }
}

/// The bit of a register's number that goes in a REX prefix, and the other three.
fn split_number(register: Register) -> (u8, u8) {
    (u8::from(register.number() > 7), register.number().to_le_bytes()[0] & 7)
}

pub fn low_number(register: Register) -> u8 {
    u8::try_from(register.number())
        .ok()
        .filter(|&n| n < 8)
        .expect("one of the first eight registers")
}

/// Splits `len` bytes into pieces of 8, 4, 2 and 1, as (offset, size).
pub fn pieces(len: usize) -> impl Iterator<Item = (usize, u8)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let size = [8u8, 4, 2, 1].into_iter().find(|&size| usize::from(size) <= len - offset)?;
        offset += usize::from(size);
        Some((offset - usize::from(size), size))
    })
}
