//! The latest accesses to each word of memory.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_vmm::{Backing, ObjectId, PAGE_SIZE, Replay, SpaceId, UserAddr};

use super::cell::Word;
use crate::index;
use crate::tlb::{Entries, Tlb};

/// Each takes 16 KiB. When there would be more, all are forgotten: that hides races, and makes none up.
const MOST_PAGES: usize = 1 << 18;
/// In a TLB, it stands for a page that no two threads can race on.
const UNWATCHED: usize = usize::MAX;

pub type Page = [Word; 512];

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

impl Shadow {
    /// The view's TLB, unless that is out of date, and what it leads to. It leads past their end for a page that is not watched.
    #[inline]
    pub fn known_to<'a>(
        &'a mut self,
        view: &'a View,
    ) -> Option<(&'a Entries, &'a mut [Box<Page>])> {
        (view.generation == self.generation).then(|| (&*view.tlb, &mut self.pages[..]))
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
