//! A schedule that is spelled out, for a search that tries them all.
//!
//! The run is a series of forks, each with numbered ways on. It takes way 0 wherever the script names
//! no other: the running thread goes on, or else the one that is first in line. Forks lie before
//! each system call and atomic instruction, where a thread blocks or ends, and at `vassert_choose`.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::Simulator;
use super::preemption::look_ahead;
use super::run_limit::RunLimit;
use super::turn::STRETCH_TICKS;
use crate::error::RunError;
use crate::scheduler::EnqueueReason;
use crate::task::Task;

/// A thread that runs for this many instructions while another is ready is taken to wait for it.
const LONGEST_STEPPED_TURN: u32 = 50_000;

#[derive(Clone, Copy, Debug)]
pub struct Fork {
    pub ways: u32,
    /// Whether any way but the first is a preemption.
    pub preempts: bool,
}

#[derive(Default)]
pub struct ScriptCursor {
    pub forks: Vec<Fork>,
    /// The instructions that the running thread has been stepped for.
    steps: u32,
    /// Whether it is settled who runs next.
    has_successor: bool,
}

fn synchronises(instruction: &Instruction) -> bool {
    let swaps_memory = instruction.mnemonic() == Mnemonic::Xchg
        && instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    instruction.has_lock_prefix() || swaps_memory || instruction.mnemonic() == Mnemonic::Syscall
}

impl Simulator {
    /// The way to take, of `ways`.
    pub(super) fn fork(&mut self, ways: u32, preempts: bool) -> u32 {
        let Some(script) = self.plan.script.as_ref().filter(|_| ways > 1) else { return 0 };
        let way = script.get(&(self.script_cursor.forks.len() as u64)).copied().unwrap_or(0);
        self.script_cursor.forks.push(Fork { ways, preempts });
        way.min(ways - 1)
    }

    /// Call between two turns.
    pub(super) fn choose_successor(&mut self) {
        self.script_cursor.steps = 0;
        if self.plan.script.is_some() && !std::mem::take(&mut self.script_cursor.has_successor) {
            let way = self.fork(self.priorities.ready(), false);
            self.priorities.pick(way);
        }
    }

    /// How far the thread runs next, or `None` if its turn is over.
    pub(super) fn follow_script(&mut self, task: &mut Task) -> Result<Option<RunLimit>, RunError> {
        let others = self.priorities.ready();
        let yields = task.kernel.scheduler.take_yield(task.tid);
        if others == 0 {
            return Ok(Some(RunLimit::Ticks(STRETCH_TICKS)));
        }
        let (instruction, count) =
            look_ahead(task, |it| synchronises(it) || it.mnemonic() == Mnemonic::Pause)?;
        let is_first_step = self.script_cursor.steps == 0;
        self.script_cursor.steps += count;
        let way = match () {
            () if self.script_cursor.steps > LONGEST_STEPPED_TURN => 1,
            () if yields || instruction.mnemonic() == Mnemonic::Pause && !is_first_step => {
                1 + self.fork(others, false)
            }
            // To leave before doing anything would be the same as not to have come.
            () if synchronises(&instruction) && !is_first_step => self.fork(others + 1, true),
            () => 0,
        };
        if way == 0 {
            return Ok(Some(RunLimit::Instructions(count)));
        }
        self.priorities.pick(way - 1);
        self.script_cursor.has_successor = true;
        task.kernel.scheduler.enqueue_as(task.tid, EnqueueReason::Yielded);
        Ok(None)
    }
}
