//! Accesses that cannot race, and so are only noted. Nearly all are, and most of the detector's time goes here.
//!
//! An access has a **home** among its word's cells, by whether it stores and by the half of the word that it starts in. A
//! cell is **quiet** if its thread is ordered after all in the word that such an access could race with. An access that
//! finds its own thread's quiet cell at home needs to look at no other. Any other access takes that mark from all cells.
//!
//! Until plain code has run, only lost updates can be found, and so accesses are noted **loosely**: a load replaces the last
//! at its home, and stores to neighbouring bytes become one.

use hindsight_abi::trace::{Atomicity, Record};
use hindsight_vmm::PAGE_SIZE;

use super::cell::{Cell, Use, Word, bytes_of};
use super::clock::Slot;
use super::shadow::Page;
use super::threads::Thread;
use super::{Touch, UPDATE_SPAN};
use crate::index;
use crate::tlb::Entries;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    UnknownLoad,
    PlainLoad,
    UnknownStore,
    PlainStore,
    /// It is never quiet.
    Other,
}

/// An access, apart from its word, its thread and its time.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The bits in which a recent cell must equal the new one, for the two to become one.
    must_match: u32,
    /// The low bits of the new cell.
    rest: u16,
    home: Home,
    class: Class,
}

/// What a cell must have in common with one that takes its place.
const ALIKE: u64 = Cell::SLOT | Cell::QUIET | Cell::HOW & !Cell::UPDATE;

#[derive(Clone, Copy)]
pub enum Home {
    LowLoad,
    HighLoad,
    LowStore,
    HighStore,
}

impl Home {
    #[inline]
    pub const fn of(bytes: u8, is_store: bool) -> Self {
        match (is_store, bytes.trailing_zeros() < 4) {
            (false, true) => Self::LowLoad,
            (false, false) => Self::HighLoad,
            (true, true) => Self::LowStore,
            (true, false) => Self::HighStore,
        }
    }
}

impl Shape {
    const OTHER: Self = Self { must_match: 0, rest: 0, home: Home::LowLoad, class: Class::Other };

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "these bits lie below a cell's record")]
    pub const fn new(bytes: u8, Touch { is_load, is_store, atomicity, .. }: Touch) -> Self {
        let (class, how) = match (atomicity, is_store) {
            (Atomicity::Unknown, false) => (Class::UnknownLoad, Use::Read),
            (Atomicity::Plain, false) => (Class::PlainLoad, Use::Read),
            (Atomicity::Unknown, true) => (Class::UnknownStore, Use::Write),
            (Atomicity::Plain, true) => (Class::PlainStore, Use::Write),
            _ => return Self::OTHER,
        };
        let how = if is_load && is_store { Use::Update } else { how };
        // Text is taken a byte at a time, so an access to less than an `int` may be part of a wider cell.
        let compared = if matches!(bytes, 0x0f | 0xf0) { u8::MAX } else { bytes };
        Self {
            must_match: (ALIKE | Cell::UPDATE) as u32 | compared as u32,
            rest: (Cell::new(0, 0, how, bytes).0 | Cell::QUIET) as u16,
            home: Home::of(bytes, is_store),
            class,
        }
    }
}

/// By [`Record::traits`], and by the address within the word.
static SHAPES: [[Shape; 8]; Record::traits_below(9)] = {
    let (mut all, mut at) = ([[Shape::OTHER; 8]; _], 0);
    while at < all.len() * 8 {
        let record = Record::of_traits(at / 8, at as u64 % 8);
        let (start, len) = (record.value(), record.detail());
        if record.is_access() && len != 0 && start + len <= 8 {
            all[at / 8][at % 8] = Shape::new(bytes_of(start, len), Touch::of(record, 0));
        }
        at += 1;
    }
    all
};

/// A thread's recent cells are greater than these: for code with no debug information, and for plain code.
pub struct Recent([Cell; 2]);

impl Recent {
    #[inline]
    pub fn of(thread: &Thread) -> Self {
        Self(
            [Atomicity::Unknown, Atomicity::Plain].map(|it| Cell::last_of(thread.last_release(it))),
        )
    }

