//! Running real threads, one of each group at a time, with the fast path for as much as they may do unseen.

use std::time::Duration;

use hindsight_abi::fast_path::{MODELLED_WORDS, MOST_FUTEXES};
use hindsight_vmm::{
    FastPath, LentTracee, Pace, Pid, Ran, SignalChanges, Slice, SpaceId, ThreadId, Ticks, UserAddr,
};

use crate::error::RunError;
use crate::futex::{ANY_BITS, Key};
use crate::kernel::Kernel;
use crate::signal::SigSet;
use crate::syscall::ptrace::Loan;
use crate::task::Task;
use crate::time::GuestClock;

/// How long a call that was not expected to wait may keep the turn from a thread that is ready.
const LONGEST_CONTESTED: Duration = Duration::from_millis(2);

/// A slice that has begun.
pub struct UnderWay {
    id: ThreadId,
    space: SpaceId,
    /// The futexes that the fast path has been told of.
    futexes: Vec<(UserAddr, u32)>,
    loan: Option<Loan>,
}

impl Kernel {
    pub fn has_slices_under_way(&self) -> bool {
        !self.host.under_way.is_empty()
    }

    /// A thread that can start a turn now, and the ticks that this lasts.
    pub fn next_free_turn(&mut self) -> Option<(Pid, Ticks)> {
        let Self { host, machine, processes, scheduler, .. } = self;
        // The threads of one process are one group, and there may be thousands.
        let most = host.cores.min(processes.count().max(1));
        if host.under_way.len() >= most {
            return None;
        }
        // A server's processes may be one group too, and far fewer than its threads that are ready.
        let is_busy =
            |space| host.under_way.values().any(|it| machine.are_connected(space, it.space));
        if processes.count() < scheduler.queued() && processes.values().all(|it| is_busy(it.space))
        {
            return None;
        }
        scheduler.next_turn_among(&|tid| {
            let id = processes.thread(tid).map(|thread| thread.id);
            let is_rival = |it: &UnderWay| id.is_some_and(|id| machine.are_in_one_group(id, it.id));
            !host.under_way.values().any(is_rival)
        })
    }

    /// Whether no other thread waits for the end of this one's turn.
    fn is_uncontested(&self, tid: Pid, id: ThreadId) -> bool {
        let others =
            self.host.under_way.len() - usize::from(self.host.under_way.contains_key(&tid));
        let takes_last_core = others + 1 >= self.host.cores;
        let is_rival = |other| {
            let other = self.processes.thread(other);
            takes_last_core || other.is_some_and(|it| self.machine.are_in_one_group(id, it.id))
        };
        self.scheduler.is_uncontested(&is_rival) && !self.is_herd_eager(&is_rival)
    }

    /// The threads whose slices are under way, and that others wait for.
    pub(super) fn contested_slices(&self) -> impl Iterator<Item = ThreadId> {
        let slices = self.host.under_way.iter();
        slices.filter(|&(&tid, it)| !self.is_uncontested(tid, it.id)).map(|(_, it)| it.id)
    }

    /// Shortens the slices that other threads have come to wait for.
    pub fn contest_slices(&mut self) {
        Vec::from_iter(self.contested_slices()).into_iter().for_each(|id| self.machine.contest(id));
    }

    /// A thread whose slice can be taken up.
    pub fn next_ended_slice(&self) -> Option<Pid> {
        let id = self.machine.next_ended()?;
        self.host.under_way.iter().find(|(_, it)| it.id == id).map(|(&tid, _)| tid)
    }

    /// Stops the process's thread that runs, as what the fast path has been told is about to change.
    pub fn halt(&mut self, pid: Pid) {
        let is_own = |tid: &Pid| self.processes.thread(*tid).is_some_and(|it| it.pid == pid);
        let running = self.host.under_way.keys().copied().find(is_own);
        if let Some(mut task) = running.and_then(|tid| self.task(tid)) {
            task.kernel.machine.halt(task.space);
            task.kernel
                .machine
                .signal_changes_so_far(task.id)
                .inspect(|it| task.follow_signals(it));
        }
    }
}

