//! Stopping a simulated thread before a chosen execution of a chosen instruction.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::ThreadId;

use super::Recorder;
use super::changes::Numbered;
use crate::error::VmmError;

/// The instruction at an address, in any space, and from when its passes are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AimSite {
    pub address: u64,
    /// From the making of the thread with this [`ThreadId`] on. With 0 they are counted at once.
    pub since: u32,
}

/// A site, when all threads together have passed it so often.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Aim {
    pub site: AimSite,
    pub passes: u64,
}

impl Aim {
    /// Each pass before an aim is a stop, so a search aims no further.
    pub const MOST_PASSES: u64 = 4096;
}

#[derive(Default)]
pub(super) struct Aims {
    left: BTreeSet<Aim>,
    /// For each of their sites whose counting has begun.
    passes: BTreeMap<AimSite, u64>,
    /// Where each thread was counted since its last tick. A run may end before it has got anywhere.
    counted: BTreeMap<ThreadId, u64>,
}

impl Aims {
    pub fn addresses(&self) -> Vec<u64> {
        self.passes.keys().map(|it| it.address).collect()
    }

    pub fn note_ticks(&mut self, thread: ThreadId) {
        self.counted.remove(&thread);
    }
}

impl Recorder {
    /// Passes are counted from now on, except within a [`Self::step`].
    pub fn stop_at(&mut self, aims: BTreeSet<Aim>) {
        self.aims = Aims { left: aims, ..Aims::default() };
        self.count_passes();
    }

    /// Call when a thread has been made, or an aim reached.
    pub(super) fn count_passes(&mut self) {
        let (Aims { left, passes, .. }, latest) =
            (&mut self.aims, self.numbers[Numbered::Thread as usize]);
        let sites = left.iter().map(|it| it.site).filter(|it| it.since <= latest);
        let now = BTreeMap::from_iter(sites.map(|it| (it, passes.get(&it).copied().unwrap_or(0))));
        if std::mem::replace(passes, now) != *passes {
            self.machine.set_breakpoints(self.aims.addresses().into_iter().collect());
        }
    }

    /// The thread is about to run.
    pub(super) fn reach_aim(&mut self, thread: ThreadId) -> Result<Option<Aim>, VmmError> {
        let address = self.machine.thread(thread)?.registers.rip;
        let Aims { left, passes, counted } = &mut self.aims;
        let [first, last] = [0, u32::MAX].map(|since| AimSite { address, since });
        let mut sites = passes.range_mut(first..=last).peekable();
        if sites.peek().is_none() || counted.insert(thread, address) == Some(address) {
            return Ok(None);
        }
        let mut reached = None;
        for (&site, count) in sites {
            reached = left.take(&Aim { site, passes: *count }).or(reached);
            *count += 1;
        }
        reached.inspect(|_| self.count_passes());
        Ok(reached)
    }
}
