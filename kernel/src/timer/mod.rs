//! Interval timers and POSIX timers, and the signals that they send.

mod expiry;

use std::collections::BTreeMap;
use std::time::Duration;

use hindsight_vmm::Pid;

use crate::signal::{Signal, Target};
use crate::time::GuestClock;

/// Names a timer within its process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimerId {
    /// `ITIMER_REAL` and the like.
    Interval(i32),
    Posix(i32),
}

pub struct Timer {
    pub clock: GuestClock,
    /// What it sends on expiry, and to whom.
    pub notify: Option<(Target, Signal)>,
    /// The `sigval` that goes with the signal.
    pub value: u64,
    /// The next expiry, on its own clock.
    pub expiry: Option<Duration>,
    pub interval: Duration,
    /// The expiries that the last of its signals to be taken stood for, beyond the first.
    pub overrun: i32,
}

impl Timer {
    pub fn new(clock: GuestClock, notify: Option<(Target, Signal)>, value: u64) -> Self {
        Self { clock, notify, value, expiry: None, interval: Duration::ZERO, overrun: 0 }
    }

    /// Moves the expiry past `time`, and counts the expiries on the way.
    fn advance(&mut self, time: Duration) -> i32 {
        let Some(late) = self.expiry.and_then(|expiry| time.checked_sub(expiry)) else { return 0 };
        let Some(missed) = late.as_nanos().checked_div(self.interval.as_nanos()) else {
            self.expiry = None;
            return 1;
        };
        let phase = Duration::from_nanos_u128(late.as_nanos() % self.interval.as_nanos());
        self.expiry = Some(time - phase + self.interval);
        i32::try_from(missed + 1).unwrap_or(i32::MAX)
    }
}

#[derive(Default)]
pub struct Timers {
    table: BTreeMap<(Pid, TimerId), Timer>,
    /// No timer expires before this monotonic time.
    next_check: Option<Duration>,
    /// No timer expires before this monotonic time unless a thread runs, as timers of CPU time need.
    next_wall_expiry: Option<Duration>,
}

impl Timers {
    pub fn get(&self, pid: Pid, id: TimerId) -> Option<&Timer> {
        self.table.get(&(pid, id))
    }

    pub fn insert(&mut self, pid: Pid, id: TimerId, timer: Timer) {
        self.next_check = Some(Duration::ZERO);
        self.next_wall_expiry = self.next_check;
        self.table.insert((pid, id), timer);
    }

    pub fn remove(&mut self, pid: Pid, id: TimerId) -> Option<Timer> {
        self.table.remove(&(pid, id))
    }

    pub fn remove_all(&mut self, pid: Pid, doomed: impl Fn(TimerId) -> bool) {
        self.table.retain(|&(owner, id), _| owner != pid || !doomed(id));
    }

    /// Notes that the process has taken the signal of a POSIX timer.
    pub fn signal_taken(&mut self, pid: Pid, number: i32, overrun: i32) {
        if let Some(timer) = self.table.get_mut(&(pid, TimerId::Posix(number))) {
            timer.overrun = overrun;
        }
    }

    pub fn any_armed(&self) -> bool {
        self.next_check.is_some()
    }

    pub fn any_armed_in(&self, pid: Pid) -> bool {
        self.armed_in(pid).next().is_some()
    }

    pub fn armed_in(&self, pid: Pid) -> impl Iterator<Item = &Timer> {
        let later = self.table.range((pid, TimerId::Interval(i32::MIN))..);
        let own = later.take_while(move |((owner, _), _)| *owner == pid);
        own.map(|(_, timer)| timer).filter(|timer| timer.expiry.is_some())
    }

    pub fn next_wall_expiry(&self) -> Option<Duration> {
        self.next_wall_expiry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_timer_counts_what_it_missed_and_keeps_its_phase() {
        let ms = Duration::from_millis;
        let mut timer = Timer::new(GuestClock::Process(Pid(1)), None, 0);
        (timer.expiry, timer.interval) = (Some(ms(10)), ms(4));
        assert_eq!(timer.advance(ms(9)), 0);
        assert_eq!(timer.advance(ms(19)), 3);
        assert_eq!(timer.expiry, Some(ms(22)));
        timer.interval = Duration::ZERO;
        assert_eq!(timer.advance(ms(22)), 1);
        assert_eq!(timer.expiry, None);
    }
}
