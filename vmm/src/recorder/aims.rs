//! Stopping a simulated thread before a chosen execution of a chosen instruction.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::ThreadId;

use super::Recorder;
use crate::error::VmmError;

/// The instruction at an address, in any space, when all threads together have passed it so often.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Aim {
    pub address: u64,
    pub passes: u64,
}

#[derive(Default)]
pub(super) struct Aims {
    left: BTreeSet<Aim>,
    /// For each address that those have.
    passes: BTreeMap<u64, u64>,
    /// Where each thread was counted since its last tick. A run may end before it has got anywhere.
    counted: BTreeMap<ThreadId, u64>,
}

impl Aims {
    pub fn addresses(&self) -> Vec<u64> {
        self.passes.keys().copied().collect()
    }

    pub fn note_ticks(&mut self, thread: ThreadId) {
        self.counted.remove(&thread);
    }
}

impl Recorder {
    /// Passes are counted from now on, except within a [`Self::step`].
    pub fn stop_at(&mut self, aims: BTreeSet<Aim>) {
        let passes = aims.iter().map(|aim| (aim.address, 0)).collect();
        self.aims = Aims { left: aims, passes, counted: BTreeMap::new() };
        self.machine.set_breakpoints(self.aims.passes.keys().copied().collect());
    }

    /// The thread is about to run.
    pub(super) fn reach_aim(&mut self, thread: ThreadId) -> Result<Option<Aim>, VmmError> {
        let address = self.machine.thread(thread)?.registers.rip;
        let Aims { left, passes, counted } = &mut self.aims;
        let Some(count) = passes.get_mut(&address) else { return Ok(None) };
        if counted.insert(thread, address) == Some(address) {
            return Ok(None);
        }
        *count += 1;
        let reached = left.take(&Aim { address, passes: *count - 1 });
        if left.iter().all(|it| it.address != address) {
            passes.remove(&address);
            self.machine.set_breakpoints(passes.keys().copied().collect());
        }
        Ok(reached)
    }
}
