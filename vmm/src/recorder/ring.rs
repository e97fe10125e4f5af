//! Turning the records that the runtime has put in its ring into events.

use std::time::{Instant, SystemTime};

use hindsight_abi::Answered;
use hindsight_abi::layout::{BEGUN, RING};
use hindsight_abi::ring::{FLAGS, HAS_REQUEST, IS_INSTRUCTION, IS_UNCOUNTED};
use hindsight_abi::ring::{PieceHead, Recorded, Request, SYSCALL_LEN};
use hindsight_replay_log::{Call, Piece, PieceKind, SpaceId, ThreadId, Ticks, UserAddr, Writer};
use hindsight_replay_log::{Cause, Effect, Event, Instruction, Register, TickCount};
use hindsight_translator::Registers;
use zerocopy::FromBytes;

use crate::error::VmmError;
use crate::helper::real::timestamp;
use crate::helper::{Helper, Shared};

/// The wall clock is logged at most this often.
pub(super) const CLOCK_NANOS: u64 = 1_000_000;

/// Calls that the sequence leaves unordered go by their timestamps, but for so many low bits. Threads then take
/// turns in the log about every millisecond, and not at every call.
const UNORDERED_BITS: u32 = 21;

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

    /// Gives what turns a recent timestamp into nanoseconds since 1970.
    pub fn calendar(self) -> impl Fn(u64) -> u64 {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let (now, counts, nanos) =
            (since_1970.try_into().unwrap_or(u64::MAX), timestamp(), self.rate());
        move |timestamp| now.saturating_sub(nanos(counts.saturating_sub(timestamp)))
    }
}

/// Where something belongs in the log: by its sequence number, and then by its time.
pub(super) type Rank = (u64, u64);

/// What a run has done up to one of its calls.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The thread's ticks before the run that no event has counted.
    pub unlogged: u64,
    /// The run's ticks that were left.
    pub ticks_left: u64,
    pub count: u64,
    pub result: u64,
    pub sequence: u64,
    pub request: Option<Request>,
    /// If it is an instruction and no system call: the first four registers afterwards.
    pub values: Option<[u64; 4]>,
}

/// The calls of one run, on their way from its ring to the log.
pub(super) struct Records {
    pub thread: ThreadId,
    pub space: SpaceId,
    pub bytes: Vec<u8>,
    /// How many of those have been logged, and what they have done.
    pub logged_len: usize,
    pub logged: Tally,
    /// Once the run has ended: the sequence number of that.
    pub end: Option<u64>,
}

/// Takes one record off the front. The tally has the request of the one before, and then its own.
#[inline]
fn take_record<'a>(
    bytes: &mut &'a [u8],
    Tally { request, values, .. }: &mut Tally,
    pieces: &mut Vec<Piece<'a>>,
) -> Option<Recorded> {
    let (record, _) = Recorded::read_from_prefix(bytes).ok()?;
    let whole = bytes.split_off(..(record.len & !FLAGS) as usize)?;
    let mut rest = whole.get(size_of::<Recorded>()..)?;
    if record.len & HAS_REQUEST != 0 {
        let (new, after) = Request::read_from_prefix(rest).ok()?;
        (*request, rest) = (Some(new), after);
    }
    pieces.clear();
    *values = None;
    if record.len & IS_INSTRUCTION != 0 {
        (*values, rest) = (Some(FromBytes::read_from_bytes(rest).ok()?), &[]);
    }
    while !rest.is_empty() {
        let (PieceHead { address, len, is_text }, after) =
            PieceHead::read_from_prefix(rest).ok()?;
        let kind = if is_text == 0 { PieceKind::Write } else { PieceKind::Text };
        pieces.push(Piece { kind, addr: UserAddr(address), bytes: after.get(..len as usize)? });
        rest = after.get((len as usize).next_multiple_of(8)..)?;
    }
    Some(record)
}

impl Tally {
    /// A guest can write any number, so the call's is kept between the run's start and its `end`.
    #[inline]
    fn rank_of_next(&self, bytes: &[u8], end: Option<u64>) -> Option<Rank> {
        let (record, _) = Recorded::read_from_prefix(bytes).ok()?;
        let sequence = record.sequence.min(end.unwrap_or(u64::MAX)).max(self.sequence);
        Some((sequence, record.timestamp >> UNORDERED_BITS))
    }

    /// Counts the first call of `bytes` and takes it off. Gives it, with the ticks since the thread's last event.
    #[inline]
    fn add<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        (sequence, _): Rank,
        pieces: &mut Vec<Piece<'a>>,
    ) -> Option<(Recorded, TickCount)> {
        let record = take_record(bytes, self, pieces)?;
        let ticks = self.ticks_left.checked_sub(record.ticks_left)?;
        (self.ticks_left, self.result) = (record.ticks_left, record.result);
        (self.count, self.sequence) = (self.count + 1, sequence);
        let ticks = Ticks(std::mem::take(&mut self.unlogged) + ticks);
        Some((record, TickCount::new(ticks, record.len & IS_UNCOUNTED == 0)))
    }
}

