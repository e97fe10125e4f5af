//! Passing the turn between the VMM and a helper.
//!
//! Each side spins for a while and then sleeps on a futex. Spinning saves an exit from the VM and two
//! context switches, but only if both sides have a core: otherwise the spinner delays the very thread
//! that it waits for. So the VMM watches for that, and turns spinning off for a while.
//!
//! Where other guests leave only one core, the VMM borrows one of theirs for short spells. Waking a core that has gone
//! idle takes longer than most of its work.

mod doors;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use hindsight_abi::control::{COUNTS_PER_NANOSECOND, Command};
use hindsight_abi::layout::{GUEST_STACK, HOST_STACK};
use hindsight_abi::task::{HELPERS_TURN, Task, TaskSlot, VMMS_TURN};
use rustix::event::Timespec;
use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};

pub use self::doors::Doors;
use super::HelperPool;
use super::shared::Shared;
use crate::error::VmmError;

/// How often a sleeping VMM checks that the helper is alive.
pub const LIFE_CHECK: Duration = Duration::from_millis(200);
/// A starved spin adds `STARVED` to the score and a good one takes 1 off. `GIVE_UP` ends spinning.
const STARVED: u32 = 4;
const GIVE_UP: u32 = 16;
/// The VMM spins up to this long for a guest whose runs are short, as waking up takes a good part of it.
const LONGEST_SPIN: Duration = Duration::from_micros(1500);
/// On a borrowed core it spins only so long for a run.
const BORROWED_SPIN: Duration = Duration::from_micros(30);
const SHORTEST_REST: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_millis(256);

/// Whether spinning pays at present. That depends on the host, so all helpers go by one.
pub struct Spinning {
    cores: usize,
    /// How many of them other helpers keep busy.
    pub busy: usize,
    score: u32,
    rest: Duration,
    resting_until: Instant,
}

impl Default for Spinning {
    fn default() -> Self {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
        let resting_until = Instant::now();
        Self { cores: cores as usize, busy: 0, score: 0, rest: SHORTEST_REST, resting_until }
    }
}

impl Spinning {
    fn is_crowded(&self) -> bool {
        self.cores < self.busy + 2
    }

    /// Whether there is one for a task that spins with nothing to do.
    fn has_spare_core(&self) -> bool {
        self.cores > self.busy + 2
    }

    /// How long to spin now. `starved` tells of the last spin, if that can be known.
    fn adapt(&mut self, now: Instant, starved: Option<bool>, spin_limit: Duration) -> Duration {
        if let Some(starved) = starved.filter(|_| !self.is_crowded()) {
            self.score = if starved { self.score + STARVED } else { self.score.saturating_sub(1) };
        }
        if self.score >= GIVE_UP {
            let failed_at_once = now - self.resting_until < self.rest + 32 * spin_limit;
            self.rest =
                if failed_at_once { (self.rest * 2).min(LONGEST_REST) } else { SHORTEST_REST };
            (self.score, self.resting_until) = (0, now + self.rest);
        }
        if now < self.resting_until || self.cores <= self.busy.max(1) {
            Duration::ZERO
        } else {
            spin_limit
        }
    }
}

pub struct Mailbox {
    pub shared: Rc<Shared>,
    doors: Rc<Doors>,
    /// How long to spin, when spinning at all. A spin shorter than an exit would lock both sides into
    /// sleeping, so it is several exits' time.
    pub spin_limit: Cell<Duration>,
    /// How long the helper was last told to spin.
    spin: Cell<Duration>,
    /// How long the VMM spins for the last command: until that has begun, and in all.
    patience: Cell<[Duration; 2]>,
    /// How much longer than the helper the VMM spins, if it has a core.
    extension: Cell<Duration>,
    /// When the last reply came, unless the VMM slept for it.
    last_reply: Cell<Option<Instant>>,
    /// When the last command was given.
    posted: Cell<Instant>,
}

impl Mailbox {
    pub fn new(pool: &HelperPool) -> Result<Self, VmmError> {
        let shared = pool.memory()?;
        shared.control().first.turn.store(VMMS_TURN, Relaxed);
        let settings = shared.settings();
        settings.parent.set(std::process::id().into());
        settings.host_stack.set(HOST_STACK.end);
        settings.exit_stack.set(GUEST_STACK.end);
        let (spin_limit, spin, patience, extension, last_reply) = Default::default();
        let (doors, posted) = (pool.doors.clone(), Cell::new(Instant::now()));
        Ok(Self { shared, doors, spin_limit, spin, patience, extension, last_reply, posted })
    }

