//! From a false assertion to what wrote the memory that made it false.
//!
//! The assertion is evaluated again with its loads traced, and so is the last evaluation of the same
//! site. A byte that both read, with the same value, is unlikely to be the cause. Of the others, the
//! one read last is the likeliest, since a check ends when it finds something wrong.

use std::collections::BTreeSet;

use hindsight_replay_log::{AddrRange, Moment, SpaceId, UserAddr};

use super::reverse::Scan;
use super::{Observer, Timeline};
use crate::assertion::Reads;
use crate::checks::ZONE;
use crate::machine::ThreadInfo;
use crate::regions::RegionMap;
use crate::replay::{Lookout, Pause, Replay, ReplayError, Spot, Watch, WatchKind, Writer};

const MOST_SUSPECTS: usize = 4;
/// How far back to look for the site's last evaluation.
const LOOK_BACK: u64 = 1 << 31;
/// How far to look for the other writers, beyond the likeliest.
const LOOK_BEYOND: u64 = 1 << 26;
/// The stack protector's value, from `fs_base`.
const CANARY: std::ops::Range<u64> = 0x28..0x30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blame {
    pub range: AddrRange,
    /// Just before the write.
    pub moment: Moment,
    pub thread: ThreadInfo,
    pub by: Writer,
}

/// Wants breakpoints and watches only, and remembers the threads that make them.
struct Witness<'a> {
    observer: &'a mut dyn Observer,
    threads: Vec<ThreadInfo>,
}

impl Observer for Witness<'_> {
    fn interrupted(&mut self) -> bool {
        self.observer.interrupted()
    }

    fn wants(&mut self, replay: &mut Replay, pause: &Pause) -> bool {
        if let Pause::Watch(hit) = pause
            && self.threads.iter().all(|known| known.id != hit.thread)
        {
            self.threads
                .extend(replay.machine.thread(hit.thread).map(|thread| thread.info.clone()));
        }
        matches!(pause, Pause::Breakpoint | Pause::Watch(_))
    }
}

#[derive(Default)]
struct Layout {
    /// All but the constant parts of files.
    data: RegionMap,
    loader: RegionMap,
}

/// `None` stands for an interruption.
type Search<T> = Result<Option<T>, ReplayError>;

impl Timeline {
    /// At a [`Pause::Failure`], where it stays: the last writers of what the assertion read,
    /// likeliest first. `None` if it is interrupted.
    pub fn blame(&mut self, observer: &mut dyn Observer) -> Search<Vec<Blame>> {
        let bookmark = self.bookmark()?;
        let users = (self.replay.followed.take(), std::mem::take(&mut self.replay.lookout));
        let blame = self.find_blame(&mut Witness { observer, threads: Vec::new() });
        (self.replay.followed, self.replay.lookout) = users;
        self.return_to(&bookmark)?;
        blame
    }

    fn find_blame(&mut self, witness: &mut Witness<'_>) -> Search<Vec<Blame>> {
        let (failure, Some(thread)) = (self.replay.spot(), self.replay.current_thread()) else {
            return Ok(Some(Vec::new()));
        };
        let fs_base = self.replay.registers(thread.id).map_err(ReplayError::Machine)?.fs_base;
        let Layout { data, loader } = self.layout(thread.space)?;
        let floor = self.birth_of(thread.space);
        let check = self.replay.place.checks.next;
        let reads =
            self.replay.trace_assertion(check).map_err(|error| self.replay.failed(error))?;
        let Some(earlier) = self.last_evaluation((thread.space, check), failure, floor, witness)?
        else {
            return Ok(None);
        };

        let is_data = |address: u64| {
            data.find(UserAddr(address)).is_some()
                && !CANARY.contains(&address.wrapping_sub(fs_base))
        };
        let is_new = |address, byte| earlier.checked.byte(address) != Some(byte);
        let checked =
            |is_wanted: &dyn Fn(u64, u8) -> bool| reads.checked.latest(MOST_SUSPECTS, is_wanted);
        let suspects = match reads.named {
            Some(named) => {
                [checked(&|at, byte| named.contains(UserAddr(at)) && is_new(at, byte)), vec![named]]
                    .concat()
            }
            None => {
                let mut suspects = checked(&|at, byte| is_data(at) && is_new(at, byte));
                suspects.extend(checked(&|at, byte| is_data(at) && !is_new(at, byte)));
                if suspects.is_empty() {
                    suspects = reads.incidental.latest(MOST_SUSPECTS, |at, _| is_data(at));
                }
                suspects.into_iter().take(MOST_SUSPECTS).collect()
            }
        };
        let mut blame = self.last_writers(thread.space, &suspects, failure, floor, witness)?;
        // What the loader wrote, such as `stderr`, is as the program was built.
        let is_loaders = |blame: &Blame| loader.find(blame.moment.rip).is_some();
        blame.iter_mut().for_each(|blame| blame.sort_by_key(is_loaders));
        Ok(blame)
    }

