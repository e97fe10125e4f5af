//! A bit for each byte of an address space, which is set if the program must not touch it.

use std::ops::Range;
use std::rc::Rc;

use hindsight_abi::trace::Record;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::runs::Runs;
use crate::index;
use crate::tlb::Tlb;

const SHIFT: u32 = 16;
const PAGE: u64 = 1 << SHIFT;
/// The two pages that stand for all that are wholly one way.
const CLEAR: usize = 0;
const POISONED: usize = 1;
/// Code that makes fewer accesses between two calls is seldom a loop over a buffer.
const BEFORE_RUNS: usize = 24;
/// How far a run reaches from the access that it is found by, at least and at most.
const SHORTEST_RUN: u64 = 1 << 10;
const LONGEST_RUN: u64 = 1 << 24;
/// How many accesses that are in no run lie between two looks for one, and at least between two searches of the bits.
const BETWEEN_LOOKS: u64 = 100;
const BETWEEN_SEARCHES: u64 = 2000;

/// The last word is all ones, so that an access which runs into the next page never seems clear at first sight.
type Bits = [[u8; 8]; (1 << (SHIFT - 6)) + 1];

fn filled(byte: u8) -> Rc<Bits> {
    let mut bits: Bits = [[byte; 8]; _];
    bits[bits.len() - 1] = [u8::MAX; 8];
    Rc::new(bits)
}

/// A copy shares its pages with the original until either changes them.
#[derive(Clone)]
pub struct Poison {
    pages: Vec<Rc<Bits>>,
    unused: Vec<usize>,
    /// The index of each page that has bits of its own.
    mixed: FxHashMap<u64, usize>,
    /// Which of the others are poisoned.
    whole: RangeSet<u64>,
    tlb: Tlb,
    runs: Runs,
    until_look: u64,
}

impl Default for Poison {
    fn default() -> Self {
        let (unused, mixed, whole, tlb, runs, until_look) = Default::default();
        Self {
            pages: vec![filled(0), filled(u8::MAX)],
            unused,
            mixed,
            whole,
            tlb,
            runs,
            until_look,
        }
    }
}

/// The `len` bits from `first`, which are 1 to 64 and lie in one word.
#[inline]
fn mask(first: u64, len: u64) -> u64 {
    u64::MAX >> (64 - len) << (first % 64)
}

impl Poison {
    #[inline]
    fn page(&mut self, page: u64) -> usize {
        self.tlb.get(page).unwrap_or_else(|| self.look_up(page))
    }

    #[cold]
    fn look_up(&mut self, page: u64) -> usize {
        let whole = || if self.whole.contains(&page) { POISONED } else { CLEAR };
        let found = self.mixed.get(&page).copied().unwrap_or_else(whole);
        self.tlb.set(page, found);
        found
    }

    #[inline(always)]
    pub fn is_clear(&mut self, address: u64, len: u64) -> bool {
        self.is_plainly_clear(address, len) || self.first(crate::span(address, len)).is_none()
    }

    /// The quick test for one instruction's access. It may say false of one that is clear.
    #[inline(always)]
    pub fn is_plainly_clear(&self, address: u64, len: u64) -> bool {
        let bits = self.bits_at(address) >> (address % 8);
        len <= 56 && u64::from(bits.trailing_zeros()) >= len
    }

    /// The bits of the 64 bytes from the multiple of 8 at or before the address, or all ones if they are not at hand.
    #[inline(always)]
    pub fn bits_at(&self, address: u64) -> u64 {
        let Some(page) = self.tlb.get(address >> SHIFT).and_then(|it| self.pages.get(it)) else {
            return u64::MAX;
        };
        let bytes = page.as_flattened()[index(address % PAGE / 8)..].first_chunk();
        bytes.map_or(u64::MAX, |it| u64::from_le_bytes(*it))
    }

    /// How many of the first records are accesses that are plainly clear. Nearly all the time goes here.
    #[inline(always)]
    pub fn count_clear(&mut self, records: &[[u64; 2]]) -> usize {
        let first = records.iter().take(BEFORE_RUNS);
        match first.take_while(|&&record| self.is_clear_access(Record(record))).count() {
            BEFORE_RUNS => BEFORE_RUNS + self.count_clear_by_runs(&records[BEFORE_RUNS..]),
            count => count,
        }
    }

    #[inline(always)]
    fn is_clear_access(&self, record: Record) -> bool {
        record.is_access() && self.is_plainly_clear(record.value(), record.detail())
    }

    #[inline(never)]
    fn count_clear_by_runs(&mut self, records: &[[u64; 2]]) -> usize {
        let (mut left, mut rest) = (self.until_look, records);
        while let [record, after @ ..] = rest {
            let record = Record(*record);
            if !self.runs.covers(record) {
                if !self.is_clear_access(record) {
                    break;
                }
                left = left.checked_sub(1).unwrap_or_else(|| self.look_for_run(record));
            }
            rest = after;
        }
        self.until_look = left;
        records.len() - rest.len()
    }

    /// The access is clear. Says how many more may come before the next look.
    #[cold]
    #[inline(never)]
    fn look_for_run(&mut self, access: Record) -> u64 {
        let (at, known) = (access.value(), self.runs.around(access.value()));
        let is_known = known.is_some();
        let run = known.unwrap_or_else(|| {
            let Range { start, end } = crate::span(at, LONGEST_RUN);
            self.start_of_run(start)..self.first(start..end).unwrap_or(end)
        });
        let len = run.end - run.start;
        if len >= SHORTEST_RUN {
            self.runs.add(access, run);
        }
        if is_known { BETWEEN_LOOKS } else { BETWEEN_SEARCHES.max(len / 16) }
    }

