//! The translator's side of the runtime's calling conventions: spills, exits, calls of routines, and
//! the lookup of an indirect branch's target.
//!
//! The guest's stack is never used, so a routine is entered by a jump, with its return address in a
//! register or a slot. What lies at that address is a [`TwoWayReturn`] or a [`RefillCall`].

use std::mem::offset_of;

use hindsight_abi::layout::{self, CACHE};
use hindsight_abi::{Answered, RefillCall, Routine, Slot, SyscallSite, TwoWayReturn};
use iced_x86::ConditionCode;
use iced_x86::Register::{self, RAX, RCX};

use crate::assembler::{Assembler, Mem};
use crate::exit::{Mode, Spilled};

/// The length of the code that [`syscall`] writes.
pub const SYSCALL_SITE_LEN: u64 = 25 + offset_of!(SyscallSite, resume) as u64;

impl From<Slot> for Mem {
    #[inline(always)]
    fn from(slot: Slot) -> Self {
        Self::At(slot.address())
    }
}

/// Saves guest registers in their slots.
#[inline]
pub fn spill(code: &mut Assembler, registers: Spilled) {
    registers.slots().for_each(|(register, slot)| code.store(slot, register));
}

/// Loads guest registers from their slots.
#[inline]
pub fn restore(code: &mut Assembler, registers: Spilled) {
    registers.slots().for_each(|(register, slot)| code.load(register, slot));
}

/// Leaves the cache through `routine`, by the exit that has this number.
pub fn leave(code: &mut Assembler, exit: u32, routine: Routine) {
    code.store_imm32(Slot::Exit, exit);
    code.jmp(routine.address());
}

/// Has the instruction at `rip` answered, and goes on at the code that follows. If the runtime cannot
/// answer it, the cache is left by the exit that has this number.
pub fn syscall(code: &mut Assembler, exit: u32, rip: u64, instruction: Answered, offset: u8) {
    let site = code.store_label_offset(Slot::SyscallSite, CACHE.start);
    leave(code, exit, Routine::Syscall);
    code.bind(site);
    let start = code.here();
    code.bytes(&rip.to_le_bytes());
    code.bytes(&[instruction as u8, offset]);
    expect_field(code, start, offset_of!(SyscallSite, resume));
}

/// Calls a routine that returns through `rcx`, which must be spilled. Its usual outcome goes on at
/// `resume`, and its other one at the code that follows.
pub fn call(code: &mut Assembler, routine: Routine, resume: u64) {
    let return_address = code.lea_label(RCX);
    code.jmp(routine.address());
    code.bind(return_address);
    let start = code.here();
    code.jmp(resume);
    expect_field(code, start, offset_of!(TwoWayReturn, unusual));
}

/// Checks that `code` has come to the field at `offset` of the structure that begins at `start`.
#[track_caller]
pub fn expect_field(code: &Assembler, start: u64, offset: usize) {
    debug_assert_eq!(code.here() - start, offset as u64, "the code is not of the ABI's form");
}

/// Has an empty tick counter refilled, and goes on at `retry`. If no tick is left, it goes on at the
/// code that follows. No register need be spilled.
pub fn refill(code: &mut Assembler, counter: u8, retry: u64) {
    let return_address = code.store_label_offset(Slot::Exit, CACHE.start);
    code.jmp(Routine::Refill.address());
    code.bind(return_address);
    let start = code.here();
    code.jmp(retry);
    expect_field(code, start, offset_of!(RefillCall, counter));
    code.bytes(&[counter]);
    expect_field(code, start, offset_of!(RefillCall, ticks_spent));
}

/// Calls a routine that begins an assertion, with `site` for [`Slot::Site`]. The caller must go on with
/// a [`TwoWayReturn`]: a `jmp` to the body, and then the code at which the guest resumes.
pub fn begin_assertion(code: &mut Assembler, routine: Routine, site: u64) {
    code.store(Slot::SpilledRax, RAX);
    code.mov_imm(RAX, site);
    code.store(Slot::Site, RAX);
    let return_address = code.lea_label(RAX);
    code.jmp(routine.address());
    code.bind(return_address);
}

/// Makes sure that the lookup table has the guest address in `target`. It uses `rcx`, and keeps the
/// flags. If the address is not canonical, it goes on at what is next written to `cold`.
pub fn look_up(hot: &mut Assembler, cold: &mut Assembler, mode: Mode, target: Register) {
    table_index(hot, mode, target);
    load_tag(hot);
    hot.lea(RCX, Mem::Sum(RCX, target));
    hot.jmp_unless_rcx_is_zero(cold.here());

    cold.store(Slot::Sought, target);
    call(cold, mode.unlisted(), hot.here());
}

/// Does [`look_up`] for the guest address at `rsp + offset`. It changes the flags, but only once
/// nothing more can fault.
pub fn look_up_on_stack(hot: &mut Assembler, cold: &mut Assembler, mode: Mode, offset: i32) {
    table_index_on_stack(hot, mode, offset);
    load_tag(hot);
    hot.add(RCX, Mem::stack(offset));
    hot.jcc(ConditionCode::ne, cold.here());

    cold.load(RCX, Mem::stack(offset));
    cold.store(Slot::Sought, RCX);
    call(cold, mode.unlisted(), hot.here());
}

/// Leaves in `rcx` an eighth of the address of the lookup table's entry for the address in `target`.
pub fn table_index(code: &mut Assembler, mode: Mode, target: Register) {
    code.mov_imm(RCX, layout::table(mode) / 8);
    code.mov16_rex(RCX, target);
}

/// Does [`table_index`] for the guest address at `rsp + offset`.
pub fn table_index_on_stack(code: &mut Assembler, mode: Mode, offset: i32) {
    code.mov_imm(RCX, layout::table(mode) / 8);
    code.load16(RCX, Mem::stack(offset));
}

/// Jumps through the entry that [`table_index`] chose. The code there restores `rcx`.
pub fn jump_through_table(code: &mut Assembler) {
    code.jmp_indirect(Mem::Times8(RCX, 0));
}

/// Replaces the index in `rcx` with its entry's tag, which is the negated guest address.
fn load_tag(code: &mut Assembler) {
    let tags = i32::try_from(layout::TABLE_LEN).expect("a table is small");
    code.load(RCX, Mem::Times8(RCX, tags));
}
