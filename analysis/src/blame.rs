//! From a false assertion to what wrote the memory that made it false.
//!
//! The assertion is evaluated again with its loads traced, and so is the last evaluation of the same
//! site. A byte that both read, with the same value, is unlikely to be the cause. Of the others, the
//! one read last is the likeliest, since a check ends when it finds something wrong. Each suspect's last write is then
//! undone, and the assertion is evaluated once more. Those after which it holds come first.

use hindsight_replay_log::{AddrRange, Moment, SpaceId, Ticks, UserAddr};
use hindsight_timeline::{BreakpointSet, Observer, Scan, StopReason, Timeline, Writer};
use hindsight_vmm::{CHECK_ZONE, Mark, Reads, ReplayError};

use crate::writers::{Search, Witness, Write, birth_of, last_writers};

/// How many loads are tested, and how many writes are named.
const MOST_SUSPECTS: usize = 12;
const MOST_NAMED: usize = 4;
/// A function may keep data this far below `rsp`, and a body's own frames lie within so much below that.
const RED_ZONE: u64 = 128;
const BODY_STACK: u64 = 1 << 16;
/// With a write undone, a body may take this many ticks, and as many again for each that it took to fail.
const TRIAL_TICKS: (u64, u64) = (1 << 24, 64);
/// The most bytes that a trial puts back.
const MOST_UNDONE: u64 = 1 << 16;
/// So many instructions are looked at before a store that has changed nothing.
const MOST_OVERLAPPING: usize = 8;
/// How far back to look for the site's last evaluation.
const LOOK_BACK: u64 = 1 << 31;
/// The stack protector's value, from `fs_base`.
const CANARY: std::ops::Range<u64> = 0x28..0x30;

pub struct Blame {
    pub write: Write,
    /// The assertion holds with that write undone.
    pub is_confirmed: bool,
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

/// The last writers of what an assertion read, likeliest first. The timeline stands at its
/// [`StopReason::Failure`], and is left there. `None` if it is interrupted.
pub fn blame(timeline: &mut Timeline, observer: &mut dyn Observer) -> Search<Vec<Blame>> {
    timeline.excursion(|timeline| find_blame(timeline, &mut Witness::new(observer)))
}

fn find_blame(timeline: &mut Timeline, witness: &mut Witness<'_>) -> Search<Vec<Blame>> {
    let (failure, Some(thread)) = (timeline.mark(), timeline.current_thread()) else {
        return Ok(Some(Vec::new()));
    };
    let registers = timeline.registers(thread.id).map_err(ReplayError::Machine)?;
    let (fs_base, top) = (registers.fs_base, registers.rsp.saturating_sub(RED_ZONE));
    let stack = timeline.regions(thread.space).map_err(ReplayError::Machine)?.find(UserAddr(top));
    let dead = top.saturating_sub(BODY_STACK).max(stack.map_or(top, |it| it.range.start.0))..top;
    let Layout { data, loader } = layout(timeline, thread.space)?;
    let floor = birth_of(timeline, thread.space);
    let check = timeline.checks_passed();
    let reads = timeline.trace_assertion(check)?;
    let Some(earlier) = last_evaluation(timeline, (thread.space, check), failure, floor, witness)?
    else {
        return Ok(None);
    };

    let is_data = |address: u64| {
        contains(&data, UserAddr(address))
            && !CANARY.contains(&address.wrapping_sub(fs_base))
            && !dead.contains(&address)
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
    let Some(writes) = last_writers(timeline, thread.space, &suspects, failure, witness)? else {
        return Ok(None);
    };
    timeline.replace_breakpoints(BreakpointSet::default());
    let limit = Ticks(reads.ticks.saturating_mul(TRIAL_TICKS.1).saturating_add(TRIAL_TICKS.0));
    let Some(mut blame) = test(timeline, writes, (failure, thread.space, check), limit, witness)?
    else {
        return Ok(None);
    };
    // What the loader wrote, such as `stderr`, is as the program was built.
    let likeliest =
        suspects.first().and_then(|first| blame.iter().find(|it| it.write.range.overlaps(*first)));
    let likeliest = likeliest.map(|it| it.write.moment);
    blame.sort_by_key(|it| (contains(&loader, it.write.moment.rip), !it.is_confirmed));
    let mut moments = std::collections::BTreeSet::new();
    blame.retain(|it| moments.insert(it.write.moment));
    // Undoing a link cuts a list short, and so confirms one write after another. Those must not crowd out the last suspect.
    if let Some(index) = blame
        .iter()
        .position(|it| Some(it.write.moment) == likeliest)
        .filter(|&it| it >= MOST_NAMED)
    {
        blame.swap(index, MOST_NAMED - 1);
    }
    blame.truncate(MOST_NAMED);
    Ok(Some(blame))
}

/// Undoes each write by itself, in all the suspects that it was the last to write.
fn test(
    timeline: &mut Timeline,
    mut writes: Vec<Write>,
    (failure, space, check): (Mark, SpaceId, u16),
    limit: Ticks,
    witness: &mut Witness<'_>,
) -> Search<Vec<Blame>> {
    if !writes.is_empty() && !timeline.go_to(failure, witness)? {
        return Ok(None);
    }
    let mut order: Vec<usize> = (0..writes.len()).collect();
    order.sort_by_key(|&index| writes[index].moment);
    let mut old = vec![Vec::new(); writes.len()];
    let now: Vec<_> = writes.iter().map(|write| bytes_of(timeline, space, write)).collect();
    for index in order {
        let Some(bytes) = replaced(timeline, space, &mut writes[index], &now[index], witness)?
        else {
            return Ok(None);
        };
        old[index] = bytes;
    }
    if !writes.is_empty() && !timeline.go_to(failure, witness)? {
        return Ok(None);
    }
    let (mut blame, mut confirmed) = (Vec::new(), Vec::new());
    for (index, write) in writes.iter().enumerate() {
        let parts = writes
            .iter()
            .zip(&old)
            .filter(|(other, bytes)| other.moment == write.moment && !bytes.is_empty());
        let changes: Vec<_> = parts.map(|(other, bytes)| (other.range.start, &bytes[..])).collect();
        let mut trial = |traces| timeline.try_assertion((space, &changes), check, limit, traces);
        let is_confirmed = trial(false)?.is_some();
        if is_confirmed {
            confirmed.push(Confirmed { index, write, reads: trial(true)? });
        }
        blame.push(Blame { write: write.clone(), is_confirmed });
    }
    culprit(&confirmed).into_iter().for_each(|it| blame[..=it.index].rotate_right(1));
    Ok(Some(blame))
}

/// A write without which the assertion holds.
struct Confirmed<'a> {
    index: usize,
    write: &'a Write,
    /// What the assertion then reads.
    reads: Option<Reads>,
}

impl Confirmed<'_> {
    fn still_reads(&self, other: &Self) -> bool {
        self.reads.as_ref().is_some_and(|it| it.checked.byte(other.write.range.start.0).is_some())
    }
}

