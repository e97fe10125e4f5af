//! The addresses before which a run stops, and the conditions on which it does.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::SpaceId;
use hindsight_translator::condition::{NEVER, compile};

use super::Replay;

/// The [expressions](hindsight_translator::condition) of the breakpoints that have any. One must be true for a stop.
pub type Conditions = BTreeMap<(SpaceId, u64), Vec<Vec<u8>>>;

/// The code that the runtime calls. All spaces run the same translations, so each must also pass the others' breakpoints.
#[derive(Default)]
pub(super) struct CompiledConditions {
    own: BTreeMap<SpaceId, Vec<u8>>,
    others: Vec<u8>,
}

impl CompiledConditions {
    pub fn of(&self, space: SpaceId) -> &[u8] {
        self.own.get(&space).unwrap_or(&self.others)
    }
}

impl Replay {
    /// A run stops before the instruction at each of these addresses. It may do so in the wrong space, or although the
    /// condition is false, so the caller must check both.
    pub fn set_stops(&mut self, stops: &BTreeSet<(SpaceId, u64)>, conditions: &Conditions) {
        let addresses: BTreeSet<u64> = stops.iter().map(|stop| stop.1).collect();
        let never = [NEVER.to_vec()];
        let code_of = |space: Option<SpaceId>| {
            compile(addresses.iter().map(|&address| {
                match space.map(|it| (it, address)).filter(|it| stops.contains(it)) {
                    Some(stop) => (address, conditions.get(&stop).map_or(&[][..], Vec::as_slice)),
                    None => (address, &never[..]),
                }
            }))
        };
        let spaces: BTreeSet<SpaceId> = stops.iter().map(|stop| stop.0).collect();
        let own = spaces.into_iter().map(|space| (space, code_of(Some(space)))).collect();
        self.conditions = CompiledConditions { own, others: code_of(None) };
        self.machine.set_breakpoints(addresses);
    }
}
