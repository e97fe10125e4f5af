//! Changes that are not in the recording. After one, the replay can go on only from a snapshot.

use hindsight_replay_log::{ByteBuf, Effect, SpaceId, ThreadId, UserAddr};
use hindsight_translator::{Probe, Registers};

use super::Replay;
use crate::assertion::{Called, Calls};
use crate::error::VmmError;
use crate::machine::set_all_registers;

impl Replay {
    /// Writes up to the first byte that the guest could not write, and says how many.
    pub fn write(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        self.machine.memory_mut(space)?.write(addr, bytes)
    }

    pub fn set_registers(
        &mut self,
        thread: ThreadId,
        registers: Registers,
    ) -> Result<(), VmmError> {
        self.machine.apply(&set_all_registers(thread, &registers))
    }

    /// Takes an image in the standard XSAVE layout.
    pub fn set_vector_state(&mut self, thread: ThreadId, image: &[u8]) -> Result<(), VmmError> {
        self.machine.apply(&Effect::VectorState { thread, image: ByteBuf::from(image) })
    }

    /// Runs one thread alone for a short while, with its system calls answered as an assertion's are.
    /// `None` if it can go on.
    pub fn run_in_sandbox(
        &mut self,
        thread: ThreadId,
        calls: &mut Calls,
        single_step: bool,
    ) -> Result<Option<Called>, VmmError> {
        self.machine.ready(thread)?.0.memory.watch(Probe::None, &[]);
        self.with_context(thread, true, None, |machine, context| {
            calls.run(machine.ready(thread)?, context, single_step)
        })
    }
}
