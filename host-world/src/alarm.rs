//! A timer that tells the kernel that the run's time is up, whatever the recorder is doing.
//!
//! Its signal is `SIGCONT`, so it also wakes a recorder that has stopped with its guest. The guests'
//! timers are not the host's, so no other signal comes with `SI_TIMER`.

use std::time::Duration;
use std::{io, mem, ptr};

/// In case the recorder is stopped again before it has taken the signal.
const REPEAT: libc::timespec = libc::timespec { tv_sec: 1, tv_nsec: 0 };

pub struct Alarm(libc::timer_t);

impl Alarm {
    pub fn start(after: Duration) -> io::Result<Self> {
        // Zero would disarm it.
        let after = after.max(Duration::from_nanos(1));
        let tv_sec = after.as_secs().try_into().unwrap_or(i64::MAX);
        let it_value = libc::timespec { tv_sec, tv_nsec: after.subsec_nanos().into() };
        let (setting, mut id) =
            (libc::itimerspec { it_value, it_interval: REPEAT }, ptr::null_mut());
        // SAFETY: all zeros is a valid `sigevent`, and each pointer is null or to a live value.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
            if libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut id) != 0 {
                return Err(io::Error::last_os_error());
            }
            let alarm = Self(id);
            match libc::timer_settime(id, 0, &raw const setting, ptr::null_mut()) {
                0 => Ok(alarm),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is deleted once.
        unsafe { libc::timer_delete(self.0) };
    }
}
