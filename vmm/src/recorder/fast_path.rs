//! What the runtime is told so that it can make a thread's common system calls by itself, and what it reports.

use std::time::Duration;

use hindsight_abi::call::{NOT_BEGUN, Output, Plan};
use hindsight_abi::fast_path::{Actions, CallSet, MODELLED_WORDS, MOST_FUTEXES};
use hindsight_abi::layout::{ACTIONS, BEGUN};
use hindsight_replay_log::{Pid, ThreadId, Ticks, UserAddr};

use super::{LentTracee, Recorder, Stop, TraceeChanges};
use crate::error::VmmError;
use crate::helper::real::timestamp;
use crate::helper::{Shared, arg};

/// A shorter slice is taken to have had a core all the time.
const SHORTEST_METERED: Duration = Duration::from_micros(500);

/// So many take about as long as a change of thread, as translated code does not wait in one.
const MOST_PAUSES: u64 = 2048;

/// What the runtime must know of a thread to make calls for it.
pub struct FastPath {
    /// The run ends after so many.
    pub most_calls: u32,
    pub pid: Pid,
    pub tid: Pid,
    pub parent: Pid,
    /// Its `stack_t`, as it sees that from another stack.
    pub signal_stack: [u64; 3],
    /// The signals that the thread blocks, if it may change those unseen.
    pub mask: Option<u64>,
    /// Its process's actions for signals, if it may change those too.
    pub actions: Option<Box<Actions<u64>>>,
    /// The files that the kernel makes up are as ready as they should be.
    pub may_poll: bool,
    /// The kernel must see each poll that is going to wait.
    pub is_in_herd: bool,
    /// A bit for each descriptor that the kernel must see being used. The last stands for all higher ones too.
    pub modelled: [u64; MODELLED_WORDS],
    pub is_cwd_modelled: bool,
    pub unwatched: CallSet<u64>,
    /// Each private futex word that has waiters, and how many of those the thread may wake unseen: all or none.
    /// If there are more words than the runtime has room for, it wakes nobody.
    pub futexes: Vec<(UserAddr, u32)>,
    pub tracee: Option<Box<LentTracee>>,
}

/// What a real thread has done in a slice.
pub struct Ran {
    pub stop: Stop,
    pub calls: u64,
    /// The processor time that it has had.
    pub time: Duration,
    pub ticks: Ticks,
    pub signals: SignalChanges,
    /// How many waiters it has woken, for each of [`FastPath::futexes`].
    pub woken: [u32; MOST_FUTEXES],
    /// What has become of [`FastPath::tracee`].
    pub tracee: Option<Box<TraceeChanges>>,
    /// Whether the first of its calls that read or accept has given `EAGAIN`, if it has made one.
    pub first_input_failed: Option<bool>,
    /// It has added a descriptor to an epoll with `EPOLLEXCLUSIVE`.
    pub has_used_exclusive: bool,
    /// See [`super::Pace::ends_spins`].
    pub has_spun: bool,
    /// The call that it has stopped at, if the host has been given that already.
    pub begun: Option<BegunCall>,
}

pub struct SignalChanges {
    /// What has become of [`FastPath::mask`].
    pub mask: Option<u64>,
    /// Those of [`FastPath::actions`] that have changed, each with its index.
    pub actions: Vec<(usize, [u64; 4])>,
}

pub struct BegunCall {
    pub plan: Plan,
    pub outputs: Vec<Output>,
    /// For how long it has been under way, if it is one that can wait.
    pub age: Duration,
}

/// What a slice has used so far.
pub(super) struct Usage {
    pub is_fast: bool,
    has_mask: bool,
    has_actions: bool,
    has_tracee: bool,
    ends_spins: bool,
    calls: u64,
    /// The timestamps of its start and of the end of its last run.
    start: u64,
    end: u64,
}

impl Usage {
    pub fn has_spun(&self, shared: &Shared) -> bool {
        self.ends_spins && !shared.slots().pauses_left.is_set()
    }

    pub fn note_end(&mut self, calls: u64) {
        (self.calls, self.end) = (self.calls + calls, timestamp());
    }
}

