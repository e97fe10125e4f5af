//! The values that a run has compared, from which a search guesses what its input should have been.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hindsight_abi::trace::Record;
use hindsight_vmm::{Replay, SpaceId, UserAddr};
use rustc_hash::FxHashMap;

use super::{Observation, feature};
use crate::plan::place_of;

/// So many of each instruction's last comparisons are kept.
const MOST_KEPT: usize = 4;
/// Each further match, up to this many, counts as progress, as in a loop over a password.
const MOST_MATCHES: u32 = 64;
const LONGEST_TOKEN: usize = 64;
const MOST_POINTERS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Comparison {
    pub rip: u64,
    /// In bytes.
    pub len: usize,
    pub operands: [u64; 2],
}

/// With the number of a record.
type Numbered<T> = (u64, T);

#[derive(Default)]
pub struct Comparisons {
    /// For each instruction, how often its operands were equal, and the last that were not.
    instructions: FxHashMap<u64, (u32, Vec<Numbered<Comparison>>)>,
    /// Each argument that has been seen, with its last record and the string that it points to.
    pointers: FxHashMap<(SpaceId, u64), Numbered<Option<Vec<u8>>>>,
}

/// The text at an address, if that is in a read-only mapping of a stored file.
fn constant_at(replay: &Replay, space: SpaceId, address: u64) -> Option<Vec<u8>> {
    replay.regions(space).ok()?.find(UserAddr(address)).filter(|it| !it.protection.write)?;
    let (object, offset) = place_of(replay, space, address)?;
    let mut bytes = [0; LONGEST_TOKEN];
    let len = File::open(object.stored?).ok()?.read_at(&mut bytes, offset).ok()?;
    let token = bytes[..len].split(|&byte| byte == 0).next()?;
    (token.len() > 1).then(|| token.to_vec())
}

impl Comparisons {
    pub fn see(
        &mut self,
        replay: &Replay,
        space: SpaceId,
        number: u64,
        record: Record,
        other: u64,
    ) {
        let (rip, len) = (record.rip(), crate::index(record.detail()).min(8));
        if len == 0 {
            for address in [record.value(), other] {
                if let Some(known) = self.pointers.get_mut(&(space, address)) {
                    known.0 = number;
                } else if self.pointers.len() < MOST_POINTERS {
                    self.pointers
                        .insert((space, address), (number, constant_at(replay, space, address)));
                }
            }
            return;
        }
        let operands = [record.value(), other].map(|it| it & u64::MAX >> (64 - 8 * len));
        let (matches, last) = self.instructions.entry(rip).or_default();
        if operands[0] == operands[1] {
            *matches += 1;
        } else {
            last.retain(|it| it.1.operands != operands);
            last.drain(..last.len().saturating_sub(MOST_KEPT - 1));
            last.push((number, Comparison { rip, len, operands }));
        }
    }

    pub fn finish(self, observation: &mut Observation) {
        let mut all = Vec::new();
        for (rip, (matches, last)) in self.instructions {
            observation.code.insert(feature((rip, matches.min(MOST_MATCHES))));
            all.extend(last);
        }
        all.sort_unstable();
        observation.comparisons = all.into_iter().map(|it| it.1).collect();
        let mut tokens =
            Vec::from_iter(self.pointers.into_values().filter_map(|it| Some((it.0, it.1?))));
        tokens.sort_unstable();
        observation.tokens = tokens.into_iter().map(|it| it.1).collect();
    }
}
