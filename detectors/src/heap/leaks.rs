//! The blocks that nothing points to when a process ends.
//!
//! Any aligned word counts as a pointer, even one into the middle of a block. So a leak may be missed, and what is
//! reported is one unless the program disguises its pointers.

use std::ops::Range;

use hindsight_vmm::{Backing, ObjectId, PAGE_SIZE, Replay, SpaceId, UserAddr, VmmError};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::{Block, Heap};
use crate::{index, span};

/// Memory is read in pieces of this size, of which this many are kept.
const CHUNK: u64 = 1 << 16;
const MOST_CHUNKS: usize = 1 << 11;
/// Reading a shared mapping fills its holes, so a longer one is left out.
const LONGEST_SHARED: u64 = 1 << 28;

/// Where pointers may be besides the program's mappings, and where in those they may not.
#[derive(Default)]
pub struct Roots {
    pub registers: Vec<u64>,
    /// The parts of stacks that no frame has.
    pub dead: Vec<Range<u64>>,
    /// The files that have the C library, whose data points to the header after a block.
    pub libc: Vec<ObjectId>,
}

pub struct Leak {
    pub block: Block,
    /// The bytes of the lost blocks that it points to.
    pub indirect: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unseen,
    Reached,
    /// It is lost, with this many bytes behind it.
    Leader(u64),
    Follower,
}

struct Search<'a> {
    replay: &'a Replay,
    space: SpaceId,
    /// What has ever been stored to. The rest holds no pointer to a block.
    written: RangeSet<u64>,
    chunks: FxHashMap<u64, Vec<u8>>,
    /// In order of address.
    ranges: Vec<Range<u64>>,
    states: Vec<State>,
}

impl Heap {
    /// The lost blocks that no other lost block points to, or one of each cycle, in order of allocation.
    pub fn find_leaks(
        &mut self,
        replay: &Replay,
        space: SpaceId,
        roots: &Roots,
    ) -> Result<Vec<Leak>, VmmError> {
        if self.blocks.values().all(|block| block.allocated < self.first_record) {
            return Ok(Vec::new());
        }
        let mut blocks: Vec<(u64, Block)> =
            self.blocks.iter().map(|(&start, &it)| (start, it)).collect();
        blocks.sort_unstable_by_key(|&(start, _)| start);
        let mut search = Search {
            replay,
            space,
            written: written(replay, space)?,
            chunks: FxHashMap::default(),
            ranges: blocks.iter().map(|(start, block)| span(*start, block.len)).collect(),
            states: vec![State::Unseen; blocks.len()],
        };
        let found = self.find_roots(&mut search, roots)?;
        search.spread(found, State::Reached)?;

        let mut lost: Vec<usize> =
            (0..blocks.len()).filter(|&it| search.states[it] == State::Unseen).collect();
        lost.sort_unstable_by_key(|&it| blocks[it].1.allocated);
        for &leader in &lost {
            if search.states[leader] == State::Unseen {
                search.states[leader] = State::Follower;
                let first = search
                    .pointers_in(search.ranges[leader].clone())?
                    .into_iter()
                    .map(|it| it.1)
                    .collect();
                search.states[leader] = State::Leader(search.spread(first, State::Follower)?);
            }
        }
        let leaks = lost.into_iter().filter_map(|it| match (blocks[it].1, search.states[it]) {
            (block, State::Leader(indirect)) if block.allocated >= self.first_record => {
                Some(Leak { block, indirect })
            }
            _ => None,
        });
        Ok(leaks.collect())
    }

    /// The blocks that are pointed to from outside the heap.
    fn find_roots(
        &mut self,
        search: &mut Search<'_>,
        roots: &Roots,
    ) -> Result<Vec<usize>, VmmError> {
        let mut found: Vec<usize> =
            roots.registers.iter().filter_map(|&it| search.block_at(it)).collect();
        let mut outside = search.written.clone();
        let excluded = self.mapped.iter().chain(&roots.dead).filter(|range| !range.is_empty());
        excluded.for_each(|range| outside.remove(range.clone()));
        let regions = search.replay.regions(search.space)?;
        for range in outside {
            for (at, block) in search.pointers_in(range)? {
                let object = regions.find(UserAddr(at)).and_then(|region| region.object());
                let header = next_header(&search.ranges[block]);
                let is_to_header = search.word(at)? == header
                    && (object.is_some_and(|(object, _)| roots.libc.contains(&object))
                        || self.is_partial && search.is_in_old_arena(at, header)?);
                let is_in_heap = search.block_at(at).is_some() || !self.poison.is_clear(at, 8);
                found.extend((!is_to_header && !is_in_heap).then_some(block));
            }
        }
        Ok(found)
    }
}

/// Where glibc's next chunk starts, which may be in the block's last eight bytes.
fn next_header(block: &Range<u64>) -> u64 {
    block.start + (block.end - block.start + 8).next_multiple_of(16).max(32) - 16
}

