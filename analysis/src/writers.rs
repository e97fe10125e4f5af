//! Searching backward for what last wrote some memory.

use std::collections::BTreeSet;

use hindsight_replay_log::{AddrRange, Moment, SpaceId};
use hindsight_timeline::{BreakpointSet, Observer, ReplaySession, Scan, StopReason, Timeline};
use hindsight_timeline::{Watch, WatchKind, Writer};
use hindsight_vmm::{Mark, ReplayError, ThreadInfo};

/// How far to look for the other writers, beyond that of the first range.
const LOOK_BEYOND: u64 = 1 << 26;

/// `None` stands for an interruption.
pub type Search<T> = Result<Option<T>, ReplayError>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub range: AddrRange,
    /// Just before it.
    pub moment: Moment,
    pub thread: ThreadInfo,
    pub by: Writer,
}

/// Wants breakpoints and watches only, and remembers the threads that make them.
pub struct Witness<'a> {
    observer: &'a mut dyn Observer,
    threads: Vec<ThreadInfo>,
}

impl<'a> Witness<'a> {
    pub fn new(observer: &'a mut dyn Observer) -> Self {
        Self { observer, threads: Vec::new() }
    }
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

pub fn birth_of(timeline: &Timeline, space: SpaceId) -> Moment {
    Moment::after(timeline.origin(space).map_or(0, |origin| origin.event))
}

/// The last write before `end` to each range that has one, in the order of the ranges. What a forked process has not
/// written, its parent may have. It leaves its watches set.
pub fn last_writers(
    timeline: &mut Timeline,
    mut space: SpaceId,
    suspects: &[AddrRange],
    mut end: Mark,
    witness: &mut Witness<'_>,
) -> Search<Vec<Write>> {
    let (mut found, mut horizon) = (vec![None; suspects.len()], 0);
    let mut floor = birth_of(timeline, space);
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
                    found[index] = Some(Write {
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
    Ok(Some(found.into_iter().flatten().collect()))
}
