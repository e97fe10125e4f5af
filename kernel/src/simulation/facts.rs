//! What a simulation tells its recording of itself.

use hindsight_vmm::{Fact, Recorder};

use super::Simulator;
use crate::error::RunError;
use crate::world::nanos;

impl Simulator {
    pub(super) fn note_start(&self, machine: &mut Recorder) -> Result<(), RunError> {
        let faults = self.plan.faults.iter().map(|it| it.name().to_owned()).collect();
        Ok(machine.note_fact(Fact::Start {
            seed: self.after_boot.as_ref().unwrap_or(&self.plan).seed,
            nodes: self.nodes.names(),
            faults,
        })?)
    }

    pub(super) fn note_end(
        &self,
        machine: &mut Recorder,
        has_details: bool,
    ) -> Result<(), RunError> {
        let (earlier, messages) =
            if has_details { self.world.take_messages() } else { Default::default() };
        machine.note_fact(Fact::End { time: nanos(self.world.elapsed()), earlier, messages })?;
        if has_details {
            let action = "gather the files that the run has written";
            let (all, files) =
                self.world.leftovers().map_err(|errno| RunError::World { action, errno })?;
            machine.keep_left_files(&all, files)?;
        }
        Ok(())
    }
}
