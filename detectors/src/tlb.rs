//! A direct-mapped cache in front of a table of pages.

const ENTRIES: usize = 1 << 11;
const EMPTY: (u64, usize) = (u64::MAX, 0);

#[derive(Clone)]
pub struct Tlb(Box<[(u64, usize); ENTRIES]>);

impl Default for Tlb {
    fn default() -> Self {
        Self(Box::new([EMPTY; ENTRIES]))
    }
}

impl Tlb {
    #[inline]
    pub fn get(&self, page: u64) -> Option<usize> {
        let (known, value) = self.0[slot(page)];
        (known == page).then_some(value)
    }

    pub fn set(&mut self, page: u64, value: usize) {
        self.0[slot(page)] = (page, value);
    }

    pub fn flush(&mut self) {
        self.0.fill(EMPTY);
    }
}

/// Arenas and stacks lie at large powers of two from each other.
#[inline]
fn slot(page: u64) -> usize {
    crate::index(page ^ page >> 9) % ENTRIES
}
