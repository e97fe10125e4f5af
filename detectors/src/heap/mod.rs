//! One address space's heap: its blocks, and the memory between them that only the allocator may touch.
//!
//! The heap is what the allocator has mapped. All of that is poisoned, except for the blocks that the program holds.

mod blocks;
mod explain;
mod leaks;
mod poison;
mod pools;
mod runs;

use std::collections::VecDeque;
use std::hint::black_box;
use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeSet;

use self::blocks::Blocks;
pub use self::leaks::Roots;
use self::poison::Poison;
use self::pools::Pools;
use crate::hooks::Family;
use crate::span;

/// The latest million frees are remembered, in batches that a forked heap shares.
const BATCH: usize = 1 << 10;
const MOST_BATCHES: usize = 1 << 10;
const MANY_FREES: u64 = 256;
const MANY_BLOCKS: usize = 1 << 17;
/// glibc and musl keep at least this many bytes for themselves on either side of a block.
const HEADER: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub len: u64,
    /// The record of its allocation.
    pub allocated: u64,
    /// A hash of that one's stack.
    pub stack: u64,
    pub family: Family,
}

/// A block, live or not, as a report names it.
#[derive(Clone, Copy, Debug)]
struct Known {
    start: u64,
    len: u64,
    allocated: u64,
    /// The record of its free, or 0.
    freed: u64,
}

#[derive(Clone, Default)]
pub struct Heap {
    poison: Poison,
    blocks: Blocks,
    /// The oldest are first.
    freed: VecDeque<Rc<Vec<Known>>>,
    recently_freed: Vec<Known>,
    frees: u64,
    mapped: RangeSet<u64>,
    pools: Pools,
    /// Earlier blocks are a parent's.
    first_record: u64,
    /// It has **old** blocks, from before the recording's start, of which nothing is known.
    is_partial: bool,
}

impl Heap {
    pub fn partial() -> Self {
        Self { is_partial: true, ..Self::default() }
    }

    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// No known block starts at `address`.
    pub fn may_be_old_block(&mut self, address: u64) -> bool {
        self.is_partial && self.poison.is_clear(address, 1)
    }

    /// An old block may have come to lie anywhere between those that are known.
    pub fn forget_gaps(&mut self) {
        (self.poison, self.mapped, self.freed, self.recently_freed, self.pools) =
            Default::default();
    }

    /// The child's, whose first record is this.
    pub fn fork(&self, first_record: u64) -> Self {
        Self { first_record, ..self.clone() }
    }

    #[inline(always)]
    pub fn is_clear(&mut self, address: u64, len: u64) -> bool {
        self.poison.is_clear(address, len)
    }

    /// How many of the first records are accesses that are plainly sound.
    #[inline(always)]
    pub fn count_sound(&mut self, records: &[[u64; 2]]) -> usize {
        self.poison.count_clear(records)
    }

    /// The first byte that one call must not touch if it starts where the range does.
    #[inline(always)]
    pub fn first_bad(&mut self, range: Range<u64>) -> Option<u64> {
        let end = self.pools.end_of(range.start).filter(|end| range.contains(end));
        if self.poison.is_plainly_clear(range.start, range.end - range.start) {
            return end;
        }
        self.poison.first(range).into_iter().chain(end).min()
    }

    /// Other memory has come to lie in the range.
    pub fn map(&mut self, range: Range<u64>, is_allocators: bool) {
        if !range.is_empty() {
            self.pools.drop_within(range.clone());
            self.poison.set(range.clone(), is_allocators);
            if is_allocators { self.mapped.insert(range) } else { self.mapped.remove(range) }
        }
    }

    pub fn allocate(&mut self, start: u64, block: Block, has_headers: bool) {
        let range = span(start, block.len);
        // musl also hands out the ends of libraries' pages, which it has not mapped.
        if has_headers
            && [start.wrapping_sub(1), range.end].iter().any(|&it| self.poison.is_clear(it, 1))
        {
            self.poison.set(
                span(start.saturating_sub(HEADER), block.len.saturating_add(2 * HEADER)),
                true,
            );
        }
        self.poison.set(range, false);
        self.blocks.insert(start, block);
    }

    /// Whether many blocks have been freed since it was last asked, of more than the processor's cache has room for.
    pub fn take_is_freeing_widely(&mut self) -> bool {
        std::mem::take(&mut self.frees) >= MANY_FREES && self.blocks.capacity() >= MANY_BLOCKS
    }

    /// Loads what a free of that block will need.
    #[inline]
    pub fn warm(&self, start: u64) {
        black_box((self.poison.bits_at(start), self.blocks.get(&start).copied()));
    }

    /// Gives the block, if there is one at `start`.
    pub fn free(&mut self, start: u64, record: u64) -> Option<Block> {
        self.frees += 1;
        let block @ Block { len, allocated, .. } = self.blocks.remove(&start)?;
        self.pools.drop_within(span(start, len));
        self.poison.set(span(start, len), true);
        self.recently_freed.push(Known { start, len, allocated, freed: record });
        if self.recently_freed.len() == BATCH {
            self.freed.push_back(Rc::new(std::mem::replace(
                &mut self.recently_freed,
                Vec::with_capacity(BATCH),
            )));
            if self.freed.len() > MOST_BATCHES {
                self.freed.pop_front();
            }
        }
        Some(block)
    }

    /// The free with this record was part of a `realloc` that has failed.
    pub fn restore(&mut self, start: u64, freed: u64) {
        let old = self.freed_blocks().find(|it| it.freed == freed);
        if let Some(Known { len, allocated, .. }) = old {
            self.allocate(start, Block { len, allocated, stack: 0, family: Family::Malloc }, false);
        }
    }

    /// The program has asked how much of the block it may use.
    pub fn resize(&mut self, start: u64, len: u64) {
        if let Some(block) = self.blocks.get_mut(&start).filter(|_| len != 0) {
            let old = std::mem::replace(&mut block.len, len);
            self.poison.set(span(start.saturating_add(old.min(len)), old.abs_diff(len)), len < old);
        }
    }

    /// The latest are first.
    fn freed_blocks(&self) -> impl Iterator<Item = Known> {
        self.freed.iter().flat_map(|batch| batch.iter()).chain(&self.recently_freed).rev().copied()
    }

    fn live_blocks(&self) -> impl Iterator<Item = Known> {
        self.blocks.iter().map(|(&start, it)| Known {
            start,
            len: it.len,
            allocated: it.allocated,
            freed: 0,
        })
    }
}

impl Known {
    fn range(&self) -> Range<u64> {
        span(self.start, self.len)
    }
}
