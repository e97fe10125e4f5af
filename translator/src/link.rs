//! Direct branches between blocks, which the cache retargets as blocks come and go.

use iced_x86::ConditionCode;
use serde::{Deserialize, Serialize};

use crate::assembler::{Assembler, JMP_LEN, NOP5, jmp_bytes, rel32};
use crate::spot::Spot;

/// Processors fetch code in aligned pieces of at least this length. One that runs a branch while its displacement
/// is stored sees the old one or the new one, if that lies in one piece.
const FETCH_LEN: u64 = 16;
const DISPLACEMENT_LEN: u64 = 4;
/// It changes nothing about a branch. Unlike a NOP, it lets a `jcc` fuse with the comparison before it.
const CS_PREFIX: u8 = 0x2e;

/// A `jmp` or a `jcc` in the cache, with a 32-bit displacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    end: Spot,
    conditional: bool,
    prefixes: u8,
}

impl Link {
    /// Writes a branch to `target`. With no condition it is a `jmp`.
    pub fn emit(code: &mut Assembler, condition: Option<ConditionCode>, target: u64) -> Self {
        match condition {
            Some(condition) => code.jcc(condition, target),
            None => code.jmp(target),
        }
        Self { end: Spot::at(code.here()), conditional: condition.is_some(), prefixes: 0 }
    }

    /// The same for one that can be [patched](Self::patch).
    pub fn emit_patchable(
        code: &mut Assembler,
        condition: Option<ConditionCode>,
        target: u64,
    ) -> Self {
        let mut prefixes = 0;
        let len = JMP_LEN + u64::from(condition.is_some());
        while (1..DISPLACEMENT_LEN).contains(&((code.here() + len) % FETCH_LEN)) {
            code.bytes(&[CS_PREFIX]);
            prefixes += 1;
        }
        Self { prefixes, ..Self::emit(code, condition, target) }
    }

    /// The address after the branch.
    pub fn end(self) -> u64 {
        self.end.address()
    }

    /// The branch's address, if it is a `jmp` that ends at `end`.
    pub fn jump_ending_at(self, end: u64) -> Option<u64> {
        (self.end() == end && !self.conditional).then(|| end - JMP_LEN - u64::from(self.prefixes))
    }

    /// The one store that makes the branch go to `target`.
    pub fn patch(self, target: u64) -> (u64, [u8; 4]) {
        (self.end() - DISPLACEMENT_LEN, rel32(self.end(), target))
    }

    /// Passes `write` the address and the bytes that make the branch go to `target`, for code that nobody
    /// runs. A `jmp` to the next instruction becomes a NOP.
    pub fn retarget(self, target: u64, write: impl FnOnce(u64, &[u8])) {
        let end = self.end();
        if self.conditional {
            write(end - DISPLACEMENT_LEN, &rel32(end, target));
        } else if target == end {
            write(end - JMP_LEN, &NOP5);
        } else {
            write(end - JMP_LEN, &jmp_bytes(end - JMP_LEN, target));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_lies_in_one_piece_of_a_fetch() {
        let start = hindsight_abi::layout::HOT.start;
        for (offset, condition) in (0..32).flat_map(|it| [(it, None), (it, Some(ConditionCode::e))])
        {
            let mut code = Assembler::default();
            code.restart(start + offset);
            let link = Link::emit_patchable(&mut code, condition, start);
            let (at, bytes) = link.patch(start);
            assert_eq!(at / FETCH_LEN, (at + 3) / FETCH_LEN);
            assert!(code.code().ends_with(&bytes));
            assert_eq!(
                link.jump_ending_at(code.here()),
                condition.is_none().then_some(start + offset)
            );
        }
    }
}
