//! The second pass: works out what instrumentation a decoded block needs, and where it goes.

use iced_x86::{InstructionInfoFactory, Mnemonic as M, Register, UsedMemory};

use super::decode::Op;
use super::early_tick::EarlyTick;
use super::request::{Probe, Request};
use super::traced::{self, Traced};
use crate::classify::{Class, is_integer_only};
use crate::exit::Mode;
use crate::relay::Relay;
use crate::stores::{is_load, is_regular, is_store};

pub struct Analysis {
    /// The block is in an assertion's body, and may change the vector state or a segment base.
    pub saves_vector_state: bool,
    /// The block is in an assertion's body, and its last change of `rsp` is a move into it, as in
    /// `longjmp`.
    pub switches_stack: bool,
    pub early_tick: Option<EarlyTick>,
    /// The accesses that each instruction reports. It is empty if there is no probe.
    pub probed: Vec<Probed>,
    /// What a tool sees of each instruction. It is empty if there is none.
    pub traced: Vec<Traced>,
}

/// The accesses of one instruction that the probe asks for.
pub enum Probed {
    /// The address alone says which bytes each of them uses.
    Regular(Vec<UsedMemory>),
    /// The VMM must work out which bytes are used.
    Irregular,
}

/// An address that a block can lead to.
#[derive(Clone, Copy)]
pub struct Successor {
    pub rip: u64,
    /// It is reached through the lookup table.
    pub indirect: bool,
    /// No conditional branch has to be taken to get there.
    pub likely: bool,
}

pub fn analyse(request: &Request<'_>, ops: &[Op], info: &mut InstructionInfoFactory) -> Analysis {
    let is_body = request.mode == Mode::Body;
    let traced =
        if request.probe == Probe::Tool { traced::find(request, ops, info) } else { Vec::new() };
    // A group is taken back where ticks run out, so the branch must have appended its own by then.
    let traces_branch = traced.last().is_some_and(|last| !last.entries.is_empty());
    Analysis {
        saves_vector_state: is_body && !ops.iter().all(|op| is_integer_only(&op.instruction)),
        switches_stack: is_body && switches_stack(ops),
        // A relay can leave the cache, and must run once.
        early_tick: EarlyTick::find(request, ops, info)
            .filter(|it| request.relay == Relay::Off || it.setter != 0)
            .filter(|_| !traces_branch),
        probed: match request.probe {
            Probe::None | Probe::Tool => Vec::new(),
            probe => ops.iter().map(|op| probed(probe, op, info)).collect(),
        },
        traced,
    }
}

/// The end of the volatile code that must be validated before `ops[index]`, if any must. A store may
/// change the very next instruction, so each validation covers the code up to the next store.
pub fn validation_end(ops: &[Op], index: usize) -> Option<u64> {
    if index > 0 && !ops[index - 1].may_store() {
        return None;
    }
    let last = ops[index..].iter().find(|op| op.may_store()).or(ops.last())?;
    Some(last.instruction.next_ip())
}

/// Adds the addresses that `ops` can lead to.
pub fn add_successors(ops: &[Op], successors: &mut Vec<Successor>) {
    for (index, op) in ops.iter().enumerate() {
        let (next, target) = (op.instruction.next_ip(), op.instruction.near_branch64());
        let mut add = |rip, indirect, likely| successors.push(Successor { rip, indirect, likely });
        match op.class {
            Class::Call | Class::IndirectCall => add(next, true, true),
            Class::Jump
            | Class::IndirectJump
            | Class::Return
            | Class::Hypercall(_)
            | Class::Emulated => {}
            _ if index + 1 == ops.len() => add(next, false, true),
            _ => {}
        }
        match op.class {
            Class::Call | Class::Jump => add(target, false, true),
            Class::Conditional | Class::Loop => add(target, false, false),
            _ => {}
        }
    }
}

fn switches_stack(ops: &[Op]) -> bool {
    let mut since_push_or_pop =
        ops.iter().rev().map(|op| &op.instruction).take_while(|it| !it.is_stack_instruction());
    since_push_or_pop.any(|it| it.mnemonic() == M::Mov && it.op0_register() == Register::RSP)
}

fn probed(probe: Probe, op: &Op, info: &mut InstructionInfoFactory) -> Probed {
    let is_wanted = |memory: &&UsedMemory| match (probe, op.class) {
        (Probe::None | Probe::Tool, _)
        | (_, Class::Nop | Class::Site { .. } | Class::Hypercall(_)) => false,
        // Where a body finds its code says nothing about why it failed.
        (Probe::BodyLoads, class) => {
            is_load(memory) && !class.is_indirect_branch() && class != Class::Emulated
        }
        (Probe::Stores | Probe::Trace, _) => is_store(memory),
        (Probe::Accesses, _) => is_load(memory) || is_store(memory),
    };
    let used = info.info(&op.instruction).used_memory();
    let wanted: Vec<UsedMemory> = used.iter().filter(is_wanted).copied().collect();
    match wanted.iter().all(|memory| is_regular(&op.instruction, memory)) {
        true => Probed::Regular(wanted),
        false => Probed::Irregular,
    }
}