fn written(replay: &Replay, space: SpaceId) -> Result<RangeSet<u64>, VmmError> {
    let mut all = RangeSet::new();
    for (region, runs) in replay.written_runs(space)? {
        let is_shared = matches!(region.backing, Backing::Shared { .. });
        if is_shared && region.protection.write && region.range.len() <= LONGEST_SHARED {
            all.insert(region.range.start.0..region.range.end.0);
        }
        runs.into_iter().filter(|run| !run.is_empty()).for_each(|run| all.insert(run));
    }
    Ok(all)
}

impl Search<'_> {
    fn block_at(&self, address: u64) -> Option<usize> {
        if !(self.ranges.first()?.start..=self.ranges.last()?.end).contains(&address) {
            return None;
        }
        let found = self.ranges.partition_point(|range| range.start <= address).checked_sub(1)?;
        (address < self.ranges[found].end || address == self.ranges[found].start).then_some(found)
    }

    /// Gives `state` to these blocks and all that they lead to, unless they are reached. Gives their bytes.
    fn spread(&mut self, mut pending: Vec<usize>, state: State) -> Result<u64, VmmError> {
        let mut bytes = 0;
        while let Some(block) = pending.pop() {
            let range = self.ranges[block].clone();
            match self.states[block] {
                State::Reached | State::Follower => continue,
                State::Leader(behind) => bytes += behind,
                State::Unseen => {
                    pending.extend(self.pointers_in(range.clone())?.into_iter().map(|it| it.1))
                }
            }
            self.states[block] = state;
            bytes += range.end - range.start;
        }
        Ok(bytes)
    }

    /// The address of each, and the block that it points to.
    fn pointers_in(&mut self, range: Range<u64>) -> Result<Vec<(u64, usize)>, VmmError> {
        let mut found = Vec::new();
        let runs = self
            .written
            .overlapping(&range)
            .map(|run| run.start.max(range.start)..run.end.min(range.end));
        for run in runs.collect::<Vec<_>>() {
            let (mut at, end) = (run.start.next_multiple_of(8), run.end - run.end % 8);
            while at < end {
                let (base, part_end) = (self.load(at)?, end.min((at | (CHUNK - 1)) + 1));
                let words =
                    self.chunks[&base][index(at - base)..index(part_end - base)].as_chunks().0;
                let pointers = (at..).step_by(8).zip(words);
                found.extend(pointers.filter_map(|(at, word)| {
                    Some((at, self.block_at(u64::from_le_bytes(*word))?))
                }));
                at = part_end;
            }
        }
        Ok(found)
    }

    /// Whether the word at `at`, which points to `header`, is glibc's own in an arena that was mapped before the recording's
    /// start. It then lies in the state that follows a thread's `heap_info`, or links two free chunks both ways.
    fn is_in_old_arena(&mut self, at: u64, header: u64) -> Result<bool, VmmError> {
        const HEAP_ALIGNMENT: u64 = 64 << 20;
        const LONGEST_HEAP_INFO: u64 = 48;
        const STATE_LEN: u64 = 2200;
        /// `fd` and `bk`, and `fd_nextsize` and `bk_nextsize`: the offset of each, and of the one that points back.
        const LINKS: [(u64, u64); 4] = [(16, 24), (24, 16), (32, 40), (40, 32)];
        let heap = at - at % HEAP_ALIGNMENT;
        let state = self.word(heap)?;
        let mut is_own = (heap + 1..=heap + LONGEST_HEAP_INFO).contains(&state)
            && (state..state + STATE_LEN).contains(&at);
        for (link, back) in LINKS.into_iter().filter(|_| header.is_multiple_of(8)) {
            is_own = is_own || self.word(header + back)? == at.wrapping_sub(link);
        }
        Ok(is_own)
    }

    fn word(&mut self, at: u64) -> Result<u64, VmmError> {
        let base = self.load(at)?;
        Ok(u64::from_le_bytes(self.chunks[&base][index(at - base)..].as_chunks().0[0]))
    }

    /// Reads the chunk that has this address, and gives its start.
    fn load(&mut self, at: u64) -> Result<u64, VmmError> {
        let base = at - at % CHUNK;
        if self.chunks.contains_key(&base) {
            return Ok(base);
        }
        let mut bytes = vec![0; index(CHUNK)];
        for run in self.written.overlapping(base..base + CHUNK) {
            let (mut at, end) = (run.start.max(base), run.end.min(base + CHUNK));
            while at < end {
                at += self.replay.read(
                    self.space,
                    UserAddr(at),
                    &mut bytes[index(at - base)..index(end - base)],
                )? as u64;
                let region = self.replay.regions(self.space)?.find(UserAddr(at));
                if at < end && region.is_some_and(|it| it.backing == Backing::Anonymous) {
                    self.replay.read_protected(
                        self.space,
                        at,
                        &mut bytes[index(at - base)..][..index(PAGE_SIZE)],
                    )?;
                }
                at += PAGE_SIZE;
            }
        }
        if self.chunks.len() == MOST_CHUNKS {
            self.chunks.clear();
        }
        self.chunks.insert(base, bytes);
        Ok(base)
    }
}
