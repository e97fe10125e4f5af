//! The latest accesses to each word of memory.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_vmm::{Backing, ObjectId, PAGE_SIZE, Replay, SpaceId, UserAddr};

use super::clock::Slot;
use crate::index;
use crate::tlb::Tlb;

pub const MOST_SLOTS: usize = 1 << 12;
pub const MOST_RECORDS: u64 = 1 << 42;
/// Each takes 16 KiB. When there would be more, all are forgotten: that hides races, and makes none up.
const MOST_PAGES: usize = 1 << 18;
/// In a TLB, it stands for a page that no two threads can race on.
const UNWATCHED: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    AtomicWrite,
    Write,
    /// A write of what the thread has just read.
    Update,
}

/// An access to some of a word's bytes, or 0. A later one is greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell(u64);

/// The bits of a cell below its record.
const REST: u64 = (1 << 22) - 1;

pub type Word = [Cell; 4];
type Page = [Word; 512];

impl Cell {
    #[inline]
    pub fn new(record: u64, slot: Slot, how: Use, bytes: u8) -> Self {
        Self(record << 22 | (slot as u64) << 10 | (how as u64) << 8 | u64::from(bytes))
    }

    #[inline]
    pub fn record(self) -> u64 {
        self.0 >> 22
    }

    #[inline]
    pub fn slot(self) -> Slot {
        index(self.0 >> 10) % MOST_SLOTS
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
    pub fn without(self, bytes: u8) -> Self {
        if self.bytes() & !bytes == 0 { Self(0) } else { Self(self.0 & !u64::from(bytes)) }
    }

    /// Whether the two are of one thread, and are both reads, both plain writes or both atomic.
    #[inline]
    pub fn is_like(self, other: Self) -> bool {
        let is_write = |cell: Self| matches!(cell.how(), Use::Write | Use::Update);
        (self.slot() == other.slot())
            & ((self.how() == other.how()) | is_write(self) & is_write(other))
    }

    #[inline]
    pub fn with(self, bytes: u8) -> Self {
        Self(self.0 | u64::from(bytes))
    }
}

/// Tells the accesses that a thread has made before, with no release since. Whatever races with one of those has raced with
/// the earlier one, so it only brings that up to date.
#[derive(Clone, Copy)]
pub struct Repeats {
    slot: u64,
    /// No cell from after the release is as small.
    released: u64,
}

impl Repeats {
    #[inline]
    pub fn new(slot: Slot, released: u64) -> Self {
        Self { slot: Cell::new(0, slot, Use::Read, 0).0, released: released << 22 | REST }
    }

    #[inline(always)]
    pub fn renew(self, word: &mut Word, bytes: u8, is_store: bool, record: u64) -> bool {
        // Text is taken a byte at a time, so an access to less than an `int` may be part of a wider cell.
        let compared = if matches!(bytes, 0x0f | 0xf0) { u8::MAX } else { bytes };
        let (how, either) = if is_store { ((Use::Write as u64) << 8, 1 << 8) } else { (0, 0) };
        let (wanted, mask) =
            (self.slot | how | u64::from(bytes), REST & !0xff & !either | u64::from(compared));
        let is_same =
            |cell: Cell| usize::from((cell.0 & mask == wanted) & (cell.0 > self.released));
        let found = is_same(word[0])
            | is_same(word[1]) << 1
            | is_same(word[2]) << 2
            | is_same(word[3]) << 3;
        word.get_mut(found.trailing_zeros() as usize)
            .map(|cell| cell.0 = record << 22 | cell.0 & REST)
            .is_some()
    }
}

/// What an address leads to, which is the same from every space that shares it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Space(SpaceId),
    Object(ObjectId),
}

pub type Location = (Owner, u64);

/// `None` if nothing can change the memory.
pub fn locate(replay: &Replay, space: SpaceId, address: u64) -> Option<Location> {
    let region = replay.regions(space).ok()?.find(UserAddr(address))?;
    match region.backing {
        Backing::Shared { object, offset } => {
            Some((Owner::Object(object), offset.wrapping_add(address - region.range.start.0)))
        }
        _ => region.protection.write.then_some((Owner::Space(space), address)),
    }
}

/// How one space finds its pages.
#[derive(Default)]
pub struct View {
    tlb: Tlb,
    /// That of the shadow when the TLB was last emptied.
    generation: u64,
    /// It has had two threads at one time.
    pub is_threaded: bool,
}

