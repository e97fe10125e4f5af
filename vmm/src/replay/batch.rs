//! System calls that follow each other in one thread, in the form in which the runtime replays them.

use hindsight_abi::ring::{self, Expected, PieceHead, SYSCALL_LEN};
use hindsight_replay_log::{Call, Event, Piece, PieceKind, SpaceId, ThreadId, TickCount, UserAddr};
use zerocopy::{FromBytes, IntoBytes};

use crate::index;

/// A batch takes no more calls once it has this many bytes, and no call that has more.
const FULL: usize = 256 << 10;
/// It takes no call after more ticks than this, so that their sum cannot overflow.
const MOST_TICKS: u64 = 1 << 40;

const _: () = assert!(2 * FULL as u64 <= ring::LEN);

/// What lies between the start of a batch and one of its calls.
#[derive(Clone, Copy, Default)]
pub struct Offset {
    pub bytes: usize,
    /// Some are estimates, if any of the calls is `uncounted`.
    pub ticks: u64,
    pub uncounted: usize,
}

#[derive(Default)]
pub struct Batch {
    pub thread: ThreadId,
    /// Where its calls write, if any does.
    space: Option<SpaceId>,
    /// What goes into the ring.
    bytes: Vec<u8>,
    /// That of each call, and then that of the end.
    offsets: Vec<Offset>,
    /// The numbers of the calls that have a clock, each with that.
    clocks: Vec<(usize, u64)>,
}

impl Batch {
    /// An empty batch, in the buffers of an `old` one if there is one.
    pub fn new(thread: ThreadId, old: Option<Self>) -> Self {
        let Self { mut bytes, mut offsets, mut clocks, .. } = old.unwrap_or_default();
        bytes.clear();
        clocks.clear();
        offsets.resize(1, Offset::default());
        Self { thread, space: None, bytes, offsets, clocks }
    }