    fn layout(&self, space: SpaceId) -> Result<Layout, ReplayError> {
        let (regions, objects) = (
            self.replay.regions(space).map_err(ReplayError::Machine)?,
            &self.replay.machine.objects,
        );
        let mut layout = Layout::default();
        for region in regions.iter().filter(|region| !region.range.overlaps(ZONE)) {
            let object = region.object().and_then(|(id, _)| objects.get(id).ok());
            if region.protection.write || object.is_none_or(|object| !object.is_fixed()) {
                layout.data.insert(region);
            }
            if objects.file_name(regions, region.range.start).starts_with(b"ld-linux") {
                layout.loader.insert(region);
            }
        }
        Ok(layout)
    }

    fn birth_of(&self, space: SpaceId) -> Moment {
        Moment::after(self.replay.place.origins.get(&space).map_or(0, |origin| origin.event))
    }

    /// What the site read when it was last evaluated, which is nothing if it never was.
    fn last_evaluation(
        &mut self,
        (space, check): (SpaceId, u16),
        failure: Spot,
        floor: Moment,
        witness: &mut Witness<'_>,
    ) -> Search<Reads> {
        self.replay.lookout =
            Lookout { breakpoints: [(space, failure.moment.rip.0)].into(), ..Lookout::default() };
        let (horizon, mut end) = (failure.work.saturating_sub(LOOK_BACK), failure);
        while end.work >= horizon {
            match self.scan_before(end, floor, (None, end == failure), witness)? {
                Scan::Stretch { start, pauses } => match pauses.last() {
                    Some(&(spot, _)) if spot.work < horizon => break,
                    Some(&(spot, _)) if !self.go_to(spot, witness)? => return Ok(None),
                    Some(_) => {
                        return self
                            .replay
                            .trace_assertion(check)
                            .map(Some)
                            .map_err(|error| self.replay.failed(error));
                    }
                    None => end = start,
                },
                Scan::Interrupted => return Ok(None),
                Scan::Floor => break,
            }
        }
        Ok(Some(Reads::default()))
    }

    /// What a forked process has not written, its parent may have.
    fn last_writers(
        &mut self,
        mut space: SpaceId,
        suspects: &[AddrRange],
        mut end: Spot,
        mut floor: Moment,
        witness: &mut Witness<'_>,
    ) -> Search<Vec<Blame>> {
        let (mut found, mut horizon) = (vec![None; suspects.len()], 0);
        // A forged log can use an id again, and so make a space its own ancestor.
        let mut searched = BTreeSet::from([space]);
        while found.contains(&None) && end.work >= horizon {
            let missing = suspects.iter().zip(&found).filter(|(_, found)| found.is_none());
            let watches = missing.map(|(&range, _)| Watch { space, range, kind: WatchKind::Write });
            self.replay.lookout = Lookout { watches: watches.collect(), ..Lookout::default() };
            let pauses = match self.scan_before(end, floor, (None, false), witness)? {
                Scan::Stretch { start, pauses } => {
                    end = start;
                    pauses
                }
                Scan::Interrupted => return Ok(None),
                Scan::Floor => {
                    if !self.go_to(end, witness)? {
                        return Ok(None);
                    }
                    let origin = self.replay.place.origins.get(&space);
                    let parent = origin.and_then(|origin| origin.parent);
                    let Some(parent) = parent.filter(|&it| searched.insert(it)) else { break };
                    (space, floor) = (parent, self.birth_of(parent));
                    continue;
                }
            };
            for (spot, pause) in pauses.into_iter().rev() {
                let (Pause::Watch(hit), true) = (pause, spot.work >= horizon) else { continue };
                let Some(thread) = witness.threads.iter().find(|thread| thread.id == hit.thread)
                else {
                    continue;
                };
                for (index, &range) in suspects.iter().enumerate() {
                    if found[index].is_none()
                        && hit.others.iter().chain([&hit.watch]).any(|it| it.range == range)
                    {
                        found[index] = Some(Blame {
                            range,
                            moment: hit.moment,
                            thread: thread.clone(),
                            by: hit.by,
                        });
                        horizon = if index == 0 {
                            spot.work.saturating_sub(LOOK_BEYOND)
                        } else {
                            horizon
                        };
                    }
                }
            }
        }
        let mut blame: Vec<Blame> = Vec::new();
        for writer in found.into_iter().flatten() {
            if blame.iter().all(|known| known.moment != writer.moment) {
                blame.push(writer);
            }
        }
        Ok(Some(blame))
    }
}
