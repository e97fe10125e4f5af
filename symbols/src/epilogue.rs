//! Unwinding a frame that no table describes, by following its code to a return. musl has neither tables nor frame
//! pointers.

use std::collections::BTreeSet;

use gimli::X86_64;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

use crate::unwind::{Activation, ENCODING_ORDER, Memory};

const MOST_INSTRUCTIONS: usize = 4096;
const LONGEST: usize = 15;

fn column(register: Register) -> Option<gimli::Register> {
    let full = Some(register.full_register()).filter(|it| it.is_gpr64())?;
    Some(gimli::Register(ENCODING_ORDER[full.number()]))
}

pub(crate) fn decode(memory: &mut Memory, address: u64) -> Option<Instruction> {
    // The code may end with its page.
    let (mut bytes, in_page) = ([0; LONGEST], usize::try_from(4096 - address % 4096).ok()?);
    let len = [LONGEST, in_page.min(LONGEST)]
        .into_iter()
        .find(|&len| (memory.0)(address, &mut bytes[..len]))?;
    Some(Decoder::with_ip(64, &bytes[..len], address, DecoderOptions::NONE).decode())
        .filter(|it| !it.is_invalid())
}

/// A call that never returns is followed by another function, so only a return to the end of a call is believed.
pub(crate) fn caller(frame: &Activation, memory: &mut Memory) -> Option<Activation> {
    let (mut pending, mut seen) = (vec![frame.clone()], BTreeSet::new());
    while let Some(mut state) = pending.pop().filter(|_| seen.len() < MOST_INSTRUCTIONS) {
        let Some(instruction) = seen.insert(state.pc).then(|| decode(memory, state.pc)).flatten()
        else {
            continue;
        };
        state.pc = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Return if let Some(caller) = returned(&state, memory) => {
                return Some(caller);
            }
            FlowControl::UnconditionalBranch => {
                pending.push(Activation { pc: instruction.near_branch64(), ..state })
            }
            FlowControl::ConditionalBranch => {
                pending.push(Activation { pc: instruction.near_branch64(), ..state.clone() });
                pending.push(state);
            }
            FlowControl::Call | FlowControl::IndirectCall => pending.push(state),
            FlowControl::Next if instruction.code() != Code::Hlt => {
                pending.extend(step(&instruction, &mut state, frame, memory).map(|()| state));
            }
            _ => {}
        }
    }
    None
}

fn returned(state: &Activation, memory: &mut Memory) -> Option<Activation> {
    let rsp = state.get(X86_64::RSP)?;
    let pc = memory.word(rsp)?;
    let is_call = |it: Instruction| it.mnemonic() == Mnemonic::Call && it.next_ip() == pc;
    (2..=7).find(|&len| decode(memory, pc.wrapping_sub(len)).is_some_and(is_call))?;
    let mut caller = Activation::at(pc, rsp.checked_add(8)?);
    crate::cfi::CALLEE_SAVED
        .into_iter()
        .for_each(|register| caller.set(register, state.get(register)));
    Some(caller)
}

/// Follows the registers that `rsp` can come from. `None` once that is not known.
fn step(
    instruction: &Instruction,
    state: &mut Activation,
    start: &Activation,
    memory: &mut Memory,
) -> Option<()> {
    if instruction.code() == Code::Leaveq {
        state.set(X86_64::RSP, state.get(X86_64::RBP));
    }
    let rsp = state.get(X86_64::RSP)?;
    let target = match instruction.code() {
        Code::Leaveq => Some(X86_64::RBP),
        _ => column(instruction.op0_register())
            .filter(|_| instruction.op0_kind() == OpKind::Register),
    };
    let old = target.and_then(|target| state.get(target));
    let value = match instruction.code() {
        Code::Leaveq | Code::Pop_r64 => {
            state.set(X86_64::RSP, rsp.checked_add(8));
            // What lies below the frame's own `rsp` is what this walk has pretended to push.
            if Some(rsp) < start.get(X86_64::RSP) {
                target.and_then(|it| start.get(it))
            } else {
                memory.word(rsp)
            }
        }
        _ if instruction.is_stack_instruction() => {
            state.set(
                X86_64::RSP,
                rsp.checked_add_signed(instruction.stack_pointer_increment().into()),
            );
            return Some(());
        }
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => {
            old.map(|it| it.wrapping_add(instruction.immediate(1)))
        }
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => {
            old.map(|it| it.wrapping_sub(instruction.immediate(1)))
        }
        Code::And_rm64_imm8 | Code::And_rm64_imm32 => old.map(|it| it & instruction.immediate(1)),
        Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => {
            column(instruction.op1_register()).and_then(|it| state.get(it))
        }
        Code::Lea_r64_m => instruction.virtual_address(1, 0, |register, _, _| {
            match register.is_segment_register() {
                true => Some(0),
                false => state.get(column(register)?),
            }
        }),
        _ if matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test) => old,
        _ => None,
    };
    target.into_iter().for_each(|target| state.set(target, value));
    Some(())
}
