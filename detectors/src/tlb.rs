//! A direct-mapped cache in front of a table of pages.

const ENTRIES: usize = 1 << 11;
const EMPTY: u64 = u64::MAX;

pub type Tlb = Box<Entries>;

#[derive(Clone)]
pub struct Entries {
    pages: [u64; ENTRIES],
    values: [usize; ENTRIES],
}

impl Default for Entries {
    fn default() -> Self {
        Self { pages: [EMPTY; _], values: [0; _] }
    }
}

impl Entries {
    #[inline]
    pub fn get(&self, page: u64) -> Option<usize> {
        (self.pages[slot(page)] == page).then(|| self.values[slot(page)])
    }

    pub fn set(&mut self, page: u64, value: usize) {
        (self.pages[slot(page)], self.values[slot(page)]) = (page, value);
    }

    pub fn flush(&mut self) {
        self.pages.fill(EMPTY);
    }
}

/// Arenas and stacks lie at large powers of two from each other.
#[inline]
fn slot(page: u64) -> usize {
    crate::index(page ^ page >> 9) % ENTRIES
}
