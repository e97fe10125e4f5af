//! How many ticks to run between two looks at whether the user has interrupted.
//!
//! Assertions take time and no ticks, so no fixed number will do. Where a run stops has no effect
//! on what it computes, which is why the host's clock may decide this.

use std::time::Duration;

const AIM: Duration = Duration::from_millis(10);
const SHORTEST: u64 = 16;
const LONGEST: u64 = 1 << 22;
/// Growth is gradual, as the next stretch may be the one with the assertions.
const GROWTH: u64 = 2;

pub struct Stride(u64);

impl Default for Stride {
    fn default() -> Self {
        Self(SHORTEST)
    }
}

impl Stride {
    pub fn ticks(&self) -> u64 {
        self.0
    }

    /// A run of `ticks` has taken `elapsed`.
    pub fn adapt(&mut self, ticks: u64, elapsed: Duration) {
        if elapsed > 2 * AIM {
            let times_too_long =
                u64::try_from(elapsed.as_millis() / AIM.as_millis()).unwrap_or(u64::MAX);
            self.0 = (self.0 / times_too_long).max(SHORTEST);
        } else if ticks >= self.0 && elapsed < AIM {
            self.0 = (self.0 * GROWTH).min(LONGEST);
        }
    }
}
