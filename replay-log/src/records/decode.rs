//! Reads records, and the plain events of a chunk that has those. After an error it has not moved.

use std::ops::Range;
use std::sync::Arc;

use super::fields::{self, Fields};
use super::{EVENT_TAG, FEWEST_IN_RUNS, MOST_PIECES, SLOTS, varint, written_bytes};
use crate::error::{Damage, Fault};
use crate::references::{MOST_RUNS, RunReader, Source, Spent};
use crate::{Call, Event, Piece, PieceKind, SpaceId, ThreadId, Ticks, UserAddr, decode};

/// A call with more pieces allocates their list.
const FEW_PIECES: usize = 4;
/// A larger buffer is freed after use.
const MOST_KEPT_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Content {
    bytes: Vec<u8>,
    records_end: usize,
    checks_end: usize,
    sources: Vec<Source>,
}

/// A position in a chunk. Clones share its content.
#[derive(Clone, Default)]
pub(crate) struct RecordReader {
    content: Arc<Content>,
    position: usize,
    next_check: usize,
    spent: Spent,
    /// Empty in a chunk of plain events.
    slots: Vec<Fields>,
}

/// Buffers that are used again for each call. A clone is empty.
#[derive(Default)]
pub(crate) struct Scratch {
    spans: Vec<(PieceKind, UserAddr, Span)>,
    gathered: Vec<u8>,
}

impl Clone for Scratch {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Where a piece's bytes are.
enum Span {
    Words(usize),
    Inline(Range<usize>),
    Gathered(Range<usize>),
}

impl RecordReader {
    pub fn of_events(bytes: Vec<u8>) -> Self {
        let content = Content { records_end: bytes.len(), bytes, ..Content::default() };
        Self { content: Arc::new(content), ..Self::default() }
    }

    pub fn of_records(bytes: Vec<u8>) -> Result<Self, Damage> {
        let (rest, checks_len) = bytes.split_last_chunk().ok_or(Damage::Encoding)?;
        let (rest, records_len) = rest.split_last_chunk().ok_or(Damage::Encoding)?;
        let records_end = u32::from_le_bytes(*records_len) as usize;
        let checks_end = records_end + u32::from_le_bytes(*checks_len) as usize;
        let sources = rest.get(checks_end..).ok_or(Damage::Encoding)?;
        if varint::take_usize(&mut &*sources)? > MOST_RUNS {
            return Err(Damage::Reference);
        }
        let sources = decode::whole(sources)?;
        Ok(Self {
            content: Arc::new(Content { bytes, records_end, checks_end, sources }),
            next_check: records_end,
            slots: vec![[0; _]; SLOTS.into()],
            ..Self::default()
        })
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.position == self.content.records_end
    }

    #[inline]
    pub fn is_at_call(&self) -> bool {
        !self.is_at_end() && usize::from(self.content.bytes[self.position]) < self.slots.len()
    }

    /// The next event, which is not in a call's form.
    pub fn event(&mut self, runs: &RunReader<'_>) -> Result<Event, Fault> {
        let Content { bytes, records_end, sources, .. } = &*self.content;
        let mut input = &bytes[self.position..*records_end];
        let is_record = !self.slots.is_empty();
        if is_record && input.split_off_first() != Some(&EVENT_TAG) {
            return Err(Damage::Encoding.into());
        }
        let (mut event, len) = decode::first::<Event>(input)?;
        input = &input[len..];
        let mut spent = self.spent;
        for _ in 0..if is_record { varint::take(&mut input)? } else { 0 } {
            let effect = event.effects.get_mut(varint::take_usize(&mut input)?);
            let out = effect.and_then(written_bytes).filter(|bytes| bytes.is_empty());
            let len = varint::take_usize(&mut input)?;
            runs.take(&mut input, len, sources, &mut spent, out.ok_or(Damage::Reference)?)?;
        }
        (self.position, self.spent) = (records_end - input.len(), spent);
        Ok(event)
    }