    /// Where the clear bytes before `end` begin.
    fn start_of_run(&mut self, end: u64) -> u64 {
        let (mut start, mut step, mut is_growing) = (end, 1, true);
        while step != 0 {
            let is_clear =
                step <= start.min(LONGEST_RUN) && self.first(start - step..start).is_none();
            start -= if is_clear { step } else { 0 };
            is_growing &= is_clear;
            step = if is_growing { step * 2 } else { step / 2 };
        }
        start
    }

    /// The first poisoned address in the range.
    pub fn first(&mut self, range: Range<u64>) -> Option<u64> {
        let mut at = range.start;
        while at < range.end {
            let (page, end) = (self.page(at >> SHIFT), range.end.min((at | (PAGE - 1)) + 1));
            if page == CLEAR && range.end - end > PAGE << 10 {
                at = self.next_marked(at >> SHIFT)? << SHIFT;
                continue;
            }
            while page != CLEAR && at < end {
                let len = (64 - at % 64).min(end - at);
                let found =
                    u64::from_le_bytes(self.pages[page][index(at % PAGE / 64)]) & mask(at, len);
                if found != 0 {
                    return Some(at - at % 64 + u64::from(found.trailing_zeros()));
                }
                at += len;
            }
            at = end;
        }
        None
    }

    /// The first page after this one that may not be clear. A length may be as long as the address space.
    fn next_marked(&self, page: u64) -> Option<u64> {
        let whole =
            self.whole.overlapping(page + 1..u64::MAX).next().map(|it| it.start.max(page + 1));
        self.mixed.keys().copied().filter(|&it| it > page).chain(whole).min()
    }

    pub fn set(&mut self, range: Range<u64>, is_poisoned: bool) {
        if is_poisoned {
            self.runs.forget(&range);
        }
        let pages = range.start.div_ceil(PAGE)..range.end >> SHIFT;
        if pages.is_empty() {
            return self.set_bits(range, is_poisoned);
        }
        self.set_bits(range.start..pages.start << SHIFT, is_poisoned);
        self.set_bits(pages.end << SHIFT..range.end, is_poisoned);
        if pages.end - pages.start > 1 << 10 {
            self.unused
                .extend(self.mixed.extract_if(|page, _| pages.contains(page)).map(|it| it.1));
            self.tlb.flush();
        } else {
            for page in pages.clone() {
                self.unused.extend(self.mixed.remove(&page));
                self.tlb.set(page, if is_poisoned { POISONED } else { CLEAR });
            }
        }
        if is_poisoned { self.whole.insert(pages) } else { self.whole.remove(pages) }
    }

    fn set_bits(&mut self, range: Range<u64>, is_poisoned: bool) {
        let mut at = range.start;
        while at < range.end {
            let end = range.end.min((at | (PAGE - 1)) + 1);
            let bits = self.own_bits(at >> SHIFT);
            while at < end {
                let len = (64 - at % 64).min(end - at);
                let word = &mut bits[index(at % PAGE / 64)];
                let (old, mask) = (u64::from_le_bytes(*word), mask(at, len));
                *word = (if is_poisoned { old | mask } else { old & !mask }).to_le_bytes();
                at += len;
            }
        }
    }

    fn own_bits(&mut self, page: u64) -> &mut Bits {
        let mut found = self.page(page);
        if found <= POISONED {
            let bits = self.pages[found].clone();
            found = self.unused.pop().unwrap_or(self.pages.len());
            match self.pages.get_mut(found) {
                Some(old) => *old = bits,
                None => self.pages.push(bits),
            }
            self.mixed.insert(page, found);
            self.tlb.set(page, found);
        }
        Rc::make_mut(&mut self.pages[found])
    }
}

#[cfg(test)]
mod tests {
    use hindsight_abi::trace::{Atomicity, Kind};

    use super::*;

    #[test]
    fn it_is_exact_to_the_byte_across_words_and_pages_and_a_copy_goes_its_own_way() {
        let mut poison = Poison::default();
        poison.set(PAGE - 3..5000 * PAGE + 1, true);
        let mut copy = poison.clone();
        poison.set(2 * PAGE - 70..3 * PAGE + 5, false);
        assert!(poison.is_clear(PAGE - 11, 8) && !poison.is_clear(PAGE - 10, 8));
        assert_eq!(poison.first(2 * PAGE - 70..u64::MAX >> 17), Some(3 * PAGE + 5));
        assert_eq!(poison.first(5000 * PAGE..u64::MAX >> 17), Some(5000 * PAGE));
        assert_eq!(poison.first(5000 * PAGE + 1..u64::MAX >> 17), None);
        assert!(poison.is_clear(2 * PAGE - 4, 8) && !copy.is_clear(2 * PAGE - 4, 1));
    }

    #[test]
    fn an_instruction_that_has_got_used_to_a_block_is_still_held_to_it() {
        let tag = Record::tag(0x1234, Kind::Load, Atomicity::Plain, 4, false);
        let (mut poison, block) = (Poison::default(), PAGE + 77..5 * PAGE + 3);
        poison.set(0..9 * PAGE, true);
        poison.set(block.clone(), false);
        let is_clear = |poison: &mut Poison, at| {
            poison.count_clear_by_runs(&[[at, tag]]) == 1 || poison.is_clear(at, 4)
        };
        assert!((0..9).all(|_| is_clear(&mut poison, 2 * PAGE)));
        let covered = (0..9 * PAGE).filter(|&at| poison.runs.covers(Record([at, tag])));
        assert!(covered.eq(block.start..block.end - 3));
        poison.set(3 * PAGE..3 * PAGE + 1, true);
        assert!(!is_clear(&mut poison, 3 * PAGE - 3) && is_clear(&mut poison, 3 * PAGE - 4));
    }
}
