//! The waits of the threads that cannot run, and the turns of those that can.
//!
//! A [`Policy`] makes every choice. It may be given a thread that is still blocked: the turn finds
//! that out.

mod chaos;
mod fair;
mod policy;

use std::collections::BTreeSet;
use std::time::Duration;

use hindsight_vmm::{Pid, Slice, Ticks};

pub use self::chaos::Chaos;
use self::fair::Fair;
pub use self::policy::{Arrival, Juncture, LONGEST_TURN, Policy};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::wait::{Continuation, Wait, Wake};
use crate::world::{Clock, Interest};

/// How long the kernel goes without control: while a timer is armed or a deadline is near, while a thread
/// waits for a descriptor, and otherwise. Each slice costs the recorder a wake-up.
const PUNCTUAL_SLICE: Duration = Duration::from_micros(300);
const WATCHFUL_SLICE: Duration = Duration::from_millis(2);
const LONGEST_SLICE: Duration = Duration::from_millis(20);
/// More than any slice has time for.
const ENDLESS: Ticks = Ticks(1 << 28);
/// How often busy threads let the kernel look at the descriptors that others wait for.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct Scheduler {
    pub policy: Box<dyn Policy>,
    /// The time at which the kernel last looked at the world.
    now: Duration,
    deadlines: BTreeSet<(Duration, Pid)>,
    /// The threads that wait for descriptors.
    watchers: BTreeSet<Pid>,
    next_poll: Duration,
    /// The thread that has the turn, or had the last one.
    pub running: Option<Pid>,
}

/// The scheduler's part of a thread.
#[derive(Default)]
pub struct Scheduling {
    blocked: Option<Blocked>,
    queued: bool,
    has_had_turn: bool,
    /// It gives up the rest of its turn.
    pub yielding: bool,
}

struct Blocked {
    wait: Box<Wait>,
    wake: Option<Wake>,
}

impl Scheduling {
    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Why its wait is over, if it is.
    pub fn wake(&self) -> Option<Wake> {
        self.blocked.as_ref()?.wake
    }
}

impl Scheduler {
    pub fn new(seed: u64) -> Self {
        Self {
            policy: Box::new(Fair::new(seed)),
            now: Duration::ZERO,
            deadlines: BTreeSet::new(),
            watchers: BTreeSet::new(),
            next_poll: Duration::ZERO,
            running: None,
        }
    }

    /// When the longest of the timed waits ends.
    pub fn last_deadline(&self) -> Option<Duration> {
        self.deadlines.last().map(|&(deadline, _)| deadline)
    }
}

impl Kernel {
    /// Has a new thread, or one that may have something to do again, wait for a turn.
    pub fn enqueue(&mut self, tid: Pid) {
        let is_new = self.threads.get(&tid).is_some_and(|it| !it.scheduling.has_had_turn);
        self.enqueue_as(tid, if is_new { Arrival::Started } else { Arrival::Woken });
    }

    pub fn enqueue_as(&mut self, tid: Pid, why: Arrival) {
        let is_alone = self.threads.len() == 1;
        if let Some(thread) = self.threads.get_mut(&tid)
            && !std::mem::replace(&mut thread.scheduling.queued, true)
        {
            let why = if is_alone { Arrival::Alone } else { why };
            self.scheduler.policy.add(tid, why, self.scheduler.now);
        }
    }

    /// The next thread, and the ticks that its turn lasts.
    pub fn next_turn(&mut self) -> Option<(Pid, Ticks)> {
        let (tid, ticks) = self.scheduler.policy.next(self.scheduler.now)?;
        let scheduling = &mut self.threads.get_mut(&tid)?.scheduling;
        (scheduling.queued, scheduling.has_had_turn) = (false, true);
        self.scheduler.running = Some(tid);
        Some((tid, if self.threads.len() == 1 { Ticks(LONGEST_TURN) } else { ticks }))
    }

    /// Lets the policy end the turn of the running thread early.
    pub fn reconsider_turn(&mut self, tid: Pid, juncture: Juncture) {
        let count = self.threads.len();
        if let Some(thread) = self.threads.get_mut(&tid).filter(|_| count > 1) {
            // A lone thread's turn is too long to finish in company.
            let was_alone = juncture == Juncture::NewThread && count == 2;
            thread.scheduling.yielding |= self.scheduler.policy.switches_at(juncture) || was_alone;
        }
    }

    /// How far to run a thread that has `left` of its turn.
    pub fn next_slice(&mut self, left: Ticks) -> Slice {
        let contested = self.timers.any_armed() || self.threads.len() > 1;
        let instructions = if contested { self.scheduler.policy.extra_instructions() } else { 0 };
        self.machine.limit_slices(self.time_until_due());
        Slice { ticks: left, instructions }
    }

