//! Running a real thread, with the fast path for as much as it may do unseen.

use std::time::Duration;

use hindsight_abi::fast_path::{MODELLED_WORDS, MOST_FUTEXES};
use hindsight_vmm::{FastPath, Ran, Slice};

use crate::error::RunError;
use crate::futex::{ANY_BITS, Key};
use crate::kernel::Kernel;
use crate::signal::SigSet;
use crate::task::Task;

/// How long a call that was not expected to wait may keep the turn from a thread that is ready.
const LONGEST_CONTESTED: Duration = Duration::from_millis(2);

impl Kernel {
    /// Says how long the next run or call may keep the kernel waiting.
    pub fn limit_turn(&mut self) {
        let (time, is_contested) = (
            self.scheduler.time_until_due(self.timers.any_armed()),
            !self.scheduler.is_uncontested(),
        );
        let time = if is_contested { time.min(LONGEST_CONTESTED) } else { time };
        self.machine.board().inspect(|board| board.limit_turn(time, is_contested));
    }
}

impl Task<'_> {
    /// The run also ends once the fast path has made `most_calls`.
    pub fn run_on_host(&mut self, slice: Slice, most_calls: u32) -> Result<Ran, RunError> {
        self.kernel.reap_on_host()?;
        self.return_robust_locks()?;
        self.kernel.limit_turn();
        self.kernel.publish_mapped_files();
        if !self.kernel.host.has_fast_path {
            let stop = self.kernel.machine.run(self.id, slice)?;
            return Ok(Ran {
                stop,
                calls: 0,
                waited: Duration::ZERO,
                mask: None,
                woken: Default::default(),
                begun: None,
            });
        }
        let (own, process, mut modelled) =
            (&self.thread().signals, self.process(), [0; MODELLED_WORDS]);
        for fd in self.files().table.descriptors() {
            let bit = (fd.cast_unsigned() as usize).min(64 * MODELLED_WORDS - 1);
            modelled[bit / 64] |= 1 << (bit % 64);
        }
        let pending = own.pending.set() | process.signals.pending.set();
        // A turn that nobody waits for is too long for a thread that has been woken to wait for.
        let is_contested = !self.kernel.scheduler.is_uncontested();
        let words = self.kernel.futexes.private_words(self.space).take(MOST_FUTEXES + 1);
        let count = |waiters: Option<usize>| waiters.filter(|_| is_contested)?.try_into().ok();
        let given = FastPath {
            futexes: words.map(|(word, waiters)| (word, count(waiters).unwrap_or(0))).collect(),
            most_calls,
            pid: self.pid,
            tid: self.tid,
            parent: process.parent,
            mask: pending.is_empty().then_some(own.mask.0),
            may_poll: self
                .kernel
                .signal_pipes
                .are_fresh(pending, |file| self.files().table.holds(file)),
            modelled,
            is_cwd_modelled: self.files().cwd().in_proc(),
        };
        let ran = self.kernel.machine.run_fast(self.id, slice, &given)?;
        ran.mask.inspect(|&mask| self.set_mask(SigSet(mask)));
        for (&(word, _), count) in given.futexes.iter().zip(ran.woken).filter(|it| it.1 != 0) {
            let (key, kernel) = (Key::Private(self.space, word), &mut *self.kernel);
            kernel.futexes.wake(&mut kernel.scheduler, key, count as usize, ANY_BITS);
        }
        Ok(ran)
    }
}
