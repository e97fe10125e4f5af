//! An assembler for the few instructions that instrumentation is made of.
//!
//! It makes one pass and keeps no tables, since it runs for every block. Code is written for a known
//! address, so a backward branch, or one into another buffer, takes the address that
//! [`Assembler::here`] gave. A forward reference gives a [`Label`], which is bound later.

mod encoding;
mod instructions;
#[cfg(test)]
mod tests;

use iced_x86::{Encoder, Instruction};

pub use self::encoding::{Mem, Size, displacement, rel32};
pub use self::instructions::{JMP_LEN, NOP5, jmp_bytes};

/// The target of one forward reference, which [`Assembler::bind`] places.
#[must_use = "a label must be bound"]
pub struct Label {
    /// The offset in the buffer at which the referring field ends.
    field_end: usize,
    /// The field has 8 bits, and not 32.
    is_short: bool,
    /// The address from which the field counts.
    base: u64,
}

/// A buffer of code, and the address at which it will run.
#[derive(Default)]
pub struct Assembler {
    origin: u64,
    code: Vec<u8>,
}

impl Assembler {
    /// Empties the buffer, for code that will run at `origin`.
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

    /// The address of the next instruction.
    pub fn here(&self) -> u64 {
        self.origin + self.code.len() as u64
    }

    /// Appends data, or a copy of guest instructions.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    /// Overwrites code that was written since the last restart.
    pub fn patch(&mut self, address: u64, bytes: &[u8]) {
        let at = usize::try_from(address - self.origin).expect("the address is in this code");
        self.code[at..at + bytes.len()].copy_from_slice(bytes);
    }

    /// Appends any instruction, by way of iced's encoder. That is slow, so it is only for guest
    /// instructions that cannot be copied, and for those built from their operands.
    pub fn encode(&mut self, instruction: &Instruction) {
        let here = self.here();
        let mut encoder = Encoder::new(64);
        encoder.set_buffer(std::mem::take(&mut self.code));
        let encoded = encoder.encode(instruction, here);
        self.code = encoder.take_buffer();
        encoded.expect("a valid instruction stays valid with another address operand");
    }

    /// Places `label` at the next instruction.
    #[inline]
    pub fn bind(&mut self, Label { field_end, is_short, base }: Label) {
        let distance = self.here() - base;
        if is_short {
            let distance = i8::try_from(distance).expect("a short branch skips little");
            self.code[field_end - 1] = distance.cast_unsigned();
        } else {
            let distance = i32::try_from(distance).expect("the label is within 2 GiB");
            self.code[field_end - 4..field_end].copy_from_slice(&distance.to_le_bytes());
        }
    }

    /// The label of the displacement that ends the last instruction.
    fn relative_label(&self, is_short: bool) -> Label {
        Label { field_end: self.code.len(), is_short, base: self.here() }
    }
}
