//! How long replay has taken since the last checkpoint on disk.
//!
//! Work is a poor measure of that for programs that start many processes or run much new code.

use std::time::Duration;

#[derive(Default)]
pub struct Pace {
    time: Duration,
    work: u64,
}

impl Pace {
    pub fn add(&mut self, time: Duration, work: u64) {
        (self.time, self.work) = (self.time + time, self.work.saturating_add(work));
    }

    /// The time that the latest `work` has taken, as far as it was replayed here.
    pub fn time_of(&self, work: u64) -> Duration {
        let share = self.time.as_micros() * u128::from(work.min(self.work));
        let micros = share.checked_div(self.work.into()).unwrap_or(0);
        Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))
    }

    /// The work that is done in `time`, if anything has been replayed.
    pub fn work_in(&self, time: Duration) -> Option<u64> {
        let work = (u128::from(self.work) * time.as_micros()).checked_div(self.time.as_micros())?;
        work.try_into().ok()
    }
}
