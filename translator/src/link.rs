//! Direct branches between blocks, which the cache retargets as blocks come and go.

use iced_x86::ConditionCode;
use serde::{Deserialize, Serialize};

use crate::assembler::{Assembler, JMP_LEN, NOP5, jmp_bytes, rel32};
use crate::spot::Spot;

/// A `jmp` or a `jcc` in the cache, with a 32-bit displacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    end: Spot,
    conditional: bool,
}

impl Link {
    /// Writes a branch to `target`. With no condition it is a `jmp`.
    pub fn emit(code: &mut Assembler, condition: Option<ConditionCode>, target: u64) -> Self {
        match condition {
            Some(condition) => code.jcc(condition, target),
            None => code.jmp(target),
        }
        Self { end: Spot::at(code.here()), conditional: condition.is_some() }
    }

    /// The address after the branch.
    pub fn end(self) -> u64 {
        self.end.address()
    }

    /// The branch's address, if it is a `jmp` that ends at `end`.
    pub fn jump_ending_at(self, end: u64) -> Option<u64> {
        (self.end() == end && !self.conditional).then(|| end - JMP_LEN)
    }

    /// Passes `write` the address and the bytes that make the branch go to `target`. A `jmp` to the
    /// next instruction becomes a NOP.
    pub fn retarget(self, target: u64, write: impl FnOnce(u64, &[u8])) {
        let end = self.end();
        if self.conditional {
            write(end - 4, &rel32(end, target));
        } else if target == end {
            write(end - JMP_LEN, &NOP5);
        } else {
            write(end - JMP_LEN, &jmp_bytes(end - JMP_LEN, target));
        }
    }
}
