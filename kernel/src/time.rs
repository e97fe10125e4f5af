//! Times as the guest writes them, and the clocks that it can name.

use std::time::Duration;

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::Errno;
use crate::world::Clock;

/// The unit of `times` and of /proc, in ticks a second.
pub const USER_HZ: u64 = 100;

/// Linux treats longer times as this one, about 292 years. Sums of a few cannot overflow.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.cast_unsigned());

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timespec {
    pub seconds: i64,
    pub nanos: i64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timeval {
    pub seconds: i64,
    pub micros: i64,
}

impl Timespec {
    pub fn to_duration(self) -> Result<Duration, Errno> {
        match (u64::try_from(self.seconds), u32::try_from(self.nanos)) {
            (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => {
                Ok(Duration::new(seconds, nanos).min(LONGEST))
            }
            _ => Err(Errno::EINVAL),
        }
    }
}

impl Timeval {
    pub fn to_duration(self) -> Result<Duration, Errno> {
        Timespec { seconds: self.seconds, nanos: self.micros.saturating_mul(1000) }.to_duration()
    }
}

impl From<Duration> for Timespec {
    fn from(time: Duration) -> Self {
        let seconds = i64::try_from(time.as_secs()).unwrap_or(i64::MAX);
        Self { seconds, nanos: time.subsec_nanos().into() }
    }
}

impl From<Duration> for Timeval {
    fn from(time: Duration) -> Self {
        Self { seconds: Timespec::from(time).seconds, micros: time.subsec_micros().into() }
    }
}

/// A time in units of [`USER_HZ`].
pub fn clock_ticks(time: Duration) -> u64 {
    time.as_secs().saturating_mul(USER_HZ) + u64::from(time.subsec_millis()) * USER_HZ / 1000
}

/// What a clock id names. CPU time is the time that has passed while the thread was running.
#[derive(Clone, Copy)]
pub enum GuestClock {
    World(Clock),
    Process(Pid),
    Thread(Pid),
}

impl GuestClock {
    /// The clock that times a duration: setting the wall clock does not shorten one.
    pub fn for_durations(self) -> Self {
        match self {
            Self::World(Clock::Realtime) => Self::World(Clock::Monotonic),
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_times_are_refused_and_huge_ones_capped() {
        let time = |seconds, nanos| Timespec { seconds, nanos }.to_duration();
        assert_eq!(time(1, 5), Ok(Duration::new(1, 5)));
        assert_eq!(time(-1, 0), Err(Errno::EINVAL));
        assert_eq!(time(0, 1_000_000_000), Err(Errno::EINVAL));
        assert_eq!(time(i64::MAX, 999_999_999), Ok(LONGEST));
        assert_eq!(Timeval { seconds: 0, micros: i64::MAX }.to_duration(), Err(Errno::EINVAL));
    }
}