impl Recorder {
    /// Unless something is `given`, every system call ends the slice.
    pub(super) fn prepare_calls(
        &mut self,
        thread: ThreadId,
        given: Option<&FastPath>,
        ends_spins: bool,
    ) -> Result<Usage, VmmError> {
        let (helper, task) = (self.machine.helper(thread)?, self.machine.task(thread)?.clone());
        helper.select(&task)?;
        self.machine.board().inspect(|board| board.calibrate());
        let shared = helper.shared().clone();
        let (settings, calls) = (&shared.settings().calls, &shared.control().calls);
        shared.slots().pauses_left.set(if ends_spins { MOST_PAUSES } else { 0 });
        calls.waited.update(0);
        calls.first_input.update(NOT_BEGUN);
        calls.has_used_exclusive.update(0);
        calls.described.update(0);
        calls.woken.iter().for_each(|count| count.update(0));
        let (start, has_mask) = (timestamp(), given.is_some_and(|it| it.mask.is_some()));
        let has_actions = given.is_some_and(|it| it.actions.is_some());
        let usage = Usage {
            is_fast: given.is_some(),
            has_mask,
            has_actions,
            has_tracee: given.is_some_and(|it| it.tracee.is_some()),
            ends_spins,
            calls: 0,
            start,
            end: start,
        };
        let Some(given) = given else { return Ok(usage) };
        let [end, limit] =
            helper.descriptor_bounds().map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        for (word, value) in [
            (&settings.most_calls, given.most_calls),
            (&settings.pid, given.pid.0.cast_unsigned()),
            (&settings.tid, given.tid.0.cast_unsigned()),
            (&settings.parent, given.parent.0.cast_unsigned()),
            (&settings.tracee, given.tracee.as_ref().map_or(0, |it| it.tid.0.cast_unsigned())),
            (&settings.may_mask, given.mask.is_some().into()),
            (&settings.may_act, has_actions.into()),
            (&settings.may_poll, given.may_poll.into()),
            (&settings.is_in_herd, given.is_in_herd.into()),
            (&settings.is_cwd_modelled, given.is_cwd_modelled.into()),
            (&settings.descriptor_end, end),
            (&settings.descriptor_limit, limit),
        ] {
            word.update(value);
        }
        let lists = settings.modelled.iter().zip(given.modelled);
        let lists = lists.chain(settings.unwatched.iter().zip(given.unwatched));
        let lists = lists.chain(settings.signal_stack.iter().zip(given.signal_stack));
        lists.for_each(|(word, value)| word.update(value));
        settings.futex_count.update(given.futexes.len().try_into().unwrap_or(u32::MAX));
        for (futex, &(address, waiters)) in settings.futexes.iter().zip(&given.futexes) {
            futex.address.update(address.0);
            futex.waiters.update(waiters);
        }
        settings.epoch.update(helper.epoch());
        given.tracee.iter().for_each(|it| it.hand_over(&shared, self.cpu().xsave_size()));
        calls.mask.update(given.mask.unwrap_or(0));
        calls.changed_actions.update(0);
        given
            .actions
            .iter()
            .for_each(|it| shared.write_words(ACTIONS.address(), it.as_flattened()));
        Ok(usage)
    }

    pub(super) fn signal_changes(
        &self,
        thread: ThreadId,
        usage: &Usage,
    ) -> Result<SignalChanges, VmmError> {
        let shared = self.machine.helper(thread)?.shared();
        let calls = &shared.control().calls;
        let changed = if usage.has_actions { calls.changed_actions.get() } else { 0 };
        let actions = shared.view(ACTIONS).iter().enumerate();
        let actions = actions
            .take_while(|(index, _)| changed >> index != 0)
            .filter(|(index, _)| changed >> index & 1 != 0);
        Ok(SignalChanges {
            mask: usage.has_mask.then(|| calls.mask.get()),
            actions: actions
                .map(|(index, words)| (index, words.each_ref().map(|it| it.get())))
                .collect(),
        })
    }

    /// The processor time of a slice that is not over. Its usage then starts anew.
    pub(super) fn take_time_so_far(
        &self,
        thread: ThreadId,
        usage: &mut Usage,
    ) -> Result<Duration, VmmError> {
        let time = self.conclude_calls(thread, Stop::SliceSpent, usage, Ticks(0))?.time;
        self.machine.helper(thread)?.shared().control().calls.waited.set(0);
        usage.start = usage.end;
        Ok(time)
    }

    pub(super) fn conclude_calls(
        &self,
        thread: ThreadId,
        stop: Stop,
        usage: &Usage,
        ticks: Ticks,
    ) -> Result<Ran, VmmError> {
        let (shared, task) = (self.machine.helper(thread)?.shared(), self.machine.task(thread)?);
        let (calls, &Usage { start, end, .. }) = (&shared.control().calls, usage);
        let (now, nanos) = (timestamp(), self.counter.rate());
        let time = |counts: u64| Duration::from_nanos(nanos(counts.min(now.wrapping_sub(start))));
        let mut waited = time(calls.waited.get());
        let begun = (task.has_call() && matches!(stop, Stop::Syscall(_))).then(|| {
            let begun = shared.view(BEGUN);
            let listed = begun.outputs.iter().take(crate::index(begun.output_count.get()));
            let age = time(now.wrapping_sub(begun.timestamp.get()));
            if begun.timestamp.get() > start {
                waited += time(end.saturating_sub(begun.timestamp.get()));
            }
            BegunCall {
                plan: Plan {
                    args: begun.args.each_ref().map(|it| it.get()),
                    whole_len: begun.whole_len.get(),
                },
                outputs: listed
                    .map(|words| Output::from_words(words.each_ref().map(|it| it.get())))
                    .collect(),
                age,
            }
        });
        let time = time(end.wrapping_sub(start)).saturating_sub(waited);
        let metered = (time >= SHORTEST_METERED).then(|| task.take_cpu_time()).flatten();
        Ok(Ran {
            stop,
            calls: usage.calls,
            time: metered.map_or(time, |it| it.min(time)),
            ticks,
            signals: self.signal_changes(thread, usage)?,
            woken: calls.woken.each_ref().map(|it| it.get()),
            tracee: usage
                .has_tracee
                .then(|| Box::new(TraceeChanges::read(shared, self.cpu().xsave_size()))),
            first_input_failed: Some(calls.first_input.get())
                .filter(|&result| result != NOT_BEGUN)
                .map(|result| result == arg(-libc::EAGAIN)),
            has_used_exclusive: calls.has_used_exclusive.get() != 0,
            has_spun: usage.has_spun(shared),
            begun,
        })
    }
}
