//! Branches. One that could move backward ticks, and is charged before it runs.

use iced_x86::{Code, Instruction, Mnemonic as M, OpKind, Register};

use super::ahead::Done;
use super::plain::memory_operand;
use super::{Builder, Item};
use crate::assembler::{Assembler, Link, Short};
use crate::classify::Class;
use crate::exit::{ExitKind, Mode, Phase, Spilled};
use crate::layout::{Routine, Slot};
use crate::operands::is_canonical;

pub(super) fn goes_backward(branch: &Instruction) -> bool {
    branch.near_branch64() <= branch.ip()
}

pub(super) fn ticks(item: &Item) -> bool {
    match item.class {
        Class::Jump | Class::Call | Class::Conditional | Class::Counted => {
            goes_backward(&item.instruction)
        }
        class => matches!(class, Class::IndirectJump | Class::IndirectCall | Class::Return),
    }
}

pub(super) fn switches_stack(items: &[Item]) -> bool {
    let mut since_push_or_pop =
        items.iter().rev().map(|item| &item.instruction).take_while(|i| !i.is_stack_instruction());
    since_push_or_pop.any(|i| i.mnemonic() == M::Mov && i.op0_register() == Register::RSP)
}

/// The condition of a `jcc`, as it is encoded.
fn condition(branch: &Instruction) -> u8 {
    branch.condition_code() as u8 - 1
}

