//! From a false assertion to what wrote the memory that made it false.
//!
//! The assertion is evaluated again with its loads traced, and so is the last evaluation of the same
//! site. A byte that both read, with the same value, is unlikely to be the cause. Of the others, the
//! one read last is the likeliest, since a check ends when it finds something wrong.

use std::collections::BTreeSet;

use hindsight_replay_log::{AddrRange, Moment, SpaceId, UserAddr};
use hindsight_timeline::{BreakpointSet, Observer, ReplaySession, Scan, StopReason, Timeline};
use hindsight_timeline::{Watch, WatchKind, Writer};
use hindsight_vmm::{CHECK_ZONE, Mark, Reads, ReplayError, ThreadInfo};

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

    fn wants(&mut self, session: &mut ReplaySession, stop: &StopReason) -> bool {
        if let StopReason::Watch(hit) = stop
            && self.threads.iter().all(|known| known.id != hit.thread)
        {
            self.threads.extend(session.thread(hit.thread).cloned());
        }
        matches!(stop, StopReason::Breakpoint | StopReason::Watch(_))
    }
}

/// Parts of an address space, each in order.
#[derive(Default)]
struct Layout {
    /// All but the constant parts of files.
    data: Vec<AddrRange>,
    loader: Vec<AddrRange>,
}

fn contains(ranges: &[AddrRange], address: UserAddr) -> bool {
    let index = ranges.partition_point(|range| range.end <= address);
    ranges.get(index).is_some_and(|range| range.contains(address))
}

/// `None` stands for an interruption.
type Search<T> = Result<Option<T>, ReplayError>;

/// The last writers of what an assertion read, likeliest first. The timeline stands at its
/// [`StopReason::Failure`], and is left there. `None` if it is interrupted.
pub fn blame(timeline: &mut Timeline, observer: &mut dyn Observer) -> Search<Vec<Blame>> {
    timeline
        .excursion(|timeline| find_blame(timeline, &mut Witness { observer, threads: Vec::new() }))
}

fn find_blame(timeline: &mut Timeline, witness: &mut Witness<'_>) -> Search<Vec<Blame>> {
    let (failure, Some(thread)) = (timeline.mark(), timeline.current_thread()) else {
        return Ok(Some(Vec::new()));
    };
    let fs_base = timeline.registers(thread.id).map_err(ReplayError::Machine)?.fs_base;
    let Layout { data, loader } = layout(timeline, thread.space)?;
    let floor = birth_of(timeline, thread.space);
    let check = timeline.checks_passed();
    let reads = timeline.trace_assertion(check)?;
    let Some(earlier) = last_evaluation(timeline, (thread.space, check), failure, floor, witness)?
    else {
        return Ok(None);
    };

    let is_data = |address: u64| {
        contains(&data, UserAddr(address)) && !CANARY.contains(&address.wrapping_sub(fs_base))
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
    let mut blame = last_writers(timeline, thread.space, &suspects, failure, floor, witness)?;
    // What the loader wrote, such as `stderr`, is as the program was built.
    let is_loaders = |blame: &Blame| contains(&loader, blame.moment.rip);
    blame.iter_mut().for_each(|blame| blame.sort_by_key(is_loaders));
    Ok(blame)
}

fn layout(timeline: &Timeline, space: SpaceId) -> Result<Layout, ReplayError> {
    let regions = timeline.regions(space).map_err(ReplayError::Machine)?;
    let mut layout = Layout::default();
    for region in regions.iter().filter(|region| !region.range.overlaps(CHECK_ZONE)) {
        let object = region.object().map(|(id, _)| id);
        if region.protection.write || !object.is_some_and(|id| timeline.is_fixed(id)) {
            layout.data.push(region.range);
        }
        let path = object.and_then(|id| timeline.object(id).ok()).map_or(&[][..], |it| it.name);
        if path.rsplit(|&byte| byte == b'/').next().is_some_and(|it| it.starts_with(b"ld-linux")) {
            layout.loader.push(region.range);
        }
    }
    Ok(layout)
}

fn birth_of(timeline: &Timeline, space: SpaceId) -> Moment {
    Moment::after(timeline.origin(space).map_or(0, |origin| origin.event))
}

/// What the site read when it was last evaluated, which is nothing if it never was.
fn last_evaluation(
    timeline: &mut Timeline,
    (space, check): (SpaceId, u16),
    failure: Mark,
    floor: Moment,
    witness: &mut Witness<'_>,
) -> Search<Reads> {
    timeline.replace_breakpoints(BreakpointSet {
        addresses: [(space, failure.moment.rip.0)].into(),
        ..BreakpointSet::default()
    });
    let (horizon, mut end) = (failure.work.saturating_sub(LOOK_BACK), failure);
    while end.work >= horizon {
        match timeline.scan_back(end, floor, end == failure, witness)? {
            Scan::Stretch { start, stops } => match stops.last() {
                Some(&(mark, _)) if mark.work < horizon => break,
                Some(&(mark, _)) if !timeline.go_to(mark, witness)? => return Ok(None),
                Some(_) => {
                    return timeline.trace_assertion(check).map(Some);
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
    timeline: &mut Timeline,
    mut space: SpaceId,
    suspects: &[AddrRange],
    mut end: Mark,
    mut floor: Moment,
    witness: &mut Witness<'_>,
) -> Search<Vec<Blame>> {
    let (mut found, mut horizon) = (vec![None; suspects.len()], 0);
    // A forged log can use an id again, and so make a space its own ancestor.
    let mut searched = BTreeSet::from([space]);
    while found.contains(&None) && end.work >= horizon {
        let missing = suspects.iter().zip(&found).filter(|(_, found)| found.is_none());
        let watches = missing.map(|(&range, _)| Watch { space, range, kind: WatchKind::Write });
        timeline.replace_breakpoints(BreakpointSet {
            watches: watches.collect(),
            ..BreakpointSet::default()
        });
        let stops = match timeline.scan_back(end, floor, false, witness)? {
            Scan::Stretch { start, stops } => {
                end = start;
                stops
            }
            Scan::Interrupted => return Ok(None),
            Scan::Floor => {
                if !timeline.go_to(end, witness)? {
                    return Ok(None);
                }
                let origin = timeline.origin(space);
                let parent = origin.and_then(|origin| origin.parent);
                let Some(parent) = parent.filter(|&it| searched.insert(it)) else { break };
                (space, floor) = (parent, birth_of(timeline, parent));
                continue;
            }
        };
        for (mark, stop) in stops.into_iter().rev() {
            let (StopReason::Watch(hit), true) = (stop, mark.work >= horizon) else { continue };
            let Some(thread) = witness.threads.iter().find(|thread| thread.id == hit.thread) else {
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
                    horizon =
                        if index == 0 { mark.work.saturating_sub(LOOK_BEYOND) } else { horizon };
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
