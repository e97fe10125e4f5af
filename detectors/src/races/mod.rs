//! Data races, by happens-before as in FastTrack.
//!
//! Order comes from the C library's functions (`sync`), from system calls (`channels`), and from atomic accesses. A load
//! that is atomic is ordered after the store that it reads, as on x86 it always is. One that may be, for lack of debug
//! information, is taken to be: such code is only checked for lost updates.

mod cell;
mod channels;
mod clock;
mod quiet;
mod shadow;
mod sharing;
mod sync;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_abi::trace::{Atomicity, Kind, Record};
use hindsight_vmm::{PAGE_SIZE, Replay, SpaceId};

pub use self::cell::MOST_RECORDS;
use self::cell::{Cell, Use, Word, bytes_of};
use self::channels::Channels;
pub use self::channels::Syscall;
pub use self::clock::Slot;
use self::quiet::{Home, Quiet, Recent, Shape};
pub use self::shadow::View;
use self::shadow::{Location, Owner, Shadow};
pub use self::sharing::shares_memory;
use self::sync::SyncObject;
use self::threads::Threads;
use crate::finding::{Access, Finding, Problem, Role};

/// A store this few records after a load of the same bytes is taken to depend on it.
const UPDATE_SPAN: u64 = 4;

#[derive(Default)]
pub struct Races {
    threads: Threads,
    shadow: Shadow,
    objects: BTreeMap<Location, SyncObject>,
    channels: Channels,
}

/// A running thread, as the detector needs it.
pub struct Accessing<'a> {
    pub replay: &'a Replay,
    pub space: SpaceId,
    pub view: &'a mut View,
    pub slot: Slot,
}

/// The earlier of two accesses that race.
#[derive(Clone, Copy)]
pub struct Conflict(Cell);

#[derive(Clone, Copy)]
pub struct Touch {
    pub is_load: bool,
    pub is_store: bool,
    pub atomicity: Atomicity,
    pub record: u64,
}

impl Touch {
    /// That of an instruction's access.
    #[inline]
    pub const fn of(record: Record, number: u64) -> Self {
        let is_load = !matches!(record.kind(), Kind::Store);
        let is_store = !matches!(record.kind(), Kind::Load);
        Self { is_load, is_store, atomicity: record.atomicity(), record: number }
    }
}

impl Races {
    /// Takes the first records for as long as they are [quiet] accesses, and says how many those are.
    #[inline]
    pub fn take_quiet(&mut self, by: &Accessing<'_>, first: u64, records: &[[u64; 2]]) -> usize {
        let Some((entries, pages)) = self.shadow.known_to(by.view) else { return 0 };
        let now = Cell::new(first, by.slot, Use::Read, 0);
        let note_all =
            if self.threads.has_plain { quiet::note_all::<false> } else { quiet::note_all::<true> };
        note_all(entries, pages, &mut self.threads.all[by.slot], now, records)
    }

    pub fn access(
        &mut self,
        by: &mut Accessing<'_>,
        range: Range<u64>,
        touch: Touch,
    ) -> Option<Conflict> {
        let (mut at, mut first) = (range.start, None);
        while at < range.end {
            let Some(words) = self.shadow.words(by.view, by.replay, by.space, at) else {
                // It faults where nothing is mapped, whatever length it was given.
                let region = by
                    .replay
                    .regions(by.space)
                    .ok()
                    .and_then(|all| all.find(hindsight_vmm::UserAddr(at)));
                at = region.map_or(range.end, |region| region.range.end.0);
                continue;
            };
            let end = range.end.min((at | (PAGE_SIZE - 1)).saturating_add(1));
            first = first.or(self.threads.touch_all(words, at..end, by.slot, touch));
            at = end;
        }
        first
    }

    /// A block is freed, which counts as a write of it all. Its next user starts afresh.
    pub fn free(&mut self, by: &Accessing<'_>, range: Range<u64>) -> Option<Conflict> {
        let (threads, mut first) = (&self.threads, None);
        self.objects
            .extract_if(
                (Owner::Space(by.space), range.start)..(Owner::Space(by.space), range.end),
                |_, _| true,
            )
            .for_each(drop);
        self.shadow.clear(Owner::Space(by.space), range, |_, word| {
            let plain = word.iter().filter(|it| it.bytes() != 0 && it.how() != Use::AtomicWrite);
            let unordered = plain.copied().filter(|&cell| !threads.is_ordered(cell, by.slot));
            first = first.or(unordered.max_by_key(|&it| (it.how() != Use::Read, it)).map(Conflict));
        });
        first
    }

    /// Other memory has come to lie in the range.
    pub fn forget(&mut self, space: SpaceId, range: Range<u64>) {
        let owner = Owner::Space(space);
        self.objects
            .extract_if((owner, range.start)..(owner, range.end.max(range.start)), |_, _| true)
            .for_each(drop);
        self.shadow.clear(owner, range, |_, _| {});
    }
}

impl Conflict {
    pub fn explain(self, access: &Access<'_>) -> Finding {
        let earlier = if self.0.how() == Use::Read { "read" } else { "write" };
        Finding {
            problem: Problem::DataRace,
            record: access.record,
            accessor: access.accessor(),
            message: format!(
                "{}, which nothing orders after another thread's {earlier}",
                access.text()
            ),
            related: vec![(Role::OtherAccess, self.0.record())],
            count: 1,
        }
    }
}

impl Threads {
    #[inline]
    fn is_ordered(&self, cell: Cell, slot: Slot) -> bool {
        cell.slot() == slot || cell.record() <= self.all[slot].clock.get(cell.slot())
    }

