//! Finds a place ahead of a block's last branch where the flags are dead, to charge its tick there.
//!
//! A tick takes six instructions if it must keep the flags, and two if not. They are dead just before
//! an instruction that sets them all anew and cannot fault: the *setter*. From there on the tick counts
//! as charged, so a fault gives it back. If no tick is left, the guest leaves the cache just after the
//! setter. The block that starts there has no setter, and charges at the branch itself.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic as M};
use iced_x86::{OpAccess, OpKind, Register, UsedRegister};

use super::decode::Op;
use super::request::{Probe, Request};
use crate::classify::{Class, is_canonical};
use crate::exit::{ExitKind, Mode};
use crate::stores::is_store;

/// How a block charges its tick ahead of its branch. Instructions go by their index in the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EarlyTick {
    /// The charge comes just before this instruction.
    pub before: usize,
    pub setter: usize,
    pub rerun: Rerun,
    /// If no tick is left, the guest leaves the cache before this instruction.
    pub exit_before: usize,
    pub exit_kind: ExitKind,
    /// The branch is a return whose target can be looked up here too. It lies this far above `rsp`.
    pub return_address_offset: Option<i32>,
}

/// Whether the setter, which is then a comparison, runs an extra time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rerun {
    No,
    /// It reads memory, and a fault must show the guest's flags.
    BeforeCharge,
    /// It and a conditional branch on it have already run, and the guest needs its flags back.
    AfterCharge,
}

impl EarlyTick {
    /// The last place in `ops` from which only a fault can keep the guest from a tick.
    pub fn find(
        request: &Request<'_>,
        ops: &[Op],
        info: &mut InstructionInfoFactory,
    ) -> Option<Self> {
        let (setter, rerun) = find_setter(request, ops)?;
        let (before, exit_before) = match rerun {
            Rerun::No | Rerun::BeforeCharge => (setter, setter + 1),
            Rerun::AfterCharge => (setter + 2, setter + 2),
        };
        // A branch that faults needs no tick, so only its own code can tell that one is lacking.
        let exit_kind = match &ops[exit_before..] {
            [Op { class: Class::Conditional | Class::Jump, .. }] => ExitKind::TicksSpent,
            _ => ExitKind::Continue,
        };
        let return_address_offset = return_address_offset(&ops[before..], info)
            .filter(|_| allows_lookup(&ops[setter].instruction, info));
        Some(Self { before, setter, rerun, exit_before, exit_kind, return_address_offset })
    }
}

fn find_setter(request: &Request<'_>, ops: &[Op]) -> Option<(usize, Rerun)> {
    let (branch, earlier) = ops.split_last().filter(|(last, _)| last.ticks())?;
    if !branch.class.is_indirect_branch() && !is_canonical(branch.instruction.near_branch64()) {
        return None;
    }
    // Instrumentation can leave the cache, so none may come between the charge and the branch.
    let is_instrumented =
        request.mode == Mode::Body || request.probe != Probe::None || request.is_step;
    if is_instrumented && branch.class != Class::Conditional {
        return None;
    }
    for (index, op) in earlier.iter().enumerate().rev() {
        match op.class {
            // A check can leave the cache, and so can the validation that follows a store.
            _ if request.has_checks_at(op.rip()) || op.may_store() => break,
            _ if compares(op) && uses_memory(op) => return Some((index, Rerun::BeforeCharge)),
            _ if compares(op) || calculates(op) => return Some((index, Rerun::No)),
            _ if is_instrumented => break,
            Class::Plain | Class::Nop => {}
            Class::Conditional if index > 0 && compares(&earlier[index - 1]) => {
                return Some((index - 1, Rerun::AfterCharge));
            }
            _ => break,
        }
    }
    None
}

fn uses_memory(op: &Op) -> bool {
    op.instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// Whether it sets every flag that `dec` and `add` do, and does nothing else.
fn compares(op: &Op) -> bool {
    op.class == Class::Plain
        && matches!(op.instruction.mnemonic(), M::Cmp | M::Test)
        && !op.instruction.is_ip_rel_memory_operand()
}

/// Whether it sets every flag that `dec` does, and cannot fault.
fn calculates(op: &Op) -> bool {
    op.class == Class::Plain
        && !uses_memory(op)
        && matches!(
            op.instruction.mnemonic(),
            M::Add | M::Sub | M::And | M::Or | M::Xor | M::Neg | M::Inc | M::Dec
        )
}

/// Whether a lookup may come before this setter. A lookup changes the carry flag, and takes `rcx`.
fn allows_lookup(setter: &Instruction, info: &mut InstructionInfoFactory) -> bool {
    let is_rcx = |used: &UsedRegister| used.register().full_register() == Register::RCX;
    !matches!(setter.mnemonic(), M::Inc | M::Dec)
        && !info.info(setter).used_registers().iter().any(is_rcx)
}

/// How far above `rsp` the address lies to which `ops` return, if it is there already and they can do
/// without `rcx`.
fn return_address_offset(ops: &[Op], info: &mut InstructionInfoFactory) -> Option<i32> {
    let (_, earlier) = ops.split_last().filter(|(last, _)| last.class == Class::Return)?;
    earlier.iter().try_fold(0_i32, |offset, op| offset.checked_add(rise(&op.instruction, info)?))
}

/// What an instruction adds to `rsp`. `None` if that is not plain, or it uses `rcx`, or it stores.
fn rise(instruction: &Instruction, info: &mut InstructionInfoFactory) -> Option<i32> {
    match (instruction.code(), instruction.op0_register()) {
        (Code::Add_rm64_imm8 | Code::Add_rm64_imm32, Register::RSP) => {
            i32::try_from(instruction.immediate(1).cast_signed()).ok()
        }
        (Code::Pop_r64, register) if !matches!(register, Register::RSP | Register::RCX) => Some(8),
        _ => {
            let info = info.info(instruction);
            let is_in_the_way = |used: &UsedRegister| match used.register().full_register() {
                Register::RSP => used.access() != OpAccess::Read,
                register => register == Register::RCX,
            };
            // A distant `rip`-relative operand borrows a register, which may be `rcx`.
            let is_harmless = !instruction.is_ip_rel_memory_operand()
                && !info.used_registers().iter().any(is_in_the_way)
                && !info.used_memory().iter().any(is_store);
            is_harmless.then_some(0)
        }
    }
}
