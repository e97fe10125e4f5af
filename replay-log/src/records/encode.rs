//! Writes records.

use std::mem;

use postcard::ser_flavors::Flavor;
use serde::Serialize;

use super::fields::{self, Fields};
use super::{EVENT_TAG, FEWEST_IN_RUNS, MOST_PIECES, SLOTS, varint};
use crate::error::LogError;
use crate::outbox::Outbox;
use crate::references::{MOST_EVENT_BYTES, RunWriter, Source};
use crate::{ByteBuf, Call, Effect, Event, Piece, PieceKind};

/// What a record may hold apart from its runs. With it, a chunk stays well within its limit.
const MOST_INLINE_BYTES: usize = 4 << 20;
const HINT_BITS: u32 = 12;

/// The parts of a chunk of records.
pub(crate) struct Records {
    pub records: Vec<u8>,
    /// They look random, and would spoil the compression of the records if they lay among them.
    pub checks: Vec<u8>,
    pub sources: Vec<Source>,
}

impl Records {
    /// Appends the other parts to the records.
    pub fn join(&mut self) {
        let lens = [self.records.len(), self.checks.len()];
        self.records.extend_from_slice(&self.checks);
        self.records.extend(crate::writer::encode(&self.sources));
        for len in lens {
            self.records.extend(u32::try_from(len).expect("a chunk is a few MiB").to_le_bytes());
        }
    }
}

pub(crate) struct RecordWriter {
    records: Vec<u8>,
    checks: Vec<u8>,
    slots: Box<[Fields; SLOTS as usize]>,
    /// For each slot, a hash of the site whose calls it has.
    sites: [u64; SLOTS as usize],
    /// For the top bits of such a hash, the slot that it had last.
    hints: Box<[u8; 1 << HINT_BITS]>,
    last_given: u8,
    pub runs: RunWriter,
}

impl RecordWriter {
    pub fn new(runs: RunWriter) -> Self {
        Self {
            records: Vec::new(),
            checks: Vec::new(),
            slots: Box::new([[0; _]; _]),
            sites: [0; _],
            hints: Box::new([0; _]),
            last_given: 0,
            runs,
        }
    }

    /// Without the bytes in runs.
    #[inline]
    pub fn len(&self) -> usize {
        self.records.len() + self.checks.len()
    }

    /// Sends the bulk that the records need, and starts afresh.
    pub fn cut(&mut self, outbox: &mut Outbox) -> Result<Records, LogError> {
        self.slots.fill([0; _]);
        let sources = self.runs.cut(outbox)?;
        let records = mem::replace(&mut self.records, outbox.spare());
        Ok(Records { records, checks: mem::replace(&mut self.checks, outbox.spare()), sources })
    }

