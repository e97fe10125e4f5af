//! The third pass: writes the code for a block that has been decoded and analysed.
//!
//! Two rules keep translation invisible. Instrumentation changes no flag, except where the analysis
//! found them dead, and spills every register that it uses. And whatever can fault comes after a
//! recovery point, which says how to get the guest's state back.

mod accesses;
mod anchor;
mod assertions;
mod branches;
mod copy;
mod quick_relay;
mod relay;
mod ticks;
mod trace;
mod validate;

use std::ops::ControlFlow::{self, Break, Continue};

use hindsight_abi::{Answered, Routine, Slot};
use iced_x86::InstructionInfoFactory;
use iced_x86::{Code, Register};

use self::ticks::Tick;
pub use self::ticks::TickCounters;
use super::analyse::{Analysis, validation_end};
use super::decode::Op;
use super::{Probe, Request};
use crate::assembler::{Label, Mem};
use crate::classify::Class;
use crate::exit::{Exit, ExitKind, Hypercall, Mode, Phase, Point, Recovery, Spilled};
use crate::linkage;
use crate::output::Output;
use crate::relay::Relay;
use crate::spot::Spot;
use crate::stores::Stores;

/// It is `Break` once the code that has been written cannot fall through.
type Flow = ControlFlow<()>;

struct Emitter<'a> {
    request: &'a Request<'a>,
    analysis: &'a Analysis,
    counters: &'a mut TickCounters,
    info: &'a mut InstructionInfoFactory,
    out: &'a mut Output,
    tick: Tick,
    /// A return address that is too wide for an immediate. It goes after the block.
    literal: Option<(Label, u64)>,
    /// The registers that tracing has spilled and not restored.
    borrowed: Option<(Register, Register)>,
}

pub fn emit(
    request: &Request<'_>,
    ops: &[Op],
    analysis: &Analysis,
    counters: &mut TickCounters,
    info: &mut InstructionInfoFactory,
    out: &mut Output,
) {
    let mut emitter = Emitter {
        request,
        analysis,
        counters,
        info,
        out,
        tick: Tick::Due,
        literal: None,
        borrowed: None,
    };
    if let (Continue(()), Some(last)) = (emitter.block(ops), ops.last()) {
        emitter.give_back();
        emitter.go_to(last.instruction.next_ip());
    }
    if let Some((label, value)) = emitter.literal {
        out.hot.bind(label);
        out.hot.bytes(&value.to_le_bytes());
    }
}

