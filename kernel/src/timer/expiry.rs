//! Expires timers, and sends their signals.

use std::time::Duration;

use super::{Timer, TimerId, Timers};
use crate::kernel::Kernel;
use crate::signal::{SigInfo, Target};
use crate::time::GuestClock;

impl Kernel {
    /// The time to the timer's next expiry, which is zero only if it is disarmed, and its interval.
    pub fn timer_setting(&self, timer: &Timer) -> (Duration, Duration) {
        let left = timer.expiry.map_or(Duration::ZERO, |expiry| {
            expiry.saturating_sub(self.read_clock(timer.clock)).max(Duration::from_micros(1))
        });
        (left, timer.interval)
    }

    pub fn expire_timers(&mut self, now: Duration) {
        if self.timers.next_check.is_none_or(|check| now < check) {
            return;
        }
        let mut timers =
            Timers { table: std::mem::take(&mut self.timers.table), ..Timers::default() };
        for (&(_, id), timer) in &mut timers.table {
            let expiries = timer.advance(self.read_clock(timer.clock));
            if expiries > 0 {
                self.notify(id, timer, expiries);
            }
            if let Some(expiry) = timer.expiry {
                let deadline = self.deadline(timer.clock, expiry);
                let lower = |time: &mut Option<Duration>| {
                    *time = Some(time.map_or(deadline, |time| time.min(deadline)));
                };
                lower(&mut timers.next_check);
                if matches!(timer.clock, GuestClock::World(_)) {
                    lower(&mut timers.next_wall_expiry);
                }
            }
        }
        self.timers = timers;
    }

    fn notify(&mut self, id: TimerId, timer: &Timer, expiries: i32) {
        let Some((mut target, signal)) = timer.notify else { return };
        // Profilers count on a CPU timer's signal going to the thread that used the time.
        if let (GuestClock::Process(_), Target::Process(pid)) = (timer.clock, target)
            && let Some(tid) = self.scheduler.running()
            && self
                .processes
                .thread(tid)
                .is_some_and(|thread| thread.pid == pid && !thread.signals.mask.contains(signal))
        {
            target = Target::Thread(tid);
        }
        let info = match id {
            TimerId::Interval(_) => SigInfo::from_kernel(signal),
            TimerId::Posix(number) => {
                // A timer has one signal queued at most, which counts the further expiries.
                let queued = self.pending_mut(target).and_then(|queue| queue.remove_timer(number));
                let overrun = queued.map_or(expiries - 1, |it| it.saturating_add(expiries));
                SigInfo::from_timer(signal, number, overrun, timer.value)
            }
        };
        self.send_signal(target, info);
    }
}
