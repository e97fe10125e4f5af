//! The waits of the threads that cannot run, and the turns of those that can.
//!
//! A [`Policy`] makes every choice. It may be given a thread that is still blocked: the turn finds
//! that out.

mod chaos;
mod fair;
mod policy;
mod wait_queue;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hindsight_vmm::{IdMap, Pid, Ticks};

pub use self::chaos::Chaos;
use self::fair::Fair;
pub use self::policy::{EnqueueReason, LONGEST_TURN, Policy, PreemptionPoint};
pub use self::wait_queue::WaitQueue;
use crate::world::{Interest, World};

/// How long the kernel goes without control: while a timer is armed or a deadline is near, while a thread
/// waits for a descriptor, and otherwise. Each slice costs the recorder a wake-up.
const PUNCTUAL_SLICE: Duration = Duration::from_micros(300);
const WATCHFUL_SLICE: Duration = Duration::from_millis(2);
const LONGEST_SLICE: Duration = Duration::from_millis(20);
/// How often busy threads let the kernel look at the descriptors that others wait for.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// See [`Scheduler::wake_for_lock`].
const FUTILE_TICKS: u64 = 200;
const MOST_HUNGER: u8 = 3;

/// Why a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// A watched descriptor was ready, or another thread woke this one. Someone else may have got
    /// there first, in which case the continuation blocks again.
    Ready,
    TimedOut,
    /// A signal handler is about to run, so the continuation must not block again. It returns what
    /// it has done so far, `EINTR`, or `ERESTARTSYS` if the call honours `SA_RESTART`.
    Interrupted,
}

pub struct Scheduler {
    policy: Box<dyn Policy>,
    threads: IdMap<Pid, Entry>,
    /// The time at which the kernel last looked at the world.
    now: Duration,
    deadlines: BTreeSet<(Duration, Pid)>,
    /// The threads that wait for descriptors, and when each began to.
    pollers: BTreeMap<Pid, Duration>,
    poller_changes: u64,
    next_poll: Duration,
    running: Option<Pid>,
    /// How many threads the policy holds.
    queued: usize,
    /// Those of them that may be [starving](Self::wake_for_lock).
    starving: BTreeSet<Pid>,
}

/// What the scheduler knows of one thread.
#[derive(Default)]
struct Entry {
    blocked: Option<Blocked>,
    /// The policy holds it.
    is_queued: bool,
    has_had_turn: bool,
    /// It gives up the rest of its turn.
    is_yielding: bool,
    /// Its ticks since it was last woken for a lock, if the driver tells.
    ticks: u64,
    /// For how many more such wakes it counts as starving.
    hunger: u8,
}

struct Blocked {
    watches: Vec<Interest>,
    deadline: Option<Duration>,
    wake: Option<Wake>,
    /// It has been woken only because a descriptor was ready.
    is_tentative: bool,
}

/// Turns.
impl Scheduler {
    pub fn new(seed: u64) -> Self {
        Self {
            policy: Box::new(Fair::new(seed)),
            threads: IdMap::default(),
            now: Duration::ZERO,
            deadlines: BTreeSet::new(),
            pollers: BTreeMap::new(),
            poller_changes: 0,
            next_poll: Duration::ZERO,
            running: None,
            queued: 0,
            starving: BTreeSet::new(),
        }
    }

    /// Call before there is a thread.
    pub fn set_policy(&mut self, policy: impl Policy + 'static) {
        self.policy = Box::new(policy);
    }

    /// The thread gets no turn until it is enqueued.
    pub fn add_thread(&mut self, tid: Pid) {
        self.threads.insert(tid, Entry::default());
    }

    pub fn remove_thread(&mut self, tid: Pid) {
        self.unblock(tid);
        self.queued -= usize::from(self.threads.remove(&tid).is_some_and(|it| it.is_queued));
        self.starving.remove(&tid);
        self.policy.remove(tid);
    }

