//! Turning the records that the runtime has put in its ring into events.

use std::time::{Instant, SystemTime};

use hindsight_abi::layout::{BEGUN, RING};
use hindsight_abi::ring::{HAS_REQUEST, PieceHead, Recorded, Request, SYSCALL_LEN};
use hindsight_replay_log::{Call, Piece, PieceKind, SpaceId, ThreadId, Ticks, UserAddr, Writer};
use hindsight_translator::Registers;
use zerocopy::FromBytes;

use super::CLOCK_NANOS;
use crate::error::VmmError;
use crate::helper::Shared;
use crate::helper::real::timestamp;

/// The rate of the timestamp counter.
#[derive(Clone, Copy)]
pub(super) struct Counter(Instant, u64);

impl Default for Counter {
    fn default() -> Self {
        Self(Instant::now(), timestamp())
    }
}

impl Counter {
    /// Gives what turns counts into nanoseconds.
    pub fn rate(self) -> impl Fn(u64) -> u64 {
        let counts = u128::from(timestamp().wrapping_sub(self.1)).max(1);
        let period = (self.0.elapsed().as_nanos() << 32) / counts;
        move |counts| {
            u64::try_from(u128::from(counts).saturating_mul(period) >> 32).unwrap_or(u64::MAX)
        }
    }
}

/// The calls of one run.
pub(super) struct Drained<'a> {
    pub log: &'a mut Writer,
    pub counter: Counter,
    pub thread: ThreadId,
    pub space: SpaceId,
    /// The thread's ticks before the run that no event has counted.
    pub unlogged: u64,
    /// The run's ticks that were left at its last call.
    pub ticks_left: u64,
    pub logged_clock: &'a mut u64,
    pub count: u64,
    /// The last call's.
    pub request: Option<Request>,
    pub result: u64,
}

/// Takes one record off the front. `request` is that of the one before, and then its own.
fn take_record<'a>(
    bytes: &mut &'a [u8],
    request: &mut Option<Request>,
    pieces: &mut Vec<Piece<'a>>,
) -> Option<Recorded> {
    let (record, _) = Recorded::read_from_prefix(bytes).ok()?;
    let whole = bytes.split_off(..(record.len & !HAS_REQUEST) as usize)?;
    let mut rest = whole.get(size_of::<Recorded>()..)?;
    if record.len & HAS_REQUEST != 0 {
        let (new, after) = Request::read_from_prefix(rest).ok()?;
        (*request, rest) = (Some(new), after);
    }
    pieces.clear();
    while !rest.is_empty() {
        let (PieceHead { address, len, is_text }, after) =
            PieceHead::read_from_prefix(rest).ok()?;
        let kind = if is_text == 0 { PieceKind::Write } else { PieceKind::Text };
        pieces.push(Piece { kind, addr: UserAddr(address), bytes: after.get(..len as usize)? });
        rest = after.get((len as usize).next_multiple_of(8)..)?;
    }
    Some(record)
}

impl Drained<'_> {
    pub fn add(&mut self, mut bytes: &[u8]) -> Result<(), VmmError> {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let (now, counts, nanos) =
            (since_1970.try_into().unwrap_or(u64::MAX), timestamp(), self.counter.rate());
        let (mut pieces, mut is_intact) = (Vec::new(), true);
        self.log.append_calls(|sink| {
            while !bytes.is_empty() {
                let record = take_record(&mut bytes, &mut self.request, &mut pieces)
                    .filter(|it| it.ticks_left <= self.ticks_left);
                let (Some(Recorded { check, ticks_left, timestamp, result, .. }), Some(request)) =
                    (record, &self.request)
                else {
                    return is_intact = false;
                };
                let time = now.saturating_sub(nanos(counts.saturating_sub(timestamp)));
                let clock = (time >= self.logged_clock.saturating_add(CLOCK_NANOS)).then_some(time);
                *self.logged_clock = clock.unwrap_or(*self.logged_clock);
                let ticks = std::mem::take(&mut self.unlogged) + self.ticks_left - ticks_left;
                let call = Call {
                    thread: self.thread,
                    space: self.space,
                    ticks: Ticks(ticks),
                    rip: UserAddr(request.rip),
                    check,
                    number: request.number,
                    args: request.args,
                    next: UserAddr(request.rip.wrapping_add(SYSCALL_LEN)),
                    r11: request.rflags,
                    result,
                    clock,
                };
                sink.push(&call, &pieces);
                (self.ticks_left, self.count, self.result) = (ticks_left, self.count + 1, result);
            }
        })?;
        if is_intact { Ok(()) } else { Err(VmmError::WildStore(RING)) }
    }
}

/// The registers after the last of a run's `count` calls, which gave `result`.
pub(super) fn registers_after(shared: &Shared, count: u64, result: u64) -> Option<Registers> {
    let words = &shared.view(BEGUN).answered[usize::from(count.checked_sub(1)? % 2 == 1)];
    let mut registers =
        Registers { rax: result, ..Registers::from_array(words.each_ref().map(|it| it.get())) };
    registers.pass_syscall(registers.rip.wrapping_add(SYSCALL_LEN));
    Some(registers)
}
