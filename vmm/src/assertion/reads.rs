//! The program's memory that one evaluation read, in the order in which it did.
//!
//! A check that prints or allocates reads much that it does not check. So the C library's loads count
//! in full only if it returns without storing anything more, as `memcmp` and `strlen` do.

use std::collections::BTreeMap;

use hindsight_abi::undo::{CONTINUED_MARK, LIBRARY_MARK, LOAD_MARK};
use hindsight_replay_log::AddrRange;
use rustc_hash::FxHashMap;

/// When a body has used this many words, the older half are forgotten.
const MOST_WORDS: usize = 1 << 21;
/// Stands for the order of a byte that the body wrote itself.
const OWN: u32 = u32::MAX;
const MOST_UNDECIDED: usize = 1 << 12;

#[derive(Clone, Copy, Default)]
struct Word {
    bytes: [u8; 8],
    /// For each byte, the number of the last load that read it, or zero.
    order: [u32; 8],
}

/// One entry of the undo log.
#[derive(Clone, Copy)]
pub struct Access {
    pub address: u64,
    pub len: usize,
    pub marks: u8,
    /// What the memory held before.
    pub bytes: [u8; 8],
}

#[derive(Default)]
pub struct Reads {
    pub checked: Loads,
    pub incidental: Loads,
    /// The library's loads since its last store.
    undecided: Vec<Access>,
    /// The condition is decided. What is read for its message does not count.
    is_closed: bool,
    /// The memory that `VASSERT_AT` names.
    pub named: Option<AddrRange>,
    pub has_held: bool,
    /// Those that it took.
    pub ticks: u64,
}

impl Reads {
    pub fn add(&mut self, access: Access) {
        if self.is_closed {
            return;
        }
        let (is_load, is_library) =
            (access.marks & LOAD_MARK != 0, access.marks & LIBRARY_MARK != 0);
        if is_library && !is_load {
            self.undecided.drain(..).for_each(|load| self.incidental.load(load));
        } else if !is_library || self.undecided.len() >= MOST_UNDECIDED {
            self.undecided.drain(..).for_each(|load| self.checked.load(load));
        }
        match (is_load, is_library) {
            (true, true) => self.undecided.push(access),
            (true, false) => self.checked.load(access),
            (false, _) => [&mut self.checked, &mut self.incidental]
                .into_iter()
                .for_each(|loads| loads.store(access)),
        }
    }

    pub fn close(&mut self) {
        self.undecided.drain(..).for_each(|load| self.checked.load(load));
        self.is_closed = true;
    }
}

#[derive(Default)]
pub struct Loads {
    words: FxHashMap<u64, Word>,
    loads: u32,
}

impl Loads {
    fn load(&mut self, Access { address, len, marks, bytes }: Access) {
        let continues = marks & CONTINUED_MARK != 0;
        self.loads = self.loads.saturating_add(u32::from(!continues)).min(OWN - 1);
        let number = self.loads;
        self.each(address, len, |word, place, offset| {
            if word.order[place] != OWN {
                (word.order[place], word.bytes[place]) = (number, bytes[offset]);
            }
        });
    }

    fn store(&mut self, Access { address, len, .. }: Access) {
        self.each(address, len, |word, place, _| {
            if word.order[place] == 0 {
                word.order[place] = OWN;
            }
        });
    }

    /// What the byte at `address` held, if it was read.
    pub fn byte(&self, address: u64) -> Option<u8> {
        let (word, place) = (self.words.get(&(address / 8))?, crate::index(address % 8));
        (!matches!(word.order[place], 0 | OWN)).then_some(word.bytes[place])
    }

    /// The last `most` loads that read a wanted byte, latest first, each narrowed to those bytes.
    pub fn latest(&self, most: usize, is_wanted: impl Fn(u64, u8) -> bool) -> Vec<AddrRange> {
        let mut loads: BTreeMap<u32, (u64, u64)> = BTreeMap::new();
        for (&number, word) in &self.words {
            for (address, (order, byte)) in
                (number * 8..).zip(word.order.into_iter().zip(word.bytes))
            {
                let is_late = loads.len() < most || loads.range(..=order).next().is_some();
                if !matches!(order, 0 | OWN) && is_late && is_wanted(address, byte) {
                    let (first, last) = loads.entry(order).or_insert((address, address));
                    (*first, *last) = (address.min(*first), address.max(*last));
                    if loads.len() > most {
                        loads.pop_first();
                    }
                }
            }
        }
        loads.into_values().rev().map(|(first, last)| AddrRange::new(first, last + 1)).collect()
    }

    /// Gives each byte's word, its place there, and its offset from `address`.
    fn each(&mut self, address: u64, len: usize, mut visit: impl FnMut(&mut Word, usize, usize)) {
        if self.words.len() >= MOST_WORDS {
            self.forget_older_half();
        }
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let (word, first) = (self.words.entry(at / 8).or_default(), crate::index(at % 8));
            let count = (8 - first).min(len - done);
            (0..count).for_each(|step| visit(word, first + step, done + step));
            done += count;
        }
    }

    fn forget_older_half(&mut self) {
        let age = |word: &Word| word.order.into_iter().filter(|&order| order != OWN).max();
        let mut ages: Vec<Option<u32>> = self.words.values().map(age).collect();
        let median = *ages.select_nth_unstable(MOST_WORDS / 2).1;
        self.words.retain(|_, word| age(word) > median);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_come_latest_first_without_what_the_body_wrote_or_read_for_its_message() {
        let mut reads = Reads::default();
        let access =
            |address, len, marks| Access { address, len, marks, bytes: [1, 2, 3, 4, 5, 6, 7, 8] };
        for (address, len, marks) in [
            (0x106, 4, LOAD_MARK),
            (0x500, 8, LOAD_MARK | LIBRARY_MARK),
            (0x200, 8, LIBRARY_MARK),
            (0x200, 8, LOAD_MARK),
            (0x300, 8, LOAD_MARK | LIBRARY_MARK),
            (0x308, 8, LOAD_MARK | LIBRARY_MARK | CONTINUED_MARK),
        ] {
            reads.add(access(address, len, marks));
        }
        reads.close();
        reads.add(access(0x400, 1, LOAD_MARK));
        assert_eq!(reads.incidental.latest(9, |_, _| true), [AddrRange::new(0x500, 0x508)]);
        let reads = reads.checked;
        let all = [AddrRange::new(0x300, 0x310), AddrRange::new(0x106, 0x10a)];
        assert_eq!(reads.latest(9, |_, _| true), all);
        assert_eq!(reads.latest(1, |_, _| true), all[..1]);
        assert_eq!(
            reads.latest(9, |at, byte| at < 0x200 && byte == 3),
            [AddrRange::new(0x108, 0x109)]
        );
        assert_eq!((reads.byte(0x109), reads.byte(0x200)), (Some(4), None));
    }
}
