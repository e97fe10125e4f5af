//! What the recorder and the replay must agree on about an event.

use hindsight_replay_log::{Cause, Instruction};
use hindsight_translator::{External, Registers};

use crate::space::RunExit;

/// About how many ticks take as long as one event.
pub const WORK_PER_EVENT: u64 = 1_000;

/// The cause under which a stop is logged, if the thread stopped by itself.
pub fn cause_of(exit: &RunExit, r: &Registers) -> Option<Cause> {
    Some(match exit {
        RunExit::Syscall { .. } => {
            Cause::Syscall { number: r.rax, args: [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] }
        }
        RunExit::Fault(fault) => Cause::Fault(fault.exception()),
        RunExit::External(external) => Cause::Instruction(match external {
            External::Cpuid { .. } => Instruction::Cpuid,
            External::Rdtsc { .. } => Instruction::Rdtsc,
            External::Rdtscp { .. } => Instruction::Rdtscp,
            External::Rdrand { .. } => Instruction::Rdrand,
            External::Rdseed { .. } => Instruction::Rdseed,
            External::Rdpid { .. } => Instruction::Rdpid,
            External::FarTransfer { .. } => Instruction::FarTransfer,
        }),
        RunExit::TicksSpent
        | RunExit::Stepped { .. }
        | RunExit::Breakpoint
        | RunExit::Watch
        | RunExit::UnderWay
        | RunExit::Relay(_)
        | RunExit::Failure(_) => {
            return None;
        }
    })
}