    /// Adds the call, if it can be the batch's next. Says whether it has.
    #[inline]
    pub fn push(&mut self, call: &Call, pieces: &[Piece<'_>]) -> bool {
        let len = size_of::<Expected>()
            + pieces.iter().map(|piece| piece_len(piece.bytes.len())).sum::<usize>();
        let writes = pieces.iter().any(|piece| piece.kind == PieceKind::Write);
        let fits = self.bytes.len() < FULL && len <= FULL && call.ticks.estimate().0 <= MOST_TICKS;
        let is_ordinary = call.next.0 == call.rip.0.wrapping_add(SYSCALL_LEN)
            && !super::text::writes_errors(call.number, &call.args);
        let belongs = call.thread == self.thread && (!writes || self.suits(call.space));
        if !(fits && is_ordinary && belongs) {
            return false;
        }
        let &Call { number, args, r11, result, .. } = call;
        let (len, ticks, rip, check) = (len as u64, call.ticks.0, call.rip.0, call.check.into());
        let is_uncounted = call.ticks.exact().is_none();
        let most_ticks = if is_uncounted { call.ticks.most().0 } else { 0 };
        let expected = Expected { len, ticks, most_ticks, rip, check, number, args, r11, result };
        self.bytes.extend_from_slice(expected.as_bytes());
        for &Piece { kind, addr, bytes } in pieces {
            let len = u32::try_from(bytes.len()).expect("the call fits");
            let head =
                PieceHead { address: addr.0, len, is_text: (kind == PieceKind::Text).into() };
            self.bytes.extend_from_slice(head.as_bytes());
            self.bytes.extend_from_slice(bytes);
            self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        }
        if writes {
            self.space = Some(call.space);
        }
        let position = self.len();
        if let Some(clock) = call.clock {
            self.clocks.push((position, clock));
        }
        let Offset { ticks, uncounted, .. } = self.offsets[position];
        self.offsets.push(Offset {
            bytes: self.bytes.len(),
            ticks: ticks + call.ticks.estimate().0,
            uncounted: uncounted + usize::from(is_uncounted),
        });
        true
    }

    /// Adds the calls of another batch of its thread's from `first` on, without their clocks, if they fit. Says
    /// whether it has.
    pub fn append(&mut self, other: &Self, first: usize) -> bool {
        let (start, end) = (other.offsets[first], self.offsets[self.len()]);
        let bytes = &other.bytes[start.bytes..];
        if end.bytes + bytes.len() > 2 * FULL {
            return false;
        }
        self.bytes.extend_from_slice(bytes);
        self.offsets.extend(other.offsets[first + 1..].iter().map(|offset| Offset {
            bytes: offset.bytes - start.bytes + end.bytes,
            ticks: offset.ticks - start.ticks + end.ticks,
            uncounted: offset.uncounted - start.uncounted + end.uncounted,
        }));
        self.space = self.space.or(other.space);
        true
    }

    /// How many calls it has.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// That of each call, and then that of the end.
    pub fn offsets(&self) -> &[Offset] {
        &self.offsets
    }

    /// Whether all its writes go to `space`.
    pub fn suits(&self, space: SpaceId) -> bool {
        self.space.is_none_or(|written| written == space)
    }

    /// The last clock among the calls before the one at `position`.
    pub fn clock_before(&self, position: usize) -> Option<u64> {
        let earlier = &self.clocks[..self.clocks.partition_point(|&(at, _)| at < position)];
        earlier.last().map(|&(_, clock)| clock)
    }

    /// The call at `position`, and the bytes of its pieces.
    pub fn expected(&self, position: usize) -> (Expected, &[u8]) {
        let bytes = &self.bytes[self.offsets[position].bytes..self.offsets[position + 1].bytes];
        Expected::read_from_prefix(bytes).expect("`push` has written it")
    }

    /// The call at `position` as an event.
    pub fn event(&self, position: usize) -> Event {
        let (Expected { ticks, rip, check, number, args, r11, result, .. }, mut rest) =
            self.expected(position);
        let pieces = std::iter::from_fn(|| {
            let (head, bytes) = PieceHead::read_from_prefix(rest).ok()?;
            let len = index(head.len.into());
            rest = &rest[piece_len(len)..];
            let kind = if head.is_text == 0 { PieceKind::Write } else { PieceKind::Text };
            Some(Piece { kind, addr: UserAddr(head.address), bytes: &bytes[..len] })
        });
        let clock = self.clocks.binary_search_by_key(&position, |&(at, _)| at).ok();
        let call = Call {
            thread: self.thread,
            space: self.space.unwrap_or_default(),
            ticks: TickCount(ticks),
            rip: UserAddr(rip),
            check: u32::try_from(check).expect("`push` has widened it"),
            number,
            args,
            next: UserAddr(rip.wrapping_add(SYSCALL_LEN)),
            r11,
            result,
            clock: clock.map(|found| self.clocks[found].1),
        };
        call.to_event(pieces)
    }
}

fn piece_len(len: usize) -> usize {
    size_of::<PieceHead>() + len.next_multiple_of(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: Call = Call {
        thread: ThreadId(3),
        space: SpaceId(2),
        ticks: TickCount(7),
        rip: UserAddr(0x1000),
        check: 0xfeed_beef,
        number: 89,
        args: [1, 2, 3, 4, 5, 6],
        next: UserAddr(0x1002),
        r11: 0x246,
        result: 11,
        clock: None,
    };

    fn write(bytes: &[u8]) -> Piece<'_> {
        Piece { kind: PieceKind::Write, addr: UserAddr(0x5000), bytes }
    }

    #[test]
    fn calls_come_back_as_the_same_events() {
        let text = Piece { kind: PieceKind::Text, ..write(b"/a/path") };
        let calls = [
            (CALL, vec![text, write(b"eleven long"), write(b"")]),
            (Call { clock: Some(99), ..CALL }, vec![]),
            (CALL, vec![write(&[5; 16])]),
        ];
        let mut batch = Batch::new(CALL.thread, None);
        assert!(calls.iter().all(|(call, pieces)| batch.push(call, pieces)));
        for (position, (call, pieces)) in calls.into_iter().enumerate() {
            assert_eq!(batch.event(position), call.to_event(pieces));
        }
        assert_eq!([1, 2, 3].map(|at| batch.clock_before(at)), [None, Some(99), Some(99)]);
        assert_eq!(batch.offsets()[3].ticks, 21);
    }

    #[test]
    fn it_refuses_what_the_runtime_would_replay_wrongly_and_what_does_not_fit() {
        let mut batch = Batch::new(CALL.thread, None);
        assert!(batch.push(&CALL, &[write(b"x")]));
        for call in [
            Call { thread: ThreadId(4), ..CALL },
            Call { space: SpaceId(9), ..CALL },
            Call { next: UserAddr(0x1003), ..CALL },
            Call { ticks: TickCount(u64::MAX), ..CALL },
        ] {
            assert!(!batch.push(&call, &[write(b"x")]), "{call:?}");
        }
        let large = vec![0; FULL];
        assert!(!batch.push(&CALL, &[write(&large)]));
        while batch.push(&CALL, &[write(&large[200..])]) {}
        assert_eq!(batch.len(), 2);
    }
}