    /// How far to run a thread for which no other waits.
    pub fn free_slice(&mut self) -> Slice {
        let slice = self.next_slice(ENDLESS);
        if self.timers.any_armed() { slice } else { Slice { instructions: 0, ..slice } }
    }

    fn time_until_due(&self) -> Duration {
        let Scheduler { deadlines, now, watchers, .. } = &self.scheduler;
        let longest = match () {
            () if self.timers.any_armed() => PUNCTUAL_SLICE,
            () if !watchers.is_empty() => WATCHFUL_SLICE,
            () => LONGEST_SLICE,
        };
        let wait = deadlines.first().map_or(longest, |first| first.0.saturating_sub(*now));
        wait.clamp(PUNCTUAL_SLICE, longest)
    }

    pub fn block(&mut self, tid: Pid, wait: Box<Wait>) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        self.scheduler.deadlines.extend(wait.deadline.map(|deadline| (deadline, tid)));
        if !wait.watches.is_empty() {
            self.scheduler.watchers.insert(tid);
        }
        thread.scheduling.blocked = Some(Blocked { wait, wake: None });
    }

    /// Ends the thread's wait, unless something else already has.
    pub fn wake(&mut self, tid: Pid, wake: Wake) {
        let blocked = self.threads.get_mut(&tid).and_then(|it| it.scheduling.blocked.as_mut());
        let Some(blocked) = blocked else { return };
        blocked.wake.get_or_insert(wake);
        if let Some(deadline) = blocked.wait.deadline {
            self.scheduler.deadlines.remove(&(deadline, tid));
        }
        self.scheduler.watchers.remove(&tid);
        self.enqueue(tid);
    }

    /// Has the thread look again at the descriptors that it waits for, if it does.
    pub fn wake_watcher(&mut self, tid: Pid) {
        if self.scheduler.watchers.contains(&tid) {
            self.wake(tid, Wake::Ready);
        }
    }

    /// Forgets the thread's wait, and gives the rest of its system call.
    pub fn unblock(&mut self, tid: Pid) -> Option<Continuation> {
        let Blocked { wait, .. } = self.threads.get_mut(&tid)?.scheduling.blocked.take()?;
        if let Some(deadline) = wait.deadline {
            self.scheduler.deadlines.remove(&(deadline, tid));
        }
        self.scheduler.watchers.remove(&tid);
        Some(wait.then)
    }

    /// Takes in what has happened in the world, without sleeping. Cheap enough for every stop.
    pub fn attend(&mut self, now: Duration) {
        self.scheduler.now = now;
        if now >= self.scheduler.next_poll {
            self.scheduler.next_poll = now + POLL_INTERVAL;
            self.stamp_clock();
            if !self.scheduler.watchers.is_empty() {
                self.poll(Some(Duration::ZERO));
            }
        }
        while let Some(&(deadline, tid)) = self.scheduler.deadlines.first()
            && deadline <= now
        {
            self.scheduler.deadlines.pop_first();
            self.wake(tid, Wake::TimedOut);
        }
        self.expire_timers(now);
        if self.world.has_signal() {
            self.take_outside_signals();
        }
    }

    /// Sleeps until a thread may have something to do.
    pub fn idle(&mut self) -> Result<(), RunError> {
        self.machine.flush()?;
        let deadline = self.scheduler.deadlines.first().map(|&(deadline, _)| deadline);
        let times = [deadline, self.timers.next_wall_expiry(), self.scheduler.policy.holds_until()];
        let until = times.into_iter().flatten().min();
        self.poll(until.map(|until| until.saturating_sub(self.now())));
        let now = self.now();
        self.scheduler.next_poll = now + POLL_INTERVAL;
        self.stamp_clock();
        self.attend(now);
        Ok(())
    }

    pub fn stamp_clock(&mut self) {
        let nanos = self.world.now(Clock::Realtime).as_nanos();
        self.machine.set_clock(u64::try_from(nanos).unwrap_or(u64::MAX));
    }

    /// Wakes the threads whose descriptors are ready, waiting this long for one to be.
    pub fn poll(&mut self, timeout: Option<Duration>) {
        let (mut owners, mut interests) = (Vec::new(), Vec::new());
        for &tid in &self.scheduler.watchers {
            let blocked = self.threads.get(&tid).and_then(|it| it.scheduling.blocked.as_ref());
            for watch in blocked.into_iter().flat_map(|blocked| &blocked.wait.watches) {
                owners.push(tid);
                interests.push(Interest::new(watch.handle, watch.events));
            }
        }
        self.world.wait(&mut interests, timeout);
        for (tid, interest) in owners.into_iter().zip(interests) {
            if interest.ready != 0 {
                self.wake(tid, Wake::Ready);
            }
        }
    }
}
