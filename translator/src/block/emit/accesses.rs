//! What runs before an instruction whose memory accesses are watched, or go to the undo log.

use std::mem::offset_of;

use std::ops::ControlFlow::Continue;

use hindsight_abi::layout::{WATCH_MAP, WIDE_WATCH_MAP};
use hindsight_abi::undo::{CONTINUED_MARK, LIBRARY_MARK, LOAD_MARK, UndoEntry};
use hindsight_abi::{Routine, Slot};
use iced_x86::Register::{self, RAX, RCX, RDX};
use iced_x86::{Code, Instruction, MemoryOperand, UsedMemory};

use super::{Emitter, Flow};
use crate::assembler::{Assembler, Mem, Size};
use crate::block::analyse::Probed;
use crate::block::request::Probe;
use crate::exit::{ExitKind, Phase, Spilled};
use crate::linkage;

impl Emitter<'_> {
    /// Reports the accesses of the instruction at `rip`.
    pub(super) fn probe(&mut self, rip: u64, probed: &Probed) -> Flow {
        match (probed, self.request.probe) {
            (Probed::Irregular, Probe::BodyLoads) => return self.leave(rip, ExitKind::Unlogged),
            (Probed::Irregular, Probe::Trace) => {}
            (Probed::Regular(stores), Probe::Trace) => {
                stores.iter().for_each(|memory| self.log_bytes(rip, memory, 0));
            }
            (Probed::Irregular, _) => return self.leave(rip, ExitKind::Watch),
            (Probed::Regular(loads), Probe::BodyLoads) => {
                loads.iter().for_each(|memory| self.log_bytes(rip, memory, LOAD_MARK));
            }
            (Probed::Regular(accesses), _) => {
                accesses.iter().for_each(|memory| self.watch(rip, memory));
            }
        }
        Continue(())
    }

    /// Appends to the undo log the bytes that the instruction at `rip` is about to use. `mark` is
    /// [`LOAD_MARK`] for a load, and zero for a store.
    pub(super) fn log_bytes(&mut self, rip: u64, memory: &UsedMemory, mark: u8) {
        linkage::spill(&mut self.out.hot, Spilled::RAX_RCX_RDX);
        self.recovery_point(rip, Phase::Undo, Spilled::RAX_RCX_RDX);
        let hot = &mut self.out.hot;
        load_address(hot, memory);
        hot.load(RCX, Slot::UndoCursor);
        for (offset, size) in Size::split(memory.memory_size().size()) {
            let mark = if mark != 0 && offset > 0 { mark | CONTINUED_MARK } else { mark };
            let mark = if self.request.is_library { mark | LIBRARY_MARK } else { mark };
            hot.load_zero_extended(RDX, size, Mem::Base(RAX));
            hot.store(Mem::Base(RCX), RAX);
            hot.store_imm8(in_entry(UndoEntry::TAG_OFFSET), size as u8 | mark);
            hot.store(in_entry(offset_of!(UndoEntry, old)), RDX);
            hot.lea(RAX, Mem::Offset(RAX, size as i32));
            hot.lea(RCX, in_entry(size_of::<UndoEntry>()));
        }
        hot.store(Slot::UndoCursor, RCX);
        linkage::restore(hot, Spilled::RAX_RCX_RDX);
    }

    /// Leaves the cache if `memory` is watched. A map of the low 16 bits of addresses rules out
    /// nearly all accesses in line, and the runtime decides about the rest.
    fn watch(&mut self, rip: u64, memory: &UsedMemory) {
        let len = memory.memory_size().size();
        let (map, size) = Size::of(len).map_or((WIDE_WATCH_MAP, Size::Byte), |it| (WATCH_MAP, it));
        let (hot, cold) = (&mut self.out.hot, &mut self.out.cold);
        linkage::spill(hot, Spilled::RAX_RCX);
        load_address(hot, memory);
        hot.mov_imm(RCX, map);
        hot.mov16(RCX, RAX);
        hot.load_zero_extended(RCX, size, Mem::Base(RCX));
        hot.jmp_unless_rcx_is_zero(cold.here());
        let unwatched = hot.here();
        linkage::restore(hot, Spilled::RAX_RCX);

        cold.mov_imm(RCX, len as u64);
        cold.store(Slot::WatchedLen, RCX);
        linkage::call(cold, Routine::Watch, unwatched);
        self.restoring_stub(Spilled::RAX_RCX, rip, ExitKind::Watch);
    }
}

/// The memory at `offset` from the undo entry that `rcx` points to.
fn in_entry(offset: usize) -> Mem {
    Mem::Offset(RCX, i32::try_from(offset).expect("an undo entry is short"))
}

/// Leaves the address of `memory` in `rax`. It may change `rcx`.
fn load_address(code: &mut Assembler, memory: &UsedMemory) {
    if (memory.base(), memory.index()) == (Register::None, Register::None) {
        code.mov_imm(RAX, memory.displacement());
    } else {
        // `pop [rsp + d]` stores at d + 8, which a 32-bit displacement may not hold.
        let displacement = memory.displacement().cast_signed();
        let fitting = displacement.clamp(i32::MIN.into(), i32::MAX.into());
        let (base, index, scale) = (memory.base(), memory.index(), memory.scale());
        let operand = MemoryOperand::new(base, index, scale, fitting, 8, false, Register::None);
        let lea = Instruction::with2(Code::Lea_r64_m, RAX, operand);
        code.encode(&lea.expect("lea takes every memory operand"));
        if fitting != displacement {
            code.mov_imm(RCX, (displacement - fitting).cast_unsigned());
            code.lea(RAX, Mem::Sum(RAX, RCX));
        }
    }
    match memory.segment() {
        Register::FS => code.rdfsbase(RCX),
        Register::GS => code.rdgsbase(RCX),
        _ => return,
    }
    code.lea(RAX, Mem::Sum(RAX, RCX));
}
