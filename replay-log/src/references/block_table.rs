//! Where blocks with known hashes lie, in a fixed amount of memory. It forgets the oldest.

const WAYS: usize = 4;

/// The halves of a hash, and a place. The newest comes first.
type Set = [[u64; 3]; WAYS];

pub struct BlockTable {
    /// Empty until it is needed, and then untouched zeros.
    sets: Vec<Set>,
    set_count: usize,
}

impl BlockTable {
    pub fn new(blocks: usize) -> Self {
        Self { sets: Vec::new(), set_count: blocks / WAYS }
    }

    pub fn get(&self, hash: u128) -> Option<u64> {
        let set = self.sets.get(self.set_of(hash))?;
        let found = set.iter().find(|entry| entry[..2] == halves(hash))?;
        found[2].checked_sub(1)
    }

    pub fn insert(&mut self, hash: u128, place: u64) {
        if self.sets.is_empty() {
            self.sets = vec![[[0; 3]; WAYS]; self.set_count];
        }
        let (number, [low, high]) = (self.set_of(hash), halves(hash));
        let set = &mut self.sets[number];
        let replaced = set.iter().position(|entry| entry[..2] == [low, high]).unwrap_or(WAYS - 1);
        set.copy_within(..replaced, 1);
        set[0] = [low, high, place + 1];
    }

    fn set_of(&self, hash: u128) -> usize {
        (hash >> 96) as usize % self.set_count
    }
}

fn halves(hash: u128) -> [u64; 2] {
    [(hash & 0xffff_ffff_ffff_ffff) as u64, (hash >> 64) as u64]
}