    /// The thread whose turn the kernel is seeing to, or saw to last.
    pub fn running(&self) -> Option<Pid> {
        self.running
    }

    /// The kernel goes back to a thread that has a turn.
    pub fn return_to(&mut self, tid: Pid) {
        self.running = Some(tid);
    }

    /// Has a new thread, or one that may have something to do again, wait for a turn.
    pub fn enqueue(&mut self, tid: Pid) {
        let is_new = self.threads.get(&tid).is_some_and(|it| !it.has_had_turn);
        self.enqueue_as(tid, if is_new { EnqueueReason::Started } else { EnqueueReason::Woken });
    }

    pub fn enqueue_as(&mut self, tid: Pid, why: EnqueueReason) {
        let why = if self.threads.len() == 1 { EnqueueReason::Alone } else { why };
        if let Some(thread) = self.threads.get_mut(&tid)
            && !std::mem::replace(&mut thread.is_queued, true)
        {
            self.queued += 1;
            self.policy.add(tid, why, self.now);
        }
    }

    /// How many threads wait for a turn.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// The next thread, and the ticks that its turn lasts.
    pub fn next_turn(&mut self) -> Option<(Pid, Ticks)> {
        self.next_turn_among(&|_| true)
    }

    /// The same, of the threads that `may_run`.
    pub fn next_turn_among(&mut self, may_run: &dyn Fn(Pid) -> bool) -> Option<(Pid, Ticks)> {
        let (tid, ticks) = self.policy.next(self.now, may_run)?;
        let thread = self.threads.get_mut(&tid)?;
        self.queued -= usize::from(thread.is_queued);
        self.starving.remove(&tid);
        (thread.is_queued, thread.has_had_turn) = (false, true);
        self.running = Some(tid);
        Some((tid, if self.threads.len() == 1 { Ticks(LONGEST_TURN) } else { ticks }))
    }

    /// The thread has run for so many more.
    pub fn note_ticks(&mut self, tid: Pid, Ticks(ticks): Ticks) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.ticks = thread.ticks.saturating_add(ticks);
        }
    }

    /// Whether turns should end early for a thread that is [starving](Self::wake_for_lock).
    pub fn has_starving(&self) -> bool {
        !self.starving.is_empty() && self.is_fair()
    }

    /// See [`Policy::is_fair`].
    pub fn is_fair(&self) -> bool {
        self.policy.is_fair()
    }

    /// Lets the policy end the turn of the running thread early.
    pub fn reconsider_turn(&mut self, tid: Pid, point: PreemptionPoint) {
        let count = self.threads.len();
        if let Some(thread) = self.threads.get_mut(&tid).filter(|_| count > 1) {
            // A lone thread's turn is too long to finish in company.
            let was_alone = point == PreemptionPoint::NewThread && count == 2;
            thread.is_yielding |= self.policy.switches_at(tid, point) || was_alone;
        }
    }

    /// Has the thread give up the rest of its turn.
    pub fn request_yield(&mut self, tid: Pid) {
        self.threads.get_mut(&tid).into_iter().for_each(|thread| thread.is_yielding = true);
    }

    /// Whether the thread is to give up its turn. Asking clears that.
    pub fn take_yield(&mut self, tid: Pid) -> bool {
        self.threads.get_mut(&tid).is_some_and(|thread| std::mem::take(&mut thread.is_yielding))
    }

    /// Whether it would change nothing to end a turn that keeps only its rivals from running.
    pub fn is_uncontested(&self, is_rival: &dyn Fn(Pid) -> bool) -> bool {
        self.policy.is_uncontested(is_rival)
    }

    /// Whether the policy has a say after each of the running thread's system calls.
    pub fn heeds_syscalls(&self) -> bool {
        self.threads.len() > 1 && self.policy.heeds_syscalls()
    }

    /// When the policy will have a thread, if it is holding some back.
    pub fn holds_until(&self) -> Option<Duration> {
        self.policy.holds_until()
    }

    /// How far past its last tick the next slice goes.
    pub fn extra_instructions(&mut self, has_timers: bool) -> u32 {
        if has_timers || self.threads.len() > 1 { self.policy.extra_instructions() } else { 0 }
    }

    /// How long the next slice may take. That of a thread which `is_apart` keeps no other from running.
    pub fn time_until_due(&self, has_timers: bool, is_apart: bool) -> Duration {
        let longest = match () {
            () if has_timers => PUNCTUAL_SLICE,
            () if is_apart => return LONGEST_SLICE,
            () if !self.pollers.is_empty() => WATCHFUL_SLICE,
            () => LONGEST_SLICE,
        };
        let wait = self.first_deadline().map_or(longest, |first| first.saturating_sub(self.now));
        wait.clamp(PUNCTUAL_SLICE, longest)
    }
}