impl Emitter<'_> {
    fn block(&mut self, ops: &[Op]) -> Flow {
        let Analysis { saves_vector_state, early_tick, probed, traced, .. } = self.analysis;
        self.request
            .anchor
            .into_iter()
            .for_each(|test| self.look_for_anchor(self.request.rip, test));
        if *saves_vector_state {
            self.save_vector_state();
        }
        if ops.first().is_some_and(|op| self.request.counts_pause(&op.instruction)) {
            linkage::spill(&mut self.out.hot, Spilled::Rcx);
            self.count_down(Slot::PausesLeft, Spilled::Rcx, ExitKind::Spinning);
            linkage::restore(&mut self.out.hot, Spilled::Rcx);
        }
        for (index, op) in ops.iter().enumerate() {
            if self.request.volatile
                && let Some((end, last)) = validation_end(ops, index).zip(ops.last())
            {
                self.validate_source(op.rip(), end, last.instruction.next_ip());
            }
            if let Some(probed) = probed.get(index) {
                self.probe(op.rip(), probed)?;
            }
            if let Some(traced) = traced.get(index) {
                self.trace(op.rip(), traced)?;
            }
            if let Some(early_tick) = early_tick
                && early_tick.before == index
            {
                self.give_back();
                self.charge_early(ops, early_tick);
            }
            self.instruction(op)?;
        }
        Continue(())
    }

    fn instruction(&mut self, op: &Op) -> Flow {
        let rip = op.rip();
        if self.request.has_checks_at(rip) {
            self.checks(op);
        }
        match &op.stores {
            _ if !self.request.logs_stores => {}
            Stores::None => {}
            Stores::Exact(memory) => self.log_bytes(rip, memory, 0),
            Stores::Irregular => return self.leave(rip, ExitKind::Unlogged),
        }
        match op.class {
            Class::Nop => {}
            Class::Plain
                if rip == self.request.rip
                    && self.request.relay != Relay::Off
                    && self.relay(op, self.request.relay) => {}
            Class::Plain => self.copy(op),
            Class::Replaced(code) => self.replace(&op.instruction, code),
            Class::X87Environment { offset, len } => self.store_x87_environment(op, offset, len),
            Class::Site { body } => self.site(rip, body, Routine::BeginAssertion),
            Class::Hypercall(call) => return self.hypercall(rip, call),
            Class::Syscall => {
                let len = u8::try_from(op.instruction.len()).expect("an instruction is short");
                if !self.may_answer(op, Answered::Syscall) {
                    return self.leave(rip, ExitKind::Syscall { len });
                }
                self.out.syscall(self.exit(rip, ExitKind::Syscall { len }), Answered::Syscall, 0);
            }
            Class::Emulated => {
                let may_answer = |instruction| self.may_answer(op, instruction);
                let (instruction, offset) = match (op.instruction.code(), self.stack_offset(op)) {
                    (Code::Cpuid, _) if may_answer(Answered::Cpuid) => (Answered::Cpuid, 0),
                    (Code::Rdtsc, _) if may_answer(Answered::Rdtsc) => (Answered::Rdtsc, 0),
                    (Code::Rdtscp, _) if may_answer(Answered::Rdtscp) => (Answered::Rdtscp, 0),
                    (Code::Xsave_mem, Some(offset)) => (Answered::Xsave, offset),
                    (Code::Xsavec_mem, Some(offset)) => (Answered::Xsavec, offset),
                    (Code::Xrstor_mem, Some(offset)) => (Answered::Xrstor, offset),
                    _ => return self.leave(rip, ExitKind::Emulate),
                };
                self.out.syscall(self.exit(rip, ExitKind::Emulate), instruction, offset);
                self.go_to(op.instruction.next_ip());
                return Break(());
            }
            Class::Jump | Class::Call | Class::Conditional | Class::Loop => {
                return self.direct_branch(op);
            }
            Class::IndirectJump | Class::IndirectCall | Class::Return => {
                self.indirect_branch(op);
                return Break(());
            }
        }
        Continue(())
    }

    /// Whether the runtime is to be asked about the instruction before the cache is left for it.
    fn may_answer(&self, op: &Op, instruction: Answered) -> bool {
        self.request.mode == Mode::Normal
            && !self.request.is_step
            && op.instruction.len() as u64 == Answered::len_of(instruction as u64)
    }

    /// That of its operand from `rsp`, if the runtime may access that for it.
    fn stack_offset(&self, Op { instruction, .. }: &Op) -> Option<u8> {
        let Request { mode, is_step, probe, cpu, .. } = self.request;
        let is_plain = (*mode, *is_step, *probe) == (Mode::Normal, false, Probe::None)
            && (instruction.memory_base(), instruction.memory_index())
                == (Register::RSP, Register::None)
            && !instruction.has_segment_prefix()
            && cpu.knows(instruction);
        instruction.memory_displacement64().try_into().ok().filter(|_| is_plain)
    }

    fn hypercall(&mut self, rip: u64, call: Hypercall) -> Flow {
        let routine = match call {
            Hypercall::Held => Routine::Rewind,
            Hypercall::Happened => Routine::RewindHappened,
            _ => Routine::Exit,
        };
        self.out.leave(self.exit(rip, ExitKind::Hypercall(call)), routine);
        Break(())
    }

    fn exit(&self, rip: u64, kind: ExitKind) -> Exit {
        Exit { mode: self.request.mode, rip, kind }
    }

    /// Leaves the cache from the hot code.
    fn leave(&mut self, rip: u64, kind: ExitKind) -> Flow {
        self.out.leave(self.exit(rip, kind), Routine::Exit);
        Break(())
    }

    /// Leaves the cache at the block's start if that takes the slot to zero. `rcx` must be among the `spilled`.
    fn count_down(&mut self, slot: Slot, spilled: Spilled, kind: ExitKind) {
        let stub = self.restoring_stub(spilled, self.request.rip, kind);
        let hot = &mut self.out.hot;
        hot.load(Register::RCX, slot);
        hot.lea(Register::RCX, Mem::Offset(Register::RCX, -1));
        hot.store(slot, Register::RCX);
        let (is_zero, is_not_zero) = (hot.jrcxz(), hot.jmp_short());
        hot.bind(is_zero);
        hot.jmp(stub);
        hot.bind(is_not_zero);
    }

    /// Writes cold code that leaves the cache, and gives its address.
    fn stub(&mut self, rip: u64, kind: ExitKind) -> u64 {
        self.out.stub(self.exit(rip, kind))
    }

    /// Writes cold code that restores registers and leaves the cache, and gives its address.
    fn restoring_stub(&mut self, spilled: Spilled, rip: u64, kind: ExitKind) -> u64 {
        let start = self.out.cold.here();
        linkage::restore(&mut self.out.cold, spilled);
        self.stub(rip, kind);
        start
    }

    /// Says how to get back to the guest's instruction at `rip` from a fault in the hot code that
    /// follows.
    fn recovery_point(&mut self, rip: u64, phase: Phase, spilled: Spilled) -> &mut Point {
        let ticked = self.tick != Tick::Due;
        let spilled = if self.tick == Tick::ChargedAndLookedUp { Spilled::Rcx } else { spilled };
        let spilled = self.borrowed.map_or(spilled, |(first, second)| Spilled::Pair(first, second));
        let recovery = Recovery { mode: self.request.mode, rip, phase, ticked, spilled };
        let host = Spot::at(self.out.hot.here());
        self.out.points.push_mut(Point { host, recovery, copied: false })
    }
}
