//! Breakpoints and watchpoints, and what touches watched memory.
//!
//! A watch names addresses in one space. Where those show shared memory, it also sees what is done
//! to the same bytes through any other mapping.

use std::collections::BTreeSet;

use hindsight_replay_log::{
    AddrRange, Backing, Cause, Effect, Event, Moment, ObjectId, SpaceId, ThreadId, UserAddr,
};
use hindsight_vmm::{Access, Conditions, Region, VmmError, Watched};

use super::ReplaySession;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchKind {
    Write,
    Read,
    Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    pub space: SpaceId,
    pub range: AddrRange,
    pub kind: WatchKind,
}

/// What made an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Instruction,
    Syscall(u64),
    /// The delivery of this signal.
    Signal(u8),
    /// A process that was not recorded, at some time before the thread came to read the memory.
    Outsider,
    /// The kernel, on any other occasion.
    Kernel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hit {
    pub watch: Watch,
    /// The first watched byte that was touched.
    pub address: UserAddr,
    /// The other watches that the same access touched.
    pub others: Vec<Watch>,
    /// Just before the access.
    pub moment: Moment,
    pub thread: ThreadId,
    pub by: Writer,
}

/// All that a debugger has asked to stop for.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct BreakpointSet {
    pub addresses: BTreeSet<(SpaceId, u64)>,
    /// They spare stops, but an observer must still test each stop that it gets.
    pub conditions: Conditions,
    pub watches: Vec<Watch>,
    /// Every entry to a system call, and every return from one.
    pub syscalls: bool,
    /// Every new process that the followed one makes.
    pub forks: bool,
}

/// Watched bytes, as addresses of some space or offsets of some object.
#[derive(Clone, Copy)]
pub struct WatchedRange {
    watch: Watch,
    range: AddrRange,
    /// The first byte's address in the watch's own space.
    address: u64,
}

impl WatchedRange {
    fn of(watch: Watch) -> Self {
        Self { watch, range: watch.range, address: watch.range.start.0 }
    }

    /// The part in `range`, which lies at `to` in other terms.
    fn through(self, range: AddrRange, to: u64) -> Option<Self> {
        let part = Some(self.range.intersection(range)).filter(|part| !part.is_empty())?;
        let start = UserAddr(to).checked_add(part.start.0 - range.start.0)?;
        let address = self.address + (part.start.0 - self.range.start.0);
        Some(Self { range: AddrRange::at(start, part.len())?, address, ..self })
    }

    pub fn touched(self, address: u64, len: u64, access: Access) -> Option<(Watch, UserAddr)> {
        let is_wanted = match self.watch.kind {
            WatchKind::Write => access == Access::Write,
            WatchKind::Read => access == Access::Read,
            WatchKind::Access => true,
        };
        let part = self.through(AddrRange::new(address, address.saturating_add(len)), 0)?;
        is_wanted.then_some((self.watch, UserAddr(part.address)))
    }
}

/// What a run must report so that it misses no touch of `parts`.
pub(super) fn watched(parts: &[WatchedRange]) -> Watched {
    let mut ranges: Vec<AddrRange> = parts.iter().map(|it| it.range).collect();
    ranges.sort_by_key(|range| range.start);
    Watched { ranges, loads: parts.iter().any(|it| it.watch.kind != WatchKind::Write) }
}

impl Hit {
    pub(super) fn new(
        touched: impl IntoIterator<Item = (Watch, UserAddr)>,
        moment: Moment,
        thread: ThreadId,
        by: Writer,
    ) -> Option<Self> {
        let mut touched = touched.into_iter();
        let (watch, address) = touched.next()?;
        let others = touched.map(|(other, _)| other).filter(|&other| other != watch).collect();
        Some(Self { watch, address, others, moment, thread, by })
    }
}

fn shared(region: Region) -> Option<(ObjectId, u64, AddrRange)> {
    let Backing::Shared { object, offset } = region.backing else { return None };
    Some((object, offset, region.range))
}

impl ReplaySession {
    pub fn set_breakpoint(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        enabled: bool,
    ) -> Result<(), VmmError> {
        // One can be cleared when its space is no more, as that may be back after a move.
        if enabled {
            self.regions(space)?;
        }
        let (addresses, breakpoint) = (&mut self.breakpoints.addresses, (space, addr.0));
        self.breakpoints.conditions.remove(&breakpoint);
        if enabled {
            addresses.insert(breakpoint)
        } else {
            addresses.remove(&breakpoint)
        };
        Ok(())
    }

