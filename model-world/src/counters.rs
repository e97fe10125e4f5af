//! The files that are read as one number: `eventfd(2)` and `timerfd_create(2)`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use hindsight_kernel::world::{Clock, ErrnoResult, TimerSetting};
use hindsight_kernel::{Errno, Timespec};

use super::clock::{VirtualClock, seconds_and_nanos};
use super::description::{Object, Readiness};

/// Takes a number from `count` if `buf` can hold it and it is not zero.
fn read_number(buf: &mut [u8], take: impl FnOnce() -> u64) -> ErrnoResult<usize> {
    let room = buf.first_chunk_mut().ok_or(Errno::EINVAL)?;
    *room = Some(take()).filter(|&number| number != 0).ok_or(Errno::EAGAIN)?.to_ne_bytes();
    Ok(room.len())
}

pub struct Event {
    count: Cell<u64>,
    is_semaphore: bool,
    writes: Cell<u64>,
    reads: Cell<u64>,
}

impl Event {
    pub fn new(count: u32, is_semaphore: bool) -> Self {
        let (writes, reads) = Default::default();
        Self { count: Cell::new(count.into()), is_semaphore, writes, reads }
    }
}

impl Object for Event {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        read_number(buf, || {
            let taken = self.count.get().min(if self.is_semaphore { 1 } else { u64::MAX });
            self.count.update(|count| count - taken);
            self.reads.update(|reads| reads + u64::from(taken != 0));
            taken
        })
    }

    fn write(&self, bytes: &[u8]) -> ErrnoResult<usize> {
        let added = bytes.first_chunk().map(|bytes| u64::from_ne_bytes(*bytes));
        let added = added.filter(|&added| added != u64::MAX).ok_or(Errno::EINVAL)?;
        let sum = self.count.get().checked_add(added).filter(|&sum| sum != u64::MAX);
        self.count.set(sum.ok_or(Errno::EAGAIN)?);
        self.writes.update(|writes| writes + 1);
        Ok(size_of::<u64>())
    }

    fn readiness(&self) -> Readiness {
        Readiness::default()
            .input(self.count.get() != 0, self.writes.get())
            .output(self.count.get() < u64::MAX - 1, self.reads.get())
    }
}

pub struct Timer {
    time: Rc<VirtualClock>,
    clock: Clock,
    /// The first expiry that has not been read.
    due: Cell<Option<Duration>>,
    interval: Cell<Duration>,
    armings: Cell<u64>,
}

impl Timer {
    pub fn new(time: &Rc<VirtualClock>, clock: i32) -> ErrnoResult<Self> {
        let clock = match clock {
            libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_ALARM => Clock::Realtime,
            libc::CLOCK_MONOTONIC | libc::CLOCK_BOOTTIME | libc::CLOCK_BOOTTIME_ALARM => {
                Clock::Monotonic
            }
            _ => return Err(Errno::EINVAL),
        };
        let (due, interval, armings) = Default::default();
        Ok(Self { time: Rc::clone(time), clock, due, interval, armings })
    }

    /// The number of unread expiries, and the time of the one after those.
    fn expiries(&self) -> (u64, Option<Duration>) {
        let (now, interval) = (self.time.now(), self.interval.get().as_nanos());
        match self.due.get() {
            Some(due) if due <= now && interval == 0 => (1, None),
            Some(due) if due <= now => {
                let late = (now - due).as_nanos();
                let left = Duration::from_nanos_u128(interval - late % interval);
                (u64::try_from(late / interval + 1).unwrap_or(u64::MAX), Some(now + left))
            }
            due => (0, due),
        }
    }

    fn arm(&self, due: Option<Duration>) {
        self.due.set(due);
        self.armings.update(|count| count + 1);
        due.inspect(|&due| self.time.set_alarm(due));
    }

    pub fn setting(&self) -> TimerSetting {
        let left = self.expiries().1.unwrap_or_default().saturating_sub(self.time.now());
        [self.interval.get(), left].map(seconds_and_nanos)
    }

    pub fn set(&self, flags: i32, setting: TimerSetting) -> ErrnoResult<()> {
        if flags & !(libc::TFD_TIMER_ABSTIME | libc::TFD_TIMER_CANCEL_ON_SET) != 0 {
            return Err(Errno::EINVAL);
        }
        let [interval, value] = setting.map(|[seconds, nanos]| Timespec { seconds, nanos });
        let (interval, value) = (interval.to_duration()?, value.to_duration()?);
        let is_absolute = flags & libc::TFD_TIMER_ABSTIME != 0;
        let past = if is_absolute { self.time.read(self.clock) } else { Duration::ZERO };
        self.interval.set(interval);
        self.arm((!value.is_zero()).then(|| (self.time.now() + value).saturating_sub(past)));
        Ok(())
    }
}

impl Object for Timer {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        read_number(buf, || {
            let (count, next) = self.expiries();
            self.arm(next);
            count
        })
    }

    fn readiness(&self) -> Readiness {
        Readiness::default().input(self.expiries().0 != 0, self.armings.get())
    }
}