/// Waits.
impl Scheduler {
    fn blocked(&self, tid: Pid) -> Option<&Blocked> {
        self.threads.get(&tid)?.blocked.as_ref()
    }

    pub fn is_blocked(&self, tid: Pid) -> bool {
        self.blocked(tid).is_some()
    }

    /// Why the thread's wait is over, if it is.
    pub fn wake_reason(&self, tid: Pid) -> Option<Wake> {
        self.blocked(tid)?.wake
    }

    /// When the shortest of the timed waits ends.
    pub fn first_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// When the longest of the timed waits ends.
    pub fn last_deadline(&self) -> Option<Duration> {
        self.deadlines.last().map(|&(deadline, _)| deadline)
    }

    pub fn block(&mut self, tid: Pid, watches: Vec<Interest>, deadline: Option<Duration>) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        self.deadlines.extend(deadline.map(|deadline| (deadline, tid)));
        if !watches.is_empty() {
            self.pollers.insert(tid, self.now);
            self.poller_changes += 1;
        }
        thread.blocked = Some(Blocked { watches, deadline, wake: None, is_tentative: false });
    }

    /// Ends the thread's wait, unless something else already has. It counts as blocked until
    /// [`Self::unblock`].
    pub fn wake(&mut self, tid: Pid, wake: Wake) {
        self.wake_as(tid, wake, false);
    }

    /// The same from a futex of its own process. One that has done next to nothing since the last such wake has probably
    /// found its lock taken again, and is starving.
    pub fn wake_for_lock(&mut self, tid: Pid) {
        self.wake(tid, Wake::Ready);
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let was_futile = std::mem::take(&mut thread.ticks) < FUTILE_TICKS;
        thread.hunger = if was_futile { MOST_HUNGER } else { thread.hunger.saturating_sub(1) };
        self.starving.extend((thread.hunger != 0 && thread.is_queued).then_some(tid));
    }

    fn wake_as(&mut self, tid: Pid, wake: Wake, is_tentative: bool) {
        let Some(blocked) = self.threads.get_mut(&tid).and_then(|it| it.blocked.as_mut()) else {
            return;
        };
        blocked.wake.get_or_insert(wake);
        blocked.is_tentative = is_tentative;
        let deadline = blocked.deadline;
        self.stop_watching(tid, deadline);
        self.enqueue(tid);
    }

    pub fn wake_all(&mut self, queue: WaitQueue) {
        queue.into_tids().for_each(|tid| self.wake(tid, Wake::Ready));
    }

    /// Has the thread look again at the descriptors that it waits for, if it does.
    pub fn wake_poller(&mut self, tid: Pid) {
        if self.pollers.contains_key(&tid) || self.blocked(tid).is_some_and(|it| it.is_tentative) {
            self.wake(tid, Wake::Ready);
        }
    }

    /// Has a thread go on waiting if another has taken what it was woken for.
    pub fn wait_again(&mut self, tid: Pid, world: &dyn World) {
        let blocked = self.threads.get_mut(&tid).and_then(|it| it.blocked.as_mut());
        let has_time = |it: &Blocked| it.deadline.is_none_or(|deadline| deadline > self.now);
        let Some(blocked) = blocked.filter(|it| it.is_tentative && has_time(it)) else { return };
        world.wait(&mut blocked.watches, Some(Duration::ZERO));
        if blocked.watches.iter().all(|it| it.ready == 0) {
            let (watches, deadline) = (std::mem::take(&mut blocked.watches), blocked.deadline);
            self.block(tid, watches, deadline);
        }
    }

    pub fn unblock(&mut self, tid: Pid) {
        if let Some(blocked) = self.threads.get_mut(&tid).and_then(|it| it.blocked.take()) {
            self.stop_watching(tid, blocked.deadline);
        }
    }

    fn stop_watching(&mut self, tid: Pid, deadline: Option<Duration>) {
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, tid));
        }
        self.poller_changes += u64::from(self.pollers.remove(&tid).is_some());
    }

    /// Notes the time, and wakes the threads whose deadline has passed. Now and then it first polls the
    /// descriptors that threads wait for, and says that it did.
    pub fn advance_to(&mut self, now: Duration, world: &dyn World) -> bool {
        self.now = now;
        let is_poll_due = now >= self.next_poll;
        if is_poll_due {
            self.note_polled(now);
            if !self.pollers.is_empty() {
                self.poll(world, Some(Duration::ZERO));
            }
        }
        while let Some(&(deadline, tid)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            self.wake(tid, Wake::TimedOut);
        }
        is_poll_due
    }

    /// Puts off the next poll of [`Self::advance_to`].
    pub fn note_polled(&mut self, now: Duration) {
        self.next_poll = now + POLL_INTERVAL;
    }

    /// When to poll next while threads run, if any waits for a descriptor.
    pub fn next_poll(&self) -> Option<Duration> {
        (!self.pollers.is_empty()).then(|| self.next_poll + (WATCHFUL_SLICE - POLL_INTERVAL))
    }

    /// The time at which the kernel last looked at the world.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The threads that wait for descriptors, and when each began to.
    pub fn pollers(&self) -> impl ExactSizeIterator<Item = (Pid, Duration)> {
        self.pollers.iter().map(|(&tid, &since)| (tid, since))
    }

    /// How often a thread has begun or ceased to wait for descriptors.
    pub fn poller_changes(&self) -> u64 {
        self.poller_changes
    }

    /// What threads wait for, and the thread of each.
    pub fn interests(&self) -> (Vec<Pid>, Vec<Interest>) {
        let watches = |&tid: &Pid| {
            self.blocked(tid).into_iter().flat_map(|it| &it.watches).map(move |it| (tid, it))
        };
        self.pollers
            .keys()
            .flat_map(watches)
            .map(|(tid, it)| (tid, Interest::new(it.handle, it.events)))
            .unzip()
    }

    /// Wakes the threads whose descriptors are ready, waiting this long for one to be.
    pub fn poll(&mut self, world: &dyn World, timeout: Option<Duration>) {
        let (owners, mut interests) = self.interests();
        world.wait(&mut interests, timeout);
        for (tid, interest) in owners.into_iter().zip(interests) {
            if interest.ready != 0 {
                self.wake_as(tid, Wake::Ready, true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_wake_counts_and_gives_one_turn() {
        let (mut scheduler, tid) = (Scheduler::new(0), Pid(1));
        scheduler.add_thread(tid);
        scheduler.block(tid, Vec::new(), Some(Duration::from_secs(1)));
        assert!(scheduler.next_turn().is_none());
        scheduler.wake(tid, Wake::Ready);
        scheduler.wake(tid, Wake::TimedOut);
        assert_eq!(
            (scheduler.wake_reason(tid), scheduler.first_deadline()),
            (Some(Wake::Ready), None)
        );
        assert_eq!(scheduler.next_turn().map(|(tid, _)| tid), Some(tid));
        assert!(scheduler.next_turn().is_none());
    }
}