    /// It lasts until that breakpoint is next set or cleared.
    pub fn set_condition(&mut self, space: SpaceId, addr: UserAddr, expressions: Vec<Vec<u8>>) {
        self.breakpoints.conditions.insert((space, addr.0), expressions);
    }

    pub fn set_watch(&mut self, watch: Watch, enabled: bool) {
        self.breakpoints.watches.retain(|&other| other != watch);
        self.breakpoints.watches.extend(enabled.then_some(watch));
    }

    pub fn catch_syscalls(&mut self, enabled: bool) {
        self.breakpoints.syscalls = enabled;
    }

    pub fn catch_forks(&mut self, enabled: bool) {
        self.breakpoints.forks = enabled;
    }

    pub fn breakpoints(&self) -> &BreakpointSet {
        &self.breakpoints
    }

    /// Gives those that it had.
    pub fn replace_breakpoints(&mut self, breakpoints: BreakpointSet) -> BreakpointSet {
        std::mem::replace(&mut self.breakpoints, breakpoints)
    }

    /// Makes the machine stop for the breakpoints, or for nothing.
    pub(crate) fn arm(&mut self, observes: bool) {
        let nothing = BreakpointSet::default();
        let wanted = if observes { &self.breakpoints } else { &nothing };
        if *wanted != self.armed {
            self.armed = wanted.clone();
            self.replay.set_stops(&self.armed.addresses, &self.armed.conditions);
        }
    }

    fn watched_objects(&self) -> Vec<(ObjectId, WatchedRange)> {
        let mut parts = Vec::new();
        for &watch in &self.armed.watches {
            let Ok(regions) = self.regions(watch.space) else { continue };
            for (object, offset, range) in regions.within(watch.range).filter_map(shared) {
                parts.extend(
                    WatchedRange::of(watch).through(range, offset).map(|part| (object, part)),
                );
            }
        }
        parts
    }

    fn own_ranges(&self, space: SpaceId) -> impl Iterator<Item = WatchedRange> {
        let own = self.armed.watches.iter().filter(move |watch| watch.space == space);
        own.filter(|watch| !watch.range.is_empty()).map(|&watch| WatchedRange::of(watch))
    }

    /// All the watched memory that `space` can reach.
    pub(super) fn watched_ranges(&self, space: SpaceId) -> Vec<WatchedRange> {
        let mut parts: Vec<WatchedRange> = self.own_ranges(space).collect();
        for (watched, part) in self.watched_objects() {
            let regions = self.regions(space).into_iter().flat_map(|it| it.iter());
            for (_, offset, range) in regions.filter_map(shared).filter(|it| it.0 == watched) {
                let shown = AddrRange::new(offset, offset + range.len());
                parts.extend(part.through(shown, range.start.0));
            }
        }
        parts
    }

    /// What the effects of `event`, which is next, will write of watched memory.
    pub(super) fn hit_by(&self, event: &Event) -> Option<Hit> {
        if self.armed.watches.is_empty() {
            return None;
        }
        let touched_by = |effect: &Effect| {
            let own = |space| self.own_ranges(space).collect();
            let (parts, start, len) = match *effect {
                Effect::Write { space, addr, ref bytes } => {
                    (self.watched_ranges(space), addr.0, bytes.len() as u64)
                }
                Effect::WriteObject { object, offset, ref bytes }
                | Effect::OutsideWrite { object, offset, ref bytes } => {
                    let parts = self.watched_objects().into_iter().filter(|it| it.0 == object);
                    (parts.map(|(_, part)| part).collect(), offset, bytes.len() as u64)
                }
                Effect::Map { space, range, .. } | Effect::Discard { space, range } => {
                    (own(space), range.start.0, range.len())
                }
                Effect::Move { space, range, to } => (own(space), to.0, range.len()),
                _ => (Vec::new(), 0, 0),
            };
            parts.into_iter().filter_map(move |part| part.touched(start, len, Access::Write))
        };
        let last = event.effects.iter().rfind(|effect| touched_by(effect).next().is_some());
        let by = match (event.cause, self.history.calls.get(&event.thread)) {
            _ if matches!(last, Some(Effect::OutsideWrite { .. })) => Writer::Outsider,
            (Cause::Syscall { number, .. }, _) | (Cause::SyscallEnd, Some(&number)) => {
                Writer::Syscall(number)
            }
            (Cause::Signal(signal), _) => Writer::Signal(signal),
            _ => Writer::Kernel,
        };
        Hit::new(event.effects.iter().flat_map(touched_by), self.moment(), event.thread, by)
    }
}
