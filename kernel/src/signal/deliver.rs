//! Masks, choosing the signal that a thread takes next, and acting on it.

use super::Next;
use hindsight_vmm::{ExitStatus, Occasion};

use super::{Action, DefaultAction, SigInfo, SigSet, Signal};
use crate::error::{RunError, SysResult, tolerate};
use crate::task::Task;
use crate::user::UserPtr;

impl Task<'_> {
    pub fn set_mask(&mut self, mask: SigSet) {
        let old = std::mem::replace(&mut self.thread_mut().signals.mask, mask.blockable());
        if !(mask & !old & self.process().signals.pending.set()).is_empty() {
            self.kernel.wake_for_signal(self.pid);
        }
    }

    /// Replaces the mask until the system call returns. A null `set` changes nothing.
    pub fn mask_signals_during_call(&mut self, set: UserPtr<SigSet>, size: usize) -> SysResult<()> {
        if !set.is_null() {
            SigSet::check_size(size)?;
            let mask = self.read(set)?;
            let signals = &mut self.thread_mut().signals;
            signals.saved_mask.get_or_insert(signals.mask);
            self.set_mask(mask);
        }
        Ok(())
    }

    /// Undoes [`Self::mask_signals_during_call`]. False if there was nothing to undo.
    pub fn restore_mask(&mut self) -> bool {
        self.thread_mut().signals.saved_mask.take().map(|mask| self.set_mask(mask)).is_some()
    }

    /// The signals pending for the process that are not the main thread's to take instead.
    fn shared_signals(&self) -> SigSet {
        let pending = self.process().signals.pending.set();
        match self.kernel.processes.thread(self.pid) {
            Some(main) if self.tid != self.pid => {
                pending & (main.signals.mask & !main.signals.awaited | !SigSet::ALL.blockable())
            }
            _ => pending,
        }
    }

    fn most_urgent(&self, among: SigSet) -> Option<Signal> {
        let own = self.thread().signals.pending.set() & among;
        own.most_urgent().or_else(|| (self.shared_signals() & among).most_urgent())
    }

    pub fn next_signal(&self) -> Option<Next> {
        let (own, shared) = (&self.thread().signals, &self.process().signals);
        let is_traced = self.tracee().is_some();
        let heeded = match self.thread().vfork_child {
            Some(_) if is_traced => Signal::SIGKILL.into(),
            Some(_) => shared.fatal(),
            None => SigSet::ALL,
        };
        if is_traced && shared.pending.set().contains(Signal::SIGKILL) {
            return Some(Next::Unhandled(Signal::SIGKILL));
        }
        let signal = self.most_urgent(heeded & !(own.mask | own.awaited))?;
        // Handlers are slower here than on Linux. Between two signals of a fast timer the thread
        // gets to run, as if the second had come a little later.
        if own.just_returned
            && own.pending.peek(signal).or(shared.pending.peek(signal))?.is_from_timer()
        {
            return None;
        }
        let handled = is_traced || shared.action(signal).is_handler();
        Some(if handled { Next::Handled(signal) } else { Next::Unhandled(signal) })
    }

    /// Whether a call that waits must end, for a handler or a tracer.
    pub fn is_interrupted(&self) -> bool {
        matches!(self.next_signal(), Some(Next::Handled(_))) || self.owes_trap()
    }

    /// Whether a call that honours `SA_RESTART` starts again after the next signal.
    pub fn next_signal_restarts(&self) -> bool {
        match self.next_signal() {
            Some(Next::Handled(signal)) => {
                self.process().signals.action(signal).has(libc::SA_RESTART)
            }
            _ => true,
        }
    }

    pub fn has_awaited_signal(&self) -> bool {
        self.most_urgent(self.thread().signals.awaited).is_some()
    }

    /// Takes a pending signal without acting on it.
    pub fn dequeue_signal(&mut self, among: SigSet) -> Option<SigInfo> {
        self.dequeue(self.most_urgent(among)?)
    }

    /// As [`Self::dequeue_signal`], even if the main thread would have had first claim to the signal.
    pub fn dequeue_any_signal(&mut self, among: SigSet) -> Option<SigInfo> {
        let shared = || (self.process().signals.pending.set() & among).most_urgent();
        self.dequeue(self.most_urgent(among).or_else(shared)?)
    }

    fn dequeue(&mut self, signal: Signal) -> Option<SigInfo> {
        let own = self.thread_mut().signals.pending.pop(signal);
        let info = own.or_else(|| self.process_mut().signals.pending.pop(signal))?;
        if let Some((timer, overrun)) = info.timer() {
            self.kernel.timers.signal_taken(self.pid, timer, overrun);
        }
        Some(info.named_by(|id| self.local(id)))
    }

    pub fn take_signal(&mut self, signal: Signal) -> Result<(), RunError> {
        let Some(info) = self.dequeue_signal(signal.into()) else { return Ok(()) };
        if self.tracee().is_some() && signal != Signal::SIGKILL {
            self.stop_at_signal(signal, info);
            return Ok(());
        }
        self.act_on_signal(signal, info)
    }

    pub fn act_on_signal(&mut self, signal: Signal, info: SigInfo) -> Result<(), RunError> {
        let action = self.process().signals.action(signal);
        // The init of a pid namespace takes no default action, unless for a fault or for one of two signals from outside.
        let is_immune = !action.is_handler()
            && self.local(self.pid).0 == 1
            && self.is_in_pid_namespace()
            && info
                .sender()
                .is_some_and(|it| it.0 != 0 || SigSet::ALL.blockable().contains(signal));
        if is_immune || self.process().signals.ignores(signal) {
            return Ok(());
        }
        if !action.is_handler() && signal.default_action() == DefaultAction::Stop {
            self.kernel.stop_process(self.pid, signal, info.sender().map(|it| self.global(it)));
            return Ok(());
        }
        if !action.is_handler() {
            return self.die_of(info);
        }
        self.log_signal(signal, info)?;
        self.settle_restart(Some(&action))?;
        self.call_handler(signal, &info, &action)
    }

    pub fn log_signal(&mut self, signal: Signal, info: SigInfo) -> Result<(), RunError> {
        self.kernel.machine.begin(self.id, Occasion::Signal(signal.number()))?;
        Ok(self.kernel.machine.note_signal(zerocopy::transmute!(info))?)
    }

    fn call_handler(
        &mut self,
        signal: Signal,
        info: &SigInfo,
        action: &Action,
    ) -> Result<(), RunError> {
        if action.has(libc::SA_RESETHAND) {
            self.process_mut().signals.action_mut(signal).handler = Action::DEFAULT;
        }
        if tolerate(self.push_frame(signal, info, action))?.is_none() {
            if self.kernel.machine.is_lost(self.space)? {
                return Ok(());
            }
            if signal == Signal::SIGSEGV {
                return self.kernel.end_process(self.pid, ExitStatus::Killed(signal.number()));
            }
            self.force(SigInfo::from_kernel(Signal::SIGSEGV));
            return Ok(());
        }
        let own = if action.has(libc::SA_NODEFER) { SigSet::EMPTY } else { signal.into() };
        self.thread_mut().signals.saved_mask = None;
        self.set_mask(self.thread().signals.mask | action.mask | own);
        self.note_handler_entered();
        Ok(())
    }
}
