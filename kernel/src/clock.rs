//! Reading the clocks that a guest can name.

use std::time::Duration;

use hindsight_vmm::Pid;

use crate::errno::Errno;
use crate::kernel::Kernel;
use crate::task::Task;
use crate::time::GuestClock;
use crate::world::Clock;

impl Task<'_> {
    pub fn clock(&self, id: i32) -> Result<GuestClock, Errno> {
        Ok(GuestClock::World(match id {
            libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE | libc::CLOCK_REALTIME_ALARM => {
                Clock::Realtime
            }
            libc::CLOCK_MONOTONIC | libc::CLOCK_MONOTONIC_COARSE => Clock::Monotonic,
            libc::CLOCK_MONOTONIC_RAW => Clock::MonotonicRaw,
            libc::CLOCK_BOOTTIME | libc::CLOCK_BOOTTIME_ALARM => Clock::Boottime,
            libc::CLOCK_TAI => Clock::Tai,
            libc::CLOCK_PROCESS_CPUTIME_ID => return Ok(GuestClock::Process(self.pid)),
            libc::CLOCK_THREAD_CPUTIME_ID => return Ok(GuestClock::Thread(self.tid)),
            ..0 => return self.cpu_clock(id),
            _ => return Err(Errno::EINVAL),
        }))
    }

    /// Decodes an id from `clock_getcpuclockid` or `pthread_getcpuclockid`.
    fn cpu_clock(&self, id: i32) -> Result<GuestClock, Errno> {
        const KIND: i32 = 3;
        const PER_THREAD: i32 = 4;
        let owner = self.global(Pid(!(id >> 3)));
        match (id & PER_THREAD != 0, owner) {
            _ if id & KIND == KIND => Err(Errno::EINVAL),
            (true, Pid(0)) => Ok(GuestClock::Thread(self.tid)),
            (false, Pid(0)) => Ok(GuestClock::Process(self.pid)),
            (true, _) if self.process().threads.contains(&owner) => Ok(GuestClock::Thread(owner)),
            (false, _) if self.kernel.processes.contains(owner) => Ok(GuestClock::Process(owner)),
            _ => Err(Errno::EINVAL),
        }
    }
}

impl Kernel {
    /// The clock of a thread or process that has ended reads zero.
    pub fn read_clock(&self, clock: GuestClock) -> Duration {
        match clock {
            GuestClock::World(clock) => Some(self.world.now(clock)),
            GuestClock::Process(pid) => self.processes.get(pid).map(|process| process.cpu_time),
            GuestClock::Thread(tid) => self.processes.thread(tid).map(|thread| thread.cpu_time),
        }
        .unwrap_or_default()
    }

    /// The earliest monotonic time at which `clock` can read `time`.
    pub fn deadline(&self, clock: GuestClock, time: Duration) -> Duration {
        match clock {
            GuestClock::World(Clock::Monotonic) => time,
            _ => time.saturating_sub(self.read_clock(clock)) + self.now(),
        }
    }
}