impl Records {
    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.logged_len..]
    }

    pub fn fetch(&mut self, helper: &Helper) -> Result<(), VmmError> {
        if 2 * self.logged_len >= self.bytes.len() {
            self.bytes.drain(..std::mem::take(&mut self.logged_len));
        }
        helper.drain_ring(&mut self.bytes)
    }

    /// That of the first call that waits.
    pub fn rank(&self) -> Option<Rank> {
        self.logged.rank_of_next(self.waiting(), self.end)
    }

    /// What all of its calls have done, logged or not.
    pub fn total(&self) -> Result<Tally, VmmError> {
        let (mut tally, mut bytes, mut pieces) = (self.logged, self.waiting(), Vec::new());
        while !bytes.is_empty() {
            let rank = tally.rank_of_next(bytes, self.end);
            rank.and_then(|it| tally.add(&mut bytes, it, &mut pieces))
                .ok_or(VmmError::WildStore(RING))?;
        }
        Ok(tally)
    }

    /// Logs some of its calls, and none past the rank `last`.
    pub fn write(
        &mut self,
        log: &mut Writer,
        last: Rank,
        calendar: impl Fn(u64) -> u64,
        logged_clock: &mut u64,
    ) -> Result<(), VmmError> {
        let (mut bytes, tally) = (&self.bytes[self.logged_len..], &mut self.logged);
        let (mut pieces, mut is_intact, mut instruction) = (Vec::new(), true, None);
        log.append_calls(|sink| {
            while let Some(rank) = tally.rank_of_next(bytes, self.end).filter(|&it| it <= last) {
                let (Some((record, ticks)), Some(request)) =
                    (tally.add(&mut bytes, rank, &mut pieces), &tally.request)
                else {
                    return is_intact = false;
                };
                let time = calendar(record.timestamp);
                let clock = (time >= logged_clock.saturating_add(CLOCK_NANOS)).then_some(time);
                *logged_clock = clock.unwrap_or(*logged_clock);
                let call = Call {
                    thread: self.thread,
                    space: self.space,
                    ticks,
                    rip: UserAddr(request.rip),
                    check: record.check,
                    number: request.number,
                    args: request.args,
                    next: UserAddr(request.rip.wrapping_add(SYSCALL_LEN)),
                    r11: request.rflags,
                    result: record.result,
                    clock,
                };
                match tally.values {
                    Some(values) => return instruction = Some(instruction_event(&call, values)),
                    None => sink.push(&call, &pieces),
                }
            }
        })?;
        instruction.iter().try_for_each(|event| log.append(event))?;
        self.logged_len = self.bytes.len() - bytes.len();
        if is_intact { Ok(()) } else { Err(VmmError::WildStore(RING)) }
    }
}

fn instruction_event(call: &Call, [rax, rcx, rdx, rbx]: [u64; 4]) -> Event {
    use Register::{Rax, Rbx, Rcx, Rdx, Rip};
    const CPUID: u64 = Answered::Cpuid as u64;
    const RDTSCP: u64 = Answered::Rdtscp as u64;
    let &Call { thread, ticks, rip, check, result, .. } = call;
    let next = rip.0.wrapping_add(Answered::len_of(result));
    let (instruction, values) = match result {
        CPUID => {
            (Instruction::Cpuid, vec![(Rax, rax), (Rcx, rcx), (Rdx, rdx), (Rbx, rbx), (Rip, next)])
        }
        RDTSCP => (Instruction::Rdtscp, vec![(Rax, rax), (Rcx, rcx), (Rdx, rdx), (Rip, next)]),
        _ => (Instruction::Rdtsc, vec![(Rax, rax), (Rdx, rdx), (Rip, next)]),
    };
    let clock = call.clock.map(|unix_nanos| Effect::Clock { unix_nanos });
    let effects = clock.into_iter().chain([Effect::Registers { thread, values }]).collect();
    Event { thread, ticks, rip, cause: Cause::Instruction(instruction), check, effects }
}

/// The registers after the last of a run's calls.
pub(super) fn registers_after(shared: &Shared, calls: &Tally) -> Option<Registers> {
    let words = &shared.view(BEGUN).answered[usize::from(calls.count.checked_sub(1)? % 2 == 1)];
    let before = Registers::from_array(words.each_ref().map(|it| it.get()));
    if let Some([rax, rcx, rdx, rbx]) = calls.values {
        let rip = before.rip.wrapping_add(Answered::len_of(calls.result));
        return Some(Registers { rax, rcx, rdx, rbx, rip, ..before });
    }
    let mut registers = Registers { rax: calls.result, ..before };
    registers.pass_syscall(before.rip.wrapping_add(SYSCALL_LEN));
    Some(registers)
}