    /// Shows `take` the call that it [is at](Self::is_at_call), and moves on if that says true.
    #[inline]
    pub fn call(
        &mut self,
        runs: &RunReader<'_>,
        Scratch { spans, gathered }: &mut Scratch,
        take: impl FnOnce(&Call, &[Piece<'_>]) -> bool,
    ) -> Result<bool, Fault> {
        let Content { bytes, records_end, checks_end, sources } = &*self.content;
        let mut input = &bytes[self.position + 1..*records_end];
        let check = bytes[self.next_check..*checks_end].first_chunk().ok_or(Damage::Encoding)?;
        let mut slot = Update::new(&mut self.slots[usize::from(bytes[self.position])]);
        slot.apply(&mut input)?;
        let now = &*slot.fields;
        let count = usize::try_from(now[fields::SHAPE] >> 1).ok().filter(|&it| it <= MOST_PIECES);

        let mut spent = self.spent;
        spans.clear();
        gathered.clear();
        for position in 0..count.ok_or(Damage::Encoding)? {
            let (addr, form) = match position < fields::FORMS.len() {
                true => (now[fields::ADDRS[position]], now[fields::FORMS[position]]),
                false => (varint::take(&mut input)?, varint::take(&mut input)?),
            };
            let kind = if form & 1 == 0 { PieceKind::Write } else { PieceKind::Text };
            let len = usize::try_from(form >> 1).map_err(|_| Damage::Encoding)?;
            let span = if position == 0 && fields::is_in_words(form) {
                Span::Words(len)
            } else if len >= FEWEST_IN_RUNS && kind == PieceKind::Write {
                let start = gathered.len();
                runs.take(&mut input, len, sources, &mut spent, gathered)?;
                Span::Gathered(start..gathered.len())
            } else {
                let start = records_end - input.len();
                input = input.get(len..).ok_or(Damage::Encoding)?;
                Span::Inline(start..start + len)
            };
            spans.push((kind, UserAddr(addr), span));
        }

        let words = fields::WORDS.map(|field| now[field].to_le_bytes());
        let pieces = spans.iter().map(|&(kind, addr, ref span)| {
            let bytes = match span {
                Span::Words(len) => &words.as_flattened()[..*len],
                Span::Inline(range) => &bytes[range.clone()],
                Span::Gathered(range) => &gathered[range.clone()],
            };
            Piece { kind, addr, bytes }
        });
        let mut few = [Piece { kind: PieceKind::Text, addr: UserAddr(0), bytes: &[] }; FEW_PIECES];
        let many: Vec<_>;
        let pieces = if let Some(few) = few.get_mut(..spans.len()) {
            few.iter_mut().zip(pieces).for_each(|(place, piece)| *place = piece);
            &*few
        } else {
            many = pieces.collect();
            &many
        };
        let is_taken = take(&call_of(now, u32::from_le_bytes(*check)), pieces);
        if is_taken {
            slot.keep();
            (self.position, self.spent) = (records_end - input.len(), spent);
            self.next_check += check.len();
        }
        if gathered.capacity() > MOST_KEPT_BYTES {
            *gathered = Vec::new();
        }
        Ok(is_taken)
    }
}

/// A change to a slot, which is undone unless it is kept. That is cheaper than working on a copy.
struct Update<'a, 'b> {
    fields: &'a mut Fields,
    /// The mask and the differences that have been applied.
    applied: &'b [u8],
}

impl<'a, 'b> Update<'a, 'b> {
    #[inline]
    fn new(fields: &'a mut Fields) -> Self {
        Self { fields, applied: &[] }
    }

    #[inline]
    fn apply(&mut self, input: &mut &'b [u8]) -> Result<(), Damage> {
        self.applied = input;
        change(self.fields, input, u64::wrapping_add)
    }

    #[inline]
    fn keep(&mut self) {
        self.applied = &[];
    }
}

impl Drop for Update<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if !self.applied.is_empty() {
            // If applying failed halfway, this fails at the same place.
            let _ = change(self.fields, &mut self.applied, u64::wrapping_sub);
        }
    }
}

#[inline]
fn change(
    slot: &mut Fields,
    input: &mut &[u8],
    combine: impl Fn(u64, u64) -> u64,
) -> Result<(), Damage> {
    let mut mask = varint::take(input)?;
    while mask != 0 {
        let field = slot.get_mut(mask.trailing_zeros() as usize).ok_or(Damage::Encoding)?;
        *field = combine(*field, varint::unzigzag(varint::take(input)?));
        mask &= mask - 1;
    }
    Ok(())
}

#[inline]
fn call_of(slot: &Fields, check: u32) -> Call {
    Call {
        thread: ThreadId((slot[fields::TASK] & 0xffff_ffff) as u32),
        space: SpaceId((slot[fields::TASK] >> 32) as u32),
        ticks: Ticks(slot[fields::TICKS]),
        rip: UserAddr(slot[fields::RIP]),
        check,
        number: slot[fields::NUMBER],
        args: fields::ARGS.map(|field| slot[field]),
        next: UserAddr(slot[fields::RIP].wrapping_add(slot[fields::STEP])),
        r11: slot[fields::R11],
        result: slot[fields::RESULT],
        clock: (slot[fields::SHAPE] & 1 != 0).then_some(slot[fields::CLOCK]),
    }
}
