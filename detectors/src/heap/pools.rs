//! The blocks of allocators that the user has named.
//!
//! They are cut from memory that stays accessible, since other functions of such an allocator may hand it out too. So
//! only a freed block is poisoned, and a **guard** after each live one for as long as nothing else lies there.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Heap, Known};
use crate::span;

const ALIGNMENT: u64 = 8;

#[derive(Clone, Copy)]
struct Piece {
    known: Known,
    guard_end: u64,
    pool: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Pools {
    /// By their starts. None overlaps another, or its guard.
    pieces: BTreeMap<u64, Piece>,
    /// Some may have gone since.
    by_pool: FxHashMap<u64, Vec<u64>>,
}

impl Piece {
    fn poisoned(&self) -> Range<u64> {
        let range = self.known.range();
        (if self.known.freed == 0 { range.end } else { range.start })..self.guard_end
    }
}

impl Pools {
    /// The piece that has this address, or whose guard has.
    fn around(&self, address: u64) -> Option<&Piece> {
        self.pieces
            .range(..=address)
            .next_back()
            .map(|(_, piece)| piece)
            .filter(|it| address < it.guard_end)
    }

    pub(super) fn known_around(&self, address: u64) -> Option<Known> {
        self.around(address).map(|piece| piece.known)
    }

    /// The end of the piece that has this address.
    #[inline]
    pub fn end_of(&self, address: u64) -> Option<u64> {
        if self.pieces.is_empty() {
            return None;
        }
        self.around(address).map(|piece| piece.known.range().end).filter(|&end| address < end)
    }

    /// The memory has gone, with whatever was poisoned in it.
    #[inline]
    pub fn drop_within(&mut self, range: Range<u64>) {
        if !self.pieces.is_empty() {
            self.pieces.extract_if(range, |_, _| true).for_each(drop);
        }
    }
}

impl Heap {
    pub fn allocate_piece(&mut self, start: u64, len: u64, pool: Option<u64>, record: u64) {
        let range = span(start, len);
        match self.pools.around(range.start).copied() {
            Some(before) if before.known.range().end <= start && before.known.start < start => {
                self.shorten_guard(before, start);
            }
            overlapped => overlapped.iter().for_each(|it| self.forget_piece(it.known.start)),
        }
        while let Some((&overlapped, _)) = self.pools.pieces.range(range.clone()).next() {
            self.forget_piece(overlapped);
        }
        // An old piece may follow it.
        let guard = range.end
            ..range.end.next_multiple_of(ALIGNMENT) + if self.is_partial { 0 } else { ALIGNMENT };
        let next = self.pools.pieces.range(guard.clone()).next().map(|(&next, _)| next);
        // An empty piece has the address of the next.
        if len == 0 && next == Some(start) {
            return;
        }
        let guard_end =
            next.into_iter().chain(self.poison.first(guard.clone())).min().unwrap_or(guard.end);
        self.poison.set(guard.start..guard_end, true);
        let known = Known { start: range.start, len, allocated: record, freed: 0 };
        self.pools.pieces.insert(range.start, Piece { known, guard_end, pool });
        pool.into_iter().for_each(|pool| self.pools.by_pool.entry(pool).or_default().push(start));
    }

    /// Says false if the address is that of a freed piece, or lies inside a live one.
    pub fn free_piece(&mut self, start: u64, record: u64) -> bool {
        match self.pools.pieces.get_mut(&start) {
            Some(Piece { known, .. }) if known.freed == 0 => {
                known.freed = record;
                self.poison.set(known.range(), true);
                true
            }
            Some(_) => false,
            None => self.pools.end_of(start).is_none(),
        }
    }

    /// The piece's free was part of a reallocation that has failed.
    pub fn restore_piece(&mut self, start: u64) {
        if let Some(Piece { known, .. }) = self.pools.pieces.get_mut(&start) {
            known.freed = 0;
            self.poison.set(known.range(), false);
        }
    }

    /// The pool's memory may now serve anything.
    pub fn release_pool(&mut self, pool: u64) {
        for start in self.pools.by_pool.remove(&pool).unwrap_or_default() {
            if self.pools.pieces.get(&start).is_some_and(|piece| piece.pool == Some(pool)) {
                self.forget_piece(start);
            }
        }
    }

    /// The allocator's own library starts an access here. Says whether that is where a next block could start, or in a
    /// freed one, and if so takes it to be the allocator's own business.
    pub fn concede(&mut self, address: u64) -> bool {
        let Some(piece) = self.pools.around(address).copied() else { return false };
        let next = piece.known.range().end.next_multiple_of(ALIGNMENT);
        if piece.known.freed != 0 {
            self.forget_piece(piece.known.start);
        } else if address >= next {
            self.shorten_guard(piece, next);
        }
        piece.known.freed != 0 || address >= next
    }

    fn shorten_guard(&mut self, piece: Piece, guard_end: u64) {
        self.poison.set(guard_end..piece.guard_end, false);
        self.pools.pieces.insert(piece.known.start, Piece { guard_end, ..piece });
    }

    fn forget_piece(&mut self, start: u64) {
        self.pools
            .pieces
            .remove(&start)
            .iter()
            .for_each(|piece| self.poison.set(piece.poisoned(), false));
    }
}
