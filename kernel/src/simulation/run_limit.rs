//! Running a thread for a set distance, and what that costs in virtual ticks.

use hindsight_vmm::{Slice, Stop, Ticks};

use crate::error::RunError;
use crate::task::Task;

/// What a system call or a trapped instruction counts as, in ticks.
const STOP_TICKS: u64 = 1000;

/// How far a thread runs, unless it stops by itself first.
#[derive(Clone, Copy)]
pub enum RunLimit {
    Ticks(u64),
    /// To the target of the next branch that ticks.
    PastTick,
    Instructions(u32),
}

impl RunLimit {
    /// Gives the stop, and what the way to it counts as in ticks.
    pub fn run(self, task: &mut Task) -> Result<(Stop, u64), RunError> {
        let (machine, thread) = (&mut task.kernel.machine, task.id);
        let before = machine.total_ticks();
        let stop = match self {
            Self::Ticks(ticks) => {
                machine.run(thread, Slice { ticks: Ticks(ticks), instructions: 0 })
            }
            Self::PastTick => machine.run(thread, Slice { ticks: Ticks(0), instructions: 1 }),
            Self::Instructions(count) => machine.step(thread, count),
        }?;
        let ticks = machine.total_ticks().0 - before.0;
        Ok(match (stop, self) {
            // The machine also spends them on instructions that it answers by itself.
            (Stop::SliceSpent, Self::Ticks(all)) => (stop, ticks.max(all)),
            (Stop::SliceSpent | Stop::Reached(_), _) => (stop, ticks),
            _ => (stop, ticks + STOP_TICKS),
        })
    }
}
