//! The event of a system call that only returns a value and fills memory, in a form that owns nothing.

use crate::Register::{R11, Rax, Rcx, Rip};
use crate::{Cause, Effect, Event, SpaceId, ThreadId, TickCount, UserAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub thread: ThreadId,
    /// Where its writes go.
    pub space: SpaceId,
    pub ticks: TickCount,
    pub rip: UserAddr,
    pub check: u32,
    pub number: u64,
    pub args: [u64; 6],
    /// `rip` and `rcx` afterwards.
    pub next: UserAddr,
    pub r11: u64,
    pub result: u64,
    /// An [`Effect::Clock`].
    pub clock: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceKind {
    Write,
    Text,
}

/// An [`Effect::Write`] or an [`Effect::Text`] of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    pub kind: PieceKind,
    pub addr: UserAddr,
    pub bytes: &'a [u8],
}

impl Call {
    /// Its effects are the clock, if any; `rcx`, `r11` and `rip`; the pieces in order; and `rax`.
    pub fn to_event<'a>(&self, pieces: impl IntoIterator<Item = Piece<'a>>) -> Event {
        let Self { thread, space, ticks, rip, check, number, args, next, r11, .. } = *self;
        let pieces = pieces.into_iter();
        let mut effects = Vec::with_capacity(3 + pieces.size_hint().0);
        effects.extend(self.clock.map(|unix_nanos| Effect::Clock { unix_nanos }));
        let values = vec![(Rcx, next.0), (R11, r11), (Rip, next.0)];
        effects.push(Effect::Registers { thread, values });
        effects.extend(pieces.map(|Piece { kind, addr, bytes }| match kind {
            PieceKind::Write => Effect::Write { space, addr, bytes: bytes.to_vec().into() },
            PieceKind::Text => Effect::Text { addr, bytes: bytes.to_vec().into() },
        }));
        effects.push(Effect::Registers { thread, values: vec![(Rax, self.result)] });
        Event { thread, ticks, rip, cause: Cause::Syscall { number, args }, check, effects }
    }

    /// The call, if the event has the form of one. Without a write, its space is 0.
    ///
    /// An event may leave out a register that did not change. That hides nothing for `rcx`, which
    /// `syscall` sets to the next `rip`, or for `rax`, which held the number. Without `r11` it is no call.
    pub fn of(event: &Event) -> Option<(Call, Vec<Piece<'_>>)> {
        Self::parse(event).map(|(call, pieces, _)| (call, pieces))
    }

    /// The call, if [`Self::to_event`] gives this very event back.
    pub(crate) fn exactly(event: &Event) -> Option<(Call, Vec<Piece<'_>>)> {
        Self::parse(event).and_then(|(call, pieces, is_exact)| is_exact.then_some((call, pieces)))
    }

    fn parse(event: &Event) -> Option<(Call, Vec<Piece<'_>>, bool)> {
        let Event { thread, ticks, rip, cause, check, ref effects } = *event;
        let Cause::Syscall { number, args } = cause else { return None };
        let (clock, effects) = match &effects[..] {
            [Effect::Clock { unix_nanos }, rest @ ..] => (Some(*unix_nanos), rest),
            all => (None, all),
        };
        let [Effect::Registers { thread: entering, values }, effects @ ..] = effects else {
            return None;
        };
        let (next, r11, has_rcx) = match values[..] {
            _ if *entering != thread => return None,
            [(Rcx, rcx), (R11, r11), (Rip, next)] if rcx == next => (next, r11, true),
            [(R11, r11), (Rip, next)] if next == rip.0.wrapping_add(2) => (next, r11, false),
            _ => return None,
        };
        let (result, effects) = match effects {
            [rest @ .., Effect::Registers { thread: leaving, values }] => match values[..] {
                [(Rax, result)] if *leaving == thread => (Some(result), rest),
                _ => return None,
            },
            all => (None, all),
        };
        let mut written = None;
        let pieces = effects.iter().map(|effect| match *effect {
            Effect::Write { space, addr, ref bytes } if *written.get_or_insert(space) == space => {
                Some(Piece { kind: PieceKind::Write, addr, bytes })
            }
            Effect::Text { addr, ref bytes } => Some(Piece { kind: PieceKind::Text, addr, bytes }),
            _ => None,
        });
        let pieces = pieces.collect::<Option<_>>()?;
        let is_exact = has_rcx && result.is_some();
        let (space, next) = (written.unwrap_or_default(), UserAddr(next));
        let result = result.unwrap_or(number);
        let call =
            Call { thread, space, ticks, rip, check, number, args, next, r11, result, clock };
        Some((call, pieces, is_exact))
    }
}
