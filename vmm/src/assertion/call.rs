//! A debugger's function call: one thread runs off the recording, in the sandbox.
//!
//! Nothing is undone here. Whoever calls has a snapshot to go back to.

use hindsight_abi::fast_path::CallMode;
use hindsight_abi::layout::UNDO_LOG;
use hindsight_replay_log::UserAddr;
use hindsight_translator::Registers;

use super::sandbox::Sandbox;
use super::{Assertions, Evaluation, Verdict};
use crate::error::VmmError;
use crate::objects::Objects;
use crate::space::{Fault, RunContext, RunExit, RunMode, Space};

/// A few milliseconds' worth.
const TICKS: u64 = 1 << 20;

/// Why a call has stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Called {
    Breakpoint,
    Stepped,
    Interrupted,
    Fault(Fault),
    /// It would wait for another thread, exit or raise a signal. The text says which.
    Refused(String),
}

/// What lasts from one call to the next.
#[derive(Default)]
pub struct Calls(Sandbox);

impl Calls {
    /// Runs for a short while, or for one instruction.
    pub fn run(
        &mut self,
        (space, objects, registers): (&mut Space, &Objects, &mut Registers),
        context: &mut Assertions<'_>,
        single_step: bool,
    ) -> Result<Option<Called>, VmmError> {
        let step = RunMode::Step { instructions: 1, before: None, may_tick: true };
        let mode = if single_step { step } else { RunMode::Ticks(TICKS) };
        space.memory.look_for(objects, None)?;
        let (_, exit) = space.run(
            RunContext { objects, assertions: None, calls: CallMode::Exit, may_leave: false },
            registers,
            mode,
        )?;
        space.memory.shared().slots().undo_cursor.set(UNDO_LOG.address());
        let place = (
            (context.progress)(&space.memory.shared().control().calls, 0)?,
            UserAddr(registers.rip),
        );
        let mut evaluation = Evaluation::new(space, objects, context, *registers, place);
        std::mem::swap(&mut evaluation.sandbox, &mut self.0);
        let verdict = match exit {
            RunExit::Syscall { next } => {
                evaluation.registers.pass_syscall(next);
                evaluation.syscall()?
            }
            RunExit::External(external) => {
                evaluation.answer(external);
                None
            }
            _ => None,
        };
        self.0 = evaluation.sandbox;
        Ok(match (verdict, exit) {
            (Some(Verdict::Failed(_, how)), _) => {
                Some(Called::Refused(String::from_utf8_lossy(&how).into_owned()))
            }
            (Some(_), _) => {
                Some(Called::Refused("it would wait, and no other thread can run".to_owned()))
            }
            (None, RunExit::Fault(fault)) => Some(Called::Fault(fault)),
            (None, _) => {
                *registers = evaluation.registers;
                single_step.then_some(Called::Stepped)
            }
        })
    }
}
