//! Work for a block's last branch that is done ahead of it, where the flags are free to use.
//!
//! Without the flags, a tick takes six instructions, and with them two. They are free just before an
//! instruction that sets them all anew, and that cannot fault. From there on the tick counts as
//! charged, so a fault gives it back. If no tick is left, the guest leaves the cache just after that
//! instruction, and the block that starts there has no such place: it charges at the branch itself.

use iced_x86::{Code, Instruction, Mnemonic as M, OpAccess, OpKind, Register, UsedRegister};

use super::{Builder, Item, branches};
use crate::cache::Probe;
use crate::classify::Class;
use crate::exit::{ExitKind, Mode, Phase, Spilled};
use crate::layout::Slot;
use crate::stores::is_store;

/// What has been done for the branch that ends the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Done {
    Nothing,
    Charged,
    /// It is a return, and the table has its target too. `rcx` stays spilled until then.
    LookedUp,
}

/// Where the work goes, by the index of the instruction that sets the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Before(usize),
    /// After the conditional branch that follows this comparison, which is then made again.
    PastBranchOn(usize),
}

impl Place {
    /// The first instruction that runs with the work done.
    pub fn index(self) -> usize {
        match self {
            Self::Before(index) => index,
            Self::PastBranchOn(index) => index + 2,
        }
    }
}

fn uses_memory(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// Whether it sets every flag that `dec` and `add` do, and does nothing else.
fn compares(item: &Item) -> bool {
    item.class == Class::Plain
        && matches!(item.instruction.mnemonic(), M::Cmp | M::Test)
        && !item.instruction.is_ip_rel_memory_operand()
}

/// Whether it sets every flag that `dec` does, and cannot fault.
fn calculates(item: &Item) -> bool {
    item.class == Class::Plain
        && !uses_memory(&item.instruction)
        && matches!(
            item.instruction.mnemonic(),
            M::Add | M::Sub | M::And | M::Or | M::Xor | M::Neg | M::Inc | M::Dec
        )
}

impl Builder<'_> {
    /// The last place in `run` from which nothing but a fault keeps the guest from a tick at its end.
    pub(super) fn place_ahead(&self, run: &[Item]) -> Option<Place> {
        let (branch, before) = run.split_last().filter(|(last, _)| branches::ticks(last))?;
        let request = self.request;
        let is_bare = request.mode == Mode::Normal && request.probe == Probe::None && !request.once;
        if !is_bare && (branch.class != Class::Conditional || before.is_empty()) {
            return None;
        }
        let is_tame = match branch.class {
            Class::IndirectJump | Class::IndirectCall | Class::Return => true,
            _ => crate::is_canonical(branch.instruction.near_branch64()),
        };
        for (index, item) in before.iter().enumerate().rev().filter(|_| is_tame) {
            match item.class {
                _ if self.has_checks(item) => break,
                _ if compares(item) || calculates(item) => return Some(Place::Before(index)),
                _ if !is_bare => break,
                Class::Plain | Class::Nothing => {}
                Class::Conditional if index > 0 && compares(&before[index - 1]) => {
                    return Some(Place::PastBranchOn(index - 1));
                }
                _ => break,
            }
        }
        None
    }

    /// Does the work, and leaves the flags for the next instruction to set or as the guest had them.
    pub(super) fn work_ahead(&mut self, run: &[Item], place: Place) {
        let (setter, next) = match place {
            Place::Before(index) => (&run[index], index + 1),
            Place::PastBranchOn(index) => (&run[index], index + 2),
        };
        if matches!(place, Place::Before(_)) && uses_memory(&setter.instruction) {
            // If it faults, it must do so with the guest's flags.
            self.plain(setter);
        }
        let (finish, rip) = (self.bytes(&setter.instruction), run[next].instruction.ip());
        let keeps_carry = matches!(setter.instruction.mnemonic(), M::Inc | M::Dec);
        let rest = &run[place.index()..];
        // A comparison that is made again runs with `rcx` spilled too.
        let used = self.out.info.info(&setter.instruction).used_registers();
        let needs_rcx = used.iter().any(|it| it.register().full_register() == Register::RCX);
        self.done = match self.return_address_offset(rest).filter(|_| !keeps_carry && !needs_rcx) {
            Some(offset) => {
                self.look_up_return(rest[0].instruction.ip(), offset, finish, rip);
                Done::LookedUp
            }
            None => Done::Charged,
        };
        let kind = if next + 1 == run.len() { ExitKind::TicksSpent } else { ExitKind::Continue };
        // A branch that faults needs no tick, so only its own code can tell that one is lacking.
        let is_direct = matches!(run[next].class, Class::Conditional | Class::Jump);
        self.charge_with_flags(finish, rip, if is_direct { kind } else { ExitKind::Continue });
        if matches!(place, Place::PastBranchOn(_)) {
            self.out.hot.bytes(finish);
        }
    }

    /// How far above `rsp` the address lies to which `rest` returns, if it is there already and `rest`
    /// can do without `rcx`.
    fn return_address_offset(&mut self, rest: &[Item]) -> Option<i32> {
        let (_, before) = rest.split_last().filter(|(last, _)| last.class == Class::Return)?;
        before.iter().try_fold(0_i32, |offset, Item { instruction, .. }| {
            let rise = match (instruction.code(), instruction.op0_register()) {
                (Code::Add_rm64_imm8 | Code::Add_rm64_imm32, Register::RSP) => {
                    i32::try_from(instruction.immediate(1).cast_signed()).ok()?
                }
                (Code::Pop_r64, register) if !matches!(register, Register::RSP | Register::RCX) => {
                    8
                }
                _ => {
                    let info = self.out.info.info(instruction);
                    let is_in_the_way = |used: &UsedRegister| match used.register().full_register()
                    {
                        Register::RSP => used.access() != OpAccess::Read,
                        register => register == Register::RCX,
                    };
                    let is_harmless = !instruction.is_ip_rel_memory_operand()
                        && !info.used_registers().iter().any(is_in_the_way)
                        && !info.used_memory().iter().any(is_store);
                    is_harmless.then_some(0)?
                }
            };
            offset.checked_add(rise)
        })
    }

    /// The guest stands at `rip`. `finish` sets the flags and brings it to `next`.
    fn look_up_return(&mut self, rip: u64, offset: i32, finish: &[u8], next: u64) {
        self.out.hot.store(Slot::SpilledRcx, Register::RCX);
        self.mark(rip, Phase::Ahead, Spilled::Rcx);
        self.out.hot.look_up_on_stack(offset, self.request.mode, &mut self.out.cold);
        self.out.cold.load(Register::RCX, Slot::SpilledRcx);
        self.out.cold.bytes(finish);
        self.stub(next, ExitKind::Continue);
    }
}