    /// The task that has the turn, or had it last.
    fn task(&self) -> &Task {
        self.shared.view(TaskSlot(self.shared.settings().task.get()).task())
    }

    pub fn is_spinning(&self) -> bool {
        !self.spin.get().is_zero()
    }

    /// Whether a call would be answered with no context switch.
    pub fn is_awake(&self) -> bool {
        let task = self.task();
        self.is_spinning()
            && task.is_asleep.load(Relaxed) == 0
            && task.turn.load(Relaxed) == VMMS_TURN
    }

    /// Another task is about to be selected.
    pub fn forget_reply(&self) {
        self.last_reply.take();
    }

    pub fn stop_spinning(&self) {
        self.spin.take();
        self.last_reply.take();
        self.task().spin.set(0);
    }

    /// Has the helper, which is process `pid` and has one task, carry out `command`. Gives the task's result.
    pub fn call(
        &self,
        command: Command,
        pid: Pid,
        spinning: &RefCell<Spinning>,
    ) -> Result<u64, VmmError> {
        let task = &self.shared.control().first;
        self.post(task, command, spinning);
        self.await_reply(pid, spinning).map(|()| task.result.get())
    }

    /// Waits for the one task of the helper that is process `pid`.
    pub fn await_reply(&self, pid: Pid, spinning: &RefCell<Spinning>) -> Result<(), VmmError> {
        if !self.spin_for_reply(&self.shared.control().first, spinning, || false) {
            self.sleep(pid)?;
            self.note_slept();
        }
        Ok(())
    }

    /// Gives the task the turn.
    pub fn post_only(&self, task: &Task, command: Command) {
        self.pass_turn(task, command);
        self.doors.wake(task);
    }

    fn pass_turn(&self, task: &Task, command: Command) {
        tracing::trace!(command = command as u32, "passing the turn");
        task.has_begun.set(0);
        self.shared.control().mailbox.command.set(command as u32);
        task.turn.store(HELPERS_TURN, SeqCst);
    }

    /// Gives the task the turn, and decides whether both sides spin.
    pub fn post(&self, task: &Task, command: Command, spinning: &RefCell<Spinning>) {
        let start = Instant::now();
        // If the helper has gone to sleep although the VMM was quick, the VMM was not running while
        // the helper spun.
        let was_quick = self.last_reply.take().is_some_and(|at| start - at < self.spin.get() / 2);
        let starved =
            (was_quick && task.spin.get() != 0).then(|| task.is_asleep.load(Relaxed) != 0);
        let spin = spinning.borrow_mut().adapt(start, starved, self.spin_limit.get());
        self.spin.set(spin);
        task.spin.set(spin.subsec_nanos() * COUNTS_PER_NANOSECOND);
        let core = u32::try_from(rustix::thread::sched_getcpu()).unwrap_or(u32::MAX);
        task.vmms_core.set(core);
        if std::ptr::eq(task, self.task()) {
            self.doors.note_turn(&self.shared, TaskSlot(self.shared.settings().task.get()));
        }
        self.pass_turn(task, command);
        if spinning.borrow().has_spare_core() || !self.doors.dismiss_others(task) {
            self.doors.wake(task);
        }
        self.patience.set(match spinning.borrow().is_crowded() {
            _ if spin.is_zero() || task.core.get() == core => [Duration::ZERO; 2],
            true if command == Command::Run => [BORROWED_SPIN; 2],
            true => [spin; 2],
            false => [spin, spin + self.extension.get()],
        });
        self.posted.set(start);
    }

    /// Spins for as long as that pays, or until the VMM `is_wanted` for something else. Says whether the turn
    /// is back.
    pub fn spin_for_reply(
        &self,
        task: &Task,
        spinning: &RefCell<Spinning>,
        is_wanted: impl Fn() -> bool,
    ) -> bool {
        let (start, [spin, longest]) = (self.posted.get(), self.patience.get());
        let answered = || task.turn.load(Acquire) == VMMS_TURN;
        let spin_briefly = || {
            let is_answered = (0..32).any(|_| {
                answered() || {
                    std::hint::spin_loop();
                    false
                }
            });
            is_answered || is_wanted()
        };
        while !spin.is_zero() && !spin_briefly() && start.elapsed() < spin {}
        if !answered() && !spin.is_zero() && !is_wanted() {
            if task.has_begun.get() == 0 {
                // The helper has not run while the VMM spun.
                spinning.borrow_mut().adapt(Instant::now(), Some(true), spin);
            } else {
                while !spin_briefly() && start.elapsed() < longest {}
            }
        }
        let is_answered = answered();
        self.last_reply.set(is_answered.then(Instant::now));
        is_answered
    }

