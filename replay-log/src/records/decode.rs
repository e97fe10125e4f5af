//! Reads records, and the plain events of a chunk that has those. After an error it has not moved.

use std::ops::Range;
use std::sync::Arc;

use super::fields::{self, Fields};
use super::{EVENT_TAG, FEWEST_IN_RUNS, MOST_PIECES, SLOTS, varint, written_bytes};
use crate::error::{Damage, Fault};
use crate::references::{MOST_RUNS, RunReader, Source, Spent};
use crate::{Call, Event, Piece, PieceKind, SpaceId, ThreadId, TickCount, UserAddr, decode};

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
        scratch: &mut Scratch,
        take: impl FnOnce(&Call, &[Piece<'_>]) -> bool,
    ) -> Result<bool, Fault> {
        let Content { bytes, records_end, checks_end, .. } = &*self.content;
        let mut input = &bytes[self.position + 1..*records_end];
        let check = bytes[self.next_check..*checks_end].first_chunk().ok_or(Damage::Encoding)?;
        let mut slot = Update::new(&mut self.slots[usize::from(bytes[self.position])]);
        slot.apply(&mut input)?;
        let now = &*slot.fields;
        let call = call_of(now, u32::from_le_bytes(*check));
        let words = fields::WORDS.map(|field| now[field].to_le_bytes());
        let mut spent = self.spent;
        let (count, form) = (now[fields::SHAPE] >> 1, now[fields::FORMS[0]]);

        // Most calls have no piece or one short one, and need no list.
        let is_taken = if count == 0 {
            take(&call, &[])
        } else if count == 1 && form >> 1 < FEWEST_IN_RUNS as u64 {
            let (kind, len) = kind_and_len(form)?;
            let bytes = match fields::is_in_words(form) {
                true => &words.as_flattened()[..len],
                false => input.split_off(..len).ok_or(Damage::Encoding)?,
            };
            take(&call, &[Piece { kind, addr: UserAddr(now[fields::ADDRS[0]]), bytes }])
        } else {
            scratch.read_pieces(&self.content, now, &mut input, runs, &mut spent)?;
            scratch.show(bytes, words.as_flattened(), |pieces| take(&call, pieces))
        };
        if is_taken {
            slot.keep();
            (self.position, self.spent) = (records_end - input.len(), spent);
            self.next_check += check.len();
        }
        Ok(is_taken)
    }
}

impl Scratch {
    /// Takes the pieces of the slot's call from `input`, which is the rest of the records.
    fn read_pieces(
        &mut self,
        content: &Content,
        slot: &Fields,
        input: &mut &[u8],
        runs: &RunReader<'_>,
        spent: &mut Spent,
    ) -> Result<(), Fault> {
        self.spans.clear();
        self.gathered.clear();
        let count = usize::try_from(slot[fields::SHAPE] >> 1).ok().filter(|&it| it <= MOST_PIECES);
        for position in 0..count.ok_or(Damage::Encoding)? {
            let (addr, form) = match position < fields::FORMS.len() {
                true => (slot[fields::ADDRS[position]], slot[fields::FORMS[position]]),
                false => (varint::take(input)?, varint::take(input)?),
            };
            let (kind, len) = kind_and_len(form)?;
            let span = if position == 0 && fields::is_in_words(form) {
                Span::Words(len)
            } else if len >= FEWEST_IN_RUNS && kind == PieceKind::Write {
                let start = self.gathered.len();
                runs.take(input, len, &content.sources, spent, &mut self.gathered)?;
                Span::Gathered(start..self.gathered.len())
            } else {
                let start = content.records_end - input.len();
                input.split_off(..len).ok_or(Damage::Encoding)?;
                Span::Inline(start..start + len)
            };
            self.spans.push((kind, UserAddr(addr), span));
        }
        Ok(())
    }

    /// Gives `take` the pieces that were read last.
    fn show(
        &mut self,
        content: &[u8],
        words: &[u8],
        take: impl FnOnce(&[Piece<'_>]) -> bool,
    ) -> bool {
        let pieces = self.spans.iter().map(|&(kind, addr, ref span)| {
            let bytes = match span {
                Span::Words(len) => &words[..*len],
                Span::Inline(range) => &content[range.clone()],
                Span::Gathered(range) => &self.gathered[range.clone()],
            };
            Piece { kind, addr, bytes }
        });
        let mut few = [Piece { kind: PieceKind::Text, addr: UserAddr(0), bytes: &[] }; FEW_PIECES];
        let is_taken = if let Some(few) = few.get_mut(..self.spans.len()) {
            few.iter_mut().zip(pieces).for_each(|(place, piece)| *place = piece);
            take(few)
        } else {
            take(&Vec::from_iter(pieces))
        };
        if self.gathered.capacity() > MOST_KEPT_BYTES {
            self.gathered = Vec::new();
        }
        is_taken
    }
}

#[inline]
fn kind_and_len(form: u64) -> Result<(PieceKind, usize), Damage> {
    let kind = if form & 1 == 0 { PieceKind::Write } else { PieceKind::Text };
    Ok((kind, usize::try_from(form >> 1).map_err(|_| Damage::Encoding)?))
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
        ticks: TickCount(slot[fields::TICKS]),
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