    /// Checks an access to a range that starts in the first of the words, and enters it there.
    #[inline]
    fn touch_all(
        &mut self,
        words: &mut [Word],
        Range { start: mut at, end }: Range<u64>,
        slot: Slot,
        touch: Touch,
    ) -> Option<Conflict> {
        self.has_plain |= touch.atomicity == Atomicity::Plain;
        if touch.is_store && touch.atomicity == Atomicity::Unknown {
            self.all[slot].unsure_store = touch.record;
        }
        let (mut recent, mut first) = (Recent::of(&self.all[slot]), None);
        let (whole, now) =
            (Shape::new(u8::MAX, touch), Cell::new(touch.record, slot, Use::Read, 0));
        for word in words {
            let len = (8 - at % 8).min(end - at);
            let bytes = bytes_of(at, len);
            if *word == Word::default() {
                Quiet::ALL.mark(word, slot);
            }
            let shape = if len == 8 { whole } else { Shape::new(bytes, touch) };
            if !recent.note(word, &shape, now, !self.has_plain) {
                first = first.or(self.touch_word(word, bytes, slot, touch));
                recent = Recent::of(&self.all[slot]);
            }
            at += len;
            if at == end {
                break;
            }
        }
        first
    }

    #[inline(never)]
    fn touch_word(
        &mut self,
        word: &mut Word,
        bytes: u8,
        slot: Slot,
        touch: Touch,
    ) -> Option<Conflict> {
        let Touch { is_store, atomicity, record, .. } = touch;
        Quiet::unmark(word);
        if atomicity == Atomicity::Atomic {
            return self.touch_anew(word, bytes, slot, touch);
        }
        let thread = &self.all[slot];
        // The second half of a lost update is ordered, by its first.
        let is_updating = thread.overwritten.is_some_and(|it| it.0 + UPDATE_SPAN >= record);
        let mut quiet = Quiet { loads: true, stores: !is_updating };
        for &cell in &*word {
            let is_harmless = self.is_ordered(cell, slot) & (cell.how() != Use::AtomicWrite);
            quiet.loads &= is_harmless | (cell.how() == Use::Read);
            quiet.stores &= is_harmless;
        }
        let (how, is_quiet) =
            if is_store { (Use::Write, quiet.stores) } else { (Use::Read, quiet.loads) };
        let new = Cell::new(record, slot, how, bytes);
        let is_repeat = !is_quiet && cell::renew(word, new, thread.last_release(atomicity));
        let conflict = if is_repeat { None } else { self.touch_anew(word, bytes, slot, touch) };
        quiet.mark(word, slot);
        conflict
    }

    #[inline]
    fn touch_anew(
        &mut self,
        word: &mut Word,
        bytes: u8,
        slot: Slot,
        touch: Touch,
    ) -> Option<Conflict> {
        let Touch { is_load, is_store, atomicity, record } = touch;
        let read = self.all[slot]
            .overwritten
            .take_if(|_| is_store)
            .filter(|it| it.0 + UPDATE_SPAN >= record);
        let read =
            read.map(|it| it.1).filter(|cell| word.contains(cell) && cell.bytes() & bytes != 0);
        let (mut is_atomic, mut is_update) = (atomicity == Atomicity::Atomic, is_load && is_store);
        let (mut unordered_write, mut unordered_read) = (None, None);
        for cell in word.iter_mut().filter(|cell| cell.bytes() & bytes != 0) {
            let (is_ordered, is_read) = (self.is_ordered(*cell, slot), cell.how() == Use::Read);
            // A word that anything has used atomically is one that threads synchronize by.
            is_atomic |= cell.how() == Use::AtomicWrite;
            is_update |= is_read && cell.slot() == slot && cell.record() + UPDATE_SPAN >= record;
            if !is_ordered {
                let latest = if is_read { &mut unordered_read } else { &mut unordered_write };
                *latest = Some(*cell).max(*latest);
            }
            if is_store || is_ordered && is_read {
                *cell = cell.without(bytes);
            }
        }
        let how = match (is_store, is_atomic) {
            (true, true) => Use::AtomicWrite,
            (true, false) if is_update => Use::Update,
            (true, false) => Use::Write,
            (false, _) => Use::Read,
        };
        if is_store || !is_atomic {
            let new = Cell::new(record, slot, how, bytes);
            if let Some(place) = cell::insert(word, new, self.all[slot].last_release(atomicity)) {
                word.swap(place, Home::of(bytes, is_store) as usize);
            }
        }
        if atomicity == Atomicity::Plain && !is_atomic {
            return unordered_write.or(unordered_read.filter(|_| is_store)).map(Conflict);
        }

        // All that is left to report is an update that can be lost, which is one in two steps.
        let rival = unordered_write.filter(|cell| match atomicity {
            Atomicity::Plain => cell.how() == Use::AtomicWrite,
            Atomicity::Atomic => cell.how() == Use::Update && is_store,
            _ => cell.how() == Use::Update && !is_atomic,
        });
        if how == Use::AtomicWrite {
            self.all[slot].released = record;
        }
        if let Some(write) = unordered_write.filter(|_| is_load) {
            self.all[slot].overwritten = rival.filter(|_| !is_store).map(|cell| (record, cell));
            self.acquire_from(slot, write.slot(), write.record());
        }
        match atomicity {
            Atomicity::Atomic => rival,
            _ => rival.filter(|_| is_load && is_store).or(read),
        }
        .map(Conflict)
    }
}