    /// False, with nothing written, if the call is too large for a record.
    #[inline]
    pub fn put_call(
        &mut self,
        call: &Call,
        pieces: &[Piece<'_>],
        outbox: &mut Outbox,
    ) -> Result<bool, LogError> {
        let (mut inline, mut in_runs) = (0, 0);
        for piece in pieces {
            *if is_in_runs(piece) { &mut in_runs } else { &mut inline } += piece.bytes.len();
        }
        if pieces.len() > MOST_PIECES || inline > MOST_INLINE_BYTES || in_runs > MOST_EVENT_BYTES {
            return Ok(false);
        }
        let in_words = self.put_fields(call, pieces);
        self.checks.extend_from_slice(&call.check.to_le_bytes());
        for (position, piece) in pieces.iter().enumerate().skip(in_words.into()) {
            if position >= fields::FORMS.len() {
                varint::put(&mut self.records, piece.addr.0);
                varint::put(&mut self.records, fields::form(piece.kind, piece.bytes.len()));
            }
            match piece.bytes {
                bytes if is_in_runs(piece) => self.runs.put(bytes, &mut self.records, outbox)?,
                &[byte] => self.records.push(byte),
                bytes => self.records.extend_from_slice(bytes),
            }
        }
        Ok(true)
    }

    /// Says whether the fields hold the content of the first piece.
    #[inline]
    fn put_fields(&mut self, call: &Call, pieces: &[Piece<'_>]) -> bool {
        let number = self.slot_for(call);
        let slot = &mut self.slots[usize::from(number)];
        let (mut mask, mut differences) = (0u32, [0; fields::COUNT]);
        let mut set = |field: usize, value: u64| {
            if slot[field] != value {
                differences[field] = value.wrapping_sub(mem::replace(&mut slot[field], value));
                mask |= 1 << field;
            }
        };
        set(fields::TICKS, call.ticks.0);
        set(fields::RESULT, call.result);
        set(fields::SHAPE, (pieces.len() as u64) << 1 | u64::from(call.clock.is_some()));
        set(fields::R11, call.r11);
        set(fields::TASK, u64::from(call.space.0) << 32 | u64::from(call.thread.0));
        set(fields::NUMBER, call.number);
        set(fields::RIP, call.rip.0);
        set(fields::STEP, call.next.0.wrapping_sub(call.rip.0));
        for (position, &field) in fields::ARGS.iter().enumerate() {
            set(field, call.args[position]);
        }
        if let Some(clock) = call.clock {
            set(fields::CLOCK, clock);
        }
        let mut in_words = false;
        for (position, piece) in pieces.iter().enumerate().take(fields::FORMS.len()) {
            let form = fields::form(piece.kind, piece.bytes.len());
            set(fields::ADDRS[position], piece.addr.0);
            set(fields::FORMS[position], form);
            if position == 0 && fields::is_in_words(form) {
                in_words = true;
                for (&field, word) in fields::WORDS.iter().zip(piece.bytes.as_chunks().0) {
                    set(field, u64::from_le_bytes(*word));
                }
            }
        }
        self.records.push(number);
        varint::put(&mut self.records, mask.into());
        while mask != 0 {
            let difference = differences[mask.trailing_zeros() as usize];
            varint::put(&mut self.records, varint::zigzag(difference));
            mask &= mask - 1;
        }
        in_words
    }

    /// Any slot is correct. That of the site's previous call makes the shortest record.
    #[inline]
    fn slot_for(&mut self, call: &Call) -> u8 {
        // The low bits of the first argument tell clocks apart, and neighbouring descriptors. Threads share
        // a site's slot, or a pool of workers would need more slots than there are.
        let variant = call.number << 2 ^ call.args[0] & 3;
        let site = (call.rip.0 ^ variant.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hint = &mut self.hints[(site >> (u64::BITS - HINT_BITS)) as usize];
        if self.sites[usize::from(*hint % SLOTS)] != site {
            self.last_given = (self.last_given + 1) % SLOTS;
            *hint = self.last_given;
            self.sites[usize::from(*hint)] = site;
        }
        *hint % SLOTS
    }

    /// False, with nothing written, if the event is too large for a record.
    pub fn put_event(&mut self, event: &Event, outbox: &mut Outbox) -> Result<bool, LogError> {
        let large = || {
            let effects = event.effects.iter().enumerate();
            effects.filter_map(|(position, effect)| Some((position, hollowed(effect)?.1)))
        };
        let (count, len) = large().fold((0, 0), |sum, it| (sum.0 + 1, sum.1 + it.1.len()));
        let start = self.records.len();
        if count > MOST_PIECES || len > MOST_EVENT_BYTES || self.put_structure(event).is_err() {
            self.records.truncate(start);
            return Ok(false);
        }
        varint::put(&mut self.records, count as u64);
        for (position, bytes) in large() {
            varint::put(&mut self.records, position as u64);
            varint::put(&mut self.records, bytes.len() as u64);
            self.runs.put(bytes, &mut self.records, outbox)?;
        }
        Ok(true)
    }

    fn put_structure(&mut self, event: &Event) -> postcard::Result<()> {
        self.records.push(EVENT_TAG);
        let mut out =
            Bounded { end: self.records.len() + MOST_INLINE_BYTES, out: &mut self.records };
        let Event { thread, ticks, rip, cause, check, effects } = event;
        out.put(&(thread, ticks, rip, cause, check, effects.len()))?;
        effects.iter().try_for_each(|effect| match hollowed(effect) {
            Some((hollow, _)) => out.put(&hollow),
            None => out.put(effect),
        })
    }
}

#[inline]
fn is_in_runs(piece: &Piece<'_>) -> bool {
    piece.bytes.len() >= FEWEST_IN_RUNS && piece.kind == PieceKind::Write
}

/// If the effect's bytes go in runs: the effect without them, and the bytes.
fn hollowed(effect: &Effect) -> Option<(Effect, &[u8])> {
    match *effect {
        Effect::Write { space, addr, ref bytes } if bytes.len() >= FEWEST_IN_RUNS => {
            Some((Effect::Write { space, addr, bytes: ByteBuf::new() }, bytes))
        }
        Effect::WriteObject { object, offset, ref bytes } if bytes.len() >= FEWEST_IN_RUNS => {
            Some((Effect::WriteObject { object, offset, bytes: ByteBuf::new() }, bytes))
        }
        _ => None,
    }
}

/// Takes postcard's bytes up to a length.
struct Bounded<'a> {
    out: &'a mut Vec<u8>,
    end: usize,
}

impl Bounded<'_> {
    fn put(&mut self, value: &impl Serialize) -> postcard::Result<()> {
        postcard::serialize_with_flavor(value, self)
    }
}

impl Flavor for &mut Bounded<'_> {
    type Output = ();

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        if bytes.len() > self.end - self.out.len() {
            return Err(postcard::Error::SerializeBufferFull);
        }
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