/// Of the values that a check compares, the last to change has broken it. An index that has moved on to a bad
/// element is not one of those: with that undone, the element is not read.
fn culprit<'a>(confirmed: &'a [Confirmed<'a>]) -> Option<&'a Confirmed<'a>> {
    let (first, others) = confirmed.split_first()?;
    Some(others.iter().filter(|it| it.still_reads(first)).fold(first, |best, next| {
        let is_later = best.write.moment < next.write.moment && next.still_reads(best);
        let is_first_an_index =
            best.index == first.index && first.reads.is_some() && !first.still_reads(next);
        if is_later || is_first_an_index { next } else { best }
    }))
}

fn bytes_of(timeline: &Timeline, space: SpaceId, Write { range, thread, .. }: &Write) -> Vec<u8> {
    // Before a fork, the memory is the parent's.
    let owner = if timeline.regions(space).is_ok() { space } else { thread.space };
    let mut bytes = vec![0; usize::try_from(range.len().min(MOST_UNDONE)).expect("it is short")];
    let len = timeline.read(owner, range.start, &mut bytes).unwrap_or(0);
    bytes.truncate(len);
    bytes
}

/// What the memory held before the write. The stores of `memset` and `memcpy` overlap, so one that has changed nothing gives way
/// to one just before it that has.
fn replaced(
    timeline: &mut Timeline,
    space: SpaceId,
    write: &mut Write,
    now: &[u8],
    witness: &mut Witness<'_>,
) -> Search<Vec<u8>> {
    if timeline.seek(write.moment, witness)? == StopReason::Interrupted {
        return Ok(None);
    }
    let bytes = bytes_of(timeline, space, write);
    if bytes != now || write.by != Writer::Instruction {
        return Ok(Some(bytes));
    }
    let Some(states) = timeline.states_before(timeline.mark(), write.thread.id, 2, witness)? else {
        return Ok(None);
    };
    let (event, here) = (write.moment.event, write.moment);
    for state in states
        .iter()
        .rev()
        .filter(|it| it.mark.moment != here)
        .take(MOST_OVERLAPPING)
        .take_while(|it| it.mark.moment.event == event)
    {
        if !timeline.go_to(state.mark, witness)? {
            return Ok(None);
        }
        let earlier = bytes_of(timeline, space, write);
        if earlier != now {
            write.moment = state.mark.moment;
            return Ok(Some(earlier));
        }
    }
    Ok(Some(bytes))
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
        if hindsight_symbols::is_loader(path) {
            layout.loader.push(region.range);
        }
    }
    Ok(layout)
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