impl Task<'_> {
    pub fn is_uncontested(&self) -> bool {
        !self.is_tracing() && self.kernel.is_uncontested(self.tid, self.id)
    }

    /// Whether it has joined the group of a thread whose slice is under way.
    pub fn must_give_way(&self) -> bool {
        let Kernel { host, machine, .. } = &*self.kernel;
        host.under_way.values().any(|it| machine.are_in_one_group(self.id, it.id))
    }

    pub fn has_timers(&self) -> bool {
        self.kernel.timers.any_armed_in(self.pid)
    }

    /// Whether a signal may be due to the processor time that it takes, which is charged between slices.
    fn is_metered(&self) -> bool {
        self.process().limit(libc::RLIMIT_CPU) != libc::RLIM_INFINITY
            || self
                .kernel
                .timers
                .armed_in(self.pid)
                .any(|it| !matches!(it.clock, GuestClock::World(_)))
    }

    /// How long its next slice may take.
    pub fn time_until_due(&self) -> Duration {
        let is_apart = self.kernel.host.cores > 1
            && self.process().threads.len() == 1
            && self.regions().is_ok_and(|regions| !regions.shares_stores());
        self.kernel.scheduler.time_until_due(self.has_timers(), is_apart)
    }

    /// Says how long the kernel waits for a call that it is about to make for the thread.
    pub fn limit_call(&self) {
        let Kernel { scheduler, timers, machine, .. } = &*self.kernel;
        let is_contested = self.kernel.has_slices_under_way()
            || !scheduler.is_uncontested(&|_| true)
            || self.kernel.has_waiting_herd();
        let time = scheduler.time_until_due(timers.any_armed(), false);
        let time = if is_contested { time.min(LONGEST_CONTESTED) } else { time };
        machine.board().inspect(|board| board.limit_turn(time, is_contested));
    }

    /// Gives `None` if the slice is under way. It also ends once the fast path has made `most_calls`.
    /// One that `is_free` need not end after its ticks.
    pub fn start_slice(
        &mut self,
        slice: Slice,
        most_calls: u32,
        is_free: bool,
    ) -> Result<Option<Ran>, RunError> {
        self.kernel.reap_on_host()?;
        self.kernel.end_stale_watch();
        self.return_robust_locks()?;
        self.kernel.mapped_files().withdraw_unmapped()?;
        let (time, is_contested) = (self.time_until_due(), !self.is_uncontested());
        self.kernel.machine.limit_slices(time);
        let time = if is_contested { time.min(LONGEST_CONTESTED) } else { time };
        let (loan, lent) = self.lend_tracee()?.unzip();
        let given =
            self.kernel.host.has_fast_path.then(|| self.fast_path(most_calls, is_contested, lent));
        let may_go_direct = is_free && !self.is_metered();
        let ends_spins = is_contested && self.kernel.scheduler.is_fair();
        let pace = Pace { time, is_contested, may_go_direct, ends_spins };
        let ran = self.kernel.machine.start(self.id, slice, pace, given.as_ref())?;
        let futexes = given.map(|it| it.futexes).unwrap_or_default();
        self.take_in(UnderWay { id: self.id, space: self.space, futexes, loan }, ran)
    }

    /// The same for the rest of a slice that [`Kernel::next_ended_slice`] has named.
    pub fn take_up_slice(&mut self) -> Result<Option<Ran>, RunError> {
        self.kernel.scheduler.return_to(self.tid);
        let (slice, ran) =
            (self.kernel.host.under_way.remove(&self.tid), self.kernel.machine.take_up(self.id)?);
        slice.map_or(Ok(None), |slice| self.take_in(slice, ran))
    }

    fn take_in(&mut self, slice: UnderWay, ran: Option<Ran>) -> Result<Option<Ran>, RunError> {
        let Some(mut ran) = ran else {
            self.kernel.host.under_way.insert(self.tid, slice);
            let time = self.kernel.machine.take_uncharged(self.id);
            if !time.is_zero() {
                self.charge(time);
            }
            return Ok(None);
        };
        self.follow_signals(&ran.signals);
        ran.first_input_failed.inspect(|&found_nothing| self.note_input(found_nothing));
        self.kernel.host.herds.has_exclusive |= ran.has_used_exclusive;
        for (&(word, _), count) in slice.futexes.iter().zip(ran.woken).filter(|it| it.1 != 0) {
            let (key, kernel) = (Key::Private(self.space, word), &mut *self.kernel);
            kernel.futexes.wake(&mut kernel.scheduler, key, count as usize, ANY_BITS);
        }
        if let Some((loan, changes)) = slice.loan.zip(ran.tracee.take()) {
            self.take_back_tracee(loan, *changes)?;
        }
        Ok(Some(ran))
    }

    fn follow_signals(&mut self, SignalChanges { mask, actions }: &SignalChanges) {
        mask.inspect(|&mask| self.set_mask(SigSet(mask)));
        actions
            .iter()
            .for_each(|&(index, words)| self.process_mut().signals.set_action(index, words));
    }

    fn fast_path(
        &mut self,
        most_calls: u32,
        is_contested: bool,
        tracee: Option<Box<LentTracee>>,
    ) -> FastPath {
        // They come in bursts, and are worth handing over only for those.
        let sets_actions = std::mem::take(&mut self.thread_mut().signals.sets_actions);
        let (own, process, mut modelled) =
            (&self.thread().signals, self.process(), [0; MODELLED_WORDS]);
        for fd in self.files().table.descriptors() {
            let bit = (fd.cast_unsigned() as usize).min(64 * MODELLED_WORDS - 1);
            modelled[bit / 64] |= 1 << (bit % 64);
        }
        let pending = own.pending.set() | process.signals.pending.set();
        let words = self.kernel.futexes.private_words(self.space).take(MOST_FUTEXES + 1);
        // A turn that nobody waits for is too long for a thread that has been woken to wait for.
        let count = |waiters: Option<usize>| waiters.filter(|_| is_contested)?.try_into().ok();
        FastPath {
            futexes: words.map(|(word, waiters)| (word, count(waiters).unwrap_or(0))).collect(),
            tracee,
            most_calls,
            pid: self.local(self.pid),
            tid: self.local(self.tid),
            parent: self.local(process.parent),
            signal_stack: zerocopy::transmute!(own.stack.seen_from(0)),
            unwatched: self.unwatched_calls(),
            mask: pending.is_empty().then_some(own.mask.0),
            actions: (sets_actions && pending.is_empty() && process.threads.len() == 1)
                .then(|| process.signals.own_actions())
                .flatten(),
            may_poll: self.are_signal_files_fresh(),
            is_in_herd: self.is_in_herd(),
            modelled,
            is_cwd_modelled: self.files().cwd().in_proc(),
        }
    }
}
