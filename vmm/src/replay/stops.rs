//! The addresses before which a run stops, and the conditions on which it does.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_abi::condition::{NEVER, entry};
use hindsight_abi::layout::CONDITIONS;
use hindsight_replay_log::SpaceId;

use super::Replay;

/// The [expressions](hindsight_abi::condition) of the breakpoints that have any. One must be true for a stop.
pub type Conditions = BTreeMap<(SpaceId, u64), Vec<Vec<u8>>>;

/// What the runtime is told. All spaces run the same translations, so each must also pass the others' breakpoints.
#[derive(Default)]
pub(super) struct ConditionTables {
    own: BTreeMap<SpaceId, Vec<u8>>,
    others: Vec<u8>,
}

impl ConditionTables {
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
        let table_of = |space: Option<SpaceId>| {
            let mut table = Vec::new();
            for &address in &addresses {
                let expressions =
                    match space.map(|it| (it, address)).filter(|it| stops.contains(it)) {
                        Some(stop) => conditions.get(&stop).map_or(&[][..], Vec::as_slice),
                        None => &never,
                    };
                let entries = Vec::from_iter(expressions.iter().flat_map(|it| entry(address, it)));
                if ((table.len() + entries.len()) as u64) <= CONDITIONS.end - CONDITIONS.start {
                    table.extend(entries);
                }
            }
            table
        };
        let spaces: BTreeSet<SpaceId> = stops.iter().map(|stop| stop.0).collect();
        let own = spaces.into_iter().map(|space| (space, table_of(Some(space)))).collect();
        self.conditions = ConditionTables { own, others: table_of(None) };
        self.machine.set_breakpoints(addresses);
    }
}
