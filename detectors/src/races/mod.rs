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
use hindsight_vmm::{PAGE_SIZE, Replay, SpaceId};

use self::channels::Channels;
pub use self::channels::Syscall;
pub use self::clock::Slot;
use self::shadow::{Cell, Location, Owner, Repeats, Shadow, Use, Word};
pub use self::shadow::{MOST_RECORDS, View};
pub use self::sharing::shares_memory;
use self::sync::SyncObject;
use self::threads::{Thread, Threads};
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
    pub fn of(record: Record, number: u64) -> Self {
        let (is_load, is_store) = (record.kind() != Kind::Store, record.kind() != Kind::Load);
        Self { is_load, is_store, atomicity: record.atomicity(), record: number }
    }
}

/// A bit for each of the bytes, which lie in one word.
#[inline]
fn bytes_of(address: u64, len: u64) -> u8 {
    (((1_u32 << (len % 16)) - 1) << (address % 8)).to_le_bytes()[0]
}

impl Races {
    /// Takes the first records for as long as they are accesses to pages that it has at hand, and says how many those are.
    /// It stops after one that has a conflict. Most of the time goes here.
    #[inline(never)]
    pub fn take_accesses(
        &mut self,
        by: &Accessing<'_>,
        first: u64,
        records: &[[u64; 2]],
    ) -> (usize, Option<Conflict>) {
        let Some(mut known) = self.shadow.known_to(by.view) else { return (0, None) };
        for (index, &record) in records.iter().enumerate() {
            let (record, number) = (Record(record), first + index as u64);
            let (address, len) = (record.value(), record.detail());
            if !record.is_access() {
                return (index, None);
            }
            if record.atomicity() == Atomicity::Library {
                continue;
            }
            let Some(words) = known.words(address, len) else { return (index, None) };
            let touch = Touch::of(record, number);
            if let [word] = words
                && self.threads.renew(word, bytes_of(address, len), by.slot, touch)
            {
                continue;
            }
            let conflict = self.threads.touch_all(words, crate::span(address, len), by.slot, touch);
            if conflict.is_some() {
                return (index + 1, conflict);
            }
        }
        (records.len(), None)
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

    /// The thread's accesses after this record are as one with this. Plain code is held to more, as only it gets reports of all races.
    #[inline]
    fn last_release(&self, slot: Slot, atomicity: Atomicity) -> u64 {
        let Thread { released, unsure_store, .. } = self.all[slot];
        if atomicity == Atomicity::Plain { released.max(unsure_store) } else { released }
    }

    /// Enters the access if it only [repeats](Repeats) one, and says whether it has.
    #[inline(always)]
    fn renew(&mut self, word: &mut Word, bytes: u8, slot: Slot, touch: Touch) -> bool {
        let Touch { is_store, atomicity, record, .. } = touch;
        let (latest, is_unsure) =
            (&mut self.all[slot].unsure_store, atomicity == Atomicity::Unknown);
        *latest = if is_store && is_unsure { record } else { *latest };
        atomicity != Atomicity::Atomic
            && Repeats::new(slot, self.last_release(slot, atomicity))
                .renew(word, bytes, is_store, record)
    }

    /// Checks an access to a range that starts in the first of the words, and enters it there.
    #[inline(never)]
    fn touch_all(
        &mut self,
        words: &mut [Word],
        Range { start: mut at, end }: Range<u64>,
        slot: Slot,
        touch: Touch,
    ) -> Option<Conflict> {
        let mut first = None;
        for word in words {
            let len = (8 - at % 8).min(end - at);
            let bytes = bytes_of(at, len);
            if !self.renew(word, bytes, slot, touch) {
                first = first.or(self.touch_anew(word, bytes, slot, touch));
            }
            at += len;
            if at == end {
                break;
            }
        }
        first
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
            match word.iter_mut().find(|cell| cell.bytes() == 0) {
                Some(free) => *free = new,
                None => make_room(word, new, self.last_release(slot, atomicity)),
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

/// Accesses that no release lies between are as one. Failing that, the one goes whose loss can hide least.
fn make_room(word: &mut Word, new: Cell, released: u64) {
    let is_recent = |cell: Cell| cell.slot() == new.slot() && cell.record() > released;
    let (mut merged, mut other): (_, Option<usize>) = (None, None);
    for index in 0..word.len() {
        let cell = word[index];
        if is_recent(cell) && cell.is_like(new) {
            merged = Some(merged.unwrap_or(new).with(std::mem::take(&mut word[index]).bytes()));
        } else if is_recent(cell)
            && let Some(like) = other.replace(index).filter(|&it| word[it].is_like(cell))
        {
            let earlier = std::mem::take(&mut word[like]);
            word[index] = cell.max(earlier).with(cell.bytes() | earlier.bytes());
        }
    }
    if let Some(free) = word.iter_mut().find(|cell| cell.bytes() == 0) {
        *free = merged.unwrap_or(new);
    } else if let Some(least) = word
        .iter_mut()
        .min_by_key(|it| (it.how() != Use::Read, it.how() == Use::AtomicWrite, it.record()))
        && (least.how() == Use::Read || new.how() != Use::Read)
    {
        *least = new;
    }
}
