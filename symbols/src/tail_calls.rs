//! Finding a function that has left the stack by jumping to another.
//!
//! Its caller's `call` still names it. So if the frame above is not that function's, it has made a tail call.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use crate::Frame;
use crate::epilogue::decode;
use crate::names::Names;
use crate::unwind::Memory;

const LONGEST_FUNCTION: u64 = 1 << 16;

/// Where a direct branch goes, or one through a fixed slot.
fn target(instruction: &Instruction, memory: &mut Memory) -> Option<u64> {
    match instruction.is_ip_rel_memory_operand() {
        true => memory.word(instruction.ip_rel_memory_address()),
        false => Some(instruction.near_branch_target()).filter(|&it| it != 0),
    }
}

/// The function that an entry of a procedure linkage table stands for, or else the address itself.
fn past_stub(address: u64, memory: &mut Memory) -> u64 {
    let first = decode(memory, address);
    let jump = first.and_then(|it| {
        if it.mnemonic() == Mnemonic::Endbr64 { decode(memory, it.next_ip()) } else { Some(it) }
    });
    jump.filter(|it| it.is_jmp_near_indirect())
        .and_then(|it| target(&it, memory))
        .unwrap_or(address)
}

/// The frames that a tail call has taken from between `caller` and the frame `above`, if their lines are known.
pub(crate) fn frames(
    (names, bias): (&Names, u64),
    caller: &Frame,
    above: (u64, Option<u64>),
    memory: &mut Memory,
) -> Vec<Frame> {
    let Some(jump) = jump_before((names, bias), caller.address, above, memory) else {
        return Vec::new();
    };
    let bare = Frame { address: jump.next_ip(), ..caller.clone() };
    let all = names.frames(jump.ip().wrapping_sub(bias), &bare);
    all.into_iter().filter(|it| it.line.is_some()).collect()
}

/// The jump by which the function that was called before `return_address` has gone on to other code, if it has and
/// only one can be meant. The frame above is `at` an instruction, in a function that has this `start` if that is known.
/// `names` are of the caller's file, whose addresses lie `bias` below those in memory.
fn jump_before(
    (names, bias): (&Names, u64),
    return_address: u64,
    (at, start): (u64, Option<u64>),
    memory: &mut Memory,
) -> Option<Instruction> {
    let is_call =
        |it: &Instruction| it.mnemonic() == Mnemonic::Call && it.next_ip() == return_address;
    let call = [5, 6]
        .into_iter()
        .find_map(|len| decode(memory, return_address.wrapping_sub(len)).filter(is_call))?;
    let called = target(&call, memory)?;
    let function = names.function_range(called.wrapping_sub(bias))?;
    let len = function.end - function.start;
    let is_cold_part = |address: u64| {
        names.symbol(address.wrapping_sub(bias)).is_some_and(|it| it.contains(".cold"))
    };
    let is_own = |address: u64| address.wrapping_sub(called) < len || is_cold_part(address);
    if function.start != called.wrapping_sub(bias) || len > LONGEST_FUNCTION || is_own(at) {
        return None;
    }
    let mut code = vec![0; usize::try_from(len).ok()?];
    (memory.0)(called, &mut code).then_some(())?;
    let is_jump = |it: &Instruction| {
        matches!(
            it.flow_control(),
            FlowControl::UnconditionalBranch
                | FlowControl::ConditionalBranch
                | FlowControl::IndirectBranch
        )
    };
    let jumps =
        Decoder::with_ip(64, &code, called, DecoderOptions::NONE).into_iter().filter(is_jump);
    let mut exits = Vec::from_iter(
        jumps.map(|jump| (jump, target(&jump, memory))).filter(|it| !it.1.is_some_and(is_own)),
    );
    if exits.len() > 1 {
        exits.retain(|it| {
            start.is_some() && it.1.map(|address| past_stub(address, memory)) == start
        });
    }
    exits.pop().filter(|_| exits.is_empty()).map(|it| it.0)
}
