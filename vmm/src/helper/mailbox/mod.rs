//! Passing the turn between the VMM and a helper.
//!
//! Each side spins for a while and then sleeps on a futex. Spinning saves an exit from the VM and two
//! context switches, but only if both sides have a core: otherwise the spinner delays the very thread
//! that it waits for. So the VMM watches for that, and turns spinning off for a while.

#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::mem::offset_of;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::control::{COUNTS_PER_NANOSECOND, Command, Control, HELPERS_TURN, VMMS_TURN};
use hindsight_abi::layout::CONTROL;
use rustix::event::Timespec;
use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use rustix::thread::futex;

use super::shared::Shared;
use crate::error::VmmError;

/// The addresses of the turn.
const TURN: Range<u64> = {
    let start = CONTROL.address() + offset_of!(Control, mailbox.turn) as u64;
    start..start + size_of::<u32>() as u64
};
/// How often a sleeping VMM checks that the helper is alive.
const LIFE_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// A starved spin adds `STARVED` to the score and a good one takes 1 off. `GIVE_UP` ends spinning.
const STARVED: u32 = 4;
const GIVE_UP: u32 = 16;
/// The VMM spins up to this long for a guest whose runs are short, as waking up takes a good part of it.
const LONGEST_SPIN: Duration = Duration::from_micros(1500);
const SHORTEST_REST: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_millis(256);

/// Whether spinning pays at present. That depends on the host, so all helpers go by one.
pub struct Spinning {
    has_spare_core: bool,
    score: u32,
    rest: Duration,
    resting_until: Instant,
}

impl Default for Spinning {
    fn default() -> Self {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
        let resting_until = Instant::now();
        Self { has_spare_core: cores > 1, score: 0, rest: SHORTEST_REST, resting_until }
    }
}

impl Spinning {
    /// How long to spin now. `starved` tells of the last spin, if that can be known.
    fn adapt(&mut self, now: Instant, starved: Option<bool>, spin_limit: Duration) -> Duration {
        if let Some(starved) = starved {
            self.score = if starved { self.score + STARVED } else { self.score.saturating_sub(1) };
        }
        if self.score >= GIVE_UP {
            let failed_at_once = now - self.resting_until < self.rest + 32 * spin_limit;
            self.rest =
                if failed_at_once { (self.rest * 2).min(LONGEST_REST) } else { SHORTEST_REST };
            (self.score, self.resting_until) = (0, now + self.rest);
        }
        if now < self.resting_until || !self.has_spare_core { Duration::ZERO } else { spin_limit }
    }
}

pub struct Mailbox {
    pub shared: Rc<Shared>,
    /// How long to spin, when spinning at all. A spin shorter than an exit would lock both sides into
    /// sleeping, so it is several exits' time.
    pub spin_limit: Cell<Duration>,
    /// How long the helper was last told to spin.
    spin: Cell<Duration>,
    /// How much longer than the helper the VMM spins.
    extension: Cell<Duration>,
    /// When the last reply came, unless the VMM slept for it.
    last_reply: Cell<Option<Instant>>,
}

impl Mailbox {
    pub fn new(shared: Rc<Shared>) -> Self {
        shared.control().mailbox.turn.store(VMMS_TURN, Relaxed);
        shared.settings().parent.set(std::process::id().into());
        let (spin_limit, spin, extension, last_reply) = Default::default();
        Self { shared, spin_limit, spin, extension, last_reply }
    }

    pub fn is_spinning(&self) -> bool {
        !self.spin.get().is_zero()
    }

    /// Whether a call would be answered with no context switch.
    pub fn is_awake(&self) -> bool {
        self.is_spinning() && self.shared.control().mailbox.helper_asleep.load(Relaxed) == 0
    }

    pub fn stop_spinning(&self) {
        self.spin.take();
        self.shared.control().mailbox.spin.set(0);
    }

    /// Has the helper, which is process `pid`, carry out `command`.
    pub fn call(
        &self,
        command: Command,
        pid: Pid,
        spinning: &RefCell<Spinning>,
    ) -> Result<(), VmmError> {
        let start = Instant::now();
        // If the helper has gone to sleep although the VMM was quick, the VMM was not running while
        // the helper spun.
        let was_quick = self.last_reply.take().is_some_and(|at| start - at < self.spin.get() / 2);
        let starved =
            was_quick.then(|| self.shared.control().mailbox.helper_asleep.load(Relaxed) != 0);
        let spin = spinning.borrow_mut().adapt(start, starved, self.spin_limit.get());
        self.spin.set(spin);
        let Control { mailbox, has_begun, .. } = self.shared.control();
        let turn = &mailbox.turn;
        has_begun.set(0);
        mailbox.command.set(command as u32);
        mailbox.spin.set(spin.subsec_nanos() * COUNTS_PER_NANOSECOND);
        turn.store(HELPERS_TURN, SeqCst);
        if mailbox.helper_asleep.load(SeqCst) != 0 {
            let _ = futex::wake(turn, futex::Flags::empty(), 1);
        }
        let answered = || turn.load(Acquire) == VMMS_TURN;
        let spin_briefly = || {
            (0..32).any(|_| {
                answered() || {
                    std::hint::spin_loop();
                    false
                }
            })
        };
        while !spin_briefly() && start.elapsed() < spin {}
        if !answered() && !spin.is_zero() {
            if !has_begun.is_set() {
                // The helper has not run while the VMM spun.
                spinning.borrow_mut().adapt(Instant::now(), Some(true), spin);
            } else {
                while !spin_briefly() && start.elapsed() < spin + self.extension.get() {}
            }
        }
        if answered() {
            self.last_reply.set(Some(Instant::now()));
            return Ok(());
        }
        self.sleep(pid)?;
        let extension = self.extension.get();
        self.extension.set(match start.elapsed() < LONGEST_SPIN {
            true => (extension + spin).min(LONGEST_SPIN),
            false => extension / 2,
        });
        Ok(())
    }

    /// Sleeps until the turn is back, or until it is clear that it never will be.
    fn sleep(&self, pid: Pid) -> Result<(), VmmError> {
        let mailbox = &self.shared.control().mailbox;
        let turn = &mailbox.turn;
        mailbox.vmm_asleep.store(1, SeqCst);
        while turn.load(SeqCst) != VMMS_TURN {
            let woken = futex::wait(turn, futex::Flags::empty(), HELPERS_TURN, Some(&LIFE_CHECK));
            if woken.is_err_and(|error| error != Errno::AGAIN) && has_ended(pid) {
                return Err(VmmError::HelperDied);
            }
            if !matches!(turn.load(Relaxed), HELPERS_TURN | VMMS_TURN) {
                return Err(VmmError::WildStore(TURN));
            }
            // A store that has reached the counters too may keep the run from ending.
            if woken == Err(Errno::TIMEDOUT) {
                super::wild::check_unused(&self.shared)?;
            }
        }
        mailbox.vmm_asleep.store(0, Relaxed);
        Ok(())
    }
}

fn has_ended(pid: Pid) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::Pid(pid), options), Ok(None))
}
