//! For each instruction, a long run of clear bytes that it has been seen in. One that goes through a buffer then needs
//! no look at the bits.

use std::ops::Range;

use hindsight_abi::trace::Record;

const SITES: usize = 1 << 10;
/// Each free looks through them all.
const MOST_RUNS: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Site {
    /// The second word of its records.
    tag: u64,
    start: u64,
    /// How many addresses from there its access fits at.
    room: u64,
}

#[derive(Clone)]
pub struct Runs {
    sites: Box<[Site; SITES]>,
    runs: Vec<Range<u64>>,
}

impl Default for Runs {
    fn default() -> Self {
        Self { sites: Box::new([Site::default(); _]), runs: Vec::new() }
    }
}

impl Runs {
    /// Whether it is an access that lies in its instruction's run.
    #[inline(always)]
    pub fn covers(&self, Record([address, tag]): Record) -> bool {
        let site = &self.sites[crate::index(tag) % SITES];
        site.tag == tag && address.wrapping_sub(site.start) < site.room
    }

    pub fn around(&self, address: u64) -> Option<Range<u64>> {
        self.runs.iter().find(|it| it.contains(&address)).cloned()
    }

    /// The run is clear, and holds the access.
    pub fn add(&mut self, access: Record, run: Range<u64>) {
        if !self.runs.contains(&run) {
            if self.runs.len() == MOST_RUNS {
                self.clear();
            }
            self.runs.push(run.clone());
        }
        let (tag, room) = (access.0[1], (run.end - run.start + 1).saturating_sub(access.detail()));
        self.sites[crate::index(tag) % SITES] = Site { tag, start: run.start, room };
    }

    /// The range is no longer clear.
    #[inline]
    pub fn forget(&mut self, range: &Range<u64>) {
        if self.runs.iter().any(|it| it.start < range.end && range.start < it.end) {
            self.clear();
        }
    }

    fn clear(&mut self) {
        self.runs.clear();
        self.sites.fill(Site::default());
    }
}
