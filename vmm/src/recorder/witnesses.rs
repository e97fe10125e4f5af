//! Choosing the few words of memory by which replay can best tell an anchor from the moments before it.
//!
//! They come from a trace of the stores that led up to it. A good one often changes, and has seldom had its last value.

use std::cmp::Reverse;

use hindsight_abi::anchor::WITNESSES;
use hindsight_replay_log::UserAddr;
use rustc_hash::FxHashMap;

/// A store of at most eight bytes, with those that it has replaced.
#[derive(Clone, Copy)]
pub struct Store {
    pub address: u64,
    pub len: u64,
    pub old: u64,
}

/// What is known of an aligned word, going back from the anchor. Times count stores.
struct History {
    address: u64,
    last: u64,
    /// What it held before the time `since`.
    value: u64,
    since: usize,
    changes: usize,
    last_change: usize,
    /// For how long it has had another value than its last.
    differed: usize,
    /// It has had that before, too.
    recurs: bool,
}

/// The least is the best.
type Rank = fn(&History) -> (bool, Reverse<usize>);

impl History {
    fn go_back(&mut self, time: usize, value: u64) {
        self.differed += if self.value == self.last { 0 } else { self.since - time };
        if value != self.value {
            self.recurs |= value == self.last;
            (self.changes, self.last_change) = (self.changes + 1, self.last_change.max(time));
        }
        (self.value, self.since) = (value, time);
    }
}

/// `read` gives the word that is at an address now, if it can.
pub fn choose(stores: &[Store], mut read: impl FnMut(u64) -> Option<u64>) -> Vec<(UserAddr, u64)> {
    let mut words: FxHashMap<u64, Option<History>> = FxHashMap::default();
    for (time, &Store { address: start, len, old }) in stores.iter().enumerate().rev() {
        // What runs into the next word is left out.
        let (address, shift) = (start & !7, 8 * (start & 7));
        let history = words.entry(address).or_insert_with(|| {
            let (last, (changes, last_change, differed, recurs)) =
                (read(address)?, Default::default());
            let (value, since) = (last, stores.len());
            Some(History { address, last, value, since, changes, last_change, differed, recurs })
        });
        let mask = u64::MAX >> (64 - 8 * len.clamp(1, 8)) << shift;
        history.iter_mut().for_each(|it| it.go_back(time, it.value & !mask | old << shift & mask));
    }
    let mut words = Vec::from_iter(words.into_values().flatten().filter(|it| it.changes != 0));
    words.iter_mut().for_each(|it| it.go_back(0, it.value));
    words.sort_unstable_by_key(|it| it.address);
    // Counters, then what has been written last, and then the counters of inner loops.
    let ranks: [Rank; 3] = [
        |it| (it.recurs, Reverse(it.changes)),
        |it| (it.recurs, Reverse(it.last_change)),
        |it| (!it.recurs, Reverse(it.differed)),
    ];
    let pick = |rank: &Rank| {
        let (index, _) = words.iter().enumerate().min_by_key(|(_, it)| rank(it))?;
        Some(words.remove(index)).map(|it| (UserAddr(it.address), it.last))
    };
    ranks.iter().cycle().take(WITNESSES.len()).map_while(pick).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_of_nested_loops_are_chosen_among_much_else() {
        const OUTER: u64 = 0x1000;
        const INNER: u64 = 0x1008;
        let (mut memory, mut stores) = (FxHashMap::default(), Vec::new());
        let mut store = |address: u64, value: u64| {
            let old = memory.insert(address, value).unwrap_or(0);
            stores.push(Store { address, len: 8, old });
        };
        for outer in 1..5 {
            store(OUTER, outer);
            for inner in 0..50 {
                store(INNER, inner);
                // As return addresses on a stack do.
                for value in [1, 2] {
                    (0..100).for_each(|slot| store(0x2000 + 8 * slot, value));
                }
            }
        }
        let chosen = choose(&stores, |address| memory.get(&address).copied());
        assert_eq!(chosen.len(), WITNESSES.len());
        assert!(chosen.contains(&(UserAddr(OUTER), 4)) && chosen.contains(&(UserAddr(INNER), 49)));
    }
}
