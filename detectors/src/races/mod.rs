//! Data races, by happens-before as in FastTrack.
//!
//! Order comes from the C library's functions (`sync`), from system calls (`channels`), and from atomic accesses. A load
//! that is atomic is ordered after the store that it reads, as on x86 it always is. One that may be, for lack of debug
//! information, is taken to be: such code is only checked for lost updates.

mod channels;
mod clock;
mod shadow;
mod sharing;
mod sync;
mod threads;

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_abi::trace::{Atomicity, Kind, Record};
use hindsight_vmm::{Replay, SpaceId};

use self::channels::Channels;
pub use self::channels::Syscall;
pub use self::clock::Slot;
use self::shadow::{Cell, Location, Owner, Repeats, Shadow, Use, Word};
pub use self::shadow::{MOST_RECORDS, View};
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

impl Races {
    /// Takes the first records for as long as they are accesses that only [repeat](Repeats) others, and says how many
    /// those are. Most of the time goes here.
    #[inline(never)]
    pub fn take_repeats(&mut self, by: &Accessing<'_>, first: u64, records: &[[u64; 2]]) -> usize {
        let Some(mut known) = self.shadow.known_to(by.view) else { return 0 };
        let repeats = Repeats::new(by.slot, self.threads.all[by.slot].released);
        let mut is_repeat = |record: Record, number| {
            let (address, len) = (record.value(), record.detail());
            match record.atomicity() {
                _ if !record.is_access() => false,
                Atomicity::Library => true,
                Atomicity::Atomic => false,
                _ if len.wrapping_sub(1) >= 8 - address % 8 => false,
                _ => known.word(address).is_some_and(|word| {
                    let (bytes, is_store) =
                        (u8::MAX >> (8 - len) << (address % 8), record.kind() != Kind::Load);
                    word.is_none_or(|word| repeats.renew(word, bytes, is_store, number))
                }),
            }
        };
        records
            .iter()
            .zip(first..)
            .take_while(|&(&record, number)| is_repeat(Record(record), number))
            .count()
    }

    #[inline(always)]
    pub fn access(
        &mut self,
        by: &mut Accessing<'_>,
        address: u64,
        len: u64,
        touch: Touch,
    ) -> Option<Conflict> {
        if len == 0 || address % 8 + len > 8 {
            return self.access_range(by, crate::span(address, len), touch);
        }
        let word = self.shadow.words(by.view, by.replay, by.space, address)?.first_mut()?;
        self.threads.touch(word, u8::MAX >> (8 - len) << (address % 8), by.slot, touch)
    }

    fn access_range(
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
            for word in words {
                let len = (8 - at % 8).min(range.end - at);
                first = first.or(self.threads.touch(
                    word,
                    u8::MAX >> (8 - len) << (at % 8),
                    by.slot,
                    touch,
                ));
                at += len;
                if at == range.end {
                    break;
                }
            }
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
            let mut plain =
                word.iter().filter(|it| it.bytes() != 0 && it.how() != Use::AtomicWrite);
            first = first.or(plain
                .find(|&&cell| !threads.is_ordered(cell, by.slot))
                .map(|&cell| Conflict(cell)));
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

    /// Checks an access to some bytes of a word, and enters it there.
    #[inline(always)]
    fn touch(&mut self, word: &mut Word, bytes: u8, slot: Slot, touch: Touch) -> Option<Conflict> {
        let is_repeat = touch.atomicity != Atomicity::Atomic
            && Repeats::new(slot, self.all[slot].released).renew(
                word,
                bytes,
                touch.is_store,
                touch.record,
            );
        if is_repeat { None } else { self.touch_anew(word, bytes, slot, touch) }
    }

    #[inline(never)]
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
            self.enter(word, Cell::new(record, slot, how, bytes));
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

    #[inline]
    fn enter(&self, word: &mut Word, new: Cell) {
        match word.iter_mut().find(|cell| cell.bytes() == 0) {
            Some(free) => *free = new,
            None => self.make_room(word, new),
        }
    }

    /// Accesses that no release lies between are as one. Failing that, the one goes whose loss can hide least.
    fn make_room(&self, word: &mut Word, new: Cell) {
        let released = self.all[new.slot()].released;
        if let Some(like) =
            word.iter_mut().find(|cell| cell.is_like(new) && cell.record() > released)
        {
            *like = new.with(like.bytes());
        } else if let Some(least) = word
            .iter_mut()
            .min_by_key(|it| (it.how() != Use::Read, it.how() == Use::AtomicWrite, it.record()))
            && (least.how() == Use::Read || new.how() != Use::Read)
        {
            *least = new;
        }
    }
}
