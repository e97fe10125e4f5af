//! Taking in what happens in the world: time, ready descriptors and signals from outside.

use std::time::Duration;

use crate::error::RunError;
use crate::host::Leftovers;
use crate::kernel::Kernel;
use crate::world::Clock;

impl Kernel {
    /// Acts on all that is due, without sleeping. Cheap enough for every stop.
    pub fn process_events(&mut self, now: Duration) {
        if self.scheduler.advance_to(now, &*self.world) {
            self.stamp_clock();
        }
        self.expire_timers(now);
        if self.world.has_signal() {
            self.take_outside_signals();
        }
    }

    /// Sleeps until a thread may have something to do.
    pub fn idle(&mut self) -> Result<(), RunError> {
        let is_quiet = !self.has_slices_under_way();
        if is_quiet {
            self.machine.flush()?;
        }
        let times = [
            self.scheduler.first_deadline(),
            self.timers.next_wall_expiry(),
            self.scheduler.holds_until(),
            if let Leftovers::Due(due) = self.host.leftovers { Some(due) } else { None },
        ];
        let until = times.into_iter().flatten().min();
        let timeout = until.map(|until| until.saturating_sub(self.now()));
        // The notice of a signal may have been taken since the last look at the world.
        let timeout = if self.world.has_signal() { Some(Duration::ZERO) } else { timeout };
        if self.is_real() {
            self.await_host(timeout)?
        } else {
            self.poll(timeout)
        }
        let now = self.now();
        if is_quiet {
            self.scheduler.note_polled(now);
            self.stamp_clock();
        }
        self.process_events(now);
        Ok(())
    }

    /// Wakes the threads whose descriptors are ready, waiting this long for one to be.
    pub fn poll(&mut self, timeout: Option<Duration>) {
        self.scheduler.poll(&*self.world, timeout);
    }

    /// Gives the log the wall-clock time of the events that follow.
    pub fn stamp_clock(&mut self) {
        let nanos = self.world.now(Clock::Realtime).as_nanos();
        self.machine.set_clock(u64::try_from(nanos).unwrap_or(u64::MAX));
    }
}
