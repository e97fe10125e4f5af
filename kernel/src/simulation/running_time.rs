//! How long a run has been at work, by which it is judged a hang.
//!
//! It follows from the run alone, so the verdict is the same on every host and under any load. The
//! virtual clock would not do: a sleep of a year is no hang, and takes no time to simulate.

use std::time::Duration;

/// The least that a stop counts as, be it after one instruction.
const STOP: Duration = Duration::from_micros(5);
const NEW_PROCESS: Duration = Duration::from_millis(1);
/// Waits count for a little, so that a loop that only polls and sleeps is a hang too.
const WAIT_DIVISOR: u32 = 1000;
const LONGEST_WAIT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct RunningTime(Duration);

impl RunningTime {
    pub fn get(&self) -> Duration {
        self.0
    }

    /// A thread has run for this much virtual time.
    pub fn add_run(&mut self, time: Duration) {
        self.0 += time.max(STOP);
    }

    pub fn add_process(&mut self) {
        self.0 += NEW_PROCESS;
    }

    /// The clock has jumped this far while every thread waited.
    pub fn add_wait(&mut self, time: Duration) {
        self.0 += (time / WAIT_DIVISOR).clamp(STOP, LONGEST_WAIT);
    }
}
