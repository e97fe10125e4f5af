//! What is kept of one access.

use super::clock::Slot;
use crate::index;

pub const MOST_SLOTS: usize = 1 << 11;
pub const MOST_RECORDS: u64 = 1 << 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    AtomicWrite,
    Write,
    /// A write of what the thread has just read.
    Update,
}

/// An access to some of a word's bytes, or to none if it is free. A later one is greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell(pub u64);

pub type Word = [Cell; 4];

impl Cell {
    pub const BYTES: u64 = 0xff;
    pub const HOW: u64 = 3 << 8;
    /// The one bit in which [`Use::Update`] differs from [`Use::Write`].
    pub const UPDATE: u64 = 1 << 8;
    /// See [`super::quiet`].
    pub const QUIET: u64 = 1 << 10;
    pub const SLOT: u64 = (MOST_SLOTS as u64 - 1) << 11;
    /// The lowest bit of the record.
    pub const RECORD: u64 = 1 << 22;

    #[inline]
    pub const fn new(record: u64, slot: Slot, how: Use, bytes: u8) -> Self {
        Self(record << 22 | (slot as u64) << 11 | (how as u64) << 8 | bytes as u64)
    }

    /// Only the cells of later records are greater.
    #[inline]
    pub fn last_of(record: u64) -> Self {
        Self(record << 22 | (Self::RECORD - 1))
    }

    #[inline]
    pub fn record(self) -> u64 {
        self.0 >> 22
    }

    #[inline]
    pub fn slot(self) -> Slot {
        index(self.0 >> 11) % MOST_SLOTS
    }

    #[inline]
    pub fn how(self) -> Use {
        match self.0 >> 8 & 3 {
            0 => Use::Read,
            1 => Use::AtomicWrite,
            2 => Use::Write,
            _ => Use::Update,
        }
    }

    /// A bit for each.
    #[inline]
    pub fn bytes(self) -> u8 {
        self.0.to_le_bytes()[0]
    }

    #[inline]
    pub fn with(self, bytes: u8) -> Self {
        Self(self.0 | u64::from(bytes))
    }

    #[inline]
    pub fn without(self, bytes: u8) -> Self {
        if self.bytes() & !bytes == 0 { Self(0) } else { Self(self.0 & !u64::from(bytes)) }
    }

    /// Whether the two are of one thread, and are both reads, both plain writes or both atomic.
    #[inline]
    fn is_like(self, other: Self) -> bool {
        let is_write = |cell: Self| matches!(cell.how(), Use::Write | Use::Update);
        (self.slot() == other.slot())
            & ((self.how() == other.how()) | is_write(self) & is_write(other))
    }
}

/// A bit for each of the bytes, which lie in one word.
#[inline]
pub const fn bytes_of(address: u64, len: u64) -> u8 {
    (((1_u32 << (len % 16)) - 1) << (address % 8)).to_le_bytes()[0]
}

/// Brings an access up to date if its thread has made it before, since the record `released`, and says whether it has.
/// Whatever races with it has raced with the earlier one.
pub fn renew(word: &mut Word, new: Cell, released: u64) -> bool {
    // Text is taken a byte at a time, so an access to less than an `int` may be part of a wider cell.
    let compared = if matches!(new.bytes(), 0x0f | 0xf0) { u8::MAX } else { new.bytes() };
    let is_same = |cell: Cell| {
        cell.is_like(new) && cell.bytes() & compared == new.bytes() && cell.record() > released
    };
    let same = word.iter_mut().find(|cell| is_same(**cell));
    same.map(|cell| *cell = Cell::new(new.record(), new.slot(), cell.how(), cell.bytes())).is_some()
}

/// Gives the cell a place in the word, unless its loss hides less than any other's. `released` is its thread's.
#[inline]
pub fn insert(word: &mut Word, new: Cell, released: u64) -> Option<usize> {
    let place = free_place(word).or_else(|| drop_superseded(word));
    place.inspect(|&place| word[place] = new).or_else(|| make_room(word, new, released))
}

#[inline]
fn free_place(word: &Word) -> Option<usize> {
    word.iter().position(|cell| cell.bytes() == 0)
}

/// Drops what later accesses stand for, which quiet ones leave behind. Gives a free place.
fn drop_superseded(word: &mut Word) -> Option<usize> {
    for later in *word {
        let is_write = later.how() != Use::Read;
        for cell in word.iter_mut().filter(|it| **it < later && (is_write || it.is_like(later))) {
            *cell = cell.without(later.bytes());
        }
    }
    free_place(word)
}

/// Accesses that no release lies between are as one. Failing that, the one goes whose loss can hide least.
fn make_room(word: &mut Word, new: Cell, released: u64) -> Option<usize> {
    let is_recent = |cell: Cell| cell.slot() == new.slot() && cell.record() > released;
    let (mut merged, mut other): (_, Option<usize>) = (new, None);
    for index in 0..word.len() {
        let cell = word[index];
        if is_recent(cell) && cell.is_like(new) {
            merged = merged.with(std::mem::take(&mut word[index]).bytes());
        } else if is_recent(cell)
            && let Some(like) = other.replace(index).filter(|&it| word[it].is_like(cell))
        {
            let earlier = std::mem::take(&mut word[like]);
            word[index] = cell.max(earlier).with(cell.bytes() | earlier.bytes());
        }
    }
    let worth = |it: Cell| (it.how() != Use::Read, it.how() == Use::AtomicWrite, it.record());
    let least = || {
        let least = (0..word.len()).min_by_key(|&place| worth(word[place]));
        least.filter(|&place| word[place].how() == Use::Read || new.how() != Use::Read)
    };
    free_place(word).or_else(least).inspect(|&place| word[place] = merged)
}
