//! Running a real thread, whose common system calls the runtime makes by itself.

use std::time::Duration;

use hindsight_abi::call::{Output, Plan};
use hindsight_abi::fast_path::{CallMode, MODELLED_WORDS, MOST_FUTEXES};
use hindsight_abi::layout::BEGUN;
use hindsight_replay_log::{Pid, ThreadId, UserAddr};

use super::ring::{Drained, registers_after};
use super::{Recorder, Slice, Stop};
use crate::error::VmmError;
use crate::event::WORK_PER_EVENT;
use crate::helper::real::timestamp;
use crate::space::{Calls, RunExit, RunMode};

/// What the runtime must know of a thread to make calls for it.
pub struct FastPath {
    /// The run ends after so many.
    pub most_calls: u32,
    pub pid: Pid,
    pub tid: Pid,
    pub parent: Pid,
    /// The signals that the thread blocks, if it may change those unseen.
    pub mask: Option<u64>,
    /// The files that the kernel makes up are as ready as they should be.
    pub may_poll: bool,
    /// A bit for each descriptor that the kernel must see being used. The last stands for all higher ones too.
    pub modelled: [u64; MODELLED_WORDS],
    pub is_cwd_modelled: bool,
    /// Each private futex word that has waiters, and how many of those the thread may wake unseen: all or none.
    /// If there are more words than the runtime has room for, it wakes nobody.
    pub futexes: Vec<(UserAddr, u32)>,
}

/// What a run with the fast path has done.
pub struct Ran {
    pub stop: Stop,
    pub calls: u64,
    /// The time that it has spent in calls that can wait.
    pub waited: Duration,
    /// What has become of [`FastPath::mask`].
    pub mask: Option<u64>,
    /// How many waiters it has woken, for each of [`FastPath::futexes`].
    pub woken: [u32; MOST_FUTEXES],
    /// The call that it has stopped at, if the host has been given that already.
    pub begun: Option<BegunCall>,
}

pub struct BegunCall {
    pub plan: Plan,
    pub outputs: Vec<Output>,
    /// For how long it has been under way, if it is one that can wait.
    pub age: Duration,
}

impl Recorder {
    /// As [`Self::run`].
    pub fn run_fast(
        &mut self,
        thread: ThreadId,
        slice: Slice,
        given: &FastPath,
    ) -> Result<Ran, VmmError> {
        let (helper, task) = (self.machine.helper(thread)?, self.machine.task(thread)?.clone());
        helper.select(&task)?;
        self.machine.board().inspect(|board| board.calibrate());
        let shared = helper.shared().clone();
        let (settings, calls) = (&shared.settings().calls, &shared.control().calls);
        let [end, limit] =
            helper.descriptor_bounds().map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        for (word, value) in [
            (&settings.most_calls, given.most_calls),
            (&settings.pid, given.pid.0.cast_unsigned()),
            (&settings.tid, given.tid.0.cast_unsigned()),
            (&settings.parent, given.parent.0.cast_unsigned()),
            (&settings.may_mask, given.mask.is_some().into()),
            (&settings.may_poll, given.may_poll.into()),
            (&settings.is_cwd_modelled, given.is_cwd_modelled.into()),
            (&settings.descriptor_end, end),
            (&settings.descriptor_limit, limit),
        ] {
            word.set(value);
        }
        settings.modelled.iter().zip(given.modelled).for_each(|(word, value)| word.set(value));
        settings.futex_count.set(given.futexes.len().try_into().unwrap_or(u32::MAX));
        for (futex, &(address, waiters)) in settings.futexes.iter().zip(&given.futexes) {
            futex.address.set(address.0);
            futex.waiters.set(waiters);
        }
        calls.woken.iter().for_each(|count| count.set(0));
        settings.epoch.set(helper.epoch());
        calls.mask.set(given.mask.unwrap_or(0));
        calls.waited.set(0);

        let start = timestamp();
        self.fast_calls = Some(0);
        let (stop, count) = (self.run(thread, slice), self.fast_calls.take().unwrap_or(0));
        let (stop, now, nanos) = (stop?, timestamp(), self.counter.rate());
        let time = |counts: u64| Duration::from_nanos(nanos(counts.min(now.wrapping_sub(start))));
        let mut waited = time(calls.waited.get());
        let begun = (task.has_call() && matches!(stop, Stop::Syscall(_))).then(|| {
            let begun = shared.view(BEGUN);
            let listed = begun.outputs.iter().take(crate::index(begun.output_count.get()));
            let age = time(now.wrapping_sub(begun.timestamp.get()));
            waited += if begun.timestamp.get() > start { age } else { Duration::ZERO };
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
        Ok(Ran {
            stop,
            calls: count,
            waited,
            mask: given.mask.map(|_| calls.mask.get()),
            woken: calls.woken.each_ref().map(|it| it.get()),
            begun,
        })
    }

    /// Gives `None` if the thread's process has been killed. The thread then stands at the last place
    /// that is known.
    pub(super) fn run_real(
        &mut self,
        thread: ThreadId,
        mode: RunMode,
    ) -> Result<Option<(u64, RunExit)>, VmmError> {
        let (space, before) =
            self.machine.thread(thread).map(|it| (it.info.space, it.registers))?;
        let budget = if let RunMode::Ticks(ticks) | RunMode::TicksWithin(ticks, _) = mode {
            ticks
        } else {
            0
        };
        let mut drained = Drained {
            log: &mut self.log,
            counter: self.counter,
            thread,
            space,
            unlogged: self.unlogged.unwrap_or(0),
            ticks_left: budget,
            logged_clock: &mut self.logged_clock,
            count: 0,
            request: None,
            result: 0,
        };
        let drain = &mut |bytes: &[u8]| drained.add(bytes);
        let calls = self.fast_calls.map(|_| Calls { mode: CallMode::Record, drain });
        let ran = self.machine.run_with(thread, mode, None, calls);
        let Drained { unlogged, ticks_left, count, result, .. } = drained;
        if count != 0 {
            self.fast_calls = self.fast_calls.map(|calls| calls + count);
            self.work_before_digest =
                self.work_before_digest.saturating_sub(count * WORK_PER_EVENT);
            (self.clock, self.unlogged) = (self.clock.max(self.logged_clock), None);
        }
        let ran = self.unless_lost(ran)?;
        match &ran {
            Some((retired, _)) => {
                self.unlogged = Some((unlogged + retired).saturating_sub(budget - ticks_left))
            }
            None => {
                let registers =
                    registers_after(self.machine.helper(thread)?.shared(), count, result);
                self.machine.thread_mut(thread)?.registers = registers.unwrap_or(before);
                self.processes.cut_short = Some(space);
            }
        }
        Ok(ran)
    }
}
