//! The first pass: decodes and classifies instructions, and decides where the block ends.

use hindsight_abi::direct::SHORTCUT;
use iced_x86::{ConstantOffsets, DecoderError, Instruction, InstructionInfoFactory};

use super::request::Request;
use crate::classify::{Class, LONGEST_INSTRUCTION, classify, decoder};
use crate::exit::Mode;
use crate::stores::{Stores, stores};

const MOST_INSTRUCTIONS: usize = 64;

/// One guest instruction, and what is to become of it.
pub struct Op {
    pub instruction: Instruction,
    pub class: Class,
    /// Where its displacement lies. It is worked out only for a `rip`-relative operand.
    pub offsets: ConstantOffsets,
    /// What it stores. It is worked out only for code that is volatile or logs its stores.
    pub stores: Stores,
}

impl Op {
    pub fn rip(&self) -> u64 {
        self.instruction.ip()
    }

    /// Whether it is a branch that could move backward, and so costs a tick.
    pub fn ticks(&self) -> bool {
        match self.class {
            Class::Jump | Class::Call | Class::Conditional | Class::Loop => {
                self.instruction.near_branch64() <= self.rip()
            }
            class => class.is_indirect_branch(),
        }
    }

    pub fn may_store(&self) -> bool {
        !matches!(self.stores, Stores::None)
    }
}

/// The instructions of one block. Its buffer serves block after block.
#[derive(Default)]
pub struct Block {
    pub ops: Vec<Op>,
    /// An assertion's site became a NOP, so the code would differ if assertions were on.
    pub skips_sites: bool,
}

impl Block {
    /// Leaves no instruction if the request's bytes do not hold a whole one.
    pub fn decode(&mut self, request: &Request<'_>, info: &mut InstructionInfoFactory) {
        self.ops.clear();
        self.skips_sites = false;
        let mut decoder = decoder(request.bytes, request.rip);
        while self.ops.len() < request.most_instructions.min(MOST_INSTRUCTIONS) {
            let rest = &request.bytes[decoder.position()..];
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes && rest.len() < LONGEST_INSTRUCTION
            {
                break;
            }
            let class = match classify(&instruction, request.bytes_of(&instruction), request.cpu) {
                Class::Site { .. } if request.mode == Mode::Body || !request.assertions => {
                    self.skips_sites = true;
                    Class::Nop
                }
                Class::Hypercall(_) if request.mode == Mode::Normal => Class::Nop,
                Class::IndirectJump if rest.starts_with(&SHORTCUT) => Class::Nop,
                class => class,
            };
            if request.counts_pause(&instruction) && !self.ops.is_empty() {
                break;
            }
            let stores = if (request.volatile || request.logs_stores) && class != Class::Emulated {
                stores(&instruction, info.info(&instruction))
            } else {
                Stores::None
            };
            let offsets = match instruction.is_ip_rel_memory_operand() {
                true => decoder.get_constant_offsets(&instruction),
                false => ConstantOffsets::default(),
            };
            let op = Op { instruction, class, offsets, stores };
            let is_last = ends_block(request, &op) || (request.stops_at)(decoder.ip());
            self.ops.push(op);
            if is_last {
                break;
            }
        }
    }
}

fn ends_block(request: &Request<'_>, op: &Op) -> bool {
    // A store may change the code that follows, and where a step ends must not depend on whether the
    // translator saw that code before or after the change.
    if request.is_step && request.volatile && op.may_store() {
        return true;
    }
    if request.logs_stores && matches!(op.stores, Stores::Irregular) {
        return true;
    }
    match op.class {
        Class::Plain | Class::Replaced(_) | Class::X87Environment { .. } | Class::Nop => false,
        Class::Site { .. } => request.is_step,
        Class::Conditional => request.is_step || op.ticks(),
        _ => true,
    }
}