    /// The reply has come after the VMM had spun.
    pub fn note_slept(&self) {
        let (extension, spin) = (self.extension.get(), self.spin.get());
        self.extension.set(match self.posted.get().elapsed() < LONGEST_SPIN {
            true => (extension + spin).min(LONGEST_SPIN),
            false => extension / 2,
        });
    }

    /// Sleeps for at most `time`, and says whether the turn is back.
    pub fn doze(&self, task: &Task, time: Duration) -> bool {
        let is_asleep = &self.shared.control().mailbox.vmm_asleep;
        is_asleep.store(1, SeqCst);
        let time = Timespec::try_from(time).unwrap_or_default();
        let _ = futex::wait(&task.turn, futex::Flags::empty(), HELPERS_TURN, Some(&time));
        is_asleep.store(0, Relaxed);
        task.turn.load(SeqCst) == VMMS_TURN
    }

    /// Makes sure that the task can answer. One that was to wake it may have been killed or stopped first.
    pub fn check_turn(&self, task: &Task) -> Result<(), VmmError> {
        match task.turn.load(Relaxed) {
            HELPERS_TURN if self.posted.get().elapsed() >= LIFE_CHECK => self.doors.wake(task),
            HELPERS_TURN | VMMS_TURN => {}
            _ => return Err(VmmError::WildStore(TaskSlot::FIRST.task().range())),
        }
        Ok(())
    }

    /// Sleeps until the turn is back, or until it is clear that it never will be.
    fn sleep(&self, pid: Pid) -> Result<(), VmmError> {
        let task = &self.shared.control().first;
        while !self.doze(task, LIFE_CHECK) {
            if has_ended(pid) {
                return Err(VmmError::HelperDied);
            }
            self.check_turn(task)?;
            // A store that has reached the counters too may keep the run from ending.
            super::wild::check_unused(&self.shared)?;
        }
        Ok(())
    }
}

/// Waits until one of the helpers, which each have one task, has given the turn back. Gives its place in the list, or that
/// of the first once they have all taken long.
pub fn await_any(mailboxes: &[&Mailbox], spinning: &RefCell<Spinning>) -> usize {
    /// Before 5.16, Linux can wait for only one futex.
    const POLL_INTERVAL: Duration = Duration::from_micros(200);
    let tasks = Vec::from_iter(mailboxes.iter().map(|it| &it.shared.control().first));
    let answered = || tasks.iter().position(|task| task.turn.load(SeqCst) == VMMS_TURN);
    if let Some((latest, task)) = mailboxes.last().zip(tasks.last()) {
        latest.spin_for_reply(task, spinning, || answered().is_some());
    }
    if let Some(index) = answered() {
        return index;
    }
    let futexes = Vec::from_iter(tasks.iter().map(|task| {
        let mut futex = futex::Wait::new();
        futex.uaddr = futex::WaitPtr::new(task.turn.as_ptr().cast());
        (futex.val, futex.flags) = (HELPERS_TURN.into(), futex::WaitFlags::SIZE_U32);
        futex
    }));
    let set_asleep = |value| {
        mailboxes.iter().for_each(|it| it.shared.control().mailbox.vmm_asleep.store(value, SeqCst))
    };
    set_asleep(1);
    let end =
        clock_gettime(ClockId::Monotonic) + Timespec::try_from(LIFE_CHECK).unwrap_or_default();
    while answered().is_none() && clock_gettime(ClockId::Monotonic) < end {
        let waited =
            futex::waitv(&futexes, futex::WaitvFlags::empty(), Some(&end), ClockId::Monotonic);
        if matches!(waited, Err(Errno::NOSYS | Errno::PERM)) {
            let time = Timespec::try_from(POLL_INTERVAL).unwrap_or_default();
            let _ = futex::wait(&tasks[0].turn, futex::Flags::empty(), HELPERS_TURN, Some(&time));
        } else if waited == Err(Errno::AGAIN) {
            break;
        }
    }
    set_asleep(0);
    answered().unwrap_or(0)
}

fn has_ended(pid: Pid) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::Pid(pid), options), Ok(None))
}
