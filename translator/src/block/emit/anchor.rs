//! What runs at the address of an [anchor](hindsight_abi::anchor), before its instruction.

use std::mem::offset_of;

use hindsight_abi::anchor::{GENERAL, SoughtWord, VECTOR_LOW, WITNESSES};
use hindsight_abi::layout::ANCHOR;
use hindsight_abi::{Routine, Slot, TwoWayReturn};
use iced_x86::Register::{self, RAX, RCX};
use iced_x86::{Code, Instruction};

use super::Emitter;
use crate::assembler::{Assembler, Mem};
use crate::block::AnchorTest;
use crate::exit::{ExitKind, Spilled};
use crate::linkage;

impl Emitter<'_> {
    /// Leaves the cache as for a breakpoint, unless the `test` or the runtime finds that the anchor is not here.
    pub(super) fn look_for_anchor(&mut self, rip: u64, AnchorTest(word): AnchorTest) {
        let (hot, cold) = (&mut self.out.hot, &mut self.out.cold);
        let (spilled, is_equal) = match word.map(usize::from) {
            Some(index) if index < VECTOR_LOW.end => (subtract(hot, index), Some(hot.jrcxz())),
            _ => (Spilled::NONE, None),
        };
        // The way to the cold code is out of the reach of `jrcxz`.
        linkage::restore(hot, spilled);
        let differs = is_equal.map(|is_equal| (hot.jmp_short(), is_equal));
        let differs = differs.map(|(differs, is_equal)| {
            hot.bind(is_equal);
            differs
        });
        hot.jmp(cold.here());
        differs.into_iter().for_each(|label| hot.bind(label));

        linkage::restore(cold, spilled);
        linkage::begin_assertion(cold, Routine::Anchor, rip);
        let start = cold.here();
        cold.jmp(hot.here());
        linkage::expect_field(cold, start, offset_of!(TwoWayReturn, unusual));
        self.stub(rip, ExitKind::Breakpoint);
    }
}

/// Leaves in `rcx` how much the word of this index differs from the anchor's, and says what it has spilled.
fn subtract(code: &mut Assembler, index: usize) -> Spilled {
    let numbered = |first: Register, number: usize| {
        Register::try_from(first as usize + number).expect("there are sixteen")
    };
    let negated = Mem::At(SoughtWord::negated_address(index));
    if let Some(register) = GENERAL.contains(&index).then(|| numbered(RAX, index))
        && register != RCX
    {
        code.store(Slot::SpilledRcx, RCX);
        code.load(RCX, negated);
        code.lea(RCX, Mem::Sum(register, RCX));
        return Spilled::Rcx;
    }
    linkage::spill(code, Spilled::RAX_RCX);
    if WITNESSES.contains(&index) {
        code.lea(RAX, Mem::At(ANCHOR.address()));
        code.load(RCX, Mem::At(SoughtWord::distance_address(index)));
        code.load(RCX, Mem::Sum(RAX, RCX));
    } else if VECTOR_LOW.contains(&index) {
        let source = numbered(Register::XMM0, index - VECTOR_LOW.start);
        code.encode(&Instruction::with2(Code::Movq_rm64_xmm, RCX, source).expect("it is valid"));
    }
    code.load(RAX, negated);
    code.lea(RCX, Mem::Sum(RCX, RAX));
    Spilled::RAX_RCX
}
