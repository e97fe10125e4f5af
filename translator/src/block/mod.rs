//! Translates one block: straight-line code, through forward conditional branches, up to the first
//! instruction that ticks or leaves.
//!
//! There are three passes. [`decode`] finds the instructions, [`analyse`] decides what they need, and
//! [`emit`] writes the code. None of them knows the cache.

mod analyse;
mod decode;
mod early_tick;
mod emit;
mod request;
#[cfg(test)]
mod tests;
mod traced;

use iced_x86::InstructionInfoFactory;

pub use self::analyse::Successor;
use self::decode::Block;
use self::emit::TickCounters;
pub use self::request::{AnchorTest, Probe, Request};
use crate::output::Output;

/// How much of the guest's code a block covers.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockExtent {
    pub instructions: u32,
    pub end: u64,
}

/// What is kept from one block to the next.
pub struct BlockTranslator {
    block: Block,
    successors: Vec<Successor>,
    counters: TickCounters,
    info: InstructionInfoFactory,
    /// As [`Self::skipped_sites`], of any block so far.
    pub has_skipped_sites: bool,
}

impl BlockTranslator {
    pub fn new() -> Self {
        let (block, successors, counters) = Default::default();
        Self {
            block,
            successors,
            counters,
            info: InstructionInfoFactory::new(),
            has_skipped_sites: false,
        }
    }

    /// Appends a block to `out`. Gives `None` if the bytes do not hold one whole instruction.
    pub fn translate(&mut self, request: &Request<'_>, out: &mut Output) -> Option<BlockExtent> {
        self.successors.clear();
        self.block.decode(request, &mut self.info);
        self.has_skipped_sites |= self.block.skips_sites;
        let ops = &self.block.ops[..];
        let end = ops.last()?.instruction.next_ip();

        let analysis = analyse::analyse(request, ops, &mut self.info);
        analyse::add_successors(ops, &mut self.successors);

        emit::emit(request, ops, &analysis, &mut self.counters, &mut self.info, out);
        Some(BlockExtent { instructions: u32::try_from(ops.len()).expect("a block is short"), end })
    }

    /// The addresses that the last block can lead to, and that are worth translating ahead of need.
    pub fn successors(&self) -> &[Successor] {
        &self.successors
    }

    /// Whether the last block has an assertion's site that became a NOP.
    pub fn skipped_sites(&self) -> bool {
        self.block.skips_sites
    }
}