impl View {
    /// Its mappings have changed.
    pub fn flush(&mut self) {
        self.generation = 0;
    }
}

pub struct Shadow {
    pages: Vec<Box<Page>>,
    unused: Vec<usize>,
    /// By the location of their first bytes.
    known: BTreeMap<Location, usize>,
    /// It rises whenever a page is dropped.
    generation: u64,
}

impl Default for Shadow {
    fn default() -> Self {
        Self { pages: Vec::new(), unused: Vec::new(), known: BTreeMap::new(), generation: 1 }
    }
}

/// The pages that one space's TLB has.
pub struct KnownPages<'a> {
    tlb: &'a Tlb,
    pages: &'a mut [Box<Page>],
}

impl KnownPages<'_> {
    /// Those that hold the bytes, or none if these are not watched. `None` if their page must be looked up, or they have two.
    #[inline(always)]
    pub fn words(&mut self, address: u64, len: u64) -> Option<&mut [Word]> {
        let (page, start) = (self.tlb.get(address / PAGE_SIZE)?, address % PAGE_SIZE);
        let Some(page) = self.pages.get_mut(page) else { return Some(&mut []) };
        page.get_mut(index(start / 8)..index((start + len).div_ceil(8))).filter(|_| len != 0)
    }
}

impl Shadow {
    #[inline]
    pub fn known_to<'a>(&'a mut self, view: &'a View) -> Option<KnownPages<'a>> {
        (view.generation == self.generation)
            .then(|| KnownPages { tlb: &view.tlb, pages: &mut self.pages })
    }

    /// The words from `address` to the end of its page, unless that is not watched.
    #[inline(always)]
    pub fn words(
        &mut self,
        view: &mut View,
        replay: &Replay,
        space: SpaceId,
        address: u64,
    ) -> Option<&mut [Word]> {
        let known =
            view.tlb.get(address / PAGE_SIZE).filter(|_| view.generation == self.generation);
        let page = known
            .unwrap_or_else(|| self.look_up(view, replay, space, address - address % PAGE_SIZE));
        Some(&mut self.pages.get_mut(page)?[index(address % PAGE_SIZE / 8)..])
    }

    #[cold]
    fn look_up(&mut self, view: &mut View, replay: &Replay, space: SpaceId, start: u64) -> usize {
        let location = locate(replay, space, start)
            .filter(|it| view.is_threaded || it.0 != Owner::Space(space));
        let page = location
            .map_or(UNWATCHED, |it| self.known.get(&it).copied().unwrap_or_else(|| self.add(it)));
        if std::mem::replace(&mut view.generation, self.generation) != self.generation {
            view.tlb.flush();
        }
        view.tlb.set(start / PAGE_SIZE, page);
        page
    }

    fn add(&mut self, location: Location) -> usize {
        if self.known.len() == MOST_PAGES {
            self.unused.extend(std::mem::take(&mut self.known).into_values());
            self.generation += 1;
        }
        let page = self.unused.pop().unwrap_or(self.pages.len());
        match self.pages.get_mut(page) {
            Some(old) => old.fill(Word::default()),
            None => self.pages.push(Box::new([Word::default(); _])),
        }
        self.known.insert(location, page);
        page
    }

    /// Shows `visit` each word of the owner's range that has been used, with its address, and then forgets those accesses.
    pub fn clear(&mut self, owner: Owner, range: Range<u64>, mut visit: impl FnMut(u64, &Word)) {
        let first = range.start - range.start % PAGE_SIZE;
        let is_whole = |&(_, start): &Location, page: &mut usize| {
            let part = range.start.max(start)..range.end.min(start.saturating_add(PAGE_SIZE));
            let words = &mut self.pages[*page]
                [index((part.start - start) / 8)..index((part.end - start).div_ceil(8))];
            for (at, word) in (part.start - part.start % 8..).step_by(8).zip(words) {
                if *word != Word::default() {
                    visit(at, &std::mem::take(word));
                }
            }
            // Small blocks come and go too often to empty every TLB for.
            part.end - part.start == PAGE_SIZE && range.end - range.start >= 1 << 20
        };
        let before = self.unused.len();
        self.unused.extend(
            self.known
                .extract_if((owner, first)..(owner, range.end.max(first)), is_whole)
                .map(|it| it.1),
        );
        self.generation += u64::from(self.unused.len() != before);
    }
}
