//! Disassembly for tests, for which iced's decoder is the oracle.

use iced_x86::{Decoder, DecoderOptions, FastFormatter, Instruction};

use crate::assembler::Assembler;

pub fn decode(code: &Assembler) -> Vec<Instruction> {
    Decoder::with_ip(64, code.code(), code.origin(), DecoderOptions::NONE).into_iter().collect()
}

/// A line for each instruction, in Intel's syntax. A `rip`-relative operand shows its address.
pub fn listing(code: &Assembler) -> Vec<String> {
    let mut formatter = FastFormatter::new();
    let options = formatter.options_mut();
    options.set_always_show_memory_size(true);
    options.set_space_after_operand_separator(true);
    options.set_uppercase_hex(false);
    options.set_use_hex_prefix(true);
    let line = |instruction: &Instruction| {
        let mut text = String::new();
        formatter.format(instruction, &mut text);
        text.replace(" ptr", "")
    };
    decode(code).iter().map(line).collect()
}
