//! Virtual time. It moves only when it is told to.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hindsight_kernel::world::{Clock, Node};

/// 2025-01-01T00:00:00Z, which the wall clock shows as a run starts.
pub const START_OF_RUN: Duration = Duration::from_secs(1_735_689_600);
/// How long the machine has been up by then. Some programs take a time of zero for none.
pub const UPTIME: Duration = Duration::from_secs(1000);
const TAI_OFFSET: Duration = Duration::from_secs(37);

/// The present: what time it is, and which node is acting.
#[derive(Default)]
pub struct VirtualClock {
    elapsed: Cell<Duration>,
    /// The times at which something becomes ready by itself.
    alarms: RefCell<BTreeSet<Duration>>,
    /// How many nanoseconds each node's wall clock is ahead.
    skews: RefCell<BTreeMap<Node, i64>>,
    pub node: Cell<Node>,
}

impl VirtualClock {
    /// The monotonic time, on which all the model's own times lie.
    pub fn now(&self) -> Duration {
        UPTIME.saturating_add(self.elapsed.get())
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed.get()
    }

    pub fn read(&self, clock: Clock) -> Duration {
        match clock {
            Clock::Monotonic | Clock::MonotonicRaw | Clock::Boottime => self.now(),
            Clock::Realtime => self.wall(),
            Clock::Tai => self.wall().saturating_add(TAI_OFFSET),
        }
    }

    fn wall(&self) -> Duration {
        let skew = self.skews.borrow().get(&self.node.get()).copied().unwrap_or(0);
        let time = START_OF_RUN.saturating_add(self.elapsed.get());
        let amount = Duration::from_nanos(skew.unsigned_abs());
        if skew < 0 { time.saturating_sub(amount) } else { time.saturating_add(amount) }
    }

    /// The wall clock as a file's times hold it.
    pub fn file_time(&self) -> [i64; 2] {
        seconds_and_nanos(self.wall())
    }

    pub fn advance(&self, time: Duration) {
        // Past this, some billion years on, sums of times could overflow.
        const END: Duration = Duration::from_secs(1 << 56);
        self.elapsed.set(self.elapsed.get().saturating_add(time).min(END));
        let (mut alarms, now) = (self.alarms.borrow_mut(), self.now());
        while alarms.first().is_some_and(|&alarm| alarm <= now) {
            alarms.pop_first();
        }
    }

    /// Sets one node's wall clock forward, or back.
    pub fn skew(&self, node: Node, nanos: i64) {
        let mut skews = self.skews.borrow_mut();
        let skew = skews.entry(node).or_default();
        *skew = skew.saturating_add(nanos);
    }

    pub fn set_alarm(&self, time: Duration) {
        if time > self.now() {
            self.alarms.borrow_mut().insert(time);
        }
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.alarms.borrow().first().copied()
    }
}

pub fn seconds_and_nanos(time: Duration) -> [i64; 2] {
    [i64::try_from(time.as_secs()).unwrap_or(i64::MAX), time.subsec_nanos().into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skew_moves_only_the_wall_clock_of_one_node() {
        let clock = VirtualClock::default();
        clock.skew(Node(1), -1_000_000_000);
        assert_eq!(clock.read(Clock::Realtime), START_OF_RUN);
        clock.node.set(Node(1));
        assert_eq!(clock.read(Clock::Realtime), START_OF_RUN - Duration::from_secs(1));
        assert_eq!(clock.read(Clock::Monotonic), UPTIME);
    }

    #[test]
    fn an_alarm_is_forgotten_once_it_is_due() {
        let (clock, second) = (VirtualClock::default(), Duration::from_secs(1));
        [2, 1, 0].into_iter().for_each(|count| clock.set_alarm(UPTIME + count * second));
        assert_eq!(clock.next_alarm(), Some(UPTIME + second));
        clock.advance(second);
        assert_eq!(clock.next_alarm(), Some(UPTIME + 2 * second));
    }
}
