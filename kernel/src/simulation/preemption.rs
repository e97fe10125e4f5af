//! Finding the instruction before which a thread is preempted.
//!
//! A thread's life is cut into stretches by its system calls, and each stretch is one chance of a
//! preemption. The thread runs some ticks into the stretch, and is then stepped past some places of
//! interest. Only accesses to shared memory can order threads, so those are the places.

use std::time::Duration;

use hindsight_vmm::{LONGEST_INSTRUCTION, UserAddr};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::plan::{Plan, Purpose, log_uniform, some_time};
use super::run_limit::RunLimit;
use crate::error::RunError;
use crate::task::Task;

/// A stretch without a system call ends after two to this power of ticks.
pub const STRETCH_BITS: u32 = 17;
/// Stepping is slow, so the search gives up after this many steps.
const MOST_STEPS: u32 = 600;

/// A preempted thread is kept off the processor for this long times up to 2 to that power.
const SHORTEST_HOLD: Duration = Duration::from_micros(100);
const HOLD_BITS: u32 = 8;

/// The longest lets the others do most. But some races are undone if they do more than one thing.
pub fn aimed_hold(random: &mut fastrand::Rng) -> Duration {
    match random.bool() {
        true => SHORTEST_HOLD * (1 << HOLD_BITS),
        false => some_time(random, SHORTEST_HOLD, HOLD_BITS),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Places {
    Everywhere,
    SharedAccesses,
    /// Shared accesses in the program's own code, and wherever a library, which is where locks are, has just
    /// returned to it.
    OwnCode,
}

/// The way to one preemption.
pub struct PreemptionSearch {
    /// How long the thread then stays off the processor, so that sleeping threads can overtake it.
    pub hold: Duration,
    /// How far into the stretch the stepping starts.
    start: u64,
    places: Places,
    places_left: u64,
    steps_left: u32,
    was_in_library: bool,
}

impl PreemptionSearch {
    /// Half of all seeds look only at the program's own code, where most mistakes are.
    pub fn new(plan: &Plan, random: &mut fastrand::Rng) -> Self {
        let hold = some_time(random, SHORTEST_HOLD, HOLD_BITS);
        let start = log_uniform(random, STRETCH_BITS);
        let keeps_to_own_code = plan.random(Purpose::Strategy, &[]).bool();
        Self {
            hold: if random.u8(..4) == 0 { Duration::ZERO } else { hold },
            start: if random.u8(..3) == 0 { start } else { 0 },
            places: match random.u8(..4) {
                1 if !keeps_to_own_code => Places::Everywhere,
                2.. if !keeps_to_own_code => Places::SharedAccesses,
                _ => Places::OwnCode,
            },
            places_left: log_uniform(random, 5),
            steps_left: MOST_STEPS,
            was_in_library: false,
        }
    }

    /// Says whether the search goes on into the next stretch. If not, the end of this one is the place.
    pub fn outlasts_stretch(&mut self) -> bool {
        self.start = 0;
        self.places == Places::OwnCode
    }

    /// How to go on from `ticks` into the stretch, or `None` if this is the place.
    pub fn next_limit(
        &mut self,
        task: &mut Task,
        ticks: u64,
    ) -> Result<Option<RunLimit>, RunError> {
        if ticks < self.start {
            return Ok(Some(RunLimit::Ticks(self.start - ticks)));
        }
        let rip = UserAddr(task.registers()?.rip);
        let is_in_library =
            self.places == Places::OwnCode && !task.address_space().code.contains(rip);
        let has_returned = std::mem::replace(&mut self.was_in_library, is_in_library);
        let is_wanted =
            |it: &Instruction| self.places == Places::Everywhere || is_shared_access(it);
        let (is_place, limit) = match is_in_library {
            // Every way back from a library is a tick.
            true => (false, RunLimit::PastTick),
            false => {
                let (next, count) = look_ahead(task, is_wanted)?;
                (has_returned || is_wanted(&next), RunLimit::Instructions(count))
            }
        };
        if self.steps_left == 0 || is_place && self.places_left == 0 {
            return Ok(None);
        }
        self.places_left -= u64::from(is_place);
        self.steps_left -= 1;
        Ok(Some(limit))
    }
}

/// The thread's next instruction, and how many can run in a straight line before another `is_wanted`.
pub fn look_ahead(
    task: &mut Task,
    is_wanted: impl Fn(&Instruction) -> bool,
) -> Result<(Instruction, u32), RunError> {
    let (rip, mut bytes) = (UserAddr(task.registers()?.rip), [0; 8 * LONGEST_INSTRUCTION]);
    let len = task.kernel.machine.read(task.space, rip, &mut bytes)?;
    let mut decoder = Decoder::new(64, &bytes[..len], DecoderOptions::NONE);
    let first = decoder.decode();
    let (mut last, mut count) = (first, 1);
    while last.flow_control() == FlowControl::Next {
        last = decoder.decode();
        // The machine answers these by itself, and loses count of the instructions before them.
        let is_event = matches!(last.mnemonic(), Mnemonic::Cpuid | Mnemonic::Rdpid);
        if last.is_invalid() || is_event || is_wanted(&last) {
            break;
        }
        count += 1;
    }
    Ok((first, count))
}

/// What is on the stack or is thread-local is taken to be the thread's own.
fn is_shared_access(instruction: &Instruction) -> bool {
    let is_private = matches!(instruction.memory_base(), Register::RSP | Register::RBP)
        || instruction.segment_prefix() == Register::FS;
    let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    instruction.has_lock_prefix()
        || instruction.is_string_instruction()
        || has_operand && !is_private
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_memory_that_others_may_see_is_of_interest() {
        let is_shared_access =
            |code: &[u8]| is_shared_access(&Decoder::new(64, code, DecoderOptions::NONE).decode());
        assert!(is_shared_access(b"\x89\x05\0\0\0\0"), "mov [rip], eax");
        assert!(is_shared_access(b"\x8b\x07"), "mov eax, [rdi]");
        assert!(is_shared_access(b"\xf0\xff\x45\0"), "lock inc dword [rbp]");
        assert!(!is_shared_access(b"\x89\x04\x24"), "mov [rsp], eax");
        assert!(!is_shared_access(b"\x8d\x07"), "lea eax, [rdi]");
        assert!(!is_shared_access(b""));
    }
}
