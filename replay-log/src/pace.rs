//! How hard the compressor works when it must not hold the recorder up.
//!
//! Compression is paid for with a share of the time for which its thread has waited, be it for
//! chunks or for a slow disk. A short queue would be the wrong sign: on one core the queue is short
//! precisely because the compressor has taken the guest's time.

use std::time::Duration;

/// The fastest of zstd's ordinary levels.
pub(crate) const USUAL_LEVEL: i32 = 1;
const FAST_LEVEL: i32 = -5;
/// The most that can be saved up, and so the longest that compression can delay a burst.
const MOST_CREDIT: Duration = Duration::from_millis(20);
/// Writing any slower than this is waiting for the disk.
const WRITE_NANOS_PER_BYTE: u64 = 2;
/// How many chunks are stored as they are after one that did not shrink.
const SKIPPED_CHUNKS: u32 = 16;

pub(crate) struct Pace {
    /// The time for compression that one second of waiting earns.
    share: f64,
    /// In seconds. It is negative after a chunk that took more than was left.
    credit: f64,
    skipping: u32,
}

impl Pace {
    pub fn new(cores: usize) -> Self {
        // The guest and the recorder can keep two cores busy.
        let share = if cores > 2 { 2.0 } else { 0.15 };
        Self { share, credit: MOST_CREDIT.as_secs_f64(), skipping: 0 }
    }

    /// For the next chunk. With none it is stored as it is.
    pub fn level(&mut self) -> Option<i32> {
        if self.skipping > 0 {
            self.skipping -= 1;
            None
        } else if self.credit > MOST_CREDIT.as_secs_f64() / 2.0 {
            Some(USUAL_LEVEL)
        } else {
            (self.credit > 0.0).then_some(FAST_LEVEL)
        }
    }

    pub fn waited(&mut self, time: Duration) {
        self.credit =
            (self.credit + time.as_secs_f64() * self.share).min(MOST_CREDIT.as_secs_f64());
    }

    pub fn wrote(&mut self, len: usize, time: Duration) {
        self.waited(time.saturating_sub(Duration::from_nanos(len as u64 * WRITE_NANOS_PER_BYTE)));
    }

    pub fn compressed(&mut self, has_shrunk: bool, time: Duration) {
        // A recorder that was stopped meanwhile is not to pay for that.
        self.credit -= time.min(MOST_CREDIT).as_secs_f64();
        self.skipping = if has_shrunk { 0 } else { SKIPPED_CHUNKS };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn effort_falls_under_load_and_returns_with_slack_or_a_slow_disk() {
        let mut pace = Pace::new(1);
        let levels = [(); 4].map(|()| {
            let level = pace.level();
            pace.compressed(true, Duration::from_millis(7));
            level
        });
        assert_eq!(levels, [Some(USUAL_LEVEL), Some(USUAL_LEVEL), Some(FAST_LEVEL), None]);
        pace.wrote(1 << 30, Duration::from_secs(1));
        assert_eq!(pace.level(), None);
        pace.wrote(1 << 20, Duration::from_millis(80));
        assert_eq!(pace.level(), Some(FAST_LEVEL));
        pace.waited(Duration::from_secs(1));
        assert_eq!(pace.level(), Some(USUAL_LEVEL));
    }
}