    /// Enters the access if it is quiet and fits its home, and says whether it has. `now` has its record and slot.
    #[inline(always)]
    pub fn note(
        &mut self,
        word: &mut Word,
        shape: &Shape,
        Cell(now): Cell,
        is_loose: bool,
    ) -> bool {
        let (home, mut new) = (shape.home as usize, now | u64::from(shape.rest));
        let mut must_match = u64::from(shape.must_match);
        if is_loose && shape.class != Class::UnknownStore {
            if shape.class != Class::UnknownLoad || (word[home].0 ^ new) & ALIKE != 0 {
                return false;
            }
            word[home] = Cell(new);
            return true;
        }
        if let Some(&released) = self.0.get(shape.class as usize) {
            return enter(&mut word[home], new, must_match, released);
        }
        if shape.class == Class::Other {
            return false;
        }
        let Cell(read) = word[home % 2];
        if read.wrapping_add(UPDATE_SPAN * Cell::RECORD) >= now {
            let is_own_read = (read ^ now) & (Cell::SLOT | Cell::HOW) == 0;
            new |= u64::from(is_own_read & (read & new & Cell::BYTES != 0)) * Cell::UPDATE;
        }
        if shape.class == Class::UnknownStore {
            self.0[1] = Cell(now | (Cell::RECORD - 1));
        }
        if is_loose && new & Cell::UPDATE == 0 && !must_match & Cell::BYTES != 0 {
            must_match &= !Cell::BYTES;
        }
        let is_entered = enter(&mut word[home], new, must_match, self.0[shape.class as usize % 2]);
        if is_entered {
            // A wide store would otherwise come to seem the later one, when its other half is stored again.
            word[home ^ 1].0 &= !(new & Cell::BYTES);
        }
        is_entered
    }
}

/// The new cell joins the old one if that is recent, or else takes its place if it has all its bytes.
#[inline(always)]
fn enter(home: &mut Cell, new: u64, must_match: u64, released: Cell) -> bool {
    let old = *home;
    if (old.0 ^ new) & must_match != 0 || old <= released {
        std::hint::cold_path();
        if (old.0 ^ new) & ALIKE | old.0 & !new & Cell::BYTES != 0 {
            return false;
        }
    }
    *home = Cell(new).with(old.bytes());
    true
}

/// Enters the first records for as long as they are quiet accesses, and says how many those are. `now` is the first one's.
#[inline(never)]
pub fn note_all<const IS_LOOSE: bool>(
    entries: &Entries,
    pages: &mut [Box<Page>],
    thread: &mut Thread,
    mut now: Cell,
    records: &[[u64; 2]],
) -> usize {
    let (mut recent, mut rest) = (Recent::of(thread), records);
    while let [record, after @ ..] = rest {
        let (record, address) = (Record(*record), record[0]);
        if record.traits() >= SHAPES.len() {
            break;
        }
        let shape = &SHAPES.as_flattened()[record.traits() * 8 + index(address % 8)];
        let Some(page) = entries.get(address / PAGE_SIZE) else { break };
        let is_done = match pages.get_mut(page) {
            Some(page) => {
                recent.note(&mut page[index(address % PAGE_SIZE / 8)], shape, now, IS_LOOSE)
            }
            None => shape.class != Class::Other,
        };
        if !is_done {
            break;
        }
        (now.0, rest) = (now.0.wrapping_add(Cell::RECORD), after);
    }
    thread.unsure_store = recent.0[1].record();
    records.len() - rest.len()
}

/// Which kinds of access by one thread cannot race with anything in a word.
#[derive(Clone, Copy, Default)]
pub struct Quiet {
    pub loads: bool,
    pub stores: bool,
}

impl Quiet {
    pub const ALL: Self = Self { loads: true, stores: true };

    /// Marks the thread's cells, and gives it the free ones.
    #[inline]
    pub fn mark(self, word: &mut Word, slot: Slot) {
        for (cell, how) in word.iter_mut().zip([Use::Read, Use::Read, Use::Write, Use::Write]) {
            let own = if cell.bytes() == 0 { Cell::new(0, slot, how, 0) } else { *cell };
            let is_quiet = if own.how() == Use::Read { self.loads } else { self.stores };
            *cell = Cell(own.0 | (u64::from(is_quiet & (own.slot() == slot)) * Cell::QUIET));
        }
    }

    #[inline]
    pub fn unmark(word: &mut Word) {
        *word = word.map(|cell| Cell(cell.0 & !Cell::QUIET));
    }
}