impl Builder<'_> {
    /// Says whether the block goes on after the branch.
    pub(super) fn direct(&mut self, item: &Item) -> bool {
        let (branch, rip) = (&item.instruction, item.instruction.ip());
        let retry = self.out.hot.here();
        let spent = (goes_backward(branch) && self.done == Done::Nothing).then(|| {
            self.out.hot.store(Slot::SpilledRcx, Register::RCX);
            let spent = self.charge();
            self.out.hot.load(Register::RCX, Slot::SpilledRcx);
            self.done = Done::Charged;
            spent
        });
        match item.class {
            Class::Conditional => self.take(branch, |code, to| code.jump_if(condition(branch), to)),
            Class::Counted => {
                let bytes = self.bytes(branch);
                self.out.hot.bytes(&bytes[..bytes.len() - 1]);
                self.out.hot.bytes(&[2, 0xeb, 5]); // to the jump that follows, or else over it
                self.take(branch, Assembler::jump);
            }
            _ => {
                if item.class == Class::Call && is_canonical(branch.near_branch64()) {
                    self.mark(rip, Phase::Guest, Spilled::NONE);
                    self.push(branch.next_ip());
                }
                self.take(branch, Assembler::jump);
            }
        }
        let falls_through = matches!(item.class, Class::Conditional | Class::Counted);
        let Some(spent) = spent else { return falls_through };
        if falls_through {
            self.go_to(branch.next_ip());
        }
        self.settle(spent, Spilled::Rcx, retry, rip);
        false
    }

    /// Looks the target up, or leaves the cache with it in `rax` if the code runs once.
    pub(super) fn indirect(&mut self, item: &Item) {
        let (branch, rip, mode) = (&item.instruction, item.instruction.ip(), self.request.mode);
        if self.done == Done::LookedUp {
            self.out.hot.index_on_stack(0, mode);
            self.pop_return_address(branch);
            return self.out.hot.jump_through_table();
        }
        let (retry, scratch) = (self.out.hot.here(), self.scratch_for(item));
        let (spilled, target) = (
            scratch.map_or(Spilled::Rcx, Spilled::Branch),
            scratch.unwrap_or(branch.op0_register()),
        );
        spilled.slots().for_each(|(register, slot)| self.out.hot.store(slot, register));
        scratch.into_iter().for_each(|scratch| self.load_target(item, scratch));
        if self.request.once {
            self.out.hot.constant(Register::RCX, 1 << 47);
            self.out.hot.add_rax_to_rcx();
            self.out.hot.keep_top_of_rcx();
            self.out.hot.jump_unless_rcx_is_zero(self.out.cold.here());
        } else {
            self.out.hot.look_up(target, mode, &mut self.out.cold);
        }
        self.out.cold.restore(spilled);
        let is_charged = self.done == Done::Charged;
        self.stub(rip, ExitKind::BadTarget { ticked: is_charged });
        let escapes =
            (mode == Mode::Body && item.class != Class::IndirectCall).then(|| self.escapes(item));
        let charge = (!is_charged).then(|| self.charge());
        self.done = Done::Charged;

        if item.class == Class::IndirectCall {
            self.mark(rip, Phase::Guest, spilled);
            self.push(branch.next_ip());
        } else if item.class == Class::Return {
            self.pop_return_address(branch);
        }
        if self.request.once {
            self.out.hot.jump(mode.miss().address());
        } else {
            self.out.hot.index(target, mode);
            scratch.into_iter().for_each(|scratch| self.out.hot.load(scratch, Slot::SpilledRax));
            self.out.hot.jump_through_table();
        }
        charge.into_iter().for_each(|charge| self.settle(charge, spilled, retry, rip));
        if let Some(escapes) = escapes {
            self.out.hot.land(escapes);
            self.out.hot.jump(self.out.cold.here());
            self.out.cold.restore(spilled);
            self.stub(rip, ExitKind::Escape);
        }
    }

    fn pop_return_address(&mut self, branch: &Instruction) {
        self.out.hot.on_stack(&[0x48, 0x8d], Register::RSP, branch.stack_pointer_increment()); // lea
    }

    /// The register to load the target into, unless it can stay in its own. A spill delays whatever
    /// next reads the register by about ten cycles, so this picks one that is likely to be dead.
    fn scratch_for(&self, item: &Item) -> Option<Register> {
        match (item.class, item.instruction.op0_register()) {
            _ if self.request.once => Some(Register::RAX),
            (Class::Return, _) => Some(Register::RSI),
            (_, Register::None | Register::RCX | Register::RSP) => Some(Register::RAX),
            _ => None,
        }
    }

    /// Goes on at a guest address.
    pub(super) fn go_to(&mut self, target: u64) {
        self.link(target, Assembler::jump);
    }

    /// Puts the pending return address after the block, where nothing executes.
    pub(super) fn place_literal(&mut self) {
        if let Some((value, reader_end)) = self.literal.take() {
            let distance =
                u32::try_from(self.out.hot.here() - reader_end).expect("a block is short");
            self.out.hot.patch(reader_end - 4, &distance.to_le_bytes());
            self.out.hot.bytes(&value.to_le_bytes());
        }
    }

    fn load_target(&mut self, item: &Item, into: Register) {
        let (branch, rip) = (&item.instruction, item.instruction.ip());
        if item.class == Class::Return {
            self.mark(rip, Phase::Guest, Spilled::NONE);
            return self.out.hot.on_stack(&[0x48, 0x8b], into, 0); // mov
        }
        let load = match branch.op0_kind() {
            OpKind::Register => Instruction::with2(Code::Mov_r64_rm64, into, branch.op0_register()),
            _ => Instruction::with2(Code::Mov_r64_rm64, into, memory_operand(branch)),
        };
        self.reencode(rip, load.expect("mov takes every operand that a branch takes"));
    }

    /// Branches if the guest's stack pointer will be above that of the assertion's site. A `longjmp`
    /// that brings it level with the site's has left the body too.
    fn escapes(&mut self, item: &Item) -> Short {
        let rise: u8 = if item.class == Class::Return { 8 } else { self.switches_stack.into() };
        self.out.hot.load(Register::RCX, Slot::NegatedSiteRsp);
        self.out.hot.bytes(&[0x48, 0x8d, 0x4c, 0x0c, rise.wrapping_sub(1)]); // lea rcx, [rsp + rcx + ...]
        self.out.hot.keep_top_of_rcx();
        self.out.hot.jump_if_rcx_is_zero()
    }

    /// Pushes a return address with one instruction, so that a fault leaves nothing half done.
    fn push(&mut self, address: u64) {
        if let Ok(small) = i32::try_from(address) {
            self.out.hot.bytes(&[0x68]);
            self.out.hot.bytes(&small.to_le_bytes());
        } else {
            self.out.hot.bytes(&[0xff, 0x35, 0, 0, 0, 0]);
            self.literal = Some((address, self.out.hot.here()));
        }
    }

    /// Emits the taken side of a direct branch.
    fn take(&mut self, branch: &Instruction, emit: impl FnOnce(&mut Assembler, u64) -> Link) {
        if is_canonical(branch.near_branch64()) {
            self.link(branch.near_branch64(), emit);
        } else {
            let stub = self.stub(branch.ip(), ExitKind::BadTarget { ticked: false });
            emit(&mut self.out.hot, stub);
        }
    }

    fn link(&mut self, target: u64, emit: impl FnOnce(&mut Assembler, u64) -> Link) {
        if self.request.once {
            let stub = self.stub(target, ExitKind::Continue);
            emit(&mut self.out.hot, stub);
        } else {
            let link = emit(&mut self.out.hot, Routine::Exit.address());
            self.out.links.push((link, self.request.mode, target));
        }
    }
}
