//! What the log alone tells of a replay: how long it is, where it can be cut, and what it runs.

use std::collections::BTreeSet;
use std::ops::Range;

use hindsight_replay_log::{AddrRange, Cause, Event, FileHash, Indexer, LogError};
use hindsight_replay_log::{Recording, TickCount};
use hindsight_vmm::{Moment, Ticks, WORK_PER_EVENT};

use super::counting::Counted;
use crate::Shard;

/// A long span gets between this many cuts and twice as many.
const FEWEST_CUTS: usize = 1 << 13;
/// The most work that counts as the dynamic loader's.
const LOADING: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// Where ticks were not counted, it may lie between two moments.
    pub moment: Moment,
    /// As the log has it, estimates and all.
    pub work: u64,
}

#[derive(Default)]
pub struct Partition {
    /// From the start of the span to its end, at even steps, leaving out the first program's loading.
    /// They are the same on every machine, which is what lets shards meet exactly.
    pub cuts: Vec<Cut>,
    /// The files that are mapped as code, anywhere in the recording.
    pub files: BTreeSet<FileHash>,
    /// An end of the span that the recording does not have.
    pub missing: Option<Moment>,
    pub may_have_crash: bool,
}

impl Partition {
    /// Reads the log as far as any damage, which the replay then finds for itself.
    pub fn read(
        recording: &Recording,
        Range { start: from, end: to }: Range<Moment>,
        counted: &Counted,
        stop: &dyn Fn() -> bool,
    ) -> Self {
        let (mut partition, mut ruler) = (Self::default(), Ruler::default());
        let (mut indexer, mut work, mut ends) = (recording.indexer().ok(), 0u64, [None; 2]);
        let (mut is_whole, mut loading) = (true, Loading::default());
        for number in 0u64.. {
            let exact = counted.get(&number.wrapping_sub(1)).copied();
            let Some(read) = indexer.as_mut().and_then(|it| loading.read(it, work, exact)) else {
                break;
            };
            let (Ok(count), false) = (read, stop()) else {
                is_whole = false;
                break;
            };
            let Some(previous) = number.checked_sub(1) else { continue };
            let ticks = count.estimate();
            for (end, moment) in ends.iter_mut().zip([from, to]) {
                let is_there = moment.ticks <= count.most() || moment.ticks == Moment::AT_STOP;
                if moment.event == previous && is_there {
                    *end = Some(work.saturating_add(moment.ticks.min(ticks).0));
                }
            }
            let next = work.saturating_add(ticks.0).saturating_add(WORK_PER_EVENT);
            if let (Some(start), true) = (ends[0], previous <= to.event && loading.is_over) {
                ruler.mark(start.max(loading.work), ends[1].unwrap_or(next), |at| {
                    let ticks = Ticks(at.saturating_sub(work).min(ticks.0));
                    Moment { ticks, ..Moment::after(previous) }.clamp(from, to)
                });
            }
            work = next;
        }
        let files = indexer.iter().flat_map(|indexer| indexer.index().files());
        partition.files = files.filter(|file| file.is_code).map(|file| file.hash).collect();
        partition.may_have_crash = indexer.as_ref().is_some_and(|it| it.index().may_have_crash());
        let absent = ends.iter().zip([from, to]).filter(|(end, _)| end.is_none() && is_whole);
        let mut absent = absent.map(|(_, moment)| moment);
        partition.missing = absent.find(|moment| ![Moment::after(0), Moment::END].contains(moment));
        let [first, last] = [(from, ends[0]), (to, ends[1])]
            .map(|(moment, found)| Cut { moment, work: found.unwrap_or(work) });
        ruler.cuts.dedup_by_key(|cut| cut.moment);
        partition.cuts = [vec![first], ruler.cuts, vec![last]].concat();
        partition
    }

    /// The cuts of one shard, with both of its ends.
    pub fn cuts_of(&self, shard: Option<Shard>) -> &[Cut] {
        let Shard { index, count } = shard.unwrap_or(Shard::WHOLE);
        let steps = self.cuts.len() as u128 - 1;
        let bound = |index: u64| {
            usize::try_from(steps * u128::from(index) / u128::from(count)).expect("at most `steps`")
        };
        &self.cuts[bound(index - 1)..=bound(index)]
    }
}

/// The dynamic loader's first events. They can be most of a short recording's work, but have no
/// assertions, and would leave the first shards idle.
#[derive(Default)]
struct Loading {
    /// The code that the first program starts with, until it is known which is the loader's.
    code: Vec<AddrRange>,
    is_over: bool,
    /// The work that it took.
    work: u64,
}

impl Loading {
    /// Reads the next event, and gives its ticks unless the `exact` ones are known. `work` is that of all earlier events.
    fn read(
        &mut self,
        indexer: &mut Indexer,
        work: u64,
        exact: Option<TickCount>,
    ) -> Option<Result<TickCount, LogError>> {
        if self.is_over {
            return Some(indexer.next_ticks()?.map(|ticks| exact.unwrap_or(ticks)));
        }
        let event = indexer.next()?.map(|it| Event { ticks: exact.unwrap_or(it.ticks), ..it });
        Some(event.inspect(|event| self.pass(event, work)).map(|event| event.ticks))
    }

    fn pass(&mut self, event: &Event, work: u64) {
        if event.cause == Cause::Start {
            self.code.extend(event.private_code());
            // A static program has no loader.
            self.is_over = self.code.len() < 2;
        } else {
            self.code.retain(|range| range.contains(event.rip));
            self.is_over =
                self.code.is_empty() || work.saturating_add(event.ticks.estimate().0) > LOADING;
            self.work = work;
        }
    }
}

/// Cuts at equal steps along a length that is not known yet.
#[derive(Default)]
struct Ruler {
    cuts: Vec<Cut>,
    doublings: u32,
}

impl Ruler {
    fn mark(&mut self, start: u64, end: u64, moment_at: impl Fn(u64) -> Moment) {
        loop {
            let step = 4 << self.doublings;
            let work = start.saturating_add((self.cuts.len() as u64 + 1).saturating_mul(step));
            if work >= end {
                return;
            }
            self.cuts.push(Cut { moment: moment_at(work), work });
            if self.cuts.len() == 2 * FEWEST_CUTS {
                self.cuts = self.cuts.iter().skip(1).step_by(2).copied().collect();
                self.doublings += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_stay_few_and_even_over_any_length() {
        for end in [100_000, 123_456_789, u64::MAX] {
            let mut ruler = Ruler::default();
            [end / 3, end].into_iter().for_each(|end| ruler.mark(7, end, Moment::after));
            assert!((FEWEST_CUTS..2 * FEWEST_CUTS).contains(&ruler.cuts.len()));
            let step = ruler.cuts[0].work - 7;
            assert!(ruler.cuts.windows(2).all(|pair| pair[1].work - pair[0].work == step));
            assert!(end - ruler.cuts.last().unwrap().work <= step);
        }
    }
}
